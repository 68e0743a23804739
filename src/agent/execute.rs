//! Carries out the planner's steps. It makes no choices of its own.

use std::{error::Error, mem::discriminant, time::Duration};

use super::{
    Agent, Power, PowerAction,
    probe::{OWN_ETCD, Pace},
    relay::Relay,
};
use crate::{
    disk::DiskError,
    etcd::{self, DataDir, Invocation},
    model::{Blocker, Code, Launch, MemberId, Moment, Origin, Peer, Permit},
    plan::{Call, CallError, Start, Step},
};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(400);
/// etcd takes about a second to close its connections, and up to seven if it is looking for a leader.
pub const VOTER_GRACE: Duration = Duration::from_secs(10);
const STALLED_GRACE: Duration = Duration::from_secs(2);
const TRANSFEREE_PATIENCE: Duration = Duration::from_secs(2);

/// A step that failed. Steps of its kind wait a moment, so that a failure does not become a busy loop.
pub struct FailedStep {
    step: Step,
    pause: Duration,
    pub retry_at: Moment,
    /// `None` for a failure that the planner explains itself.
    pub blocker: Option<Blocker>,
}

impl FailedStep {
    pub fn is_about(&self, step: &Step) -> bool {
        match (&self.step, step) {
            (Step::Call { call: failed, .. }, Step::Call { call, .. }) => {
                discriminant(failed) == discriminant(call)
            }
            (failed, _) => discriminant(failed) == discriminant(step),
        }
    }

    pub fn is_old(&self, now: Moment) -> bool {
        now > self.retry_at + LONGEST_RETRY
    }
}

impl Agent {
    pub(super) async fn execute(&mut self, step: Step) {
        let result = self.attempt(&step).await;
        self.handle.counters.stepped(&step, result.is_ok());
        let earlier = self
            .failed_step
            .take_if(|failed_step| failed_step.is_about(&step));
        let (name, now) = (step.to_string(), self.clock.now());
        match result {
            Ok(()) => {
                self.changed_at = now;
                if !matches!(step, Step::Store(_)) && self.change_log.is_news(&name) {
                    tracing::info!(step = name, "done");
                }
            }
            Err(blocker) => {
                let pause = earlier.map_or(FIRST_RETRY, |earlier| {
                    (earlier.pause * 2).min(LONGEST_RETRY)
                });
                self.failed_step = Some(FailedStep {
                    step,
                    pause,
                    retry_at: now + pause,
                    blocker,
                });
            }
        }
    }

    async fn attempt(&mut self, step: &Step) -> Result<(), Option<Blocker>> {
        match step {
            Step::Store(stored) => self.store.save(stored.clone()).map_err(disk_blocker)?,
            Step::StartEtcd { launch, start } => {
                // It counts as a failed run, so that the planner goes on with other things during the back-off.
                if let Err(error) = self.start_etcd(launch, start).await {
                    self.etcd
                        .back_off(format!("it cannot be started: {error}"), self.clock.now());
                    return Err(None);
                }
            }
            Step::StopEtcd | Step::StopForCure(_) => {
                self.stop_etcd(STALLED_GRACE, step.permit()).await
            }
            Step::StopVoter(_) => self.stop_etcd(VOTER_GRACE, step.permit()).await,
            Step::Reboot => {
                self.ending = Some(PowerAction {
                    erase: None,
                    power: Power::Reboot,
                    actor: crate::random::token(),
                })
            }
            Step::DiscardData(reason) => {
                let reason = *reason;
                self.on_disk(move |data_dir| data_dir.discard(reason))
                    .await?;
                self.etcd.last_failure = None;
            }
            Step::Defragment(_) => self.defragment(),
            Step::Stage {
                peer_urls,
                supersedes,
                revision_ceiling,
            } => self.stage(peer_urls, supersedes, *revision_ceiling),
            Step::InstallStaged => self.on_disk(DataDir::install_staged).await?,
            Step::DropStaged => self.on_disk(DataDir::drop_staged).await?,
            Step::Call { via, call } => {
                let result = match self.probes.etcd(*via) {
                    Some(channel) => etcd::perform(&channel, call).await,
                    None => Err(CallError::Refused(format!(
                        "the connection to {via} is lost"
                    ))),
                };
                self.planner.record(call, &result, self.clock.now());
                self.probes.poke(None);
                result.map_err(|_| None)?;
            }
        }
        Ok(())
    }

    async fn on_disk(
        &self,
        work: impl FnOnce(&DataDir) -> Result<(), DiskError> + Send + 'static,
    ) -> Result<(), Blocker> {
        let data_dir = self.data_dir.clone();
        tokio::task::spawn_blocking(move || work(&data_dir))
            .await
            .map_err(disk_blocker)?
            .map_err(disk_blocker)
    }

    async fn start_etcd(&mut self, launch: &Launch, start: &Start) -> Result<(), Box<dyn Error>> {
        // A permit is good for one attempt.
        self.etcd.last_stop = None;
        let (binary, particulars, ca_file) = self.prepare(launch).await?;
        let invocation = Invocation {
            release: binary.version.release,
            node: self.store.stored().node,
            name: &self.names.short,
            data: &self.handle.paths.etcd_data(),
            pki: &self.handle.paths.pki(),
            ca_file,
            extra_args: &launch.setup.flags,
            placement: &launch.placement,
            start,
        };
        let arguments = invocation.arguments()?;
        self.data_dir.prepare(binary.user)?;
        if launch.relayed {
            let relay = Relay::open(0, self.outlook.routes.clone()).await;
            self.relay = Some(relay.map_err(|error| format!("the relay has no port: {error}"))?);
        }
        let relay_port = self.relay.as_ref().map(|relay| relay.port);
        let started = self.etcd.start(
            &binary,
            &arguments,
            particulars,
            relay_port,
            self.clock.now(),
        );
        self.probes.forget_own();
        Ok(started?)
    }

    async fn stop_etcd(&mut self, grace: Duration, permit: Option<Permit>) {
        self.probes.forget_own();
        // Nobody may count on this voter while it goes down.
        self.handle.report.send_modify(|report| {
            if let Some(report) = report {
                (report.serving, report.intent_read, report.rebuff) = (false, None, None);
            }
        });
        self.etcd.stop(grace, permit).await;
    }

    /// The relay lives exactly as long as the etcd that was told to use it, including one that was adopted.
    pub(super) async fn tend_relay(&mut self) {
        match (self.etcd.relay_port(), &self.relay) {
            (None, _) => self.relay = None,
            (Some(_), Some(relay)) => drop(relay.routes.send_replace(self.outlook.routes.clone())),
            (Some(port), None) => {
                self.relay = Relay::open(port, self.outlook.routes.clone()).await.ok()
            }
        }
    }

    pub(super) async fn shut_down(&mut self) {
        self.recovering = None;
        let is_serving = self
            .handle
            .report
            .borrow()
            .as_ref()
            .is_some_and(|report| report.serving);
        // If this fails, etcd tries a hand-over of its own as it stops.
        if let Some((transferee, own)) =
            self.find_transferee().await.zip(self.probes.etcd(OWN_ETCD))
            && etcd::perform(&own, &Call::HandOver(transferee))
                .await
                .is_ok()
        {
            tracing::info!(%transferee, "handed over leadership");
        }
        self.stop_etcd(
            if is_serving {
                VOTER_GRACE
            } else {
                STALLED_GRACE
            },
            None,
        )
        .await;
        tracing::info!("stopped");
    }

    /// A leader asks the other voters anew, since an idle one has gone by their agents' reports.
    async fn find_transferee(&mut self) -> Option<MemberId> {
        let own = self.store.stored().role.membership()?.member;
        if self.outlook.leader != Some(own) || self.outlook.members.len() == 1 {
            return None;
        }
        let asked = self.clock.now();
        self.probes.set_pace(Pace::BRISK);
        self.probes.poke(None);
        let serves = |peer: &Peer| {
            peer.origin != Origin::Own && peer.etcd_asked_since(asked) && peer.roster().is_some()
        };
        let first_answer = async {
            while !self.probes.peers().iter().any(serves) {
                self.handle.wake.notified().await;
            }
        };
        tokio::time::timeout(TRANSFEREE_PATIENCE, first_answer)
            .await
            .ok();
        let seen = self.observe().await;
        self.planner.outlook(self.store.stored(), &seen).transferee
    }
}

fn disk_blocker(error: impl ToString) -> Blocker {
    Blocker::new(
        Code::Disk,
        error.to_string(),
        "Free some space, or make the disk writable. It is tried again shortly.",
    )
}
