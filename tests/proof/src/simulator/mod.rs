//! Whole lives of clusters of up to seven hosts, from a seed: faults, then a mended network, then
//! convergence.

mod ailments;
mod clients;
mod faults;
mod neighbours;
mod operator;
mod recovery;
mod steps;
mod suspensions;
mod trials;
mod upgrades;
mod verdict;

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
pub use trials::Event;
pub use verdict::Ending;

use crate::{
    model::*,
    plan::{Call, Planner},
    setups::Nature,
    world::{Broken, Flaw, Host, World},
};

/// Each schedule draws one of these. A shape is listed several times to make it likelier.
const SHAPES: [Shape; 11] = [
    Shape { hosts: 1, size: 1 },
    Shape { hosts: 2, size: 1 },
    Shape { hosts: 3, size: 3 },
    Shape { hosts: 3, size: 3 },
    Shape { hosts: 3, size: 3 },
    Shape { hosts: 4, size: 3 },
    Shape { hosts: 4, size: 3 },
    Shape { hosts: 4, size: 3 },
    Shape { hosts: 5, size: 3 },
    Shape { hosts: 5, size: 5 },
    Shape { hosts: 7, size: 5 },
];

const TIME_TO_CONVERGE: Duration = Duration::from_secs(800);
const TIME_TO_FILL_A_SEAT: Duration = Duration::from_secs(200);

/// Short enough for an etcd that dies late to do so within its soak.
const LONGEST_LATE_LIFE: Duration = Duration::from_secs(4);
/// As in the agent, the pause after an exit doubles between these, until an etcd has run for long.
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10);
const LONG_RUN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Shape {
    hosts: u8,
    /// The number of voters that the config asks for.
    size: usize,
}

/// The course of a schedule's faulty part.
struct Pace {
    /// Rounds before the first fault.
    calm_rounds: u32,
    rounds: u32,
    rounds_per_fault: u8,
}

#[derive(Default)]
struct Agent {
    planner: Planner,
    booted: Duration,
    etcd_since: Moment,
    /// One for each host, this one's own etcd included.
    peers: Vec<Peer>,
    report: Option<Report>,
    is_settled: bool,
    code: Option<Code>,
    warns_of_split: bool,
    request: Option<Request>,
    /// etcd has acknowledged the removal that the request asks for.
    has_removed: bool,
    staging: Staging,
    /// What the staged cluster will be, while it is being built.
    blueprint: Option<recovery::Blueprint>,
    defragmenting: bool,
    /// A frozen agent answers nobody, and goes on later with what it knew before.
    frozen_until: Duration,
    /// When the agent will next start an etcd that keeps exiting.
    retry_at: Option<Moment>,
    /// The length of the latest pause before such a start.
    back_off: Duration,
    asks_again: bool,
    offer: Option<operator::Offer>,
    /// When it last began to claim a turn in its report.
    claimed: Duration,
}

impl Agent {
    /// When an etcd that has exited may start again. The first call after an exit sets the pause.
    fn retry_at(&mut self, now: Moment) -> Moment {
        if let Some(retry_at) = self.retry_at {
            return retry_at;
        }
        if now.since(self.etcd_since) >= LONG_RUN {
            self.back_off = Duration::ZERO;
        }
        self.back_off = (self.back_off * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
        let retry_at = now + self.back_off;
        self.retry_at = Some(retry_at);
        retry_at
    }

    fn claims_turn(&self) -> bool {
        self.report.as_ref().is_some_and(Report::claims_turn)
    }

    /// Whether the agent's last report marks a setup as failed.
    fn has_marked(&self, setup: &Setup) -> bool {
        self.report
            .as_ref()
            .is_some_and(|report| report.marks.failure_of(setup).is_some())
    }

    /// The recovery that an operator has asked this agent for.
    fn recovery(&self) -> Option<Recovery> {
        match self.request?.operation {
            Operation::Recover(recovery) => Some(recovery),
            _ => None,
        }
    }

    fn is_forced_to_recover(&self) -> bool {
        self.recovery().is_some_and(|recovery| recovery.is_forced)
    }

    fn recovers_from_snapshot(&self) -> bool {
        self.recovery()
            .is_some_and(|recovery| recovery.from_snapshot)
    }
}

/// A call that lands after its agent has stopped waiting for it.
struct LateCall {
    at: Duration,
    callee: Option<usize>,
    call: Call,
    /// When the turn began under which the call was decided.
    checked: Duration,
}

/// Whether a run prints every fault and every step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trace {
    Off,
    On,
}

pub struct Simulation {
    random: Rng,
    is_traced: bool,
    now: Duration,
    is_faulty: bool,
    size: usize,
    world: World,
    agents: Vec<Option<Agent>>,
    late: Vec<LateCall>,
    history: verdict::History,
    operator: operator::Operator,
    trials: trials::Trials,
    clients: clients::Clients,
    suspensions: suspensions::Suspensions,
    /// When each host that its agent has rebooted is up again.
    back_at: [Option<Duration>; 8],
    mistakes: [Option<neighbours::Mistake>; 8],
    events: BTreeSet<Event>,
}

impl Simulation {
    /// Runs the schedule of a seed. Returns how it ended, and what it has exercised.
    pub fn run(seed: u64, trace: Trace) -> Result<(Ending, BTreeSet<Event>), Broken> {
        let mut simulation = Simulation::new(seed, trace);
        simulation.suffer()?;
        let ending = simulation.converge()?;
        simulation.note_ending();
        Ok((ending, simulation.events))
    }

    fn new(seed: u64, trace: Trace) -> Simulation {
        let mut random = Rng::with_seed(seed);
        let Shape { hosts: count, size } = random.choice(SHAPES).unwrap();
        let operator = operator::Operator::new(&mut random);
        let new_host = |number| Host {
            wanted: operator.first_setup(),
            ..Host::new(number, NodeId(random.u64(..1 << 40)))
        };
        let world = World::new((1..=count).map(new_host).collect());
        let mut simulation = Simulation {
            random,
            is_traced: trace == Trace::On,
            now: Duration::ZERO,
            is_faulty: true,
            size,
            world,
            agents: (0..count).map(|_| None).collect(),
            late: Vec::new(),
            history: verdict::History::default(),
            operator,
            trials: trials::Trials::default(),
            clients: clients::Clients::default(),
            suspensions: suspensions::Suspensions::default(),
            back_at: [None; 8],
            mistakes: [None; 8],
            events: BTreeSet::new(),
        };
        simulation.trace(format_args!(
            "{count} hosts, size {size}, {:?}",
            simulation.operator
        ));
        for host in 0..usize::from(count) {
            simulation.boot(host);
        }
        simulation
    }

    /// Some schedules strike during founding, and some once there is a cluster. A busy operator
    /// gets more time and fewer faults, since a rollout is slow and gets nowhere among too many.
    fn draw_pace(&mut self) -> Pace {
        if self.operator.is_idle() {
            Pace {
                calm_rounds: self.random.choice([0, 0, 12]).unwrap(),
                rounds: self.random.u32(10..40),
                rounds_per_fault: 4,
            }
        } else {
            Pace {
                calm_rounds: self.random.choice([0, 14, 14, 14]).unwrap(),
                rounds: self.random.u32(15..60),
                rounds_per_fault: self.random.choice([4, 10, 40]).unwrap(),
            }
        }
    }

    /// Draws once, and is true in one case of `cases`.
    fn one_in(&mut self, cases: u8) -> bool {
        self.random.u8(..cases) == 0
    }

    fn suffer(&mut self) -> Result<(), Broken> {
        let pace = self.draw_pace();
        for _ in 0..pace.calm_rounds {
            self.round()?;
        }
        for _ in 0..pace.rounds {
            if self.one_in(pace.rounds_per_fault) {
                self.inflict()?;
            }
            if self.one_in(7) {
                self.meddle()?;
            }
            self.drive_rollback();
            self.round()?;
        }
        Ok(())
    }

    fn converge(&mut self) -> Result<Ending, Broken> {
        self.mend()?;
        let mended = self.now;
        let mut deadline = mended + TIME_TO_CONVERGE;
        while self.now < deadline {
            // A reboot keeps a seat for longer than that, even if the machine comes back wiped.
            deadline = deadline.max(self.end_of_kept_seats() + TIME_TO_FILL_A_SEAT);
            self.tidy_up(self.now - mended)?;
            self.repair_machines(self.now - mended)?;
            self.end_alarm_by_hand(self.now - mended);
            self.end_rollback(self.now - mended);
            self.reset_ruined_successor(self.now - mended)?;
            self.round()?;
            match self.ending() {
                Some(Ending::QuorumLost) => self.repair(),
                Some(ending) => return Ok(ending),
                None => {}
            }
        }
        self.trace_world();
        Err("a mended network converges")
    }

    fn trace_world(&self) {
        for (index, host) in self.world.hosts.iter().enumerate() {
            let running = host
                .etcd
                .as_ref()
                .map(|launch| (&launch.setup, launch.trial));
            let kept = &host.stored.rollout.kept;
            self.trace(format_args!(
                "  {index} wants {:?}, runs {running:?} and keeps {kept:?}",
                host.wanted
            ));
        }
        self.trace(format_args!("{:#?}", self.world));
    }

    fn trace(&self, line: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:7.3} {line}", self.now.as_secs_f64());
        }
    }

    fn boot(&mut self, host: usize) {
        let peers = (0..self.agents.len())
            .map(|other| self.world.unasked_peer(host, other))
            .collect();
        self.agents[host] = Some(Agent {
            booted: self.now,
            frozen_until: self.now,
            peers,
            ..Agent::default()
        });
        if self.world.hosts[host].flaw() == Some(Flaw::DoesNotBoot) {
            self.agents[host] = None;
        }
        self.world.hosts[host].last_stop = None;
        self.back_at[host] = None;
    }

    fn round(&mut self) -> Result<(), Broken> {
        let millis = if self.is_faulty {
            self.random.u64(100..1500)
        } else {
            1500
        };
        self.now += Duration::from_millis(millis);
        // Each step of an agent moves the clock on, but what is due in a round is fixed at its
        // start.
        let began = self.now;
        self.land_late_calls()?;
        let mut order: Vec<usize> = (0..self.agents.len()).collect();
        self.random.shuffle(&mut order);
        self.replicate();
        self.write()?;
        for host in order {
            if self.back_at[host].is_some_and(|back_at| back_at <= began) {
                self.boot(host);
            }
            self.run_watchdog(host)?;
            self.run_out_of_life(host)?;
            self.crash_again(host)?;
            self.work_on_defragmentation(host)?;
            self.exit_if_removed(host);
            if let Some(agent) = self.agents[host].take_if(|agent| agent.frozen_until <= began) {
                self.run_agent(host, agent)?;
                self.interrupt_recovery(host)?;
                self.replace_if_released(host)?;
            }
        }
        self.note_health();
        self.judge_rolled_back_clusters()
    }

    fn work_on_defragmentation(&mut self, host: usize) -> Result<(), Broken> {
        if self.world.hosts[host].is_defragmenting() && self.one_in(6) {
            self.world.hosts[host].finish_defragmentation();
            self.world.elect()?;
        }
        Ok(())
    }

    /// A removed member's etcd exits once it hears of its removal.
    fn exit_if_removed(&mut self, host: usize) {
        let Some((cluster, _)) = self.world.hosts[host].running_as() else {
            return;
        };
        let can_hear = self.world.has_quorum(cluster) && self.world.entry(host).is_none();
        if can_hear && self.random.bool() {
            self.world.hosts[host].etcd = None;
            self.world.hosts[host].last_stop = Some(Stop::Removed);
        }
    }

    /// An etcd that dies late does so at some round of its first seconds.
    fn run_out_of_life(&mut self, host: usize) -> Result<(), Broken> {
        let launch = self.world.hosts[host].etcd.as_ref();
        if launch.is_none_or(|launch| Nature::of_binary(&launch.setup) != Nature::DiesLate) {
            return Ok(());
        }
        if self.now - self.trials.started[host] < LONGEST_LATE_LIFE && !self.one_in(4) {
            return Ok(());
        }
        self.trace(format_args!("  etcd on {host} dies"));
        let guarded = self.guarded_cluster(host);
        self.world.hosts[host].exit();
        self.world.elect()?;
        self.note_health();
        self.judge_late_death(host, guarded)
    }
}
