//! Scheduled snapshots. Each voter keeps its own on disk, and one member uploads for each interval.
//!
//! The two duties run beside the agent's loop and beside each other, so a slow or failing store
//! holds up nothing.

mod local;
mod round;
mod upload;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use local::LastSaved;
use round::Round;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};
use upload::Uploads;

use crate::{
    agent::channels::{Latest, OwnEtcd, SnapshotStatuses},
    backup::interval,
    cloud::Cloud,
    config::{Config, Snapshots},
    counters::Counters,
    paths::Paths,
    status::{SnapshotStore, Status},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Scheduler {
    pub paths: Paths,
    pub cloud: Arc<Cloud>,
    pub config: Latest<Config>,
    pub status: watch::Receiver<Arc<Status>>,
    pub etcd: OwnEtcd,
    /// How each store stands, for `status`.
    pub stores: watch::Sender<SnapshotStatuses>,
    pub counters: Counters,
}

impl Scheduler {
    /// Never returns.
    pub async fn run(self) {
        let local_done = Notify::new();
        let saved = LastSaved::default();
        tokio::join!(
            self.keep(SnapshotStore::Local, &local_done, &saved),
            self.keep(SnapshotStore::S3, &local_done, &saved)
        );
    }

    /// The duty for one store. An upload is tried as soon as `local_done` says that there may be a
    /// new file.
    async fn keep(&self, store: SnapshotStore, local_done: &Notify, saved: &LastSaved) {
        let started = Instant::now();
        let mut config = self.config.clone();
        let mut uploads = Uploads::default();
        let mut last_subject = None;
        loop {
            let latest = config.borrow_and_update().clone();
            let settings = latest.map(|config| config.quorum.snapshots.clone());
            let every = settings
                .as_ref()
                .and_then(|settings| period(store, settings));

            // What is known of the store is about one member under one config.
            let subject = (settings.clone(), self.status.borrow().member_id);
            let has_changed = last_subject.is_some_and(|last| last != subject);
            last_subject = Some(subject);
            if has_changed {
                uploads = Uploads::default();
            }
            self.stores.send_modify(|stores| {
                if has_changed || every.is_none() {
                    stores.remove(&store);
                }
                if every.is_some() {
                    stores.entry(store).or_default();
                }
            });

            if let (Some(settings), Some(every)) = (&settings, every)
                // A node that has just started has better things to do.
                && started.elapsed() >= LONGEST_PAUSE.min(every)
                && let Some(round) = Round::begin(self, settings, every, since_1970().as_secs())
            {
                self.do_round(store, &round, &mut uploads, saved).await;
            }
            if store == SnapshotStore::Local {
                local_done.notify_one();
            }
            tokio::select! {
                () = sleep(every.map_or(LONGEST_PAUSE, pause)) => {}
                () = local_done.notified(), if store == SnapshotStore::S3 => {}
                _ = config.changed() => {}
            }
        }
    }

    async fn do_round(
        &self,
        store: SnapshotStore,
        round: &Round<'_>,
        uploads: &mut Uploads,
        saved: &LastSaved,
    ) {
        let result = match store {
            SnapshotStore::Local => local::keep_snapshot(round, saved).await,
            SnapshotStore::S3 => uploads.keep_uploaded(round, saved).await,
        };
        if let Err(error) = result {
            self.counters.snapshot_failed(store);
            round.note(store, |status| status.problem = Some(error.to_string()));
        }
    }
}

/// How often a store is due a snapshot. `None` if it is not in use.
fn period(store: SnapshotStore, settings: &Snapshots) -> Option<Duration> {
    match store {
        SnapshotStore::S3 if settings.s3.is_none() => None,
        _ => settings.every,
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Until the next interval begins, or until it is time to try again.
fn pause(every: Duration) -> Duration {
    let now = since_1970();
    let next_interval = interval(now.as_secs(), every) + 1;
    let next_start = Duration::from_secs(next_interval * every.as_secs());
    let retry = LONGEST_PAUSE.min(every / 4);
    next_start.saturating_sub(now).min(retry)
}
