//! What the planner remembers between observations. A restart loses it, which only makes the agent more patient.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    context::Context,
    cure,
    hold::Holds,
    step::{Call, CallError, Reply},
    trial::{self, Outcome, Soak},
    upkeep,
};
use crate::model::{
    Change, ClusterId, EtcdView, Launch, Marks, Member, MemberId, Moment, Observation, Probe,
    Process, Request, Revision, Setup, Stage, Staging, Stop, Stored, Token,
};

/// How long a call that got no answer may still take effect. etcd gives up on a proposal after 7 s.
pub const CALL_LIFETIME: Duration = Duration::from_secs(15);
/// How long after asking for the turn an agent may act under it.
const TURN_LIFETIME: Duration = Duration::from_secs(10);
/// How long an intent stands before others clear it. A holder that has not ended it by then is dead or cut off, and
/// its last call is over.
const INTENT_LIFETIME: Duration = TURN_LIFETIME.saturating_add(CALL_LIFETIME);
/// Long enough for every other agent to have read that the key is free.
const YIELD: Duration = Duration::from_secs(4);
/// How long after a binary is replaced a reload still belongs to that.
const INSTALLING: Duration = Duration::from_secs(10);
/// How long turns go through the reports once etcd has refused to write the key.
const KEY_REFUSAL_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Memory {
    /// When the advertised addresses last changed. Silence from before then says nothing about the network now.
    pub network_since: Moment,
    advertised: Vec<IpAddr>,
    /// When the last call ended. Only reads asked for after it show its effect.
    pub acted: Moment,
    /// When a membership call last went unanswered.
    doubt_since: Option<Moment>,
    planned: Moment,
    /// Any turn of the previous agent's had ended before this one got its first.
    has_had_a_turn: bool,
    /// When this agent asked for the turn that it was given, until it starts to give it back.
    turn_since: Option<Moment>,
    /// When it last gave back a turn that had run out.
    turn_lapsed: Option<Moment>,
    pub added: Option<MemberId>,
    /// etcd's strict check refused the last attempt to add a learner.
    pub add_refused: bool,
    /// The last member that this agent tried to remove for an operator, and when.
    pub removal_sent: Option<(MemberId, Moment)>,
    pub last_error: Option<String>,
    pub wants_turn: bool,
    /// When this node's etcd last answered a linearizable read, if only to deny it.
    pub last_served: Moment,
    /// When the first and the last of an unbroken run of failed reads of it were asked for.
    failing: Option<(Moment, Moment)>,
    pub sealed_since: Option<Moment>,
    pub silences: Silences,
    /// What this node's etcd listed without a quorum. A restart is decided on it, so it has to outlast the stop.
    pub own_list: Vec<Member>,
    /// The cluster that `own_list` and `committed` are about.
    cluster: Option<ClusterId>,
    /// The furthest that this member was seen to have committed since a quorum last answered. etcd's own answer may be
    /// a few entries past what its files show.
    pub committed: Option<u64>,
    /// Since when a successor has answered, and this member's own cluster has not.
    pub succeeded_since: Option<Moment>,
    /// The request, whether its data is staged and etcd is stopped, and since when both have been as they are.
    recovery: Option<(Request, bool, Moment)>,
    /// Since when the database has been due to be defragmented.
    pub fragmented_since: Option<Moment>,
    /// When a defragmentation was last seen to be under way.
    pub defragmented: Option<Moment>,
    pub disarmed: Option<Moment>,
    key_refused: Option<Moment>,
    /// How many writes of the key a voter has refused, as it would anyone's.
    pub key_refusals: usize,
    /// The stored marks, with those that have yet to be stored. A disk that takes no writes must not block the way back.
    pub marks: Marks,
    wanted: Option<Setup>,
    /// When the wanted setup came, if it had failed elsewhere by then.
    came_failed: Option<Moment>,
    pub soak: Soak,
    /// The launch that exited last, and when the next may start.
    judged_exit: Option<(Launch, Moment)>,
    pub holds: Holds,
    /// When this member stopped for a trial that it has yet to start.
    pub permitted_since: Option<Moment>,
    /// When its etcd was last seen to run on trial.
    pub last_on_trial: Option<Moment>,
    /// Since when this member has not served, while it heard a majority of the voters' agents.
    pub out_since: Option<Moment>,
    /// The last setup whose trial ended without a verdict, and when.
    pub given_up: Option<(Token, Moment)>,
    pub voters_before_termination: Option<usize>,
}

/// Since when each member has given no sign of life, and since when the intent has stood.
#[derive(Clone, Debug, Default)]
pub(super) struct Silences {
    members: BTreeMap<MemberId, Moment>,
    intent: Option<(Revision, Moment)>,
}

impl Memory {
    pub fn notice(&mut self, stored: &Stored, seen: &Observation) {
        let advertised = seen
            .local
            .placement
            .as_ref()
            .map_or(&[][..], |placement| &placement.advertised);
        if self.advertised != advertised {
            self.advertised = advertised.to_vec();
            self.network_since = seen.now;
        }
        // Once the learner is stored, only the stored state may say whether it has run.
        self.added = self.added.filter(|_| stored.role.membership().is_none());
        let sealed = stored
            .role
            .charter()
            .is_some_and(|(_, stage)| stage == Stage::Sealed);
        self.sealed_since = sealed.then(|| self.sealed_since.unwrap_or(seen.now));

        if std::mem::replace(&mut self.cluster, stored.role.cluster()) != self.cluster {
            (self.own_list, self.committed) = (Vec::new(), None);
        }
        self.notice_recovery(stored, seen);
        self.notice_upkeep(stored, seen);

        let context = Context::new(stored, seen, self);
        let (serving, silences) = (context.is_answered(), self.silences.advanced(&context));
        let own_list = match context.own().and_then(|own| own.raft_view()) {
            _ if context.read().is_some() || stored.role.membership().is_none() => Some(Vec::new()),
            view => view
                .map(|view| view.members.clone())
                .filter(|members| !members.is_empty()),
        };
        let since_start = |probe: &&Probe<EtcdView>| {
            context
                .running()
                .is_some_and(|(_, started)| probe.asked >= started)
        };
        // Being turned away says nothing of a quorum.
        let failed = context.own().filter(|own| {
            own.roster().is_none() && own.client_rebuff().is_none() && !seen.local.defragmenting
        });
        let failed = failed.and_then(|own| own.etcd.as_ref()).filter(since_start);
        self.failing = failed.map(|probe| {
            (
                self.failing.map_or(probe.asked, |(first, _)| first),
                probe.asked,
            )
        });
        (self.silences, self.planned) = (silences, seen.now);
        if let Some(own_list) = own_list {
            self.own_list = own_list;
        }
        if serving {
            self.last_served = seen.now;
        }
        if seen.local.is_terminating && self.voters_before_termination.is_none() {
            self.voters_before_termination = Some(
                stored
                    .members
                    .iter()
                    .filter(|member| !member.learner)
                    .count(),
            );
        }
        self.notice_marks(stored, seen);
        self.notice_trials(stored, seen);
    }

    fn notice_marks(&mut self, stored: &Stored, seen: &Observation) {
        let mut marks = std::mem::take(&mut self.marks);
        marks.merge(&stored.rollout.marks);
        let cluster = stored.role.cluster();
        for (_, report) in Context::new(stored, seen, self).reports() {
            if cluster.is_some() && report.role.cluster() == cluster {
                marks.merge(&report.marks);
            }
        }
        if let Ok(wanted) = &seen.local.wanted {
            if self.wanted.as_ref() != Some(wanted) {
                let has_failed = self.wanted.is_some() && marks.failure_of(wanted).is_some();
                self.came_failed = has_failed.then_some(seen.now);
                self.wanted = Some(wanted.clone());
            }
            // A reload that comes with a new binary is part of installing it, and does not ask to overlook a failure.
            if seen.asks_again
                && self
                    .came_failed
                    .is_none_or(|came| seen.now.since(came) >= INSTALLING)
            {
                marks.lift(wanted);
                self.given_up = None;
            }
        }
        self.marks = marks;
    }

    fn notice_trials(&mut self, stored: &Stored, seen: &Observation) {
        let context = Context::new(stored, seen, self);
        let out_since =
            cure::is_out_and_informed(&context).then(|| self.out_since.unwrap_or(seen.now));
        (self.soak, self.holds, self.out_since) = (
            self.soak.advanced(&context),
            self.holds.advanced(&context),
            out_since,
        );

        if Context::new(stored, seen, self).on_trial().is_some() {
            self.last_on_trial = Some(seen.now);
        }
        let is_permitted = matches!(seen.local.last_stop, Some(Stop::Planned(Some(_))));
        self.permitted_since = is_permitted.then(|| self.permitted_since.unwrap_or(seen.now));

        // An exit is judged once, while the full disk or the lost address that caused it can still be seen.
        let exit = match (&seen.local.last_stop, &seen.local.process) {
            (Some(Stop::Exited(launch)), Process::Stopped { retry_at }) => {
                Some((launch.clone(), *retry_at))
            }
            _ => None,
        };
        if exit.is_some() && exit == self.judged_exit {
            return;
        }
        self.judged_exit = exit;

        let mut marks = self.marks.clone();
        match trial::outcome(&Context::new(stored, seen, self)) {
            Some(Outcome::Failed { setup, account }) => marks.fail(setup, account),
            Some(Outcome::Inconclusive { setup }) => self.given_up = Some((setup.id(), seen.now)),
            None => {}
        }
        self.marks = marks;
    }

    fn notice_recovery(&mut self, stored: &Stored, seen: &Observation) {
        let context = Context::new(stored, seen, self);
        let lacks_quorum = context.read().is_none();
        let is_succeeded = lacks_quorum && !context.successors().is_empty();
        let answered = context
            .own()
            .and_then(|own| own.etcd_view())
            .map(|view| view.raft_index);
        self.succeeded_since = is_succeeded.then(|| self.succeeded_since.unwrap_or(seen.now));
        self.committed = seen
            .local
            .committed
            .filter(|_| lacks_quorum)
            .and(seen.local.committed.max(answered).max(self.committed));

        let is_ready = matches!(
            (&seen.local.staging, &seen.local.process),
            (Staging::Done { .. }, Process::Stopped { .. })
        );
        self.recovery = seen.request.map(|request| {
            self.recovery
                .filter(|it| (it.0, it.1) == (request, is_ready))
                .unwrap_or((request, is_ready, seen.now))
        });
    }

    fn notice_upkeep(&mut self, stored: &Stored, seen: &Observation) {
        if seen.local.defragmenting {
            // Reads from before its end show the old size.
            (self.defragmented, self.acted) = (Some(seen.now), seen.now);
        }
        let is_due = upkeep::is_due(&Context::new(stored, seen, self));
        self.fragmented_since = is_due.then(|| self.fragmented_since.unwrap_or(seen.now));
    }

    /// Only answers from after this count for a recovery. By then other agents could see that it is under way.
    pub fn recovery_since(&self) -> Moment {
        self.recovery.map_or(self.planned, |(_, _, since)| since)
    }

    pub fn record(&mut self, call: &Call, result: &Result<Reply, CallError>, now: Moment) {
        // It changes nothing that a rule reads, so earlier reads stay good.
        if *call == Call::TryWrite {
            return self.soak.record_write(result, now);
        }
        self.acted = now;
        self.last_error = result
            .as_ref()
            .err()
            .map(|error| format!("cannot {call} yet: {error}"));
        if let Call::Apply(checked) = call
            && let Change::Leave { member } = checked.change()
        {
            self.removal_sent = Some((*member, now));
        }
        if let (Call::TakeIntent(_) | Call::DropIntent { .. }, Err(CallError::Invalid(_))) =
            (call, result)
        {
            self.key_refused = Some(now);
            self.key_refusals += 1;
        }
        if matches!(call, Call::DropIntent { .. })
            && self.turn_since.is_some()
            && !self.has_turn(now)
        {
            self.turn_lapsed = Some(now);
        }
        match (call, result) {
            (Call::AddLearner(_), _) => {
                self.added = if let Ok(Reply::Added(member)) = result {
                    Some(*member)
                } else {
                    None
                };
                self.add_refused = *result == Err(CallError::Unhealthy);
            }
            (Call::TakeIntent(_), Ok(_)) => {
                (self.turn_since, self.has_had_a_turn) = (Some(self.planned), true)
            }
            (Call::TakeIntent(_), Err(CallError::Denied(_))) => self.key_refused = Some(now),
            // Even unanswered, this call may end the turn at any moment.
            (Call::DropIntent { .. }, _) => self.turn_since = None,
            (Call::Disarm, Ok(_)) => self.disarmed = Some(now),
            (Call::Apply(_), Err(CallError::InDoubt(_))) => self.doubt_since = Some(now),
            (Call::Apply(checked), Ok(_)) if matches!(checked.change(), Change::Replace { .. }) => {
                self.add_refused = false;
            }
            _ => {}
        }
    }

    /// For how long this node's etcd was seen not to serve. Time in which the agent was held up does not count.
    pub fn failed_for(&self) -> Duration {
        self.failing
            .map_or(Duration::ZERO, |(first, last)| last.since(first))
    }

    /// Whether this agent may act under an intent that names it. If not, it gives the turn back and asks again.
    pub fn has_turn(&self, now: Moment) -> bool {
        self.turn_since
            .is_some_and(|since| now.since(since) < TURN_LIFETIME)
    }

    /// Whether others go first. What kept the last turn from being used may need one of theirs.
    pub fn is_yielding(&self, now: Moment) -> bool {
        self.turn_lapsed
            .is_some_and(|lapsed| now.since(lapsed) < YIELD)
    }

    pub fn is_key_refused(&self, now: Moment) -> bool {
        self.key_refused
            .is_some_and(|refused| now.since(refused) < KEY_REFUSAL_LIFETIME)
    }

    /// Whether a call from this agent may still take effect.
    pub fn sent_in_doubt(&self, now: Moment) -> bool {
        self.doubt_since
            .is_some_and(|sent| now.since(sent) < CALL_LIFETIME)
    }

    /// The same, counting a call that the previous agent may have sent just before it died.
    pub fn in_doubt(&self, now: Moment) -> bool {
        (now.0 < CALL_LIFETIME && !self.has_had_a_turn) || self.sent_in_doubt(now)
    }
}

impl Silences {
    /// Silence counts only while this node is within a quorum: otherwise it may be the one that is cut off.
    fn advanced(&self, context: &Context) -> Silences {
        let Some(roster) = context.own_roster() else {
            return Silences::default();
        };
        let now = context.seen.now;
        let silent = roster
            .members
            .iter()
            .filter(|member| !context.shows_life(roster.cluster, member));
        let members = silent
            .map(|member| {
                (
                    member.id,
                    self.members.get(&member.id).copied().unwrap_or(now),
                )
            })
            .collect();

        let first_seen = |revision| {
            self.intent
                .filter(|(known, _)| *known == revision)
                .map_or(now, |(_, at)| at)
        };
        // Whatever the key holds: every release acts under it for the same time.
        let intent = roster
            .intent
            .as_ref()
            .map(|intent| (intent.revision, first_seen(intent.revision)));
        Silences { members, intent }
    }

    pub fn dead(&self, seen: &Observation) -> Vec<MemberId> {
        let long_enough = |since: Moment| {
            seen.policy
                .replace_after
                .is_some_and(|limit| seen.now.since(since) >= limit)
        };
        self.members
            .iter()
            .filter(|(_, since)| long_enough(**since))
            .map(|(member, _)| *member)
            .collect()
    }

    pub fn abandoned_intent(&self, now: Moment) -> Option<Revision> {
        self.intent
            .filter(|(_, since)| now.since(*since) >= INTENT_LIFETIME)
            .map(|(revision, _)| revision)
    }
}
