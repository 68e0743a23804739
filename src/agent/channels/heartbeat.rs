//! Whether the loop still runs, and how old the status is.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::{
    model::{Blocker, Code},
    process::Pidfd,
    status::Status,
};

/// Longer than the loop's longest step, which is stopping an etcd that will not stop.
const LONGEST_TICK: Duration = Duration::from_secs(60);
/// The oldest view that may call a node healthy.
const LONGEST_TRUST: Duration = Duration::from_secs(15);
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
struct Ticks {
    /// When the latest tick began. `None` until the loop starts.
    latest: Option<Instant>,
    /// When the tick began that the status is from.
    published: Option<Instant>,
    /// The etcd that the status is about.
    etcd: Option<Arc<Pidfd>>,
}

/// The loop's end.
#[derive(Clone, Default)]
pub struct Heartbeat(watch::Sender<Ticks>);

impl Heartbeat {
    pub fn note_tick(&self) {
        self.0
            .send_modify(|ticks| ticks.latest = Some(Instant::now()));
    }

    pub fn note_status_published(&self) {
        self.0.send_modify(|ticks| ticks.published = ticks.latest);
    }

    pub fn note_etcd(&self, etcd: Option<Arc<Pidfd>>) {
        self.0.send_modify(|ticks| ticks.etcd = etcd);
    }

    pub fn liveness(&self) -> Liveness {
        Liveness(self.0.subscribe())
    }
}

/// The end of those who watch the loop.
#[derive(Clone)]
pub struct Liveness(watch::Receiver<Ticks>);

impl Liveness {
    /// Whether the loop is running, or has yet to start.
    pub fn is_alive(&self) -> bool {
        let latest = self.0.borrow().latest;
        latest.is_none_or(|began| began.elapsed() < LONGEST_TICK)
    }

    /// The published status as it holds at this moment. The loop may be busy with a long step, so
    /// health is not taken on its word alone.
    pub fn as_of_now(&self, published: &Status) -> Status {
        let ticks = self.0.borrow();
        let age = ticks
            .published
            .map(|began| began.elapsed())
            .unwrap_or_default();
        let mut status = published.clone();
        status.view_age_seconds = age.as_secs();

        if status.etcd_running && ticks.etcd.as_ref().is_some_and(|etcd| etcd.has_ended()) {
            status.etcd_running = false;
            let ended = || Blocker::passing(Code::EtcdFailed, "etcd has just stopped");
            status.blocker.get_or_insert_with(ended);
        }
        let held_up = || {
            let message = "the agent is held up, so its view is out of date";
            Blocker::new(Code::Changing, message, "If this lasts, check the disk.")
        };
        if status.is_old() {
            status.cluster_blocker.get_or_insert_with(held_up);
        }
        if age > LONGEST_TRUST {
            status.blocker.get_or_insert_with(held_up);
        }
        status
    }

    /// Wakes the loop. Returns once the status is from an observation that began after this call,
    /// or the loop is too busy for one.
    pub async fn wait_for_fresh_status(&self, wake: &Arc<Notify>) {
        if self.0.borrow().latest.is_none() {
            return;
        }
        let asked = Some(Instant::now());
        wake.notify_one();

        let mut ticks = self.0.clone();
        let fresh = ticks.wait_for(|ticks| ticks.published >= asked);
        timeout(LOOK_TIMEOUT, fresh).await.ok();
    }
}
