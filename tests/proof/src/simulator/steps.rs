//! An agent's part in a round: it probes, plans, and carries out its steps.

use std::time::Duration;

use super::{Agent, Event, LateCall, Simulation, recovery::Blueprint};
use crate::{
    model::*,
    plan::{Answer, Call, CallError, Plan, Reply, Step, Termination},
    world::{BOOT_TIMEOUT, Broken, SOAK, UPKEEP, answer},
};

const REPLACE_AFTER: Duration = Duration::from_secs(6);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const STEPS_PER_ROUND: usize = 4;

/// What the network does to a call.
enum Delivery {
    Answered,
    Lost,
    ReplyLost,
    Late,
}

impl Simulation {
    /// Takes an agent that is out of `self.agents`, and puts it back unless it has rebooted its
    /// host.
    pub(super) fn run_agent(&mut self, host: usize, mut agent: Agent) -> Result<(), Broken> {
        self.work_on_staging(host, &mut agent);
        self.probe(host, &mut agent);
        for _ in 0..STEPS_PER_ROUND {
            let may_go_on = self.step(host, &mut agent)?;
            if !may_go_on || self.is_held_up(host) {
                break;
            }
        }
        self.agents[host] = self.back_at[host].is_none().then_some(agent);
        Ok(())
    }

    /// An agent can be held up, or die, between any two steps.
    fn is_held_up(&mut self, host: usize) -> bool {
        let is_recovering = self.world.hosts[host].staged != Data::Empty;
        (self.is_faulty || is_recovering) && self.one_in(4)
    }

    /// A slow probe leaves its last result in place.
    fn is_probe_slow(&mut self) -> bool {
        self.is_faulty && self.one_in(8)
    }

    fn probe(&mut self, host: usize, agent: &mut Agent) {
        let asked = Moment(self.now - agent.booted);
        for (other, peer) in agent.peers.iter_mut().enumerate() {
            if other != host && peer.address != self.world.hosts[other].address() {
                *peer = self.world.unasked_peer(host, other);
            }
            if !self.is_probe_slow() {
                self.world.probe_etcd(host, other, asked, peer);
            }
            if other != host && !self.is_probe_slow() {
                peer.agent = answer(asked, self.fetch_report(host, other));
            }
        }
    }

    fn fetch_report(&self, reader: usize, sender: usize) -> Option<Report> {
        let agent = self.agents[sender].as_ref()?;
        if agent.frozen_until > self.now || !self.world.reaches(reader, sender) {
            return None;
        }
        let report = agent.report.clone()?;
        Some(self.operator.on_the_wire(report, sender, reader))
    }

    /// Moves the agent's peers into the observation. The caller hands them back.
    fn observe(&self, host: usize, agent: &mut Agent, now: Moment) -> Observation {
        let policy = Policy {
            size: Some(self.size),
            auto_bootstrap: true,
            replace_after: Some(REPLACE_AFTER),
            has_subnets: true,
            upkeep: UPKEEP,
            soak: SOAK,
            boot_timeout: BOOT_TIMEOUT,
        };
        let own = &self.world.hosts[host];
        let peers = std::mem::take(&mut agent.peers);
        let mut seen = own.observation(now, agent.etcd_since, policy, peers);
        self.world.resolve_names(host, &mut seen);
        self.show_neighbour(host, &mut seen);
        seen.wall = self.wall();
        seen.request = agent.request;
        seen.asks_again = std::mem::take(&mut agent.asks_again);
        seen.local.slots = own.disk.map(|disk| disk.as_seen(self.now, now));
        seen.local.staging = agent.staging.clone();
        seen.local.defragmenting = agent.defragmenting;
        seen.local.is_terminating = self.operator.is_terminating[host];
        let has_exited = matches!(seen.local.last_stop, Some(Stop::Exited(_)));
        if has_exited && let Process::Stopped { retry_at } = &mut seen.local.process {
            *retry_at = agent.retry_at(now);
        }
        agent.defragmenting &= own.is_defragmenting();
        seen
    }

    fn plan(&mut self, host: usize, agent: &mut Agent, now: Moment) -> Result<Plan, Broken> {
        let seen = self.observe(host, agent, now);
        let stored = &self.world.hosts[host].stored;
        let plan = agent.planner.next(stored, &seen);
        if seen.local.is_terminating
            && agent.planner.outlook(stored, &seen).termination == Some(Termination::Allowed)
        {
            self.release(host, Event::Terminated)?;
        }
        agent.warns_of_split = self.warns_of_split(host, agent, &seen);
        if plan.step.is_none() {
            self.review_offer(host, agent, &seen)?;
        }
        agent.peers = seen.peers;
        agent.peers.truncate(self.agents.len());
        Ok(plan)
    }

    /// Neither of two successors of one cluster supersedes the other, so agents tell of that split
    /// in a warning, not in a blocker.
    fn warns_of_split(&self, host: usize, agent: &Agent, seen: &Observation) -> bool {
        if self.world.recovered.len() <= 1 {
            return false;
        }
        let outlook = agent.planner.outlook(&self.world.hosts[host].stored, seen);
        outlook
            .warnings
            .iter()
            .any(|warning| warning.starts_with(&Code::SplitCluster.to_string()))
    }

    /// Plans once. Returns whether planning again at once may lead further.
    fn step(&mut self, host: usize, agent: &mut Agent) -> Result<bool, Broken> {
        self.now += Duration::from_millis(1);
        let now = Moment(self.now - agent.booted);
        let plan = self.plan(host, agent, now)?;
        self.end_request_if_over(host, agent, &plan, now)?;
        let is_at_rest =
            plan.blocker.is_none() || matches!(plan.phase, Phase::Standby | Phase::Retired);
        agent.is_settled = is_at_rest && plan.step.is_none() && agent.request.is_none();
        agent.code = plan.blocker.as_ref().map(|blocker| blocker.code);
        self.publish(agent, plan.report)?;

        let reason = plan.blocker.map(|blocker| blocker.message);
        let Some(step) = plan.step else {
            self.trace(format_args!("    {host} waits: {reason:?}"));
            return Ok(false);
        };
        self.trace(format_args!("  {host}: {step} ({reason:?})"));
        self.judge_decision(host, agent, &step)?;
        self.judge_recovery(host, agent, &step)?;
        self.judge_trial(host, agent, &step)?;
        self.judge_upgrade(host, &step)?;
        self.judge_mending(host, &step)?;
        self.judge_suspension(host, agent, &step)?;
        self.judge_neighbourliness(host, &step)?;
        let Step::Call { via, call } = &step else {
            self.carry_out(host, agent, &step, now)?;
            return Ok(step != Step::Reboot);
        };

        let checked = self.turn_began(agent);
        let callee = self.world.callee(host, *via);
        let result = self.send(callee, call, checked)?;
        agent.planner.record(call, &result, now);
        agent.has_removed |= result.is_ok() && is_leave(call);
        // As in the agent, a call is followed by a fresh look.
        self.probe(host, agent);
        Ok(result.is_ok() || *call == Call::TryWrite)
    }

    /// A request is over once the planner answers it, or it times out.
    fn end_request_if_over(
        &mut self,
        host: usize,
        agent: &mut Agent,
        plan: &Plan,
        now: Moment,
    ) -> Result<(), Broken> {
        let Some(request) = agent.request else {
            return Ok(());
        };
        if plan.answer.is_none() && now.since(request.received) < REQUEST_TIMEOUT {
            return Ok(());
        }
        self.trace(format_args!("  {host} answers: {:?}", plan.answer));
        agent.request = None;
        agent.staging = Staging::Idle;
        agent.blueprint = None;
        let has_removed = std::mem::take(&mut agent.has_removed);
        match &plan.answer {
            Some(Answer::Refused(_)) if has_removed => {
                return Err("it says why: a removal that took effect was reported as refused");
            }
            Some(Answer::Refused(why)) if why.contains("--force") => {
                self.events.insert(Event::RecoveryRefusedInDoubt);
            }
            Some(Answer::Done(_))
                if request.operation == Operation::Leave && self.size == 1 && has_removed =>
            {
                self.events.insert(Event::OnlyVoterReplaced);
            }
            Some(Answer::Done(_)) if request.operation == Operation::Vacate => {
                self.release(host, Event::Vacated)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn publish(&mut self, agent: &mut Agent, report: Report) -> Result<(), Broken> {
        if report.claims_turn() && !agent.claims_turn() {
            agent.claimed = self.now;
        }
        let has_new_marks = agent
            .report
            .as_ref()
            .is_none_or(|earlier| earlier.marks != report.marks);
        if has_new_marks {
            self.judge_marks(&report.marks)?;
        }
        agent.report = Some(report);
        Ok(())
    }

    /// Carries out any step but a call, and judges its effect.
    fn carry_out(
        &mut self,
        host: usize,
        agent: &mut Agent,
        step: &Step,
        now: Moment,
    ) -> Result<(), Broken> {
        if let Step::DiscardData(reason) = step {
            self.judge_discard(host, *reason)?;
        }
        self.note_step(host, agent, step, now);
        let recoveries = self.world.recovered.len();
        let guarded = self.guarded_cluster(host);
        self.world.act(host, step)?;
        if self.world.recovered.len() > recoveries {
            self.history.last_recovery = self.now;
            if agent.is_forced_to_recover() {
                self.events.insert(Event::RecoveryForced);
            }
        }
        self.judge_effect(host, agent, guarded)?;
        if guarded.is_some() && *step == Step::StopEtcd && self.is_ordered_to_stop(host, agent) {
            self.history.last_fault = self.now;
        }
        self.note_health();
        Ok(())
    }

    /// Makes the changes of a step that lie outside the world: to the agent and to the schedule.
    fn note_step(&mut self, host: usize, agent: &mut Agent, step: &Step, now: Moment) {
        match step {
            Step::StartEtcd { .. } => {
                agent.retry_at = None;
                agent.etcd_since = now;
                agent.peers[host] = self.world.unasked_peer(host, host);
            }
            Step::Defragment(_) => {
                agent.defragmenting = true;
                let operation = agent.request.map(|request| request.operation);
                if operation == Some(Operation::Defragment) {
                    agent.request = None;
                    self.events.insert(Event::DefragmentedOnRequest);
                }
            }
            Step::Stage {
                peer_urls,
                supersedes,
                ..
            } => {
                agent.staging = Staging::Working(String::new());
                agent.blueprint = Some(Blueprint {
                    peer_urls: peer_urls.clone(),
                    supersedes: supersedes.clone(),
                });
            }
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => {
                agent.back_off = Duration::ZERO;
            }
            Step::Reboot => {
                self.back_at[host] = Some(self.now + Duration::from_secs(self.random.u64(1..6)));
                self.events.insert(Event::Rebooted);
            }
            _ => {}
        }
    }

    fn draw_delivery(&mut self) -> Delivery {
        if !self.is_faulty {
            return Delivery::Answered;
        }
        match self.random.u8(..12) {
            0 => Delivery::Lost,
            1 => Delivery::ReplyLost,
            2 => Delivery::Late,
            _ => Delivery::Answered,
        }
    }

    /// Sends a call over the network, and returns what its agent learns of it.
    fn send(
        &mut self,
        callee: Option<usize>,
        call: &Call,
        checked: Duration,
    ) -> Result<Result<Reply, CallError>, Broken> {
        let in_doubt: Result<Reply, CallError> = Err(CallError::InDoubt(String::new()));
        let result = match self.draw_delivery() {
            Delivery::Answered => self.land(callee, call, checked)?,
            Delivery::Lost => in_doubt,
            // Only a success is lost. A refusal still arrives.
            Delivery::ReplyLost => self.land(callee, call, checked)?.and(in_doubt),
            Delivery::Late => {
                let at = self.now + Duration::from_millis(self.random.u64(..7000));
                self.late.push(LateCall {
                    at,
                    callee,
                    call: call.clone(),
                    checked,
                });
                in_doubt
            }
        };
        Ok(result)
    }

    pub(super) fn land_late_calls(&mut self) -> Result<(), Broken> {
        let now = self.now;
        let due: Vec<LateCall> = self.late.extract_if(.., |late| late.at <= now).collect();
        for late in due {
            // No agent waits for the reply any more.
            self.land(late.callee, &late.call, late.checked)?.ok();
        }
        Ok(())
    }

    /// A call arrives at etcd. `checked` is when the turn began under which the call was decided.
    fn land(
        &mut self,
        callee: Option<usize>,
        call: &Call,
        checked: Duration,
    ) -> Result<Result<Reply, CallError>, Broken> {
        let costs_quorum =
            matches!(call, Call::Apply(change) if self.costs_quorum(change.change(), checked));
        if matches!(call, Call::Apply(_)) {
            self.catch_up(callee)?;
        }
        let is_blind = self.is_faulty && self.random.bool();
        let result = self.world.call(callee, call, is_blind);
        self.trace(format_args!("  etcd: {call}: {result:?}"));
        if result.is_ok() {
            if costs_quorum {
                return Err("no step costs quorum: a membership change did");
            }
            match call {
                Call::TakeIntent(_) => self.history.turn_began = self.now,
                Call::Disarm => {
                    self.events.insert(Event::AlarmCured);
                }
                _ => {}
            }
        }
        self.world.elect()?;
        self.note_health();
        Ok(result)
    }
}

fn is_leave(call: &Call) -> bool {
    match call {
        Call::Apply(checked) => matches!(checked.change(), Change::Leave { .. }),
        _ => false,
    }
}
