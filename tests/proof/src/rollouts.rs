//! Every interleaving of a rollout to three voters, within bounds: trials, and turns while an alarm comes and goes.
//!
//! An agent's report is part of the state, so others act on what it last said, and a delay keeps an older one in one
//! agent's hands. Deciding on a stop or a call and its taking effect are separate, with anything in between. An agent
//! with nothing to do may find that things have stood as they are for longer than a soak, or than its patience.

use std::fmt;

use stateright::{Model, Property};

use crate::{
    model::*,
    plan::{Call, Planner, Reply, Step},
    setups::{self, Nature},
    world::{Broken, SOAK, UPKEEP, World, answer, seconds},
};

const VOTERS: usize = 3;
/// When each agent took the key or claimed the turn, if it has.
const ACTED: u64 = 100;
const NOW: u64 = ACTED + 1;
/// Longer than a soak and than an agent's patience, and shorter than it takes to give up on a key or on a trial.
const LATER: u64 = NOW + 22;
const POLICY: Policy = Policy {
    size: Some(VOTERS),
    auto_bootstrap: false,
    replace_after: None,
    has_subnets: true,
    upkeep: Upkeep {
        disarm: false,
        ..UPKEEP
    },
    soak: SOAK,
};

#[derive(Clone)]
pub struct Rollouts {
    /// What the voters are given. With `None` they restart, and try nothing.
    pub setup: Option<Nature>,
    pub begins_alarmed: bool,
    /// How often the alarm is raised or cleared.
    pub alarm_changes: u8,
    pub power_cuts: u8,
    pub delays: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Agent {
    is_off: bool,
    said: Said,
    /// The agent's planner has recorded that it was given the key.
    has_key: bool,
    pending: Option<Pending>,
}

/// The part of a report that does not follow from the world. It is also what the planner has to remember.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Said {
    wants_turn: bool,
    only_holds: bool,
    trial: Option<Token>,
    marks: Marks,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pending {
    step: Step,
    /// A host has failed since the step was checked. No promise covers that.
    has_failure_since: bool,
}

/// A report that one agent still goes by, whatever its sender has said since.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Delayed {
    reader: usize,
    sender: usize,
    said: Said,
    /// The reader has made a call or a claim since it asked.
    is_from_before_acting: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    world: World,
    agents: [Agent; VOTERS],
    delayed: Option<Delayed>,
    /// This field and the next two hold what is left of the budgets in [`Rollouts`].
    alarm_changes: u8,
    power_cuts: u8,
    delays: u8,
    /// How often a bad setup was tried in a turn.
    bad_trials: u8,
    /// A member outside a quorum has tried the setup as a cure, which several may do at once.
    has_tried_cure: bool,
    broken: Option<Broken>,
}

#[derive(Clone, PartialEq)]
pub enum Action {
    Plan(usize, Said, Option<Box<Step>>),
    TakeEffect(usize),
    DieLate(usize),
    PowerCut(usize),
    PowerOn(usize),
    ChangeAlarm,
    Delay { reader: usize, sender: usize },
    EndDelay,
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Action::Plan(node, said, Some(step)) => {
                write!(f, "{node} decides to {step}, and says {said:?}")
            }
            Action::Plan(node, said, None) => write!(f, "{node} says {said:?}"),
            Action::TakeEffect(node) => write!(f, "the step of {node} takes effect"),
            Action::DieLate(node) => write!(f, "etcd on {node} dies"),
            Action::PowerCut(node) => write!(f, "{node} loses power"),
            Action::PowerOn(node) => write!(f, "{node} boots"),
            Action::ChangeAlarm => f.write_str("the alarm is raised or cleared"),
            Action::Delay { reader, sender } => {
                write!(f, "{reader} hears nothing newer from {sender}")
            }
            Action::EndDelay => f.write_str("the delay ends"),
        }
    }
}

impl Said {
    fn claims_turn(&self) -> bool {
        self.wants_turn && !self.only_holds
    }
}

/// What an agent says after planning, and the step that it decides on.
#[derive(PartialEq)]
struct Outcome {
    said: Said,
    step: Option<Step>,
}

/// What `node` sees of a world, at the moment that it asks.
fn observe(
    world: &World,
    node: usize,
    now: Moment,
    report_of: impl Fn(usize) -> Option<Probe<Report>>,
) -> Observation {
    let peer = |other: usize| {
        let mut peer = world.unasked_peer(node, other);
        if other != node {
            peer.agent = report_of(other);
        }
        world.probe_etcd(node, other, now, &mut peer);
        peer
    };
    world.hosts[node].observation(now, seconds(0), POLICY, (0..VOTERS).map(peer).collect())
}

/// What the agent of an idle voter remembers and reports, and how it is brought to claim the turn.
struct Template {
    planner: Planner,
    report: Report,
    stored: Stored,
    /// An observation in which the voter must restart under an alarm, and so claims the turn.
    reason_to_claim: Observation,
}

thread_local! {
    static TEMPLATES: [Template; VOTERS] = templates();
}

fn templates() -> [Template; VOTERS] {
    let mut world = World::formed(VOTERS as u8, VOTERS);
    let mut planners: [Planner; VOTERS] = Default::default();
    let reports: [Report; VOTERS] = std::array::from_fn(|node| {
        let host = &world.hosts[node];
        let seen = host.observation(seconds(0), seconds(0), POLICY, Vec::new());
        planners[node].next(&host.stored, &seen).report
    });
    world.clusters[0].roster.no_space = true;
    std::array::from_fn(|node| {
        let mut seen = observe(&world, node, seconds(ACTED), |other| {
            answer(seconds(ACTED), Some(reports[other].clone()))
        });
        seen.local.identity = Token(1);
        Template {
            planner: planners[node].clone(),
            report: reports[node].clone(),
            stored: world.hosts[node].stored.clone(),
            reason_to_claim: seen,
        }
    })
}

impl State {
    fn roster(&self) -> &Roster {
        &self.world.clusters[0].roster
    }

    fn heard(&self, reader: usize, sender: usize, now: Moment) -> Option<Probe<Report>> {
        let (asked, said) = match &self.delayed {
            Some(delayed) if delayed.reader == reader && delayed.sender == sender => {
                let asked = if delayed.is_from_before_acting {
                    ACTED - 1
                } else {
                    ACTED
                };
                (seconds(asked), &delayed.said)
            }
            _ => {
                let agent = &self.agents[sender];
                if agent.is_off {
                    return answer(now, None);
                }
                (now, &agent.said)
            }
        };
        let report = Report {
            serving: self.world.serves(sender),
            etcd_answers: self.world.hosts[sender].running_as().is_some(),
            wants_turn: said.wants_turn,
            only_holds: said.only_holds,
            trial: said.trial,
            marks: said.marks.clone(),
            ..TEMPLATES.with(|templates| templates[sender].report.clone())
        };
        answer(asked, Some(report))
    }

    /// Rebuilds what an agent's planner remembers, by showing it what once led to that.
    fn remembering(&self, node: usize) -> Planner {
        let host = &self.world.hosts[node];
        let agent = &self.agents[node];
        TEMPLATES.with(|templates| {
            let template = &templates[node];
            let mut planner = template.planner.clone();
            let claims = agent.said.claims_turn();
            if !claims && !agent.has_key && agent.said.marks == host.stored.rollout.marks {
                return planner;
            }
            let mut stored = template.stored.clone();
            stored.rollout.marks.clone_from(&agent.said.marks);
            let mut seen = template.reason_to_claim.clone();
            seen.local.identity = Token(claims.into());
            assert_eq!(planner.next(&stored, &seen).report.claims_turn(), claims);
            if agent.has_key {
                let change = Change::Restart {
                    member: MemberId(0),
                    urgent: false,
                };
                let claim = Claim {
                    holder: host.stored.node,
                    address: host.address(),
                    change,
                };
                planner.record(&Call::TakeIntent(claim), &Ok(Reply::Done), seconds(ACTED));
            }
            planner
        })
    }

    /// Plans once, and again after a write of a soak. Such a write changes nothing that another agent sees, so it gets no state of its own.
    fn plan(&self, node: usize, planner: &mut Planner, now: Moment) -> Outcome {
        let seen = observe(&self.world, node, now, |other| self.heard(node, other, now));
        let stored = &self.world.hosts[node].stored;
        let mut plan = planner.next(stored, &seen);
        if let Some(Step::Call { call, .. }) = &plan.step
            && *call == Call::TryWrite
        {
            let result = self.world.clone().call_blind_etcd(Some(node), call);
            planner.record(call, &result, now);
            plan = planner.next(stored, &seen);
        }
        let said = Said {
            wants_turn: plan.report.wants_turn,
            only_holds: plan.report.only_holds,
            trial: plan.report.trial,
            marks: plan.report.marks,
        };
        Outcome {
            said,
            step: plan.step,
        }
    }

    /// What an agent does or says next, if anything.
    pub(super) fn next_plan(&self, node: usize) -> Option<Action> {
        let mut planner = self.remembering(node);
        let idle = Outcome {
            said: self.agents[node].said.clone(),
            step: None,
        };
        let mut outcome = self.plan(node, &mut planner, seconds(NOW));
        let waits_for_time =
            self.world.hosts[node].on_trial().is_some() || !self.world.serves(node);
        if outcome == idle && waits_for_time && self.may_stand_for_long(node) {
            outcome = self.plan(node, &mut planner, seconds(LATER));
        }
        if outcome == idle {
            return None;
        }
        Some(Action::Plan(node, outcome.said, outcome.step.map(Box::new)))
    }

    fn may_stand_for_long(&self, node: usize) -> bool {
        let is_delayed = self
            .delayed
            .as_ref()
            .is_some_and(|delayed| delayed.reader == node);
        !is_delayed
            && !self.dies_late(node)
            && self.agents.iter().all(|agent| agent.pending.is_none())
    }

    fn dies_late(&self, node: usize) -> bool {
        self.world.hosts[node]
            .etcd
            .as_ref()
            .is_some_and(|launch| Nature::of(&launch.setup) == Nature::DiesLate)
    }

    fn note_acting(&mut self, node: usize) {
        if let Some(delayed) = &mut self.delayed
            && delayed.reader == node
        {
            delayed.is_from_before_acting = true;
        }
    }

    fn note_failure(&mut self) {
        for agent in &mut self.agents {
            if let Some(pending) = &mut agent.pending {
                pending.has_failure_since = true;
            }
        }
    }

    fn decide(&mut self, node: usize, said: Said, step: Option<Step>) -> Result<(), Broken> {
        if said.claims_turn() && !self.agents[node].said.claims_turn() {
            self.note_acting(node);
        }
        self.agents[node].said = said;
        let Some(step) = step else { return Ok(()) };
        match &step {
            Step::StopVoter(_) | Step::Call { .. } => {
                self.agents[node].pending = Some(Pending {
                    step,
                    has_failure_since: false,
                });
                return Ok(());
            }
            Step::StopEtcd | Step::StopForCure(_) if self.world.serves(node) => {
                return Err("a working voter was stopped out of turn");
            }
            Step::StartEtcd { launch, .. } if Nature::of(&launch.setup) != Nature::Sound => {
                match launch.trial {
                    Some(Trial::InHealth) => self.bad_trials += 1,
                    Some(_) => self.has_tried_cure = true,
                    None => return Err("a setup that has not served was started with no trial"),
                }
            }
            Step::StopForCure(_) => self.has_tried_cure = true,
            _ => {}
        }
        self.world.act(node, &step)
    }

    fn take_effect(&mut self, node: usize) -> Result<(), Broken> {
        let Pending {
            step,
            has_failure_since,
        } = self.agents[node].pending.take().unwrap();
        let Step::Call { via, call } = &step else {
            if let Step::StopVoter(checked) = &step
                && self.world.costs_quorum(checked.change())
                && !has_failure_since
            {
                return Err("a stop cost quorum");
            }
            return self.world.act(node, &step);
        };
        // In this model only its holder ends a turn, so every intent can have the same revision.
        self.world.clusters[0].next_revision = 1;
        let callee = self.world.callee(node, *via);
        let result = self.world.call_blind_etcd(callee, call);
        self.world.clusters[0].next_revision = 1;
        match call {
            Call::TakeIntent(_) => self.agents[node].has_key = result.is_ok(),
            Call::DropIntent { .. } => self.agents[node].has_key = false,
            _ => {}
        }
        self.note_acting(node);
        self.world.elect()
    }

    pub(super) fn apply(&mut self, action: Action) -> Result<(), Broken> {
        match action {
            Action::Plan(node, said, step) => {
                return self.decide(node, said, step.map(|step| *step));
            }
            Action::TakeEffect(node) => return self.take_effect(node),
            Action::DieLate(node) => {
                self.world.hosts[node].exit();
                // Only after an outage can two voters be on trial, and either's end may then follow the other's check.
                if self.has_tried_cure {
                    self.note_failure();
                }
            }
            Action::PowerCut(node) => {
                self.power_cuts -= 1;
                self.world.hosts[node].lose_power();
                self.agents[node] = Agent {
                    is_off: true,
                    ..Agent::default()
                };
                self.delayed.take_if(|delayed| delayed.reader == node);
                self.note_failure();
            }
            Action::PowerOn(node) => {
                self.agents[node].is_off = false;
                self.agents[node]
                    .said
                    .marks
                    .clone_from(&self.world.hosts[node].stored.rollout.marks);
            }
            Action::ChangeAlarm => {
                self.alarm_changes -= 1;
                self.world.clusters[0].roster.no_space ^= true;
            }
            Action::Delay { reader, sender } => {
                self.delays -= 1;
                let said = self.agents[sender].said.clone();
                self.delayed = Some(Delayed {
                    reader,
                    sender,
                    said,
                    is_from_before_acting: false,
                });
            }
            Action::EndDelay => self.delayed = None,
        }
        self.world.elect()
    }

    /// The voters that are on trial, or have stopped for one.
    fn trials(&self) -> usize {
        let has_permit = |stop: &Option<Stop>| matches!(stop, Some(Stop::Planned(Some(_))));
        self.world
            .hosts
            .iter()
            .filter(|host| host.on_trial().is_some() || has_permit(&host.last_stop))
            .count()
    }

    fn pending_stops(&self) -> usize {
        let pending = self
            .agents
            .iter()
            .filter_map(|agent| agent.pending.as_ref());
        pending
            .filter(|pending| matches!(pending.step, Step::StopVoter(_)))
            .count()
    }
}

impl Rollouts {
    /// What must hold in every state.
    pub(super) fn promises() -> Vec<Property<Self>> {
        vec![
            Property::always(
                "no step costs quorum, or skips a turn or a trial",
                |_, state: &State| state.broken.is_none(),
            ),
            Property::always("one stop at a time", |_, state: &State| {
                state.pending_stops() <= 1
            }),
            Property::always(
                "only a power cut takes the cluster below quorum",
                |model: &Rollouts, state: &State| {
                    state.power_cuts < model.power_cuts
                        || state.world.has_quorum(state.roster().cluster)
                },
            ),
            Property::always("one trial at a time", |_, state: &State| {
                state.has_tried_cure || state.trials() <= 1
            }),
            Property::always(
                "a bad setup is tried once, unless a power cut hides it",
                |model: &Rollouts, state: &State| {
                    state.bad_trials <= 1 + model.power_cuts - state.power_cuts
                },
            ),
            Property::always("a bad setup is never kept", |_, state: &State| {
                let mut kept = state
                    .world
                    .hosts
                    .iter()
                    .filter_map(|host| host.stored.rollout.kept.as_ref());
                kept.all(|setup| Nature::of(setup) == Nature::Sound)
            }),
            Property::always(
                "a sound setup is never marked",
                |model: &Rollouts, state: &State| {
                    model.is_bad() || state.agents.iter().all(|agent| agent.said.marks.is_empty())
                },
            ),
        ]
    }

    /// What must hold in some state, to show that the bounds leave room for the cases of interest.
    pub(super) fn witnesses(&self) -> Vec<Property<Self>> {
        let mut properties = vec![Property::sometimes(
            "the rollout comes to its end",
            |model: &Rollouts, state: &State| model.is_over(state),
        )];
        if self.has_alarm() {
            properties.push(Property::sometimes(
                "two agents claim the turn at once",
                |_, state: &State| {
                    state
                        .agents
                        .iter()
                        .filter(|agent| agent.said.claims_turn())
                        .count()
                        > 1
                },
            ));
        }
        if self.alarm_changes > 0 {
            properties.push(Property::sometimes(
                "one agent has the key while another claims",
                |_, state: &State| {
                    let claims = |agent: &Agent| agent.said.claims_turn() && !agent.has_key;
                    state.agents.iter().any(|agent| agent.has_key)
                        && state.agents.iter().any(claims)
                },
            ));
        }
        if self.is_bad() && self.power_cuts > 0 {
            properties.push(Property::sometimes(
                "a power cut hides a trial",
                |_, state: &State| state.bad_trials > 1,
            ));
        }
        if self.setup == Some(Nature::Hangs) && self.power_cuts > 0 {
            properties.push(Property::sometimes(
                "a cure is tried",
                |_, state: &State| state.has_tried_cure,
            ));
        }
        properties
    }

    fn is_bad(&self) -> bool {
        self.setup.is_some_and(|nature| nature != Nature::Sound)
    }

    fn has_alarm(&self) -> bool {
        self.begins_alarmed || self.alarm_changes > 0
    }

    /// A sound change is on every voter. A bad one is marked on all, and runs on none.
    fn is_over(&self, state: &State) -> bool {
        state.world.hosts.iter().all(|host| {
            let Some(launch) = &host.etcd else {
                return false;
            };
            if self.is_bad() {
                return launch.setup == setups::first() && !host.stored.rollout.marks.is_empty();
            }
            launch.identity == host.identity
                && host.stored.rollout.kept.as_ref() == Some(&host.wanted)
        })
    }
}

impl Model for Rollouts {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let mut world = World::formed(VOTERS as u8, VOTERS);
        world.clusters[0].roster.no_space = self.begins_alarmed;
        for host in &mut world.hosts {
            match self.setup {
                Some(nature) => host.wanted = nature.given_to(&host.wanted, 1),
                None => host.identity = Token(1),
            }
        }
        vec![State {
            world,
            agents: Default::default(),
            delayed: None,
            alarm_changes: self.alarm_changes,
            power_cuts: self.power_cuts,
            delays: self.delays,
            bad_trials: 0,
            has_tried_cure: false,
            broken: None,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        for (node, agent) in state.agents.iter().enumerate() {
            if agent.is_off {
                actions.push(Action::PowerOn(node));
                continue;
            }
            match agent.pending {
                Some(_) => actions.push(Action::TakeEffect(node)),
                None => actions.extend(state.next_plan(node)),
            }
            if state.dies_late(node) {
                actions.push(Action::DieLate(node));
            }
            if state.power_cuts > 0 {
                actions.push(Action::PowerCut(node));
            }
            if state.delays > 0 && state.delayed.is_none() {
                let senders =
                    (0..VOTERS).filter(|sender| *sender != node && !state.agents[*sender].is_off);
                actions.extend(senders.map(|sender| Action::Delay {
                    reader: node,
                    sender,
                }));
            }
        }
        if state.delayed.is_some() {
            actions.push(Action::EndDelay);
        }
        if state.alarm_changes > 0 {
            actions.push(Action::ChangeAlarm);
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        next.broken = next.apply(action).err();
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = Rollouts::promises();
        properties.extend(self.witnesses());
        properties
    }
}
