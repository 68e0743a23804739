//! How old a result may be, and how long etcd gets before the rules give up on it.

use std::time::Duration;

use super::Context;
use crate::{
    model::{Moment, Setup},
    plan::memory::Span,
};

/// Every port is asked again well within this, so an older result means that the agent itself was
/// held up.
const MAX_AGE: Duration = Duration::from_secs(8);
/// An election takes at most two timeouts, unless the vote is split.
const ELECTIONS_TO_STALL: u32 = 4;
/// The agent's probes cannot tell a shorter outage from a slow answer.
const SHORTEST_STALL: Duration = Duration::from_secs(4);
const STALLS_TO_START: u32 = 5;
/// How much of its database etcd opens and checks in a second, on a slow disk.
const OPENING_RATE: u64 = 16 << 20;

impl Context<'_> {
    pub fn time_since(&self, moment: Moment) -> Duration {
        self.seen.now.since(moment)
    }

    /// Whether something has never happened, or last did so at least `pause` ago.
    pub fn has_rested(&self, last: Option<Moment>, pause: Duration) -> bool {
        last.is_none_or(|last| self.time_since(last) >= pause)
    }

    /// The earliest moment whose results are still current. An address change breaks every
    /// connection.
    pub fn recently(&self) -> Moment {
        Moment(self.seen.now.0.saturating_sub(MAX_AGE)).max(self.memory.network.since)
    }

    /// How long etcd must have had no leader, or been mute, before it counts as outside a quorum.
    pub fn stall(&self) -> Duration {
        let election = self
            .setup_in_force()
            .map(Setup::election_timeout)
            .unwrap_or_default();
        (election * ELECTIONS_TO_STALL).max(SHORTEST_STALL)
    }

    /// How long an etcd gets to open its data and find its place in the cluster.
    pub fn patience(&self) -> Duration {
        let opening = Duration::from_secs(self.seen.local.contents.database_bytes / OPENING_RATE);
        self.stall() * STALLS_TO_START + opening
    }

    /// How long a member may go without progress, or an answer, before anything is made of that.
    pub fn grace(&self) -> Duration {
        self.stall() * 2
    }

    /// How long a member has to live before an earlier trouble is forgotten. Starting is not living.
    pub fn steady_time(&self) -> Duration {
        let replace_after = self.seen.policy.replace_after.unwrap_or_default();
        (replace_after / 10).min(self.stall())
    }

    /// Time for a trial to start, begin its soak again twice, and come to a verdict.
    pub fn trial_limit(&self) -> Duration {
        (self.seen.policy.soak + self.patience()) * 3
    }

    pub fn is_stalled(&self) -> bool {
        Span::length(self.memory.service.failing) >= self.stall()
    }

    /// Whether this node is outside a quorum, and not merely between two leaders or unable to tell.
    pub fn is_certainly_out(&self) -> bool {
        !self.is_running() || self.is_stalled()
    }

    /// Whether etcd is expected to serve again by itself, and soon.
    pub fn is_starting(&self) -> bool {
        let Some((_, started)) = self.running() else {
            return false;
        };
        started >= self.memory.service.last_served && !self.is_stalled()
    }

    /// Whether etcd has lately refused to write the turn's key.
    pub fn is_key_refused(&self) -> bool {
        self.memory.turn.is_key_refused(self.seen.now)
    }
}
