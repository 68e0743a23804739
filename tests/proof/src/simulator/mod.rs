//! Whole lives of clusters of up to seven hosts, from a seed: faults, then a mended network, then convergence.

mod clients;
mod faults;
mod operator;
mod recovery;
mod trials;
mod verdict;

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
pub use trials::Event;
pub use verdict::Ending;

use crate::{
    model::*,
    plan::{Answer, Call, CallError, Plan, Planner, Step, Termination},
    setups::Nature,
    world::{Broken, Fragmentation, Host, SOAK, UPKEEP, World, answer},
};

const REPLACE_AFTER: Duration = Duration::from_secs(6);
const TIME_TO_CONVERGE: Duration = Duration::from_secs(800);

/// Short enough for an etcd that dies late to do so within its soak.
const LONGEST_LATE_LIFE: Duration = Duration::from_secs(4);
/// As in the agent, the pause after an exit doubles between these, until an etcd has run for long.
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10);
const LONG_RUN: Duration = Duration::from_secs(30);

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
    blueprint: Option<(Vec<Url>, Vec<ClusterId>)>,
    defragmenting: bool,
    /// A frozen agent answers nobody, and goes on later with what it knew before.
    frozen_until: Duration,
    /// When it will start an etcd again that keeps exiting, and how long that pause is.
    retry_at: Option<Moment>,
    back_off: Duration,
    asks_again: bool,
    offer: Option<operator::Offer>,
    /// When it last began to claim a turn in its report.
    claimed: Duration,
}

impl Agent {
    /// For an etcd that has exited.
    fn retry_at(&mut self, now: Moment) -> Moment {
        *self.retry_at.get_or_insert_with(|| {
            let earlier = if now.since(self.etcd_since) >= LONG_RUN {
                Duration::ZERO
            } else {
                self.back_off
            };
            self.back_off = (earlier * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF);
            now + self.back_off
        })
    }
}

struct LateCall {
    at: Duration,
    callee: Option<usize>,
    call: Call,
    checked: Duration,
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
    /// When each host that its agent has rebooted is up again.
    back_at: [Option<Duration>; 8],
    events: BTreeSet<Event>,
}

impl Simulation {
    /// Also returns what the schedule has exercised. With `is_traced`, it prints every fault and every step.
    pub fn run(seed: u64, is_traced: bool) -> Result<(Ending, BTreeSet<Event>), Broken> {
        let mut simulation = Simulation::new(seed, is_traced);
        simulation.suffer()?;
        let ending = simulation.converge()?;
        simulation.note_ending();
        Ok((ending, simulation.events))
    }

    fn new(seed: u64, is_traced: bool) -> Simulation {
        let mut random = Rng::with_seed(seed);
        let (count, size) = random
            .choice([
                (1, 1),
                (2, 1),
                (3, 3),
                (3, 3),
                (3, 3),
                (4, 3),
                (4, 3),
                (4, 3),
                (5, 3),
                (5, 5),
                (7, 5),
            ])
            .unwrap();
        let operator = operator::Operator::new(&mut random);
        let new_host = |number| Host {
            wanted: operator.first_setup(),
            ..Host::new(number, NodeId(random.u64(..1 << 40)))
        };
        let world = World::new((1..=count).map(new_host).collect());
        let mut simulation = Simulation {
            random,
            is_traced,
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
            back_at: [None; 8],
            events: BTreeSet::new(),
        };
        simulation.trace(format_args!(
            "{count} hosts, size {size}, {:?}",
            simulation.operator
        ));
        (0..count.into()).for_each(|host| simulation.boot(host));
        simulation
    }

    fn suffer(&mut self) -> Result<(), Broken> {
        // Some schedules strike during founding, and some once there is a cluster. A rollout takes longer than most
        // faults, and gets nowhere among too many.
        let (calm, rounds, rounds_per_fault) = if self.operator.is_idle() {
            (
                self.random.choice([0, 0, 12]),
                self.random.u32(10..40),
                Some(4),
            )
        } else {
            (
                self.random.choice([0, 14, 14, 14]),
                self.random.u32(15..60),
                self.random.choice([4, 10, 40]),
            )
        };
        for _ in 0..calm.unwrap() {
            self.round()?;
        }
        for _ in 0..rounds {
            if self.random.u8(..rounds_per_fault.unwrap()) == 0 {
                self.inflict()?;
            }
            if self.random.u8(..7) == 0 {
                self.meddle()?;
            }
            self.round()?;
        }
        Ok(())
    }

    fn converge(&mut self) -> Result<Ending, Broken> {
        self.mend()?;
        let mended = self.now;
        while self.now < mended + TIME_TO_CONVERGE {
            self.tidy_up(self.now - mended)?;
            self.round()?;
            match self.ending() {
                Some(Ending::QuorumLost) => self.repair(),
                Some(ending) => return Ok(ending),
                None => {}
            }
        }
        for (index, host) in self.world.hosts.iter().enumerate() {
            let (running, kept) = (
                host.etcd
                    .as_ref()
                    .map(|launch| (&launch.setup, launch.trial)),
                &host.stored.rollout.kept,
            );
            self.trace(format_args!(
                "  {index} wants {:?}, runs {running:?} and keeps {kept:?}",
                host.wanted
            ));
        }
        self.trace(format_args!("{:#?}", self.world));
        Err("a mended network converges")
    }

    fn trace(&self, line: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:7.3} {line}", self.now.as_secs_f64());
        }
    }

    fn boot(&mut self, host: usize) {
        let peers = (0..self.agents.len())
            .map(|other| self.unasked(host, other))
            .collect();
        self.agents[host] = Some(Agent {
            booted: self.now,
            frozen_until: self.now,
            peers,
            ..Agent::default()
        });
        self.world.hosts[host].last_stop = None;
        self.back_at[host] = None;
    }

    fn unasked(&self, host: usize, other: usize) -> Peer {
        match host == other {
            true => Peer::unasked([127, 0, 0, 1].into(), Origin::Own),
            false => Peer::unasked(self.world.hosts[other].address(), Origin::Listed),
        }
    }

    fn round(&mut self) -> Result<(), Broken> {
        self.now += Duration::from_millis(if self.is_faulty {
            self.random.u64(100..1500)
        } else {
            1500
        });
        let now = self.now;
        for LateCall {
            callee,
            call,
            checked,
            ..
        } in self
            .late
            .extract_if(.., |it| it.at <= now)
            .collect::<Vec<_>>()
        {
            self.land(callee, &call, checked)?.ok();
        }
        let mut order: Vec<usize> = (0..self.agents.len()).collect();
        self.random.shuffle(&mut order);
        self.replicate();
        self.write()?;
        for host in order {
            if self.back_at[host].is_some_and(|back_at| back_at <= now) {
                self.boot(host);
            }
            self.run_out_of_life(host)?;
            if self.world.hosts[host].is_defragmenting() && self.random.u8(..6) == 0 {
                self.world.hosts[host].database = Fragmentation::Compact;
                self.world.elect()?;
            }
            // A removed member's etcd exits once it hears so.
            let running = self.world.hosts[host].running_as();
            if running.is_some_and(|(id, _)| self.world.has_quorum(id))
                && self.world.entry(host).is_none()
                && self.random.bool()
            {
                self.world.hosts[host].etcd = None;
                self.world.hosts[host].last_stop = Some(Stop::Removed);
            }
            if let Some(mut agent) = self.agents[host].take_if(|agent| agent.frozen_until <= now) {
                self.work_on_staging(host, &mut agent);
                self.probe(host, &mut agent);
                for _ in 0..4 {
                    // An agent can be held up, or die, between any two steps.
                    if !self.step(host, &mut agent)?
                        || ((self.is_faulty || self.world.hosts[host].staged != Data::Empty)
                            && self.random.u8(..4) == 0)
                    {
                        break;
                    }
                }
                self.agents[host] = self.back_at[host].is_none().then_some(agent);
                self.interrupt_recovery(host)?;
                self.replace_if_released(host)?;
            }
        }
        self.note_health();
        Ok(())
    }

    /// An etcd that dies late does so at some round of its first seconds.
    fn run_out_of_life(&mut self, host: usize) -> Result<(), Broken> {
        let launch = self.world.hosts[host].etcd.as_ref();
        if launch.is_none_or(|launch| Nature::of_binary(&launch.setup) != Nature::DiesLate) {
            return Ok(());
        }
        if self.now - self.trials.started[host] < LONGEST_LATE_LIFE && self.random.u8(..4) > 0 {
            return Ok(());
        }
        self.trace(format_args!("  etcd on {host} dies"));
        let guarded = self.guarded_cluster(host);
        self.world.hosts[host].exit();
        self.world.elect()?;
        self.note_health();
        self.judge_late_death(host, guarded)
    }

    fn probe(&mut self, host: usize, agent: &mut Agent) {
        let asked = Moment(self.now - agent.booted);
        for (other, peer) in agent.peers.iter_mut().enumerate() {
            if other != host && peer.address != self.world.hosts[other].address() {
                *peer = self.unasked(host, other);
            }
            let mut is_slow = || self.is_faulty && self.random.u8(..8) == 0;
            if !is_slow() {
                self.world.probe_etcd(host, other, asked, peer);
            }
            if other != host && !is_slow() {
                let answering = self.agents[other]
                    .as_ref()
                    .filter(|it| it.frozen_until <= self.now && self.world.reaches(host, other));
                let report = answering.and_then(|answering| answering.report.clone());
                peer.agent = answer(
                    asked,
                    report.map(|report| self.operator.on_the_wire(report, other, host)),
                );
            }
        }
    }

    fn plan(&mut self, host: usize, agent: &mut Agent, now: Moment) -> Result<Plan, Broken> {
        let policy = Policy {
            size: Some(self.size),
            auto_bootstrap: true,
            replace_after: Some(REPLACE_AFTER),
            has_subnets: true,
            upkeep: UPKEEP,
            soak: SOAK,
        };
        let mut seen = self.world.hosts[host].observation(
            now,
            agent.etcd_since,
            policy,
            std::mem::take(&mut agent.peers),
        );
        seen.request = agent.request;
        seen.asks_again = std::mem::take(&mut agent.asks_again);
        seen.local.staging = agent.staging.clone();
        seen.local.defragmenting = agent.defragmenting;
        seen.local.is_terminating = self.operator.is_terminating[host];
        if let (Process::Stopped { retry_at }, Some(Stop::Exited(_))) =
            (&mut seen.local.process, &seen.local.last_stop)
        {
            *retry_at = agent.retry_at(now);
        }
        agent.defragmenting &= self.world.hosts[host].is_defragmenting();

        let stored = &self.world.hosts[host].stored;
        let plan = agent.planner.next(stored, &seen);
        if seen.local.is_terminating
            && agent.planner.outlook(stored, &seen).termination == Some(Termination::Allowed)
        {
            self.release(host, Event::Terminated)?;
        }
        // Two successors of one cluster know nothing against each other, so there the word is in a warning.
        agent.warns_of_split = self.world.recovered.len() > 1 && {
            let warnings = agent
                .planner
                .outlook(&self.world.hosts[host].stored, &seen)
                .warnings;
            warnings
                .iter()
                .any(|warning| warning.starts_with(&Code::SplitCluster.to_string()))
        };
        if plan.step.is_none() {
            self.review_offer(host, agent, &seen)?;
        }
        agent.peers = seen.peers;
        Ok(plan)
    }

    /// Plans once. Returns whether planning again at once may lead further.
    fn step(&mut self, host: usize, agent: &mut Agent) -> Result<bool, Broken> {
        self.now += Duration::from_millis(1);
        let now = Moment(self.now - agent.booted);
        let plan = self.plan(host, agent, now)?;
        let is_over = |request: &mut Request| {
            plan.answer.is_some() || now.since(request.received).as_secs() >= 60
        };
        if let Some(request) = agent.request.take_if(is_over) {
            self.trace(format_args!("  {host} answers: {:?}", plan.answer));
            (agent.staging, agent.blueprint) = (Staging::Idle, None);
            if std::mem::take(&mut agent.has_removed)
                && matches!(plan.answer, Some(Answer::Refused(_)))
            {
                return Err("it says why: a removal that took effect was reported as refused");
            }
            if matches!(&plan.answer, Some(Answer::Refused(why)) if why.contains("--force")) {
                self.events.insert(Event::RecoveryRefusedInDoubt);
            }
            if request.operation == Operation::Vacate
                && matches!(plan.answer, Some(Answer::Done(_)))
            {
                self.release(host, Event::Vacated)?;
            }
        }
        if plan.report.claims_turn() && !agent.report.as_ref().is_some_and(Report::claims_turn) {
            agent.claimed = self.now;
        }
        if agent
            .report
            .as_ref()
            .is_none_or(|earlier| earlier.marks != plan.report.marks)
        {
            self.judge_marks(&plan.report.marks)?;
        }
        let is_at_rest =
            plan.blocker.is_none() || matches!(plan.phase, Phase::Standby | Phase::Retired);
        agent.is_settled = is_at_rest && plan.step.is_none() && agent.request.is_none();
        agent.report = Some(plan.report);
        agent.code = plan.blocker.as_ref().map(|blocker| blocker.code);

        let Some(step) = plan.step else {
            self.trace(format_args!(
                "    {host} waits: {:?}",
                plan.blocker.map(|it| it.message)
            ));
            return Ok(false);
        };
        self.trace(format_args!(
            "  {host}: {step} ({:?})",
            plan.blocker.map(|it| it.message)
        ));
        self.judge_decision(host, agent, &step)?;
        self.judge_recovery(host, agent, &step)?;
        self.judge_trial(host, agent, &step)?;
        let Step::Call { via, call } = &step else {
            self.carry_out(host, agent, &step, now)?;
            return Ok(step != Step::Reboot);
        };

        let checked = self.turn_began(agent);
        let (callee, in_doubt) = (
            self.world.callee(host, *via),
            Err(CallError::InDoubt(String::new())),
        );
        let result = match if self.is_faulty {
            self.random.u8(..12)
        } else {
            u8::MAX
        } {
            0 => in_doubt,
            1 => self.land(callee, call, checked)?.and(in_doubt),
            2 => {
                self.late.push(LateCall {
                    at: self.now + Duration::from_millis(self.random.u64(..7000)),
                    callee,
                    call: call.clone(),
                    checked,
                });
                in_doubt
            }
            _ => self.land(callee, call, checked)?,
        };
        agent.planner.record(call, &result, now);
        agent.has_removed |= result.is_ok()
            && matches!(call, Call::Apply(it) if matches!(it.change(), Change::Leave { .. }));
        // As in the agent, a call is followed by a fresh look.
        self.probe(host, agent);
        Ok(result.is_ok() || *call == Call::TryWrite)
    }

    /// For any step but a call.
    fn carry_out(
        &mut self,
        host: usize,
        agent: &mut Agent,
        step: &Step,
        now: Moment,
    ) -> Result<(), Broken> {
        match step {
            Step::StartEtcd { .. } => {
                agent.retry_at = None;
                (agent.etcd_since, agent.peers[host]) = (now, self.unasked(host, host));
            }
            Step::Defragment(_) => {
                agent.defragmenting = true;
                if agent
                    .request
                    .take_if(|request| request.operation == Operation::Defragment)
                    .is_some()
                {
                    self.events.insert(Event::DefragmentedOnRequest);
                }
            }
            Step::Stage {
                peer_urls,
                supersedes,
                ..
            } => {
                agent.staging = Staging::Working(String::new());
                agent.blueprint = Some((peer_urls.clone(), supersedes.clone()));
            }
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => {
                agent.back_off = Duration::ZERO
            }
            Step::Reboot => {
                self.back_at[host] = Some(self.now + Duration::from_secs(self.random.u64(1..6)));
                self.events.insert(Event::Rebooted);
            }
            Step::DiscardData(reason) => self.judge_discard(host, *reason)?,
            _ => {}
        }
        let (recoveries, guarded) = (self.world.recovered.len(), self.guarded_cluster(host));
        self.world.act(host, step)?;
        if self.world.recovered.len() > recoveries {
            self.history.last_recovery = self.now;
            if matches!(
                agent.request,
                Some(Request {
                    operation: Operation::Recover(Recovery {
                        is_forced: true,
                        ..
                    }),
                    ..
                })
            ) {
                self.events.insert(Event::RecoveryForced);
            }
        }
        self.judge_effect(host, agent, guarded)?;
        if guarded.is_some() && *step == Step::StopEtcd && self.is_forced_past(host, agent, host) {
            self.history.last_fault = self.now;
        }
        self.note_health();
        Ok(())
    }

    /// `checked` is when the turn began under which the call was decided.
    fn land(
        &mut self,
        callee: Option<usize>,
        call: &Call,
        checked: Duration,
    ) -> Result<Result<crate::plan::Reply, CallError>, Broken> {
        let costs_quorum =
            matches!(call, Call::Apply(change) if self.costs_quorum(change.change(), checked));
        if matches!(call, Call::Apply(_)) {
            self.catch_up(callee)?;
        }
        let result = self
            .world
            .call(callee, call, self.is_faulty && self.random.bool());
        self.trace(format_args!("  etcd: {call}: {result:?}"));
        match call {
            _ if result.is_ok() && costs_quorum => {
                return Err("no step costs quorum: a membership change did");
            }
            Call::TakeIntent(_) if result.is_ok() => self.history.turn_began = self.now,
            Call::Disarm if result.is_ok() => self.events.extend([Event::AlarmCured]),
            _ => {}
        }
        self.world.elect()?;
        self.note_health();
        Ok(result)
    }
}
