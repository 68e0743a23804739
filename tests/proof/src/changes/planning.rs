//! Runs the agents' planners on a state.

use std::time::Duration;

use super::{HOSTS, State, VOTERS, call_of};
use crate::{
    model::*,
    plan::{Call, CallError, Plan, Planner, Reply, Step},
    world::{BOOT_TIMEOUT, SOAK, UPKEEP, answer, seconds},
};

const NOW: u64 = 100;
const PAUSE: Duration = Duration::from_secs(3600);
const POLICY: Policy = Policy {
    size: Some(VOTERS),
    auto_bootstrap: false,
    replace_after: Some(Duration::from_secs(1)),
    has_subnets: true,
    upkeep: UPKEEP,
    soak: SOAK,
    boot_timeout: BOOT_TIMEOUT,
};

impl State {
    /// This state without what no planner can know.
    pub(super) fn as_known(&self) -> State {
        let mut known = self.clone();
        known.faults = 0;
        for agent in &mut known.agents {
            agent.pending = None;
            if let Some(late) = &mut agent.late {
                late.has_landed = false;
                late.call.has_failure_since = false;
            }
        }
        known
    }

    /// The step that each running agent would decide on.
    pub(super) fn next_steps(&self) -> Vec<Option<Step>> {
        let reports = self.reports();
        let step = |node: usize| {
            if self.agents[node].is_off {
                return None;
            }
            self.plan(node, &reports).step
        };
        (0..HOSTS).map(step).collect()
    }

    /// Each running agent's report. A report depends on which agents answer at all, so this takes
    /// two passes.
    fn reports(&self) -> Vec<Option<Report>> {
        let mut reports: Vec<Option<Report>> = vec![None; HOSTS];
        for _ in 0..2 {
            reports = (0..HOSTS)
                .map(|node| (!self.agents[node].is_off).then(|| self.plan(node, &reports).report))
                .collect();
        }
        reports
    }

    /// What `node` sees. The caller sets the time of the observation.
    fn observe(&self, node: usize, reports: &[Option<Report>]) -> Observation {
        let asked = seconds(NOW);
        let peer = |other: usize| {
            let mut peer = self.world.unasked_peer(node, other);
            self.world.probe_etcd(node, other, asked, &mut peer);
            if other != node {
                peer.agent = answer(asked, reports[other].clone());
            }
            peer
        };
        let peers = (0..HOSTS).map(peer).collect();
        let mut seen = self.world.hosts[node].observation(seconds(0), seconds(0), POLICY, peers);
        let request = |operation| Request {
            operation,
            token: Token(0),
            received: seconds(0),
        };
        if self.agents[node].is_leaving {
            seen.request = Some(request(Operation::Leave));
        }
        if self.agents[node].is_pausing {
            seen.request = Some(request(Operation::Pause(PAUSE)));
        }
        seen
    }

    /// A state holds no planner, so this rebuilds what the planner remembers before it plans.
    fn plan(&self, node: usize, reports: &[Option<Report>]) -> Plan {
        let stored = &self.world.hosts[node].stored;
        let agent = &self.agents[node];
        let now = seconds(NOW);
        let mut seen = self.observe(node, reports);
        let mut planner = Planner::default();

        // Every wait began long ago, unless a turn may still have its effect.
        let is_turn_live = self
            .agents
            .iter()
            .any(|agent| agent.late.is_some() || agent.has_turn());
        if is_turn_live {
            seen.now = seconds(NOW - 2);
        }
        planner.next(stored, &seen);

        seen.now = now;
        for recorded in &agent.recorded {
            planner.next(stored, &seen);
            let reply = recorded.added.map_or(Reply::Done, Reply::Added);
            planner.record(&recorded.call, &Ok(reply), now);
        }
        if let Some(late) = &agent.late
            && let Some(call) = call_of(&late.call.step)
            && matches!(call, Call::Apply(_))
        {
            planner.record(call, &Err(CallError::InDoubt(String::new())), now);
        }
        planner.next(stored, &seen)
    }
}
