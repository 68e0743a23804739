//! Which etcd can open this member's data, and take part in its cluster.

use super::context::Context;
use crate::model::{Blocker, Code, Data, Release, Setup, Version, listed};

/// Earlier versions can leave a promoted member listed as a learner in the database, and 3.6
/// believes that list.
const LAST_STEP_BEFORE_3_6: Version = Version {
    release: Release::v3(5),
    patch: 26,
};

/// The release that a binary has to match, or be one ahead of.
fn current_release(context: &Context) -> Option<Release> {
    let of_cluster = context.read().and_then(|read| read.etcd.cluster_release);
    // In a downgrade the storage follows the cluster, and the older binary has to wait for both.
    let of_storage = context.own_view().and_then(|view| view.storage_release);
    // The data outranks what the agent remembers, which may be from before a downgrade.
    let contents = &context.seen.local.contents;
    let of_data = contents.release.or(context.stored.cluster_release);
    of_cluster.max(of_storage).max(of_data)
}

/// Whether the binary that last served can still open the data.
pub(super) fn check_kept(context: &Context, kept: &Setup) -> Result<(), Blocker> {
    // After a power cut the database may be older than the log, so here what the agent remembers
    // counts as well.
    let current = current_release(context).max(context.stored.cluster_release);
    match (kept.version, current) {
        (Some(version), Some(current)) if version.release < current => {
            version.release.check_against(current)
        }
        _ => Ok(()),
    }
}

/// Whether a binary that has yet to serve here may be started.
pub(super) fn check_new(context: &Context, setup: &Setup) -> Result<(), Blocker> {
    let Some(Version { release, .. }) = setup.version else {
        return Ok(());
    };
    let Some(current) = current_release(context) else {
        return Ok(());
    };
    release.check_against(current)?;

    let has_data = matches!(context.seen.local.data, Data::Member { .. });
    match (current.minor, release.minor) {
        (5, 6) if has_data => check_step_to_3_6(context),
        (6, 7) if has_data => check_step_to_3_7(context),
        (6, 7) => check_join_with_3_7(context),
        _ => Ok(()),
    }
}

fn check_step_to_3_6(context: &Context) -> Result<(), Blocker> {
    let running = context
        .running()
        .and_then(|(launch, _)| launch.setup.version);
    let last = running.or(context.kept().and_then(|kept| kept.version));
    if last.is_some_and(|last| last.release >= Release::v3(6)) {
        return Ok(());
    }

    let hint = format!(
        "Give every member etcd {LAST_STEP_BEFORE_3_6} or a later 3.5 first, and 3.6 after that."
    );
    if let Some(last) = last.filter(|last| *last < LAST_STEP_BEFORE_3_6) {
        let message = format!(
            "this member last ran etcd {last}, \
             and 3.6 needs data that {LAST_STEP_BEFORE_3_6} has mended"
        );
        return Err(Blocker::new(Code::EtcdVersion, message, hint));
    }

    let learners = &context.seen.local.contents.learners;
    let lists_a_voter = context.voters().any(|voter| learners.contains(&voter.id));
    // No cluster on 3.5 has two learners, which tells even when no member is known.
    if lists_a_voter || learners.len() > 1 {
        let message = format!(
            "this member's database lists voters as learners ({}), and etcd 3.6 believes it",
            listed(learners)
        );
        return Err(Blocker::new(Code::EtcdVersion, message, hint));
    }
    Ok(())
}

fn check_step_to_3_7(context: &Context) -> Result<(), Blocker> {
    if !context.seen.local.contents.replays_v2_entries {
        return Ok(());
    }
    let message = "this member's log holds requests from etcd 3.5, on which 3.7 panics, \
                   until 3.6 makes a raft snapshot";
    let hint = "It makes one every 10,000 writes. \
                To have one now, run 3.6 once with snapshot-count: 1 in extraArgs.";
    Err(Blocker::new(Code::EtcdVersion, message, hint))
}

fn check_join_with_3_7(context: &Context) -> Result<(), Blocker> {
    let mut reports = context.reports();
    let Some((peer, _)) = reports.find(|(_, report)| report.keeps_v2_entries) else {
        return Ok(());
    };
    let message = format!(
        "the member at {} could send requests from etcd 3.5, on which 3.7 panics",
        peer.address
    );
    let hint =
        "Join with etcd 3.6, or wait until the cluster has taken 15,000 writes since it left 3.5.";
    Err(Blocker::new(Code::EtcdVersion, message, hint))
}
