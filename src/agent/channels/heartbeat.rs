//! Whether the loop still runs, and how old the status is.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

/// Longer than the loop's longest step, which is stopping an etcd that will not stop.
const LONGEST_TICK: Duration = Duration::from_secs(60);
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
struct Ticks {
    /// When the latest tick began. `None` until the loop starts.
    latest: Option<Instant>,
    /// When the tick began that the status is from.
    published: Option<Instant>,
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
