//! Every decision that the agent makes: stored state and an observation go in, and the next step or the reason to wait
//! comes out. It does no I/O and reads no clock, so the same code runs in the simulator and under the model checker.

mod check;
mod context;
mod cure;
mod data;
mod doubt;
mod founding;
mod hold;
mod joining;
mod keyless;
mod member;
mod memory;
mod moved;
mod outlook;
mod pause;
mod recovery;
mod report;
mod request;
mod restart;
mod review;
mod setup;
mod step;
mod successor;
mod termination;
mod trial;
mod turn;
pub mod unconfigured;
mod upkeep;
mod versions;

use context::Context;
use memory::Memory;
pub use moved::Route;
pub use outlook::Outlook;
pub use recovery::LogPosition;
pub use review::Review;
use step::Decision;
pub use step::{Answer, Call, CallError, Plan, Reply, Start, Step};
pub use termination::Termination;
use turn::Turn;

use crate::model::{
    Blocker, Code, Discard, Moment, Observation, Operation, Phase, Proposal, Role, Stored,
};

/// Call [`Planner::next`] whenever anything may have changed, publish the plan's report, then carry out its step.
/// After a [`Step::Call`], tell [`Planner::record`] how it ended before planning again.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    memory: Memory,
}

impl Planner {
    pub fn next(&mut self, stored: &Stored, seen: &Observation) -> Plan {
        self.memory.notice(stored, seen);
        let context = Context::new(stored, seen, &self.memory);
        let decision = data::reconcile(&context)
            .unwrap_or_else(|| request::pursue(&context, decide(&context)));
        let answer = request::answer(&context, &decision);

        let Decision {
            phase,
            mut blocker,
            step,
            want,
        } = decision;
        let turn = if step.is_some() {
            Turn::Idle
        } else {
            turn::take(&context, want.as_ref())
        };
        let busy = seen.request.is_some() || matches!(turn, Turn::Busy | Turn::WithoutKey(_));
        // The claim outlasts a step of this node's own, such as the start that follows its stop.
        let wants_turn =
            matches!(turn, Turn::WithoutKey(_)) || (step.is_some() && self.memory.wants_turn);
        let step = match turn {
            Turn::Act(step) | Turn::WithoutKey(Some(step)) => Some(step),
            Turn::Blocked(reason) if phase != Phase::Voter || seen.request.is_some() => {
                blocker = Some(reason);
                None
            }
            _ => step,
        };
        if let (Some(blocker), Some(error)) = (&mut blocker, &self.memory.last_error)
            && blocker.code == Code::Changing
        {
            blocker.message = format!("{}; {error}", blocker.message);
        }
        // Last, so that a disk that takes no writes holds up nothing else.
        let step = step.or_else(|| data::remember(&context));
        let mut report = context.report();
        let permit = step.as_ref().and_then(Step::permit);
        let is_holding = permit.is_some() || hold::is_holding(&context);
        report.version = Some(seen.local.agent_version.to_owned());
        report.trial = permit.map(|permit| permit.setup).or(report.trial);
        report.holds_key |= matches!(
            step,
            Some(Step::Call {
                call: Call::TakeIntent(_),
                ..
            })
        );
        report.only_holds = is_holding && !wants_turn;

        if wants_turn && !self.memory.wants_turn {
            self.memory.acted = seen.now;
        }
        self.memory.wants_turn = wants_turn;
        report.wants_turn = wants_turn || is_holding;
        Plan {
            step,
            phase,
            blocker,
            answer,
            report,
            busy,
        }
    }

    pub fn record(&mut self, call: &Call, result: &Result<Reply, CallError>, now: Moment) {
        self.memory.record(call, result, now);
    }

    /// Goes by what the last call of [`Planner::next`] noticed.
    pub fn review(&self, stored: &Stored, seen: &Observation, proposal: &Proposal) -> Review {
        review::review(&Context::new(stored, seen, &self.memory), proposal)
    }

    pub fn outlook(&self, stored: &Stored, seen: &Observation) -> Outlook {
        outlook::summarize(&Context::new(stored, seen, &self.memory))
    }
}

fn decide(context: &Context) -> Decision {
    let leaving = context.is_asked(Operation::Leave);
    match &context.stored.role {
        role @ (Role::Fresh { attempt: None, .. } | Role::Outsider { .. })
            if context.seen.local.is_terminating =>
        {
            Decision::act(
                Phase::Retired,
                retirement(),
                context.store(Role::Retired {
                    cluster: role.cluster(),
                }),
            )
        }
        Role::Fresh { promised, attempt } => founding::decide(context, *promised, attempt.as_ref()),
        Role::Outsider { cluster } if leaving => {
            let retired = context
                .stored
                .with_role(Role::Retired { cluster: *cluster });
            Decision::act(
                Phase::Retired,
                retirement(),
                Step::Store(Stored {
                    discard: Some(Discard::Left),
                    ..retired
                }),
            )
        }
        Role::Outsider { .. } => joining::decide(context),
        Role::Member(membership) => member::decide(context, membership),
        Role::Retired { .. } => Decision::wait(Phase::Retired, retirement()),
    }
}

fn retirement() -> Blocker {
    let hint = "To let it join again, run `talosctl reset`; or stop quorumd, and \
                empty /var/lib/etcd and /var/lib/quorumd but for config.yaml.";
    Blocker::new(
        Code::Retired,
        "this node left its cluster, or an operator removed it",
        hint,
    )
}
