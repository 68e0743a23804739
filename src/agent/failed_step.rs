//! A step that failed. Steps of its kind wait a moment, so that a failure does not become a busy
//! loop.

use std::{mem::discriminant, time::Duration};

use crate::{
    backoff::Backoff,
    model::{Blocker, Code, Moment},
    plan::Step,
};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LONGEST_RETRY: Duration = Duration::from_millis(400);

pub enum StepError {
    /// The planner has been told of it, and says why the node waits.
    Reported,
    /// The planner knows nothing of it, so this blocker stands in for the planner's.
    Blocked(Blocker),
}

impl StepError {
    pub fn disk(error: impl std::error::Error) -> StepError {
        let hint = "Free some space, or make the disk writable. It is tried again shortly.";
        StepError::Blocked(Blocker::new(Code::Disk, error.to_string(), hint))
    }
}

pub struct FailedStep {
    step: Step,
    error: StepError,
    backoff: Backoff,
    retry_at: Moment,
}

impl FailedStep {
    /// `earlier` is the last failure of the same kind of step, whose pause this one doubles.
    pub fn new(
        step: Step,
        error: StepError,
        earlier: Option<FailedStep>,
        now: Moment,
    ) -> FailedStep {
        let mut backoff = match earlier {
            Some(earlier) => earlier.backoff,
            None => Backoff::new(FIRST_RETRY, LONGEST_RETRY),
        };
        FailedStep {
            step,
            error,
            retry_at: now + backoff.next_pause(),
            backoff,
        }
    }

    pub fn is_same_kind(&self, step: &Step) -> bool {
        match (&self.step, step) {
            (Step::Call { call: failed, .. }, Step::Call { call, .. }) => {
                discriminant(failed) == discriminant(call)
            }
            (failed, _) => discriminant(failed) == discriminant(step),
        }
    }

    /// How long `step` still has to wait because of this failure.
    pub fn delay_for(&self, step: &Step, now: Moment) -> Option<Duration> {
        let must_wait = self.is_same_kind(step) && self.retry_at > now;
        must_wait.then(|| self.retry_at.since(now))
    }

    /// The failure is long past, and the planner has gone on to something else.
    pub fn is_outdated(&self, planned: Option<&Step>, now: Moment) -> bool {
        let is_planned_again = planned.is_some_and(|step| self.is_same_kind(step));
        !is_planned_again && now > self.retry_at + LONGEST_RETRY
    }

    pub fn blocker(&self) -> Option<&Blocker> {
        match &self.error {
            StepError::Reported => None,
            StepError::Blocked(blocker) => Some(blocker),
        }
    }
}
