//! Carries out the planner's steps. It makes no choices of its own.

use std::{net::IpAddr, time::Duration};

use tokio::task::spawn_blocking;

use super::{
    Agent,
    failed_step::{FailedStep, StepError},
    local_etcd::{STALLED_GRACE, StartOrder, VOTER_GRACE},
    power::{Power, PowerAction},
};
use crate::{
    backup::Restoration,
    disk::DiskError,
    etcd::{self, DataDir, offline::OfflineEtcd},
    model::{CLIENT_PORT, ClusterId, Launch, Operation, Permit, Revision, Url},
    plan::{Call, CallError, Start, Step},
    random,
};

impl Agent {
    pub(super) async fn execute(&mut self, step: Step) {
        let result = self.attempt(&step).await;
        self.counters.stepped(&step, result.is_ok());

        let now = self.clock.now();
        let earlier = self
            .failed_step
            .take_if(|failed| failed.is_same_kind(&step));
        if let Err(error) = result {
            self.failed_step = Some(FailedStep::new(step, error, earlier, now));
            return;
        }
        self.network.changed_at = now;
        let name = step.to_string();
        if !matches!(step, Step::Store(_)) && self.change_log.is_news(&name) {
            tracing::info!(step = name, "done");
        }
    }

    async fn attempt(&mut self, step: &Step) -> Result<(), StepError> {
        match step {
            Step::Store(stored) => self.store.save(stored.clone()).map_err(StepError::disk)?,
            Step::StartEtcd { launch, start } => self.start_etcd(launch, start).await?,
            Step::StopEtcd | Step::StopForCure(_) => {
                self.stop_etcd(STALLED_GRACE, step.permit()).await;
            }
            Step::StopVoter(_) => self.stop_etcd(VOTER_GRACE, step.permit()).await,
            Step::Reboot => {
                self.power_action = Some(PowerAction {
                    erase: None,
                    power: Power::Reboot,
                    actor: random::token(),
                });
            }
            &Step::DiscardData(reason) => {
                self.on_disk(move |data_dir| data_dir.discard(reason))
                    .await?;
                self.etcd.process.last_failure = None;
            }
            Step::Defragment(_) => self.defragment(),
            Step::Stage {
                peer_urls,
                supersedes,
                revision_ceiling,
            } => self.stage(peer_urls, supersedes, *revision_ceiling),
            Step::InstallStaged => self.on_disk(DataDir::install_staged).await?,
            Step::DropStaged => self.on_disk(DataDir::drop_staged).await?,
            Step::Call { via, call } => self.call(*via, call).await?,
        }
        Ok(())
    }

    async fn on_disk(
        &self,
        work: impl FnOnce(&DataDir) -> Result<(), DiskError> + Send + 'static,
    ) -> Result<(), StepError> {
        let data_dir = self.etcd.data_dir.clone();
        let joined = spawn_blocking(move || work(&data_dir)).await;
        joined.map_err(StepError::disk)?.map_err(StepError::disk)
    }

    async fn call(&mut self, via: IpAddr, call: &Call) -> Result<(), StepError> {
        let result = match self.network.probes.etcd(via) {
            Some(channel) => etcd::perform(&channel, call).await,
            None => Err(CallError::Refused(format!(
                "the connection to {via} is lost"
            ))),
        };
        self.planner.record(call, &result, self.clock.now());
        self.network.probes.poke_all();
        match result {
            Ok(_) => Ok(()),
            Err(_) => Err(StepError::Reported),
        }
    }

    async fn start_etcd(&mut self, launch: &Launch, start: &Start) -> Result<(), StepError> {
        let order = StartOrder {
            launch,
            start,
            node: self.store.stored().node,
            routes: &self.outlook.routes,
        };
        let started = self.etcd.start(order, &self.settings, self.clock).await;
        if started.is_ok() {
            self.network.probes.forget_own();
        }

        started.map_err(|error| {
            // It counts as a failed run, so that the planner goes on with other things during the
            // back-off.
            let reason = format!("it cannot be started: {error}");
            self.etcd.process.back_off(reason, self.clock.now());
            StepError::Reported
        })
    }

    pub(super) async fn stop_etcd(&mut self, grace: Duration, permit: Option<Permit>) {
        self.network.probes.forget_own();
        // Nobody may count on this voter while it goes down.
        self.outputs.report.send_modify(|report| {
            if let Some(report) = report {
                report.serving = false;
                report.intent_read = None;
                report.rebuff = None;
            }
        });
        self.etcd.process.stop(grace, permit).await;
    }

    fn defragment(&mut self) {
        let asked = self
            .pending
            .take_if(|pending| pending.request.operation == Operation::Defragment);
        self.defragmenter.start(asked.map(|pending| pending.reply));
    }

    /// Starts to build a recovery's data.
    fn stage(
        &mut self,
        peer_urls: &[Url],
        supersedes: &[ClusterId],
        revision_ceiling: Option<Revision>,
    ) {
        let Some(binary) = self.etcd.setups.installed() else {
            return;
        };
        let advertised = self.network.advertised.iter();
        let offline_etcd = OfflineEtcd {
            binary: binary.clone(),
            folder: self.machine.paths.staging(),
            name: self.settings.names.short.clone(),
            peer_urls: peer_urls.to_vec(),
            client_urls: advertised
                .map(|address| Url::new(*address, CLIENT_PORT))
                .collect(),
        };
        let restoration = Restoration {
            offline_etcd,
            data_dir: self.etcd.data_dir.clone(),
            s3: self.settings.config.quorum.snapshots.s3.clone(),
            cloud: self.machine.cloud.clone(),
            supersedes: supersedes.to_vec(),
            revision_ceiling,
        };
        if let Some(recovering) = self.recovering() {
            recovering.start(restoration);
        }
    }
}
