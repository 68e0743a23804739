//! An operator's recovery: a new cluster of one, from this node's data or from a snapshot.
//!
//! 1. The report says that a recovery is under way, and every host is then asked. Of two nodes that reach each other, at
//!    least one sees the other's, so at most one goes on.
//! 2. The new data is built beside the old, which stays as it is.
//! 3. With etcd stopped, every host is asked again. One write of the stored role then decides for the new cluster.
//! 4. The rules in `data` set the old data aside, and put the new in its place.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    context::Context,
    doubt,
    step::{Answer, Decision, Step},
};
use crate::model::{
    Blocker, ClusterId, Code, Data, MemberId, Membership, Peer, Recovery, Revision, Role, Stage,
    Staging, Url, Version, listed,
};

/// How long an agent that answers gets to measure its data.
const MEASURING: Duration = Duration::from_secs(10);

/// How far the data on one node goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogPosition {
    /// `None` for this node.
    pub address: Option<IpAddr>,
    pub cluster_id: ClusterId,
    pub member_id: Option<MemberId>,
    /// The last log entry that it knows to be committed, if it can say.
    pub committed: Option<u64>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "one lives for the length of a plan"
)]
enum Progress {
    Wait(String),
    Act(Step),
    /// The new cluster is this node's, and the usual rules start it.
    Decided(ClusterId),
    Over(Answer),
}

/// The node's own rules rest until the recovery is decided, so that they neither start etcd nor found a cluster.
pub(super) fn pursue(context: &Context, recovery: Recovery, decision: Decision) -> Decision {
    let passing = |message| Blocker::passing(Code::Recovering, message);
    match progress(context, recovery) {
        _ if recovery.is_dry_run => decision,
        Progress::Wait(_) if decision.blocker.is_none() => Decision {
            step: None,
            want: None,
            ..decision
        },
        Progress::Wait(message) => Decision::wait(decision.phase, passing(message)),
        Progress::Act(step) => Decision::act(
            decision.phase,
            passing("making a new cluster".to_owned()),
            step,
        ),
        Progress::Over(_) => Decision {
            step: None,
            want: None,
            ..decision
        },
        Progress::Decided(_) => decision,
    }
}

pub(super) fn answer(context: &Context, recovery: Recovery) -> Option<Answer> {
    match progress(context, recovery) {
        Progress::Over(answer) => Some(answer),
        Progress::Decided(cluster) => context
            .own_roster()
            .map(|_| Answer::Done(format!("recovered as cluster {cluster}"))),
        Progress::Wait(_) | Progress::Act(_) => None,
    }
}

fn progress(context: &Context, recovery: Recovery) -> Progress {
    let refused = |why: String| Progress::Over(Answer::Refused(why));
    let staging = &context.seen.local.staging;
    match staging {
        Staging::Done { cluster, .. } if context.stored.role.cluster() == Some(*cluster) => {
            return Progress::Decided(*cluster);
        }
        Staging::Failed(cause) => return refused(format!("{cause}. Nothing was changed.")),
        _ => {}
    }
    // The installed etcd and the tool beside it make the new data.
    let peer_urls = match context.wanted().and(context.fit_to_start()) {
        Ok(placement) => Url::peers(&placement.advertised),
        Err(blocker) => return refused(blocker.explained()),
    };
    if let Err(why) = objection(context, recovery) {
        return refused(why);
    }
    let is_running = context.running().is_some();
    match staging {
        Staging::Working(work) => return Progress::Wait(work.clone()),
        Staging::Done { .. } if is_running => return Progress::Act(Step::StopEtcd),
        _ if !is_informed(context) => {
            return Progress::Wait("asking whether a quorum answers".to_owned());
        }
        _ => {}
    }
    if let Err(why) = compare(context, recovery) {
        return refused(why);
    }
    let clusters = known_clusters(context);
    match staging {
        _ if recovery.is_dry_run => Progress::Over(Answer::Done(match &clusters[..] {
            [] => "No quorum answers, and no reachable node knows of a cluster.".to_owned(),
            _ => format!(
                "No quorum answers. The new cluster supersedes {}.",
                listed(clusters)
            ),
        })),
        Staging::Done {
            cluster,
            member,
            supersedes,
        } => match clusters.iter().find(|it| !supersedes.contains(it)) {
            Some(other) => refused(format!(
                "cluster {other} appeared meanwhile. Nothing was changed: see status, and try again."
            )),
            None => {
                let own = Membership {
                    cluster: *cluster,
                    member: *member,
                    has_data: true,
                    charter: None,
                    proven: true,
                    supersedes: supersedes.clone(),
                };
                let release_of = |version: Version| version.release;
                let mut next = context.stored.restarted_as(own);
                // A binary that is newer than the one which made the data would raise its version, for good.
                let installed = context.wanted().ok().and_then(|wanted| wanted.version);
                next.rollout
                    .kept
                    .take_if(|kept| kept.version.map(release_of) > installed.map(release_of));
                Progress::Act(Step::Store(next))
            }
        },
        _ if is_running && !recovery.from_snapshot => Progress::Act(Step::StopEtcd),
        _ => Progress::Act(Step::Stage {
            peer_urls,
            supersedes: clusters,
            revision_ceiling: revision_ceiling(context),
        }),
    }
}

/// What forbids a recovery, as soon as it is known.
fn objection(context: &Context, recovery: Recovery) -> Result<(), String> {
    let since = context.memory.recovery_since();
    let reports = || {
        context
            .reports()
            .filter(move |(peer, _)| peer.agent_asked_since(since))
    };
    let by_read = context
        .reads()
        .find(|read| read.asked >= since)
        .map(|read| read.roster.cluster);
    if let Some(cluster) =
        by_read.or_else(|| reports().find(|(_, it)| it.serving)?.1.role.cluster())
    {
        return Err(format!(
            "cluster {cluster} has a quorum, so there is nothing to recover"
        ));
    }
    if let Some((peer, _)) = reports().find(|(_, report)| report.recovering) {
        return Err(format!(
            "{} is recovering too. See its status.",
            peer.address
        ));
    }
    if !recovery.is_forced
        && let Some(blocker) = doubt::about_any_quorum(context, since)
    {
        return Err(format!(
            "this node cannot tell whether a quorum answers: {} If it is certain that none does, give --force.",
            blocker.explained()
        ));
    }
    let mut roles = reports()
        .map(|(_, report)| &report.role)
        .chain([&context.stored.role]);
    let is_bound =
        |role: &Role| matches!(role.charter(), Some((_, Stage::Accepted | Stage::Sealed)));
    // Once a cluster is known to have existed, no charter can be sealed any more, and its holders join what they find.
    if known_clusters(context).is_empty() && roles.any(is_bound) {
        return Err(
            "a new cluster is being founded. Reset its nodes, and set bootstrap: manual."
                .to_owned(),
        );
    }
    match (&context.stored.role, &context.seen.local.data) {
        (Role::Retired { .. }, _) => Err("this node is retired. Reset it, or recover on another.".to_owned()),
        _ if recovery.from_snapshot => Ok(()),
        _ if context.is_learner() => {
            Err(format!("this member is a learner, and etcd cannot replay its log alone. {BY_COPY}"))
        }
        (Role::Member(_), Data::Member { .. }) => Ok(()),
        (_, Data::Unreadable(cause)) => Err(format!("{cause}. {BY_COPY}")),
        _ => Err("this node has no member's data. Recover on one that has, or give a snapshot with --from.".to_owned()),
    }
}

const BY_COPY: &str =
    "Recover on another node, or with --from and a copy from `quorumd snapshot --database`.";

/// Whether every host has been asked, and has had the time to say all that it can.
fn is_informed(context: &Context) -> bool {
    let (now, since) = (context.seen.now, context.memory.recovery_since());
    let mut holdings = holdings(context).into_iter();
    let is_measured = now.since(since) >= MEASURING
        || holdings.all(|it| it.committed.is_some() || it.member_id.is_none());
    // An etcd that has just started, or has just lost its leader, may be about to have a quorum.
    // One that turns the agent away never shows which, and only a forced recovery gets this far beside it.
    let is_certain = context.is_certainly_out() || context.own_rebuff().is_some();
    // So may other members that run. None starts while it sees this recovery, so one wait before the decision is enough.
    let may_elect = context
        .others()
        .any(|peer| peer.etcd_cluster().is_some() || peer.report().is_some_and(|it| it.etcd_runs));
    let is_last = matches!(context.seen.local.staging, Staging::Done { .. });
    let since = if may_elect && is_last {
        since + context.stall()
    } else {
        since
    };
    is_certain && is_measured && !context.seen.discovery.pending && context.has_heard_since(since)
}

/// Without a snapshot, no reachable node may hold more than this one.
fn compare(context: &Context, recovery: Recovery) -> Result<(), String> {
    if recovery.from_snapshot {
        return Ok(());
    }
    let own = context
        .memory
        .committed
        .ok_or_else(|| format!("this member's log cannot be read. {BY_COPY}"))?;
    for LogPosition {
        address,
        cluster_id,
        committed,
        ..
    } in holdings(context)
    {
        let Some(address) = address else { continue };
        if Some(cluster_id) != context.stored.role.cluster() {
            return Err(format!(
                "{address} holds the data of cluster {cluster_id}, which may be newer. {BY_COPY}"
            ));
        }
        let theirs = committed.ok_or_else(|| {
            format!(
                "{address} has data, and cannot say how far it goes. Stop that node, or use --from."
            )
        })?;
        if theirs > own {
            return Err(format!(
                "{address} is further ahead, at entry {theirs} against {own}. Recover on that node."
            ));
        }
    }
    Ok(())
}

fn revision_ceiling(context: &Context) -> Option<Revision> {
    let reported = context
        .reports()
        .filter_map(|(_, report)| report.revision_ceiling);
    let answered = context
        .seen
        .peers
        .iter()
        .filter_map(|peer| Some(peer.etcd_view()?.revision.ceiling()));
    reported
        .chain(answered)
        .chain(context.stored.revision_ceiling)
        .max()
}

fn known_clusters(context: &Context) -> Vec<ClusterId> {
    let roles = context
        .reports()
        .map(|(_, report)| &report.role)
        .chain([&context.stored.role]);
    let mut clusters: Vec<ClusterId> = roles
        .filter_map(Role::cluster)
        .chain(context.others().filter_map(Peer::etcd_cluster))
        .collect();
    clusters.sort();
    clusters.dedup();
    clusters
}

pub(super) fn holdings(context: &Context) -> Vec<LogPosition> {
    let of_agent = |address, role: &Role, committed| {
        let membership = role.membership().filter(|membership| membership.has_data)?;
        Some(LogPosition {
            address,
            cluster_id: membership.cluster,
            member_id: Some(membership.member),
            committed,
        })
    };
    let others = context.others().filter_map(|peer| match peer.report() {
        Some(report) => of_agent(Some(peer.address), &report.role, report.committed),
        None => Some(LogPosition {
            address: Some(peer.address),
            cluster_id: peer.etcd_cluster()?,
            member_id: peer.etcd_view().map(|view| view.member),
            committed: peer.etcd_view().map(|view| view.raft_index),
        }),
    });
    of_agent(None, &context.stored.role, context.memory.committed)
        .into_iter()
        .chain(others)
        .collect()
}
