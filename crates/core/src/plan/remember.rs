//! Saves what a quorum has shown, for use when there is none, and what is known of setups.

use super::{
    context::{Context, Read},
    neighbour,
    step::Step,
    trial,
};
use crate::model::{Role, Stored};

/// `None` when the stored state is up to date.
pub(super) fn step(context: &Context) -> Option<Step> {
    // A new file would hide that it was damaged, and so make the operator's choice.
    if context.has_lost_a_recovery() {
        return None;
    }
    let mut next = context.stored.clone();
    next.rollout.marks.clone_from(&context.memory.trials.marks);
    if let Some(setup) = trial::newly_served(context) {
        next.rollout.kept = Some(setup.clone());
    }
    if let Some(read) = context.up_to_date_read() {
        add_read(&mut next, read);
    }
    next.introducers = neighbour::introducers(context, &next.role);
    if next.role.membership().is_some() {
        next.cluster_names = neighbour::names(context);
    }
    (next != *context.stored).then_some(Step::Store(next))
}

fn add_read(next: &mut Stored, read: Read) {
    match &mut next.role {
        Role::Member(membership) => membership.proven = true,
        Role::Outsider { cluster } => *cluster = Some(read.roster.cluster),
        Role::Fresh { .. } | Role::Retired { .. } => return,
    }
    next.members.clone_from(&read.roster.members);
    next.cluster_release = read.etcd.cluster_release.or(next.cluster_release);
    let ceiling = read.etcd.revision.ceiling();
    next.revision_ceiling = next.revision_ceiling.max(Some(ceiling));
}
