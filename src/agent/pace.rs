//! How often each port is asked. Pure. Every rule that needs a fresh answer checks its age, so a pace costs only time.

use std::time::Duration;

use crate::{
    model::{Peer, Phase, Role},
    plan::Plan,
};

/// How long probing stays brisk after a change.
const AFTERMATH: Duration = Duration::from_secs(3);

/// Pauses between two questions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    /// For this node's etcd.
    pub own: Duration,
    pub others: Duration,
    /// For the etcd of a host whose agent [vouches](is_vouched_for) for it. `None` if only etcd's own word will do.
    pub vouched: Option<Duration>,
    /// The loop runs at least this often, for the rules that wait for a time.
    pub tick: Duration,
}

impl Pace {
    pub const BRISK: Pace = Pace::of(100, 100, None, 1000);
    const IDLE: Pace = Pace::of(2000, 2000, Some(4000), 2000);

    const fn of(own: u64, others: u64, vouched: Option<u64>, tick: u64) -> Pace {
        let ms = Duration::from_millis;
        let vouched = if let Some(pause) = vouched { Some(ms(pause)) } else { None };
        Pace { own: ms(own), others: ms(others), vouched, tick: ms(tick) }
    }

    pub fn choose(plan: &Plan, since_change: Duration) -> Pace {
        let (is_recent, is_blocked) = (since_change < AFTERMATH, plan.blocker.is_some());
        // Founders agree through their reports, and a voter that serves reads the cluster from its own etcd.
        let is_founder = plan.phase == Phase::Founding || matches!(plan.report.role, Role::Fresh { .. });
        let goes_by_reports = !plan.busy && (is_founder || plan.report.serving);
        let is_starting = is_recent && is_blocked && plan.report.etcd_runs;
        let own = if is_starting { 10 } else { 100 };
        match plan.phase {
            // An agent calls the others whenever its report changes, so they need not poll it briskly.
            _ if is_recent && goes_by_reports => Pace::of(own, 500, Some(2000), 1000),
            _ if is_recent || plan.busy => Pace::of(own, 100, None, 1000),
            Phase::Standby | Phase::Retired => Pace::IDLE,
            _ if !is_blocked => Pace::IDLE,
            _ => Pace::of(500, 500, None, 1000),
        }
    }

    /// Whether a pause that began at the other pace is too long for this one.
    pub fn overtakes(&self, earlier: &Pace) -> bool {
        self.own < earlier.own || self.others < earlier.others || (self.vouched.is_none() && earlier.vouched.is_some())
    }
}

/// Whether a host's agent answers, and admits to no loss that its etcd's ports have yet to show.
pub fn is_vouched_for(peer: &Peer) -> bool {
    let listens = peer.etcd_cluster().is_some() || peer.etcd_failures().any(|failure| failure.listening);
    peer.report().is_some_and(|report| (report.serving || peer.roster().is_none()) && (report.etcd_runs || !listens))
}
