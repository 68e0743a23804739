//! What the planner remembers between observations. A restart loses it, which only makes the agent
//! more patient. `notice` updates it from each observation, and `record` from each call's result.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::model::{
    ClusterId, Launch, Marks, Member, MemberId, Moment, Observation, Request, Revision, Setup,
    Token, Trial,
};

/// How long a call that got no answer may still take effect. etcd gives up on a proposal after 7 s.
const CALL_LIFETIME: Duration = Duration::from_secs(15);
/// How long after asking for the turn an agent may act under it.
const TURN_LIFETIME: Duration = Duration::from_secs(10);
/// How long an intent stands before others clear it. A holder that has not ended it by then is dead
/// or cut off, and its last call is over.
const INTENT_LIFETIME: Duration = TURN_LIFETIME.saturating_add(CALL_LIFETIME);
/// Long enough for every other agent to have read that the key is free.
const YIELD: Duration = Duration::from_secs(4);
/// How long turns go through the reports once etcd has refused to write the key.
const KEY_REFUSAL_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// When the latest plan was made.
    pub planned: Moment,
    /// When this agent last made a call, claimed a turn or was defragmenting. Only answers that
    /// were asked for after that show the effect.
    pub acted: Moment,
    pub network: Network,
    pub calls: Calls,
    pub turn: Turns,
    pub service: Service,
    pub silences: Silences,
    pub outage: Outage,
    pub upkeep: Upkeep,
    pub trials: Trials,
    /// Since when this node has held a sealed charter.
    pub sealed_since: Option<Moment>,
    /// How many voters there were when the cloud said that it would take this machine away.
    pub voters_before_termination: Option<usize>,
}

impl Memory {
    /// Only answers from after this count for a recovery. By then other agents could see that it is
    /// under way.
    pub fn recovery_since(&self) -> Moment {
        match self.outage.recovery {
            Some(recovery) => recovery.since,
            None => self.planned,
        }
    }

    /// Whether a call may still take effect, counting one that the previous agent may have sent
    /// just before it died.
    pub fn in_doubt(&self, now: Moment) -> bool {
        let may_inherit_call = now.0 < CALL_LIFETIME && !self.turn.has_had_one;
        may_inherit_call || self.calls.sent_in_doubt(now)
    }
}

/// The first and the last moment of an unbroken run of like events.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub first: Moment,
    pub last: Moment,
}

impl Span {
    pub fn extended(span: Option<Span>, last: Moment) -> Span {
        Span {
            first: span.map_or(last, |span| span.first),
            last,
        }
    }

    pub fn length(span: Option<Span>) -> Duration {
        span.map_or(Duration::ZERO, |span| span.last.since(span.first))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Network {
    pub advertised: Vec<IpAddr>,
    /// When the advertised addresses last changed. Silence from before then says nothing about the
    /// network now.
    pub since: Moment,
}

/// How this agent's calls to etcd ended.
#[derive(Clone, Debug, Default)]
pub(super) struct Calls {
    pub last_error: Option<String>,
    /// When a membership call last went unanswered.
    pub unanswered: Option<Moment>,
    /// The learner that etcd added for this node, until it is stored.
    pub added: Option<MemberId>,
    /// etcd's strict check refused the last attempt to add a learner.
    pub add_refused: bool,
    pub removal: Option<Removal>,
}

/// The last member that this agent tried to remove for an operator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Removal {
    pub member: MemberId,
    pub sent: Moment,
}

impl Calls {
    /// Whether a call from this agent may still take effect.
    pub fn sent_in_doubt(&self, now: Moment) -> bool {
        self.unanswered
            .is_some_and(|sent| now.since(sent) < CALL_LIFETIME)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Turns {
    /// When this agent asked for the key that it was given, until it starts to give it back.
    pub held_since: Option<Moment>,
    /// Any turn of the previous agent's had ended before this agent got its first.
    pub has_had_one: bool,
    /// When this agent last gave back a turn that had run out.
    pub lapsed: Option<Moment>,
    /// This agent's report claims the turn, in place of the key.
    pub is_claimed: bool,
    /// When etcd last refused to write the key.
    pub key_refused: Option<Moment>,
    /// How many writes of the key a voter has refused, as it would anyone's.
    pub key_refusals: usize,
}

impl Turns {
    /// Whether this agent may act under an intent that names it. If not, it gives the turn back and
    /// asks again.
    pub fn is_held(&self, now: Moment) -> bool {
        self.held_since
            .is_some_and(|since| now.since(since) < TURN_LIFETIME)
    }

    /// Whether others go first. What kept the last turn from being used may need one of theirs.
    pub fn is_yielding(&self, now: Moment) -> bool {
        self.lapsed.is_some_and(|lapsed| now.since(lapsed) < YIELD)
    }

    pub fn is_key_refused(&self, now: Moment) -> bool {
        self.key_refused
            .is_some_and(|refused| now.since(refused) < KEY_REFUSAL_LIFETIME)
    }
}

/// How this node's etcd has answered linearizable reads.
#[derive(Clone, Debug, Default)]
pub(super) struct Service {
    /// When it last answered one, if only to deny it.
    pub last_served: Moment,
    /// When the reads were asked for that have failed since. Time in which the agent was held up
    /// does not count.
    pub failing: Option<Span>,
}

/// Since when each member has given no sign of life, and since when the intent has stood.
#[derive(Clone, Debug, Default)]
pub(super) struct Silences {
    pub members: BTreeMap<MemberId, Moment>,
    pub intent: Option<StandingIntent>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct StandingIntent {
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
            .filter(|(_, since)| seen.now.since(**since) >= limit)
            .map(|(member, _)| *member)
            .collect()
    }

    pub fn abandoned_intent(&self, now: Moment) -> Option<Revision> {
        let intent = self.intent?;
        (now.since(intent.since) >= INTENT_LIFETIME).then_some(intent.revision)
    }
}

/// What is known while this member's cluster has no quorum.
#[derive(Clone, Debug, Default)]
pub(super) struct Outage {
    /// The cluster that `own_list` and `committed` are about.
    pub cluster: Option<ClusterId>,
    /// The members that this node's etcd listed without a quorum. A restart is decided on this
    /// list, so it has to outlast the stop.
    pub own_list: Vec<Member>,
    /// The furthest that this member was seen to have committed since a quorum last answered.
    /// etcd's own answer may be a few entries past what its files show.
    pub committed: Option<u64>,
    /// Since when a successor has answered, and this member's own cluster has not.
    pub succeeded_since: Option<Moment>,
    pub recovery: Option<RecoveryStage>,
}

/// How far the operator's request has got, should it be a recovery.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecoveryStage {
    pub request: Request,
    /// The new data is staged, and etcd is stopped.
    pub is_ready: bool,
    /// Since when the other two fields have been as they are.
    pub since: Moment,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Upkeep {
    /// Since when the database has been due to be defragmented.
    pub fragmented_since: Option<Moment>,
    /// When a defragmentation was last seen to be under way.
    pub defragmented: Option<Moment>,
    /// When this agent last disarmed the NOSPACE alarm.
    pub disarmed: Option<Moment>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Trials {
    /// The stored marks, with those that have yet to be stored. A disk that takes no writes must
    /// not block the way back.
    pub marks: Marks,
    /// The setup that was last asked for.
    pub wanted: Option<Setup>,
    /// When the wanted setup came, if it had failed elsewhere by then.
    pub came_failed: Option<Moment>,
    pub soak: Soak,
    pub judged_exit: Option<Exit>,
    /// The other voters that are on trial, or whose agents do not say whether they are.
    pub holds: BTreeMap<MemberId, Hold>,
    /// When this member stopped for a trial that it has yet to start.
    pub permitted_since: Option<Moment>,
    /// When this member's etcd was last seen to run on trial.
    pub last_on_trial: Option<Moment>,
    /// Since when this member has not served, while it heard a majority of the voters' agents.
    pub out_since: Option<Moment>,
    pub given_up: Option<GivenUp>,
}

/// One exit of etcd. The time of the next start tells it from other exits of the same launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Exit {
    pub launch: Launch,
    pub retry_at: Moment,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    /// What the voter was last heard to have on trial.
    pub setup: Option<Token>,
    pub since: Moment,
}

/// The last trial that ended without a verdict.
#[derive(Clone, Copy, Debug)]
pub(super) struct GivenUp {
    pub setup: Token,
    pub at: Moment,
}

/// What has been seen of the running etcd's trial.
#[derive(Clone, Debug, Default)]
pub(super) struct Soak {
    /// When that etcd started.
    pub started: Option<Moment>,
    pub has_served: bool,
    /// A run of good reads, with no failed write among them.
    pub served: Option<Span>,
    /// A run of failed reads.
    pub idle: Option<Span>,
    /// The part of `idle` in which the other voters served.
    pub outdone: Option<Span>,
    /// For how long the other voters have served, since this one was expected to.
    pub calm: Option<Span>,
    pub write_tried: Option<Moment>,
    pub write_taken: Option<Moment>,
    pub refused: Option<RefusedWrites>,
}

/// A run of writes that etcd refused, and its latest reason.
#[derive(Clone, Debug)]
pub(super) struct RefusedWrites {
    pub span: Span,
    pub reason: String,
}

impl Soak {
    /// Whether the member is known to be able to serve, so that only its setup can keep it from
    /// that.
    pub fn is_to_blame(&self, launch: &Launch) -> bool {
        launch.trial == Some(Trial::InHealth) || self.has_served
    }
}
