//! What is remembered of how this node's member is doing, and of how the others are.

use std::collections::BTreeMap;

use super::{lifetimes::INTENT_LIFETIME, span::Span};
use crate::model::{MemberId, Moment, Observation, Progress, Revision};

/// This node's member, over all the runs of its etcd that this agent has seen.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::plan) struct Health {
    /// The member that the rest is about.
    pub member: Option<MemberId>,
    /// The furthest that it has come. Work that a crash makes it repeat is no progress.
    pub furthest: Progress,
    /// When this agent first saw it.
    pub first_seen: Moment,
    /// When it last served, made progress or was new.
    pub advanced: Option<Moment>,
    /// How often a snapshot has started over since its log last grew.
    pub resends: u32,
    /// A snapshot has arrived whole since it last served.
    pub has_taken_snapshot: bool,
    /// Since when it has served without a break.
    pub serving_since: Option<Moment>,
    /// Since when its cluster has been read without a break.
    pub quorum_since: Option<Moment>,
    /// How many times its etcd has started since it last served.
    pub starts: u32,
    /// The first and the latest start that its data brought to an end.
    pub damage: Option<Span>,
    /// Tells the latest exit from the next.
    pub retry_at: Option<Moment>,
    pub run: Run,
}

/// What has been seen of the running etcd.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::plan) struct Run {
    pub started: Option<Moment>,
    pub has_client_port_answered: bool,
    pub has_peer_port_answered: bool,
    /// When the questions were asked that it has since left unanswered.
    pub mute: Option<Span>,
}

/// This node's attempts to become a voter.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::plan) struct Joins {
    /// Its last learner was getting nowhere when it was last seen.
    pub has_failed: bool,
    /// Since when the cluster has had room for a learner.
    pub vacant_since: Option<Moment>,
}

/// The members that neither serve nor advance, and since when the intent has stood.
#[derive(Clone, Debug, Default)]
pub(in crate::plan) struct Silences {
    pub members: BTreeMap<MemberId, Silence>,
    pub intent: Option<StandingIntent>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct Silence {
    pub since: Moment,
    /// The member lives again, and has yet to show that this lasts.
    pub living_since: Option<Moment>,
    /// The furthest log entry that its etcd has named.
    pub raft_index: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct StandingIntent {
    pub revision: Revision,
    pub since: Moment,
}

impl Silences {
    /// The members that have been silent for `replaceAfter`.
    pub fn dead(&self, seen: &Observation) -> Vec<MemberId> {
        let Some(limit) = seen.policy.replace_after else {
            return Vec::new();
        };
        self.members
            .iter()
            .filter(|(_, silence)| seen.now.since(silence.since) >= limit)
            .map(|(member, _)| *member)
            .collect()
    }

    pub fn abandoned_intent(&self, now: Moment) -> Option<Revision> {
        let intent = self.intent?;
        (now.since(intent.since) >= INTENT_LIFETIME).then_some(intent.revision)
    }
}
