//! Turns for when the intent key cannot be used: under an alarm, or when etcd turns the agents
//! away.
//!
//! An agent says in its report that it wants the turn, and has it once every other voter's agent
//! has since said that it does not. The lower node ID wins a tie. Only members take part.

use super::action::{self, Turn};
use crate::{
    model::{Blocker, Change, Code, Member, Peer, Report, Roster},
    plan::{
        advice, check,
        context::{Context, Read},
        hold,
        step::Step,
    },
};

const ALL_AGENTS: &str = "needs an answer from every voter's agent";
const START_AGENTS: &str = "Start the agents that do not answer.";

/// How this agent's wish for the turn stands with the other voters' agents.
enum Standing {
    /// Some voter's agent does not answer.
    Unheard,
    /// An agent with a lower node ID claims the turn.
    Outranked,
    /// Not every agent has yielded since this one's claim.
    Claiming,
    Granted,
}

/// The turn of an agent that reads the cluster, and cannot write to it.
pub(super) fn without_writes(context: &Context, read: Read, change: &Change) -> Turn {
    let roster = read.roster;
    if context.stored.role.membership().is_none() || change.needs_key() {
        return Turn::Blocked(blocker(context, roster, change, "must wait"));
    }
    // A claim that no check can follow would keep the turn from the voter that is about to make
    // itself readable.
    if let Err(blocker) = check::foresee_by_reads(context, roster, change) {
        return Turn::Blocked(blocker);
    }

    let others = context
        .fellow_voters()
        .filter(|voter| !has_no_say(context, roster, change, voter));
    match standing(context, others) {
        Standing::Unheard => Turn::Blocked(blocker(context, roster, change, ALL_AGENTS)),
        Standing::Outranked => Turn::Busy,
        Standing::Claiming => Turn::WithoutKey(None),
        Standing::Granted => {
            let checked = check::confirm(context, read, change, None);
            Turn::WithoutKey(checked.and_then(|checked| action::apply(context, read, checked)))
        }
    }
}

/// The turn of an agent that its own etcd turns away, and that has no read. All that it can do is
/// restart, which may be the cure.
pub(super) fn without_reads(context: &Context, change: &Change) -> Turn {
    if context.own_rebuff().is_none() || !matches!(change, Change::Restart { .. }) {
        return Turn::Idle;
    }
    if let Err(blocker) = hold::check(context, change) {
        return Turn::Blocked(blocker);
    }
    if let Err(blocker) = check::foresee_by_reports(context, change) {
        return Turn::Blocked(blocker);
    }

    // An agent that etcd lets in may have the key, which this one cannot read.
    let is_key_taken = context.reports().any(|(_, report)| report.holds_key);
    match standing(context, context.fellow_voters()) {
        Standing::Unheard => {
            let message = format!("etcd turns this agent away, so to {change} {ALL_AGENTS}");
            Turn::Blocked(Blocker::new(Code::Queued, message, START_AGENTS))
        }
        Standing::Outranked => Turn::Busy,
        Standing::Claiming | Standing::Granted if is_key_taken => Turn::Busy,
        Standing::Claiming => Turn::WithoutKey(None),
        Standing::Granted => {
            Turn::WithoutKey(check::confirm_by_reports(context, change).map(Step::StopVoter))
        }
    }
}

fn standing<'a>(context: &Context, others: impl Iterator<Item = &'a Member>) -> Standing {
    let cluster = context.stored.role.cluster();
    let mut is_outranked = false;
    let mut have_all_yielded = true;
    for voter in others {
        let reports = || {
            context
                .reports()
                .filter(|(_, report)| cluster.and_then(|id| report.member_of(id)) == Some(voter.id))
        };
        let Some((_, report)) = reports().next() else {
            return Standing::Unheard;
        };
        is_outranked |= report.claims_turn() && report.node < context.stored.node;
        have_all_yielded &= reports().any(|(peer, report)| has_yielded(context, peer, report));
    }

    if is_outranked {
        Standing::Outranked
    } else if context.memory.turn.is_claimed && have_all_yielded {
        Standing::Granted
    } else {
        Standing::Claiming
    }
}

fn has_yielded(context: &Context, peer: &Peer, report: &Report) -> bool {
    peer.agent_asked_since(context.memory.acted) && !report.claims_turn()
}

/// Whether a removal goes ahead without a silent voter's word. A dead voter has to be removable, or
/// it would block every other cure for the alarm.
fn has_no_say(context: &Context, roster: &Roster, change: &Change, voter: &Member) -> bool {
    let Change::Leave { member } = change else {
        return false;
    };
    let is_silent = !context.shows_life(roster.cluster, voter)
        && context.claimant(roster.cluster, voter.id).is_none();
    // Other dead voters are passed over too, or two of them would each block the other's removal.
    is_silent && (*member == voter.id || context.is_confirmed_dead(roster, voter))
}

/// Says why the key cannot be written, and what that means for the change.
fn blocker(context: &Context, roster: &Roster, change: &Change, why: &str) -> Blocker {
    if roster.no_space {
        let message = format!("etcd is out of space, so to {change} {why}");
        return Blocker::new(Code::NoSpace, message, advice::MAKE_ROOM);
    }
    if !roster.corrupt.is_empty() {
        let message = format!("the CORRUPT alarm is raised, so to {change} {why}");
        return Blocker::new(Code::Corrupt, message, advice::MEND_CORRUPTION);
    }
    let last_error = context.memory.calls.last_error.as_deref();
    let cause = last_error.unwrap_or("etcd refuses the turn's key");
    let message = format!("{cause}; so to {change} {why}");
    Blocker::new(Code::Queued, message, START_AGENTS)
}
