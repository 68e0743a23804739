//! A former member that meets the cluster which a recovery made from its own.

use super::{advice, context::Context, decision::Decision, doubt, step::Step};
use crate::model::{Blocker, Code, Discard, Membership, Phase, Report, Role, Stored, listed};

/// Leaves a cluster that has no quorum for its only successor. Meanwhile a stopped etcd stays
/// stopped.
pub(super) fn follow(context: &Context, membership: &Membership) -> Option<Decision> {
    let since = context.memory.outage.succeeded_since?;
    let successor = match context.successors()[..] {
        [only] if context.clusters_with_quorum().len() == 1 => only,
        _ => return stay_stopped(context, membership),
    };
    let does_own_cluster_serve = context
        .reports()
        .any(|(_, report)| report.serving && report.member_of(membership.cluster).is_some());
    if does_own_cluster_serve {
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
    if !context.is_certainly_out() || !context.has_searched_since(since) {
        return Some(Decision::wait(Phase::Waiting, blocker));
    }

    let cluster = Some(successor);
    let next = Stored {
        discard: Some(Discard::Superseded),
        cluster_release: None,
        ..context.stored.with_role(Role::Outsider { cluster })
    };
    Some(Decision::act(Phase::Waiting, blocker, Step::Store(next)))
}

/// While several clusters answer, the operator has to choose between them.
fn stay_stopped(context: &Context, membership: &Membership) -> Option<Decision> {
    if context.is_running() {
        return None;
    }
    let blocker = split(context, membership)?;
    Some(Decision::wait(Phase::Waiting, blocker))
}

/// Why a member that knows of a successor stays where it is.
pub(super) fn split(context: &Context, membership: &Membership) -> Option<Blocker> {
    let successors = listed(context.successors());
    if successors.is_empty() {
        return None;
    }
    let own = membership.cluster;
    let working = context.clusters_with_quorum();
    let message = if working.contains(&own) || working.len() == 1 {
        format!(
            "cluster {own} still has a quorum, though a recovery made {successors} its successor"
        )
    } else {
        format!(
            "cluster {own} was superseded, and several clusters answer: {}",
            listed(working)
        )
    };
    let hint = advice::CHOOSE_CLUSTER;
    Some(Blocker::new(Code::SplitCluster, message, hint))
}

/// Keeps a member from starting during a recovery. Former members that started then could have a
/// quorum again before the successor has one of its own.
pub(super) fn await_recovery(context: &Context, membership: &Membership) -> Result<(), Blocker> {
    if context.read().is_some() {
        return Ok(());
    }
    let has_recovered = |report: &Report| {
        let theirs = report.role.membership();
        theirs.is_some_and(|theirs| theirs.supersedes.contains(&membership.cluster))
    };
    let recoverer = context
        .reports()
        .find(|(_, report)| report.recovering || has_recovered(report));
    let Some((peer, _)) = recoverer else {
        return Ok(());
    };

    let message = format!(
        "{} is recovering this member's cluster, or has done so, and does not serve yet",
        peer.address
    );
    let hint = "This node joins once that one serves. If this lasts, see its status.";
    Err(Blocker::new(Code::Recovering, message, hint))
}
