//! The ways in which a member stops being one: its charter is void, it was removed, or its data is
//! lost.

use crate::{
    model::{Blocker, Code, Data, Discard, Membership, Operation, Phase, Role, Roster, Stored},
    plan::{context::Context, decision::Decision, founding, step::Step},
};

/// `None` while the membership goes on.
pub(super) fn decide(context: &Context, membership: &Membership) -> Option<Decision> {
    if !membership.proven
        && let Some(charter) = &membership.charter
        && founding::is_dead(context, charter)
    {
        let role = founding::released(charter);
        let message = "the other founders renounced the charter";
        return Some(end(context, role, Some(Discard::Unused), message));
    }

    let mut has_run = membership.has_data;
    if let Some(read) = context.up_to_date_read() {
        let Some(entry) = read.roster.member(membership.member) else {
            return after_removal(context, membership, read.roster);
        };
        has_run |= entry.has_started();
    }
    if !has_run || context.is_running() {
        return None;
    }
    after_data_loss(context, membership)
}

/// Who removed the member decides whether this node joins again, and what becomes of its data.
fn after_removal(context: &Context, membership: &Membership, roster: &Roster) -> Option<Decision> {
    // The operator is still to be told that the removal worked.
    if context.is_asked(Operation::Remove(membership.member)) {
        return None;
    }

    let cluster = Some(membership.cluster);
    let retire = |discard, message| Some(end(context, Role::Retired { cluster }, discard, message));
    // Nobody chose the moment of a termination, so the data stays for as long as the machine does.
    if context.seen.local.is_terminating {
        return retire(Some(Discard::Replaced), "this member has left");
    }
    if context.is_asked(Operation::Leave) || context.is_asked(Operation::Vacate) {
        return retire(Some(Discard::Left), "this member has left");
    }
    if roster.replaced.contains(&membership.member) {
        let role = Role::Outsider { cluster };
        let message = "this member was replaced";
        let discard = if was_learner(context, membership) {
            Discard::Learner
        } else {
            Discard::Replaced
        };
        return Some(end(context, role, Some(discard), message));
    }
    retire(None, "an operator removed this member")
}

fn was_learner(context: &Context, membership: &Membership) -> bool {
    let mut last_known = context.stored.members.iter();
    last_known.any(|entry| entry.id == membership.member && entry.learner)
}

/// A member that has run never starts without its WAL, as it would forget its votes. What is left
/// of its data stays in place until the node joins again.
fn after_data_loss(context: &Context, membership: &Membership) -> Option<Decision> {
    if !matches!(context.seen.local.data, Data::Empty | Data::Partial) {
        return None;
    }
    let role = Role::Outsider {
        cluster: Some(membership.cluster),
    };
    Some(end(context, role, None, "this member's data is gone"))
}

fn end(context: &Context, role: Role, discard: Option<Discard>, message: &str) -> Decision {
    let next = Stored {
        discard,
        ..context.stored.with_role(role)
    };
    let blocker = Blocker::passing(Code::Changing, message);
    Decision::act(Phase::Waiting, blocker, Step::Store(next))
}
