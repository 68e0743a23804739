//! A machine that its cloud is about to take away leaves its cluster, and may go once another
//! node votes in its place.

use super::{check, context::Context};
use crate::model::{Change, Role};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Termination {
    /// The text says what the node waits for.
    Waiting(String),
    Allowed,
}

pub(super) fn progress(context: &Context) -> Termination {
    let has_left = matches!(context.stored.role, Role::Retired { .. })
        && context.stored.discard.is_none()
        && !context.is_running();
    if !has_left {
        return Termination::Waiting(format!("it cannot leave yet: {}", obstacle(context)));
    }

    let voters_before = context.memory.voters_before_termination.unwrap_or(0);
    let wanted = context.seen.policy.size.unwrap_or(voters_before);
    let is_whole = context
        .read()
        .is_some_and(|read| read.roster.voters().count() >= wanted);
    if is_whole || context.stored.members.is_empty() {
        return Termination::Allowed;
    }
    Termination::Waiting(format!(
        "it has left, and holds the hook until the cluster has {wanted} voters"
    ))
}

/// Why this node has yet to leave.
fn obstacle(context: &Context) -> String {
    let Some(member) = context.own_member() else {
        return "it has yet to retire".to_owned();
    };
    let Some(read) = context.read() else {
        return "no quorum answers".to_owned();
    };
    match check::foresee(context, read.roster, &Change::Leave { member }) {
        Ok(()) => "it waits for its turn".to_owned(),
        Err(blocker) => blocker.explained(),
    }
}
