//! Carries out the planner's steps. It makes no choices of its own.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::{
    Agent,
    disk_work::{DiskStep, Effect},
    failed_step::{FailedStep, StepError},
    local_etcd::{STALLED_GRACE, StartOrder, VOTER_GRACE},
    power::{Power, PowerAction},
};
use crate::{
    backup::Restoration,
    disk::DiskError,
    etcd::{self, DataDir, offline::OfflineEtcd},
    model::{
        Blocker, CLIENT_PORT, ClusterId, Code, Launch, Operation, Permit, Revision, Stored, Url,
    },
    plan::{Call, CallError, SlotStep, Start, Step},
    random,
};

impl Agent {
    /// A step on the disk is only begun here. The next tick takes its result.
    pub(super) async fn execute(&mut self, step: Step) {
        let result = self.attempt(&step).await;
        if self.disk_step.is_none() {
            self.conclude(step, result);
        }
    }

    pub(super) fn conclude(&mut self, step: Step, result: Result<(), StepError>) {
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
            Step::Store(stored) => self.save(step, stored.clone()),
            Step::StartEtcd { launch, start } => self.start_etcd(step, launch, start).await?,
            Step::StopEtcd | Step::StopForCure(_) => {
                self.stop_etcd(STALLED_GRACE, step.permit()).await?;
            }
            Step::StopVoter(_) => self.stop_etcd(VOTER_GRACE, step.permit()).await?,
            Step::Reboot => {
                self.power_action = Some(PowerAction {
                    erase: None,
                    power: Power::Reboot,
                    actor: random::token(),
                });
            }
            Step::Slot(change) => self.change_slots(step, change.clone()),
            &Step::DiscardData(reason) => {
                self.move_data(step, move |data_dir| data_dir.discard(reason))
            }
            Step::Defragment(_) => self.defragment(),
            Step::Stage {
                peer_urls,
                supersedes,
                revision_ceiling,
            } => self.stage(peer_urls, supersedes, *revision_ceiling),
            Step::InstallStaged => self.move_data(step, DataDir::install_staged),
            Step::DropStaged => self.move_data(step, DataDir::drop_staged),
            Step::Call { via, call } => self.call(*via, call).await?,
        }
        Ok(())
    }

    fn save(&mut self, step: &Step, stored: Stored) {
        let mut store = Box::new(self.store.clone());
        let work = move || Effect::Stored(store.save(stored).map(|()| store));
        self.disk_step = Some(DiskStep::begin(step, work));
    }

    fn move_data(
        &mut self,
        step: &Step,
        work: impl FnOnce(&DataDir) -> Result<(), DiskError> + Send + 'static,
    ) {
        let data_dir = DataDir::new(&self.machine.paths);
        let work = move || Effect::Moved(work(&data_dir));
        self.disk_step = Some(DiskStep::begin(step, work));
    }

    fn change_slots(&mut self, step: &Step, change: SlotStep) {
        // The planner has no such step for a machine without slots.
        if let Ok(disk) = self.machine.boot_disk.clone() {
            let work = move || Effect::Slots(disk.carry_out(&change));
            self.disk_step = Some(DiskStep::begin(step, work));
        }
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

    async fn start_etcd(
        &mut self,
        step: &Step,
        launch: &Launch,
        start: &Start,
    ) -> Result<(), StepError> {
        let order = StartOrder {
            launch,
            start,
            node: self.store.stored().node,
            routes: &self.outlook.routes,
        };
        match self.etcd.ready_start(order, &self.settings).await {
            Ok(spawn) => {
                let work = move || Effect::Started(spawn().map(Box::new));
                self.disk_step = Some(DiskStep::begin(step, work));
                Ok(())
            }
            Err(error) => {
                self.etcd.fail_start(&error, self.clock.now());
                Err(StepError::Reported)
            }
        }
    }

    pub(super) async fn stop_etcd(
        &mut self,
        grace: Duration,
        permit: Option<Permit>,
    ) -> Result<(), StepError> {
        self.network.probes.forget_own();
        // Nobody may count on this voter while it goes down.
        self.outputs.report.send_modify(|report| {
            if let Some(report) = report {
                report.serving = false;
                report.intent_read = None;
                report.rebuff = None;
            }
        });
        self.outputs.status.send_modify(|status| {
            let stopping = || Blocker::passing(Code::Changing, "etcd is stopping");
            Arc::make_mut(status).blocker.get_or_insert_with(stopping);
        });

        self.etcd.process.stop(grace, permit).await;
        if self.etcd.is_running() {
            let message = "etcd was killed, and does not end: it waits for its disk";
            let hint = "Check the disk and its mounts. If it never answers, reboot.";
            return Err(StepError::Blocked(Blocker::new(Code::Disk, message, hint)));
        }
        Ok(())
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
        let Some(binary) = self.etcd.installed() else {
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
            data_dir: DataDir::new(&self.machine.paths),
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
