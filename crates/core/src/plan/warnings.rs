//! The warnings in a node's status: about its cluster, its room, and its own etcd's setup.

use super::{alarms, context::Context, defrag, doubt, hold, restart, setup, trial};
use crate::model::{Code, Member, Peer, Roster, Stop, readable_size};

pub(super) fn about_cluster(context: &Context, roster: &Roster) -> Vec<String> {
    let mut warnings = Vec::new();
    for member in &roster.members {
        warnings.extend(silence(context, roster, member));
    }
    for (peer, report) in context.reports() {
        if report.size != context.seen.policy.size {
            let theirs = size_text(report.size);
            let ours = size_text(context.seen.policy.size);
            warnings.push(format!(
                "{} is configured with size {theirs}, and this node with {ours}",
                peer.address
            ));
        }
    }
    // A leave that was cut short leaves two voters, and either's failure then stops the cluster.
    if context.seen.policy.size == Some(1) && roster.voters().count() == 2 {
        warnings.push(
            "size is 1, and the cluster has two voters; run `quorumd leave` on one".to_owned(),
        );
    }
    for other in context.clusters_with_quorum() {
        if other != roster.cluster {
            warnings.push(format!(
                "{}: discovery also leads to cluster {other}",
                Code::SplitCluster
            ));
        }
    }
    warnings.extend(alarms::warnings(context, roster));
    warnings.extend(defrag::warning(context, roster));
    for member in &roster.members {
        if let Some(blocker) = doubt::about(context, member) {
            warnings.push(format!("{}: {}", blocker.code, blocker.explained()));
        }
    }
    warnings
}

fn silence(context: &Context, roster: &Roster, member: &Member) -> Option<String> {
    if context.is_confirmed_dead(roster, member) && !member.learner {
        return Some(format!(
            "voter {member} is dead; a new node would take its place"
        ));
    }
    if context.shows_life(roster.cluster, member) || context.is_paused(member.id) {
        return None;
    }

    // A fellow founder's report may be from before its start.
    let is_starting = |peer: &Peer| {
        peer.report()
            .is_some_and(|report| report.role.is_founding())
    };
    let was_asked = context
        .others()
        .any(|peer| peer.hosts(member) && peer.etcd.is_some() && !is_starting(peer));
    (was_asked && member.has_started()).then(|| format!("member {member} does not answer"))
}

fn size_text(size: Option<usize>) -> String {
    match size {
        Some(size) => size.to_string(),
        None => "none".to_owned(),
    }
}

/// Warns before the disk or the quota fills. The texts hold no figure that moves, since each new
/// text is logged.
pub(super) fn about_room(context: &Context) -> Vec<String> {
    const AMPLE_ROOM: u64 = 4 << 30;
    /// The WAL grows by two segments of 64 MB.
    const ROOM_FOR_THE_LOG: u64 = 128 << 20;

    let local = &context.seen.local;
    let database = database_bytes(context);
    let mut warnings = Vec::new();

    // A defragmentation, and a snapshot from the leader, each write a second copy of the database.
    let needed = database.saturating_add(ROOM_FOR_THE_LOG);
    let comfortable = (local.disk_bytes / 100 * 15).min(AMPLE_ROOM);
    if local.free_bytes < needed.max(comfortable) {
        warnings.push(
            "etcd's disk is nearly full. Free some space, or grow the file system.".to_owned(),
        );
    }

    let quota = defrag::quota(context);
    let has_alarm = context.read().is_some_and(|read| read.roster.no_space);
    if database > quota / 5 * 4 && !has_alarm {
        warnings.push(format!(
            "etcd's database has over 80% of its quota of {}, at which writes stop. \
             Delete keys and compact, or raise quota-backend-bytes.",
            readable_size(quota)
        ));
    }
    warnings
}

/// The size that etcd holds against its quota. The file may be allocated further than that.
pub(super) fn database_bytes(context: &Context) -> u64 {
    context.own_view().map_or(0, |view| view.database.size)
}

/// How this node's etcd differs from what is asked of it.
pub(super) fn about_setup(context: &Context) -> Vec<String> {
    let mut warnings = Vec::new();
    match context.image_on_trial() {
        Some(image) => warnings.push(format!(
            "the image {} is on trial here, until the node has served for {} s",
            image.id,
            context.seen.policy.soak.as_secs()
        )),
        None => warnings.extend(failed_trial(context).or_else(|| open_trial(context))),
    }
    if let Err(blocker) = setup::pending(context) {
        warnings.push(format!(
            "etcd keeps its old settings: {}",
            blocker.explained()
        ));
    }
    if restart::is_pending(context) {
        warnings.push(pending_restart(context));
    }
    warnings
}

fn failed_trial(context: &Context) -> Option<String> {
    let exited = match &context.seen.local.last_stop {
        Some(Stop::Exited(launch)) => Some(launch),
        _ => None,
    };
    let launch = context.on_trial().or(exited)?;
    let failure = context.memory.trials.marks.failure_of(&launch.setup)?;
    match setup::way_back(context) {
        Ok(_) => Some(format!("{failure}; this member goes back")),
        Err(why) => Some(format!("{failure}; it is started again, since {why}")),
    }
}

fn open_trial(context: &Context) -> Option<String> {
    let changes = trial::changes(context, &context.on_trial()?.setup);
    let soak = context.seen.policy.soak.as_secs();
    let risk = match setup::way_back(context) {
        Ok(_) => String::new(),
        Err(why) => format!("; there is no way back, since {why}"),
    };
    Some(format!(
        "the change of {changes} is on trial here, until it has served for {soak} s{risk}"
    ))
}

fn pending_restart(context: &Context) -> String {
    if let Err(blocker) = restart::can_restart(context) {
        return format!("etcd keeps its old settings: {}", blocker.message);
    }
    if context.voters().count() < 3 {
        return "etcd must restart, which pauses a cluster of fewer than three voters".to_owned();
    }
    let change = restart::routine(context.own_member().unwrap_or_default());
    let reason = match hold::check(context, &change) {
        Ok(()) => String::new(),
        Err(blocker) => format!("; {}", blocker.message),
    };
    format!("etcd restarts when its turn comes and the other voters are healthy{reason}")
}
