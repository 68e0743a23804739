//! The only voter can leave once another node has its data. That node joins first, past `size`.

use super::context::{Context, is_under_alarm};
use crate::model::{Blocker, Code, Request, Role};

/// What the only voter waits for before it leaves. `None` if no node is there to take over.
pub(super) fn awaited(context: &Context) -> Option<Blocker> {
    if !context.is_leaving() {
        return None;
    }
    let roster = context.own_roster()?;
    // Under an alarm no learner can be promoted.
    if roster.voters().count() > 1 || is_under_alarm(roster) {
        return None;
    }

    if let Some(learner) = roster.learners().next()
        && context.is_living(roster, learner)
    {
        let message = format!("leaving once {learner} has the data, and votes");
        return Some(Blocker::passing(Code::CatchingUp, message));
    }
    let (peer, _) = context.reports().find(|(_, report)| {
        let is_retired = matches!(report.role, Role::Retired { .. });
        let is_a_copy = report.member_of(roster.cluster) == context.own_member();
        report.role.cluster() == Some(roster.cluster) && !is_retired && !is_a_copy
    })?;
    let message = format!("leaving once {} has joined", peer.address);
    let hint = "If this lasts, see that node's status.";
    Some(Blocker::new(Code::Queued, message, hint))
}

/// Whether it is too early to refuse the request. A node that has just been promoted takes a moment
/// to be seen to serve.
pub(super) fn is_expected(context: &Context, request: Request) -> bool {
    let awaited = context.memory.heir_awaited;
    awaited >= Some(request.received) && !context.has_rested(awaited, context.grace())
}
