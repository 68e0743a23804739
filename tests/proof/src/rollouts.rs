//! Every interleaving of a rollout to three voters, within bounds: trials, and turns while an alarm
//! comes and goes.
//!
//! An agent's report is part of the state, so others act on what it last said, and a delay keeps an
//! older one in one agent's hands. Deciding on a stop or a call and its taking effect are separate,
//! with anything in between. An agent with nothing to do may find that things have stood as they
//! are for longer than a soak, or than its patience.

mod planning;
mod properties;
mod transitions;

use std::fmt;

use stateright::{Model, Property};

use crate::{
    model::{Marks, Token},
    plan::Step,
    setups::Nature,
    world::{Broken, World},
};

const VOTERS: usize = 3;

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

/// The part of a report that does not follow from the world. It is also what the planner has to
/// remember.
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

impl State {
    fn dies_late(&self, node: usize) -> bool {
        self.world.hosts[node]
            .etcd
            .as_ref()
            .is_some_and(|launch| Nature::of(&launch.setup) == Nature::DiesLate)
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
