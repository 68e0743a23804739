//! A machine that its cloud is about to take away leaves its cluster, and may go once a successor votes.

use super::{check, context::Context};
use crate::model::{Change, Role};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Termination {
    /// With what it waits for.
    Waiting(String),
    Allowed,
}

pub(super) fn progress(context: &Context) -> Termination {
    let has_left = matches!(context.stored.role, Role::Retired { .. })
        && context.stored.discard.is_none()
        && context.running().is_none();
    if !has_left {
        return Termination::Waiting(format!("it cannot leave yet: {}", obstacle(context)));
    }
    let wanted = context
        .seen
        .policy
        .size
        .or(context.memory.voters_before_termination)
        .unwrap_or(0);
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

fn obstacle(context: &Context) -> String {
    let Some(own) = context.stored.role.membership() else {
        return "it has yet to retire".to_owned();
    };
    let Some(read) = context.read() else {
        return "no quorum answers".to_owned();
    };
    match check::foresee(context, read.roster, &Change::Leave { member: own.member }) {
        Ok(()) => "it waits for its turn".to_owned(),
        Err(blocker) => blocker.explained(),
    }
}
