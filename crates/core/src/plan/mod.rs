//! Every decision that the agent makes: stored state and an observation go in, and the next step or
//! the reason to wait comes out. It does no I/O and reads no clock, so the same code runs in the
//! simulator and under the model checker.
//!
//! A row imports nothing from the rows above it, and no files import each other in a circle.
//!
//! ```text
//! its own planner     kubernetes
//! updating memory     notice, record
//! telling people      outlook, warnings, review, termination, uptake
//! operators' commands request, upgrade, interruption, recovery
//! rules for a role    role, member, founding, joining, successor, data, remember, launch, soak,
//!                     alarms, unconfigured, partition
//! keeping etcd down   pause, fence, refusal
//! taking turns        turn
//! what comes out      decision, step, report
//! the quorum check    check
//! judgements          restart, cure, hold, trial, setup, versions, defrag, moved, doubt, advice,
//!                     health, joins, silence, heir, neighbour, packets, seats, image
//! what goes in        context, memory
//! ```

mod advice;
mod alarms;
mod check;
mod context;
mod cure;
mod data;
mod decision;
mod defrag;
mod doubt;
mod fence;
mod founding;
mod health;
mod heir;
mod hold;
mod image;
mod interruption;
mod joining;
mod joins;
pub mod kubernetes;
mod launch;
mod member;
mod memory;
mod moved;
mod neighbour;
mod notice;
mod outlook;
mod packets;
pub mod partition;
mod pause;
mod record;
mod recovery;
mod refusal;
mod remember;
mod report;
mod request;
mod restart;
mod review;
mod role;
mod seats;
mod setup;
mod silence;
mod soak;
mod step;
mod successor;
mod termination;
mod trial;
mod turn;
pub mod unconfigured;
mod upgrade;
mod uptake;
mod versions;
mod warnings;

use context::Context;
use decision::Decision;
use memory::Memory;
pub use moved::Route;
pub use outlook::{Outlook, Storage};
pub use recovery::LogPosition;
pub use review::Review;
pub use step::{Answer, Call, CallError, Plan, Reply, SlotStep, Start, Step};
pub use termination::Termination;
use turn::Turn;
pub use uptake::Uptake;

use crate::model::{Blocker, Code, Moment, Observation, Phase, Proposal, Stored};

/// Call [`Planner::next`] whenever anything may have changed, publish the plan's report, then carry
/// out its step. After a [`Step::Call`], tell [`Planner::record`] how it ended before planning
/// again.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    memory: Memory,
}

impl Planner {
    pub fn next(&mut self, stored: &Stored, seen: &Observation) -> Plan {
        notice::observation(&mut self.memory, stored, seen);
        let context = Context::new(stored, seen, &self.memory);
        let decision = upgrade::judge(&context, decide(&context));
        let answer = request::answer(&context, &decision);

        let turn = match decision.step {
            Some(_) => Turn::Idle,
            None => turn::take(&context, decision.want.as_ref()),
        };
        let busy = seen.request.is_some() || matches!(turn, Turn::Busy | Turn::WithoutKey(_));
        // A claim outlasts a step of this node's own, such as the start that follows its stop.
        let keeps_claim = decision.step.is_some() && self.memory.turn.is_claimed;
        let claims_turn = keeps_claim || matches!(turn, Turn::WithoutKey(_));

        let decision = with_turn(&context, decision, turn);
        let blocker = decision
            .blocker
            .map(|blocker| with_last_error(&context, blocker))
            .map(|blocker| packets::with_hint(&context, blocker));
        // Saving comes last, so that a disk that takes no writes holds up nothing else.
        let step = decision.step.or_else(|| remember::step(&context));
        let step = step.or_else(|| upgrade::disarm(&context));

        let mut report = report::of(&context);
        report.wants_turn = claims_turn;
        report::complete(&context, &mut report, step.as_ref());

        if claims_turn && !self.memory.turn.is_claimed {
            // Only what the other agents say after a new claim shows that they yield to it.
            self.memory.acted = seen.now;
        }
        self.memory.turn.note_claim(claims_turn, seen.now);

        Plan {
            step,
            phase: decision.phase,
            blocker,
            answer,
            report,
            busy,
        }
    }

    pub fn record(&mut self, call: &Call, result: &Result<Reply, CallError>, now: Moment) {
        record::call(&mut self.memory, call, result, now);
    }

    /// Goes by what the last call of [`Planner::next`] noticed.
    pub fn review(&self, stored: &Stored, seen: &Observation, proposal: &Proposal) -> Review {
        review::review(&Context::new(stored, seen, &self.memory), proposal)
    }

    pub fn outlook(&self, stored: &Stored, seen: &Observation) -> Outlook {
        outlook::summarize(&Context::new(stored, seen, &self.memory))
    }
}

/// The data directory comes first, then the rules of this node's role and the operator's command.
fn decide(context: &Context) -> Decision {
    if let Some(decision) = data::reconcile(context) {
        return decision;
    }
    request::pursue(context, role::decide(context))
}

/// Adds the step that the turn calls for, or the reason that there is no turn.
fn with_turn(context: &Context, decision: Decision, turn: Turn) -> Decision {
    // A voter that merely waits for a turn is healthy, so it says so only to an operator who asked.
    let shows_wait = decision.phase != Phase::Voter || context.seen.request.is_some();
    match turn {
        Turn::Act(step) | Turn::WithoutKey(Some(step)) => decision.taking(step),
        Turn::Blocked(reason) if shows_wait => Decision::wait(decision.phase, reason),
        Turn::Blocked(_) | Turn::Idle | Turn::Busy | Turn::WithoutKey(None) => decision,
    }
}

/// While a change is under way, adds why the last call failed.
fn with_last_error(context: &Context, mut blocker: Blocker) -> Blocker {
    if blocker.code == Code::Changing
        && let Some(error) = &context.memory.calls.last_error
    {
        blocker.message = format!("{}; {error}", blocker.message);
    }
    blocker
}
