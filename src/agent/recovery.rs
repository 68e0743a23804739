//! Builds the data of the cluster that a recovery makes, beside the loop.

use tokio::sync::watch;

use super::{channels::Wake, job::Job};
use crate::{
    backup::{BackupError, Restoration, RestoreSource},
    errand,
    model::Staging,
};

/// What belongs to one request to recover. Dropping it ends the work.
pub struct Recovering {
    /// Taken when the work starts, since an upload can be read only once.
    source: Option<RestoreSource>,
    job: Job<Result<Staging, BackupError>>,
    /// What the work is doing at the moment.
    activity: watch::Sender<String>,
    outcome: Option<Staging>,
}

impl Recovering {
    pub fn new(source: RestoreSource, wake: Wake) -> Recovering {
        Recovering {
            source: Some(source),
            job: Job::new(wake),
            activity: watch::Sender::new("building the new cluster's data".to_owned()),
            outcome: None,
        }
    }

    /// Does nothing the second time.
    pub fn start(&mut self, restoration: Restoration) {
        let Some(source) = self.source.take() else {
            return;
        };
        let activity = self.activity.clone();
        let tell = move |doing: &str| {
            activity.send_replace(doing.to_owned());
        };
        self.job.start(errand::apart(restoration.run(source, tell)));
    }

    pub fn refresh(&mut self) {
        if let Some(result) = self.job.take_result() {
            self.outcome = Some(result.unwrap_or_else(|error| Staging::Failed(error.to_string())));
        }
    }

    pub fn staging(&self) -> Staging {
        match &self.outcome {
            Some(outcome) => outcome.clone(),
            None if self.job.is_busy() => Staging::Working(self.activity.borrow().clone()),
            None => Staging::Idle,
        }
    }
}
