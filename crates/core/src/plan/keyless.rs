//! Turns for when the intent key cannot be used: under an alarm, or when etcd turns the agents away.
//!
//! An agent says in its report that it wants the turn, and has it once every other voter's agent has since said that it
//! does not. The lower node ID wins a tie. Only members take part.

use super::{
    check,
    context::{Context, Read},
    hold,
    step::Step,
    turn::{self, Turn},
    upkeep,
};
use crate::model::{Blocker, Change, Code, Member, Roster};

const ALL_AGENTS: &str = "needs an answer from every voter's agent";

enum Standing {
    /// Some voter's agent does not answer.
    Unheard,
    Outranked,
    Claiming,
    Granted,
}

fn standing<'a>(context: &Context, others: impl Iterator<Item = &'a Member>) -> Standing {
    let cluster = context.stored.role.cluster();
    let (mut is_outranked, mut have_all_yielded) = (false, context.memory.wants_turn);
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
        have_all_yielded &= reports().any(|(peer, report)| {
            peer.agent_asked_since(context.memory.acted) && !report.claims_turn()
        });
    }
    match (is_outranked, have_all_yielded) {
        (true, _) => Standing::Outranked,
        (false, false) => Standing::Claiming,
        (false, true) => Standing::Granted,
    }
}

/// For an agent that reads the cluster, and cannot write to it.
pub(super) fn without_writes(context: &Context, read: Read, change: &Change) -> Turn {
    let roster = read.roster;
    if context.stored.role.membership().is_none() || change.needs_key() {
        return Turn::Blocked(blocker(context, roster, change, "must wait"));
    }
    // A claim that no check can follow would keep the turn from the voter that is about to make itself readable.
    if let Err(blocker) = check::foresee_by_reads(context, roster, change) {
        return Turn::Blocked(blocker);
    }
    // A dead voter has to be removable, or it would block every other cure for the alarm.
    let is_departed = |voter: &Member| {
        let is_silent = !context.shows_life(roster.cluster, voter)
            && context.claimant(roster.cluster, voter.id).is_none();
        // Or two dead voters would each block the other's removal.
        let is_dead =
            matches!(change, Change::Leave { .. }) && context.is_confirmed_dead(roster, voter);
        is_silent && (is_dead || *change == Change::Leave { member: voter.id })
    };
    match standing(
        context,
        context.fellow_voters().filter(|voter| !is_departed(voter)),
    ) {
        Standing::Unheard => Turn::Blocked(blocker(context, roster, change, ALL_AGENTS)),
        Standing::Outranked => Turn::Busy,
        Standing::Claiming => Turn::WithoutKey(None),
        Standing::Granted => {
            let checked = check::confirm(context, read, change, None);
            Turn::WithoutKey(checked.and_then(|checked| turn::apply(context, read, checked)))
        }
    }
}

fn blocker(context: &Context, roster: &Roster, change: &Change, why: &str) -> Blocker {
    if roster.no_space {
        Blocker::new(
            Code::NoSpace,
            format!("etcd is out of space, so to {change} {why}"),
            upkeep::MAKE_ROOM,
        )
    } else if !roster.corrupt.is_empty() {
        Blocker::new(
            Code::Corrupt,
            format!("the CORRUPT alarm is raised, so to {change} {why}"),
            upkeep::MEND,
        )
    } else {
        let cause = context
            .memory
            .last_error
            .as_deref()
            .unwrap_or("etcd refuses the turn's key");
        Blocker::new(
            Code::Queued,
            format!("{cause}; so to {change} {why}"),
            "Start the agents that do not answer.",
        )
    }
}

/// For an agent that its own etcd turns away, and that has no read. All that it can do is restart, which may be the cure.
pub(super) fn without_reads(context: &Context, change: &Change) -> Turn {
    if context.own_rebuff().is_none() || !matches!(change, Change::Restart { .. }) {
        return Turn::Idle;
    }
    if let Err(blocker) =
        hold::check(context, change).and_then(|()| check::foresee_by_reports(context, change))
    {
        return Turn::Blocked(blocker);
    }
    match standing(context, context.fellow_voters()) {
        Standing::Unheard => {
            let message = format!("etcd turns this agent away, so to {change} {ALL_AGENTS}");
            Turn::Blocked(Blocker::new(
                Code::Queued,
                message,
                "Start the agents that do not answer.",
            ))
        }
        Standing::Outranked => Turn::Busy,
        // An agent that etcd lets in may have the key, which this one cannot read.
        _ if context.reports().any(|(_, report)| report.holds_key) => Turn::Busy,
        Standing::Claiming => Turn::WithoutKey(None),
        Standing::Granted => {
            Turn::WithoutKey(check::confirm_by_reports(context, change).map(Step::StopVoter))
        }
    }
}
