//! Runs an agent's planner on a state. A state holds no planner, so its memory is rebuilt each
//! time.

use super::{Action, Said, State, VOTERS};
use crate::{
    model::*,
    plan::{Call, Planner, Reply, Step},
    world::{BOOT_TIMEOUT, SOAK, UPKEEP, World, answer, seconds},
};

/// When each agent took the key or claimed the turn, if it has.
const ACTED: u64 = 100;
const NOW: u64 = ACTED + 1;
/// Longer than a soak and than an agent's patience, and shorter than it takes to give up on a key
/// or on a trial.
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
    boot_timeout: BOOT_TIMEOUT,
};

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

    /// Plans once, and again after a write of a soak. Such a write changes nothing that another
    /// agent sees, so it gets no state of its own.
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
}
