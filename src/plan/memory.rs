//! What the planner remembers between observations. A restart loses it, which only makes the agent more patient.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    context::Context,
    step::{Call, CallError, Reply},
};
use crate::model::{Change, MemberId, Moment, Observation, Revision, Role, Stage, Stored};

/// How long a call that got no answer may still take effect. etcd gives up on a proposal after 7 s.
pub const CALL_LIFETIME: Duration = Duration::from_secs(15);
/// How long the holder of an intent must be silent before others clear it. Its last call is over by then.
const HOLDER_SILENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// When the advertised addresses last changed. Silence from before then says nothing about the network now.
    pub network_since: Moment,
    advertised: Vec<IpAddr>,
    /// When the last call ended. Only reads asked for after it show its effect.
    pub acted: Moment,
    /// When a membership call last went unanswered.
    doubt_since: Option<Moment>,
    pub added: Option<MemberId>,
    /// etcd's strict check refused the last attempt to add a learner.
    pub add_refused: bool,
    pub last_error: Option<String>,
    pub wants_turn: bool,
    /// When this node's etcd last answered a linearizable read.
    pub last_served: Moment,
    pub sealed_since: Option<Moment>,
    pub silences: Silences,
}

/// Since when each member, and the holder of the intent, has given no sign of life.
#[derive(Clone, Debug, Default)]
pub(super) struct Silences {
    members: BTreeMap<MemberId, Moment>,
    holder: Option<(Revision, Moment)>,
}

impl Memory {
    pub fn notice(&mut self, stored: &Stored, seen: &Observation) {
        let advertised = seen.local.placement.as_ref().map_or(&[][..], |placement| &placement.advertised);
        if self.advertised != advertised {
            self.advertised = advertised.to_vec();
            self.network_since = seen.now;
        }
        let sealed = stored.role.charter().is_some_and(|(_, stage)| stage == Stage::Sealed);
        self.sealed_since = sealed.then(|| self.sealed_since.unwrap_or(seen.now));

        let context = Context::new(stored, seen, self);
        let (serving, silences) = (context.own_roster().is_some(), self.silences.advanced(&context));
        self.silences = silences;
        if serving {
            self.last_served = seen.now;
        }
    }

    pub fn record(&mut self, call: &Call, result: &Result<Reply, CallError>, now: Moment) {
        self.acted = now;
        self.last_error = result.as_ref().err().map(|error| format!("cannot {call} yet: {error}"));
        match (call, result) {
            (Call::AddLearner(_), _) => {
                self.added = if let Ok(Reply::Added(member)) = result { Some(*member) } else { None };
                self.add_refused = *result == Err(CallError::Unhealthy);
            }
            (Call::Apply(_), Err(CallError::InDoubt(_))) => self.doubt_since = Some(now),
            (Call::Apply(checked), Ok(_)) if matches!(checked.change(), Change::Replace { .. }) => {
                self.add_refused = false;
            }
            _ => {}
        }
    }

    /// Whether a call from this agent may still take effect.
    pub fn sent_in_doubt(&self, now: Moment) -> bool {
        self.doubt_since.is_some_and(|sent| now.since(sent) < CALL_LIFETIME)
    }

    /// The same, counting a call that the previous agent may have sent just before it died.
    pub fn in_doubt(&self, now: Moment) -> bool {
        now.0 < CALL_LIFETIME || self.sent_in_doubt(now)
    }
}

impl Silences {
    /// Silence counts only while this node is within a quorum: otherwise it may be the one that is cut off.
    fn advanced(&self, context: &Context) -> Silences {
        let Some(roster) = context.own_roster() else { return Silences::default() };
        let now = context.seen.now;
        let silent = roster.members.iter().filter(|member| !context.shows_life(roster.cluster, member));
        let members = silent.map(|member| (member.id, self.members.get(&member.id).copied().unwrap_or(now))).collect();

        let holder = roster.intent.as_ref().and_then(|intent| {
            let holder = intent.claim.as_ref()?.holder;
            let heard = context.reports().any(|(_, it)| it.node == holder && !matches!(it.role, Role::Retired { .. }));
            let since = self.holder.filter(|(revision, _)| *revision == intent.revision).map_or(now, |(_, at)| at);
            (!heard && holder != context.stored.node).then_some((intent.revision, since))
        });
        Silences { members, holder }
    }

    pub fn dead(&self, seen: &Observation) -> Vec<MemberId> {
        let long_enough = |since: Moment| seen.policy.replace_after.is_some_and(|limit| seen.now.since(since) >= limit);
        self.members.iter().filter(|(_, since)| long_enough(**since)).map(|(member, _)| *member).collect()
    }

    pub fn abandoned_intent(&self, now: Moment) -> Option<Revision> {
        self.holder.filter(|(_, since)| now.since(*since) >= HOLDER_SILENCE).map(|(revision, _)| revision)
    }
}
