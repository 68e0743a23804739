//! When an operator's command is over, and how it ended.

use super::{
    check,
    context::Context,
    founding,
    step::{Answer, Decision},
};
use crate::model::{Ask, Change, Code, Membership, Request, Role, Stage};

pub(super) fn answer(context: &Context, decision: &Decision) -> Option<Answer> {
    let request = context.seen.request?;
    match request.ask {
        Ask::Bootstrap => bootstrap(context, request, decision),
        Ask::Leave => leave(context, request),
    }
}

fn bootstrap(context: &Context, request: Request, decision: &Decision) -> Option<Answer> {
    let role = &context.stored.role;
    let charter = role.charter();
    if charter.is_some_and(|(charter, stage)| charter.token == request.token && stage == Stage::Sealed) {
        return context.own_roster().map(|roster| Answer::Done(format!("founded cluster {}", roster.cluster)));
    }
    match (role, role.cluster()) {
        (Role::Fresh { .. }, _) if charter.is_some_and(|(_, stage)| stage == Stage::Sealed) => {
            Some(Answer::AlreadyExists("another node has just founded a cluster".to_owned()))
        }
        // A step may be about to turn a sign of a cluster into its ID.
        (Role::Fresh { .. }, _) if decision.step.is_some() => None,
        (Role::Fresh { .. }, _) => {
            let blocker = founding::draft(context, charter.map(|(charter, _)| charter.ballot)).err()?;
            let explained = format!("{}. {}", blocker.message, blocker.hint);
            match blocker.code {
                Code::Discovering | Code::Agreeing => None,
                Code::ClusterExists => Some(Answer::AlreadyExists(explained)),
                _ => Some(Answer::Refused(explained)),
            }
        }
        (_, Some(cluster)) => Some(Answer::AlreadyExists(format!("cluster {cluster} already exists"))),
        (_, None) => Some(Answer::AlreadyExists("this node has held data from a cluster".to_owned())),
    }
}

fn leave(context: &Context, request: Request) -> Option<Answer> {
    match &context.stored.role {
        Role::Fresh { .. } => Some(Answer::Refused("this node is in no cluster".to_owned())),
        Role::Outsider { .. } => None,
        Role::Retired { .. } => {
            let finished = context.stored.discard.is_none() && context.running().is_none();
            finished.then(|| Answer::Done("this node has left, and stays out until it is reset".to_owned()))
        }
        Role::Member(membership) => refusal_to_leave(context, request, membership).map(Answer::Refused),
    }
}

fn refusal_to_leave(context: &Context, request: Request, membership: &Membership) -> Option<String> {
    if let Err(blocker) = context.placement() {
        return Some(blocker.message);
    }
    // Refuse only on answers from after the request, and never while the removal may yet happen.
    let since = request.received.max(context.memory.acted);
    let heard = context.seen.peers.iter().all(|peer| peer.asked_since(since));
    if !heard || context.memory.sent_in_doubt(context.seen.now) {
        return None;
    }
    let Some(read) = context.read() else { return Some(format!("cluster {} has no quorum", membership.cluster)) };
    read.roster.member(membership.member)?;
    let blocker = check::foresee(context, read.roster, &Change::Leave { member: membership.member }).err()?;
    Some(format!("{}. {}", blocker.message, blocker.hint))
}
