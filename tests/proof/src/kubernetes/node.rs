//! One node's agent and programs, and what can be wrong with a setup.

use std::{collections::BTreeMap, time::Duration};

use super::SOAK;
use crate::{
    model::{
        Moment, NodeId, Token,
        kubernetes::{
            Exit, Launch, Observation, Observed, Part, Process, Program, Read, Setup, Stored,
        },
    },
    plan::kubernetes::{Planner, Standing, Step},
};

const START_TIME: Duration = Duration::from_secs(5);
const BACK_OFF: Duration = Duration::from_secs(3);

/// A recipe's flaw is in its token, so that every node meets the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Exits = 1,
    /// It is ready for half of the soak.
    ExitsLate,
    NeverReady,
}

impl Flaw {
    pub const ALL: [Flaw; 3] = [Flaw::Exits, Flaw::ExitsLate, Flaw::NeverReady];

    pub fn of(part: Part) -> Option<Flaw> {
        let mut all = Flaw::ALL.into_iter();
        all.find(|flaw| *flaw as u64 == part.recipe.0 >> 32)
    }
}

/// A sound setup, which differs from any other in every program's recipe.
pub fn setup(number: u32) -> Setup {
    let part = Part {
        binary: Token(1),
        recipe: Token(number.into()),
    };
    Setup {
        parts: Program::ALL.map(|program| (program, part)).into(),
        ..Setup::default()
    }
}

pub fn with_flaw(mut setup: Setup, program: Program, flaw: Flaw) -> Setup {
    setup.parts.get_mut(&program).unwrap().recipe.0 |= (flaw as u64) << 32;
    setup
}

#[derive(Clone, Copy)]
struct Running {
    launch: Launch,
    since: Moment,
    /// When it stopped answering.
    frozen: Option<Moment>,
}

#[derive(Default)]
struct Agent {
    planner: Planner,
    needs_board: bool,
    exits: BTreeMap<Program, (Exit, Moment)>,
}

pub struct Node {
    id: NodeId,
    pub wanted: Setup,
    pub refusal: Option<String>,
    pub lost_binaries: Vec<Token>,
    pub surroundings: Token,
    pub is_member: bool,
    pub asks_again: bool,
    pub stored: Stored,
    pub standing: Standing,
    /// How often each program has been started.
    pub starts: BTreeMap<Program, usize>,
    agent: Option<Agent>,
    running: BTreeMap<Program, Running>,
    etcd_serves: bool,
}

impl Node {
    pub(super) fn new(number: u64, wanted: &Setup) -> Node {
        Node {
            id: NodeId(number),
            wanted: wanted.clone(),
            refusal: None,
            lost_binaries: Vec::new(),
            surroundings: Token(0),
            is_member: true,
            asks_again: false,
            stored: Stored::default(),
            standing: Standing::default(),
            starts: BTreeMap::new(),
            agent: Some(Agent::default()),
            running: BTreeMap::new(),
            etcd_serves: true,
        }
    }

    pub fn kill_agent(&mut self) {
        self.agent = None;
    }

    pub fn lose_power(&mut self) {
        self.kill_agent();
        self.running.clear();
    }

    pub fn start_agent(&mut self) {
        self.agent.get_or_insert_default();
    }

    pub fn freeze(&mut self, program: Program, now: Moment) {
        if let Some(running) = self.running.get_mut(&program) {
            running.frozen.get_or_insert(now);
        }
    }

    pub fn crash(&mut self, program: Program, now: Moment) {
        if let Some(running) = self.running.remove(&program)
            && let Some(agent) = &mut self.agent
        {
            let exit = Exit {
                part: running.launch.part,
                started: running.since,
                reason: "it broke".to_owned(),
            };
            agent.exits.insert(program, (exit, now + BACK_OFF));
        }
    }

    pub fn runs_nothing(&self) -> bool {
        self.running.is_empty()
    }

    pub fn is_ready(&self, program: Program, now: Moment) -> bool {
        self.running.get(&program).is_some_and(|running| {
            let can_be = !matches!(
                Flaw::of(running.launch.part),
                Some(Flaw::Exits | Flaw::NeverReady)
            );
            let has_started = now.since(running.since) >= START_TIME;
            can_be && has_started && running.frozen.is_none() && self.etcd_serves
        })
    }

    pub fn serves(&self, setup: &Setup, now: Moment) -> bool {
        let runs_as_asked = |(program, part): (&Program, &Part)| {
            let launch = Launch {
                part: *part,
                surroundings: self.surroundings,
            };
            self.is_ready(*program, now) && self.running[program].launch == launch
        };
        self.running.len() == setup.parts.len() && setup.parts.iter().all(runs_as_asked)
    }

    /// A program that is starting gives up without etcd, as the real ones do.
    pub(super) fn run_programs(&mut self, now: Moment, etcd_serves: bool) {
        self.etcd_serves = etcd_serves;
        for (program, running) in self.running.clone() {
            let age = now.since(running.since);
            let ends = match Flaw::of(running.launch.part) {
                Some(Flaw::Exits) => true,
                Some(Flaw::ExitsLate) => age >= START_TIME + SOAK / 2,
                Some(Flaw::NeverReady) | None => false,
            };
            if ends || (age < START_TIME && !etcd_serves) {
                self.crash(program, now);
            }
        }
    }

    pub(super) fn start(&mut self, program: Program, launch: Launch, now: Moment) {
        let running = Running {
            launch,
            since: now,
            frozen: None,
        };
        assert!(self.running.insert(program, running).is_none());
        self.agent.as_mut().unwrap().exits.remove(&program);
        *self.starts.entry(program).or_default() += 1;
    }

    pub(super) fn stop(&mut self, program: Program) {
        self.running.remove(&program).unwrap();
    }

    pub(super) fn plan(
        &mut self,
        now: Moment,
        etcd_serves: bool,
        read: Option<Read>,
    ) -> Option<Step> {
        let mut agent = self.agent.take()?;
        let observed = |program| Observed {
            process: self.process(&agent, program, now),
            surroundings: self.surroundings,
        };
        let programs = Program::ALL.map(|program| (program, observed(program)));
        let seen = Observation {
            now,
            node: self.id,
            name: format!("n{}", self.id.0),
            soak: SOAK,
            is_member: self.is_member,
            etcd_serves: etcd_serves && self.is_member,
            wanted: self.wanted.clone(),
            refusal: self.refusal.clone(),
            lost_binaries: self.lost_binaries.clone(),
            programs: programs.into(),
            read: if agent.needs_board { read } else { None },
            asks_again: std::mem::take(&mut self.asks_again),
        };
        let plan = agent.planner.next(&self.stored, &seen);
        agent.needs_board = plan.needs_board;
        self.standing = plan.standing;
        self.agent = Some(agent);
        plan.step
    }

    fn process(&self, agent: &Agent, program: Program, now: Moment) -> Process {
        let Some(running) = self.running.get(&program) else {
            let (exit, retry_at) = agent.exits.get(&program).cloned().unzip();
            let retry_at = retry_at.unwrap_or_default();
            return Process::Stopped { retry_at, exit };
        };
        Process::Running {
            launch: running.launch,
            problem: (!self.is_ready(program, now)).then(|| "it says so".to_owned()),
            heard: running.frozen.unwrap_or(now),
        }
    }
}
