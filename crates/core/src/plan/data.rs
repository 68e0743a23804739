//! Keeps the stored role and etcd's data directory in step. These rules come before those of any role.

use super::{
    context::Context,
    step::{Decision, Step},
    trial,
};
use crate::model::{
    Blocker, Code, Data, Discard, Membership, NodeId, Phase, Role, Stage, Staging, Stored,
};

pub(super) fn reconcile(context: &Context) -> Option<Decision> {
    let (stored, data) = (context.stored, &context.seen.local.data);
    let retired = matches!(stored.role, Role::Retired { .. });
    let act = |message: &str, step| {
        let phase = if retired {
            Phase::Retired
        } else {
            Phase::Waiting
        };
        Some(Decision::act(
            phase,
            Blocker::passing(Code::Changing, message),
            step,
        ))
    };

    if let Some((message, step)) = staged_step(context) {
        return act(message, step);
    }
    if let Some(reason) = stored.discard {
        let step = match data {
            _ if context.running().is_some() => Step::StopEtcd,
            Data::Empty => Step::Store(Stored {
                discard: None,
                ..stored.clone()
            }),
            _ => Step::DiscardData(reason),
        };
        return act("putting the old member's data away", step);
    }
    if retired {
        return context
            .running()
            .and_then(|_| act("this member is retired", Step::StopEtcd));
    }

    let charter = stored
        .role
        .charter()
        .filter(|(it, stage)| *stage == Stage::Sealed && it.founder(stored.node).is_some());
    let owns_etcd = charter.is_some() || stored.role.membership().is_some();
    if let (Data::Unreadable(cause), Some(own)) =
        (&context.seen.local.staged, stored.role.membership())
        && *data != own.data()
    {
        let hint =
            "It may be the data of a recovery that was cut short. Repair it, or move it away.";
        return Some(Decision::wait(
            Phase::Waiting,
            Blocker::new(Code::DataUnreadable, cause, hint),
        ));
    }
    match data {
        // The WAL says who this member is. That covers a first start, and data that came from elsewhere.
        &Data::Member { cluster, member } => {
            let known = stored
                .role
                .membership()
                .filter(|it| (it.cluster, it.member) == (cluster, member));
            let (phase, next) = match (known, &stored.role) {
                (Some(known), _) if known.has_data => return None,
                (Some(known), _) => (
                    Phase::Joining,
                    stored.with_role(Role::Member(Membership {
                        has_data: true,
                        ..known.clone()
                    })),
                ),
                (None, role) => {
                    let charter = charter
                        .filter(|_| role.membership().is_none())
                        .map(|(charter, _)| charter.clone());
                    let phase = if charter.is_some() {
                        Phase::Founding
                    } else {
                        Phase::Waiting
                    };
                    let membership = Membership {
                        cluster,
                        member,
                        has_data: true,
                        proven: charter.is_none(),
                        charter,
                        supersedes: Vec::new(),
                    };
                    (phase, stored.restarted_as(membership))
                }
            };
            Some(Decision::act(
                phase,
                Blocker::passing(Code::Starting, "etcd is starting"),
                Step::Store(next),
            ))
        }
        // A member's own etcd gets to try, since its error says more than ours.
        Data::Unreadable(_) if stored.role.membership().is_some_and(|it| it.has_data) => None,
        Data::Unreadable(_) if owns_etcd && context.running().is_some() => None,
        // It is set aside, not deleted, if the recovery succeeds.
        Data::Unreadable(_) if context.recovery().is_some() => None,
        Data::Unreadable(cause) => {
            let hint = "It may hold a cluster's only data, so it is left as it is. Repair it, or move it away.";
            Some(Decision::wait(
                Phase::Waiting,
                Blocker::new(Code::DataUnreadable, cause, hint),
            ))
        }
        _ if owns_etcd => None,
        _ if context.running().is_some() => act("etcd runs here without a member", Step::StopEtcd),
        // Remains that this agent did not make are from a join or a member, so a cluster has existed.
        Data::Partial => {
            let role = Role::Outsider {
                cluster: stored.role.cluster(),
            };
            let next = Stored {
                discard: Some(Discard::Incomplete),
                ..stored.with_role(role)
            };
            act("etcd's data directory has no usable WAL", Step::Store(next))
        }
        // An image made from a booted node carries that node's ID. One that nothing depends on is simply drawn again.
        Data::Empty
            if stored.role.charter().is_none()
                && context.reports().any(|(_, it)| it.node == stored.node) =>
        {
            let next = Stored {
                node: NodeId(context.seen.entropy.0),
                ..stored.clone()
            };
            act("another node has this node's ID", Step::Store(next))
        }
        Data::Empty => None,
    }
}

/// The stored role decides a recovery. Once it names the staged member, that data goes in place whatever happens in
/// between. Until then, the data goes when its request does.
fn staged_step(context: &Context) -> Option<(&'static str, Step)> {
    let staged = &context.seen.local.staged;
    if matches!(staged, Data::Empty | Data::Unreadable(_)) {
        return None;
    }
    if context
        .stored
        .role
        .membership()
        .is_none_or(|own| *staged != own.data())
    {
        let is_wanted = context.recovery().is_some() && context.seen.local.staging != Staging::Idle;
        return (!is_wanted).then_some(("tidying up after a recovery", Step::DropStaged));
    }
    let step = match context.seen.local.data {
        _ if context.running().is_some() => Step::StopEtcd,
        Data::Empty => Step::InstallStaged,
        _ => Step::DiscardData(Discard::Superseded),
    };
    Some(("putting the recovered data in place", step))
}

/// Saves what a quorum has shown, for use when there is none, and what is known of setups.
pub(super) fn remember(context: &Context) -> Option<Step> {
    let mut next = context.stored.clone();
    next.rollout.marks.clone_from(&context.memory.marks);
    if let Some(setup) = trial::newly_served(context) {
        next.rollout.kept = Some(setup.clone());
    }
    let has_a_cluster = matches!(next.role, Role::Member(_) | Role::Outsider { .. });
    if let Some(read) = context
        .read()
        .filter(|read| has_a_cluster && context.is_up_to_date(*read))
    {
        match &mut next.role {
            Role::Member(membership) => membership.proven = true,
            role => {
                *role = Role::Outsider {
                    cluster: Some(read.roster.cluster),
                }
            }
        }
        next.members.clone_from(&read.roster.members);
        next.cluster_release = read.etcd.cluster_release.or(next.cluster_release);
        next.revision_ceiling = next
            .revision_ceiling
            .max(Some(read.etcd.revision.ceiling()));
    }
    (next != *context.stored).then_some(Step::Store(next))
}
