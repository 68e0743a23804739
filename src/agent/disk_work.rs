//! The loop's work on the disk: one look or one step at a time, each as an errand.
//!
//! While either is overdue the loop goes round, answers other agents and says what it waits for. It
//! takes no step, since it does not know what is on the disk.

use std::time::Duration;

use super::{
    Agent,
    failed_step::StepError,
    local_etcd::{Brief, DISK_PATIENCE},
    store::Store,
};
use crate::{
    disk::DiskError,
    errand::Errand,
    etcd::{SpawnError, Spawned},
    model::{Blocker, Code, Moment, Staging, Token},
    plan::Step,
    slots::SlotError,
};

/// A disk that has been silent for this long is no longer merely slow.
const HANG: Duration = Duration::from_secs(10);

pub struct DiskStep {
    step: Step,
    errand: Errand<Effect>,
}

/// What a step brings back from the disk.
pub enum Effect {
    Stored(Result<Box<Store>, DiskError>),
    Started(Result<Box<Spawned>, SpawnError>),
    Moved(Result<(), DiskError>),
    Slots(Result<(), SlotError>),
}

/// A look counts only if none of this has changed since it began. The data of an etcd that has
/// ended since, for one, may have gone further than the look saw.
#[derive(PartialEq)]
pub struct Premise {
    config: Token,
    etcd_since: Option<Moment>,
    is_staged: bool,
}

impl DiskStep {
    pub fn begin(step: &Step, work: impl FnOnce() -> Effect + Send + 'static) -> DiskStep {
        DiskStep {
            step: step.clone(),
            errand: Errand::start(async move { work() }),
        }
    }

    /// Never returns while there is no step.
    pub async fn ended(step: &mut Option<DiskStep>) {
        match step {
            Some(step) => step.errand.ended().await,
            None => std::future::pending().await,
        }
    }
}

impl Agent {
    /// Takes the result of the step on the disk, unless that is overdue.
    pub(super) async fn finish_disk_step(&mut self) {
        let Some(mut pending) = self.disk_step.take() else {
            return;
        };
        let Some(effect) = pending.errand.within(DISK_PATIENCE).await else {
            self.disk_step = Some(pending);
            return;
        };
        let result = self.take_effect(&pending.step, effect);
        self.conclude(pending.step, result);
    }

    fn take_effect(&mut self, step: &Step, effect: Effect) -> Result<(), StepError> {
        match effect {
            Effect::Stored(store) => self.store = *store.map_err(StepError::disk)?,
            Effect::Started(spawned) => {
                if !self
                    .etcd
                    .finish_start(spawned.map(|spawned| *spawned), self.clock.now())
                {
                    return Err(StepError::Reported);
                }
                self.network.probes.forget_own();
            }
            Effect::Slots(result) => result.map_err(StepError::disk)?,
            Effect::Moved(result) => {
                result.map_err(StepError::disk)?;
                if matches!(step, Step::DiscardData(_)) {
                    self.etcd.process.last_failure = None;
                }
            }
        }
        Ok(())
    }

    /// Looks at etcd's files, and again if that look is outdated by the time that it ends.
    pub(super) async fn look_at_disk(&mut self, is_learner: bool) {
        while self.disk_step.is_none() {
            if self.etcd.look_age().is_none() {
                self.premise = Some(self.current_premise());
                self.etcd
                    .begin_look(self.brief(is_learner), self.clock.now());
            }
            if !self.etcd.finish_look().await || self.premise == Some(self.current_premise()) {
                return;
            }
        }
    }

    fn current_premise(&self) -> Premise {
        Premise {
            config: self.settings.config.hash,
            etcd_since: self.etcd.process.since(),
            is_staged: matches!(self.staging(), Staging::Done { .. }),
        }
    }

    fn brief(&self, is_learner: bool) -> Brief {
        let stored = self.store.stored();
        Brief {
            settings: self.settings.clone(),
            rollout: stored.rollout.clone(),
            cluster_release: stored.cluster_release,
            has_quorum: self.outlook.leader.is_some(),
            is_serving: self.outputs.reports_serving(),
            is_learner,
        }
    }

    pub(super) fn staging(&self) -> Staging {
        let pending = self.pending.as_ref();
        match pending.and_then(|pending| pending.recovering.as_ref()) {
            Some(recovering) => recovering.staging(),
            None => Staging::Idle,
        }
    }

    pub(super) fn waits_for_disk(&self) -> bool {
        self.disk_step.is_some() || self.etcd.look_age().is_some()
    }

    /// Says so once the wait for the disk has lasted.
    pub(super) fn disk_hang(&self) -> Option<Blocker> {
        let (work, age) = match &self.disk_step {
            Some(pending) => (pending.step.to_string(), pending.errand.age()),
            None => ("read etcd's files".to_owned(), self.etcd.look_age()?),
        };
        if age < HANG {
            return None;
        }
        let message = format!(
            "the disk does not answer: the attempt to {work} has taken over {} s",
            HANG.as_secs()
        );
        let hint = "Check the disk and its mounts. The agent goes on once it answers.";
        Some(Blocker::new(Code::Disk, message, hint))
    }
}
