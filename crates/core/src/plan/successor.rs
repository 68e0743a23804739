//! A former member that meets the cluster which a recovery made from its own.

use super::{
    context::Context,
    doubt,
    step::{Decision, Step},
};
use crate::model::{Blocker, Code, Discard, Membership, Phase, Report, Role, Stored, listed};

pub(super) const CHOOSE: &str = "Decide which one holds your data, and reset the other's nodes.";

/// Leaves a cluster that has no quorum for its only successor. Meanwhile a stopped etcd stays stopped.
pub(super) fn follow(context: &Context, membership: &Membership) -> Option<Decision> {
    let since = context.memory.succeeded_since?;
    let ([successor], [_]) = (
        &context.successors()[..],
        &context.clusters_with_quorum()[..],
    ) else {
        let split = split(context, membership).filter(|_| context.running().is_none());
        return split.map(|blocker| Decision::wait(Phase::Waiting, blocker));
    };
    let is_served = context
        .reports()
        .any(|(_, it)| it.serving && it.member_of(membership.cluster).is_some());
    if is_served {
        return None;
    }
    if let Some(blocker) = doubt::in_own_cluster(context) {
        return Some(Decision::wait(Phase::Waiting, blocker));
    }
    let message = format!(
        "cluster {successor} supersedes this member's cluster {}",
        membership.cluster
    );
    let blocker = Blocker::passing(Code::Changing, message);
    let is_certain = context.is_certainly_out();
    if !is_certain
        || context.seen.discovery.pending
        || !context.others().all(|peer| peer.asked_since(since))
    {
        return Some(Decision::wait(Phase::Waiting, blocker));
    }
    let outsider = context.stored.with_role(Role::Outsider {
        cluster: Some(*successor),
    });
    let next = Stored {
        discard: Some(Discard::Superseded),
        cluster_release: None,
        ..outsider
    };
    Some(Decision::act(Phase::Waiting, blocker, Step::Store(next)))
}

/// Why a member that knows of a successor stays where it is.
pub(super) fn split(context: &Context, membership: &Membership) -> Option<Blocker> {
    let (own, successors) = (membership.cluster, listed(context.successors()));
    let message = match context.clusters_with_quorum() {
        _ if successors.is_empty() => return None,
        working if working.contains(&own) || working.len() == 1 => {
            format!(
                "cluster {own} still has a quorum, though a recovery made {successors} its successor"
            )
        }
        working => format!(
            "cluster {own} was superseded, and several clusters answer: {}",
            listed(working)
        ),
    };
    Some(Blocker::new(Code::SplitCluster, message, CHOOSE))
}

/// Former members that started now could have a quorum again before the successor has one of its own.
pub(super) fn await_recovery(context: &Context, membership: &Membership) -> Result<(), Blocker> {
    let supersedes = |report: &Report| {
        report
            .role
            .membership()
            .is_some_and(|it| it.supersedes.contains(&membership.cluster))
    };
    let found = context
        .reports()
        .find(|(_, report)| report.recovering || supersedes(report));
    let Some((peer, _)) = found.filter(|_| context.read().is_none()) else {
        return Ok(());
    };
    let message = format!(
        "{} is recovering this member's cluster, or has done so, and does not serve yet",
        peer.address
    );
    Err(Blocker::new(
        Code::Recovering,
        message,
        "This node joins once that one serves. If this lasts, see its status.",
    ))
}
