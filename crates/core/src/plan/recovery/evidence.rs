//! What the reachable nodes hold, and whether they have all had their say.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    model::{ClusterId, MemberId, Peer, Revision, Role, Staging},
    plan::context::Context,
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

/// One for each reachable node that has data, this node first.
pub(in crate::plan) fn log_positions(context: &Context) -> Vec<LogPosition> {
    let own = position_in_role(None, &context.stored.role, context.memory.outage.committed);
    let others = context.others().filter_map(position_at);
    own.into_iter().chain(others).collect()
}

/// Goes by the host's agent or, if none answers, by its etcd.
fn position_at(peer: &Peer) -> Option<LogPosition> {
    let address = Some(peer.address);
    if let Some(report) = peer.report() {
        return position_in_role(address, &report.role, report.committed);
    }
    Some(LogPosition {
        address,
        cluster_id: peer.etcd_cluster()?,
        member_id: peer.etcd_view().map(|view| view.member),
        committed: peer.etcd_view().map(|view| view.raft_index),
    })
}

fn position_in_role(
    address: Option<IpAddr>,
    role: &Role,
    committed: Option<u64>,
) -> Option<LogPosition> {
    let membership = role.membership().filter(|membership| membership.has_data)?;
    Some(LogPosition {
        address,
        cluster_id: membership.cluster,
        member_id: Some(membership.member),
        committed,
    })
}

/// Whether every host has been asked, and has had the time to say all that it can.
pub(super) fn is_complete(context: &Context) -> bool {
    let mut since = context.memory.recovery_since();
    let is_measured = context.time_since(since) >= MEASURING
        || log_positions(context)
            .iter()
            .all(|position| position.committed.is_some() || position.member_id.is_none());

    // An etcd that has just started, or has just lost its leader, may be about to have a quorum.
    // One that turns the agent away never shows whether it has, and only a forced recovery gets
    // this far beside it.
    let is_certain = context.is_certainly_out() || context.own_rebuff().is_some();

    // Other members that run may be about to elect a leader too. None starts while it sees this
    // recovery, so one wait before the decision is enough.
    let may_elect = context.others().any(|peer| {
        peer.etcd_cluster().is_some() || peer.report().is_some_and(|report| report.etcd_runs)
    });
    let is_about_to_decide = matches!(context.seen.local.staging, Staging::Done { .. });
    if may_elect && is_about_to_decide {
        since = since + context.stall();
    }

    is_certain && is_measured && !context.seen.discovery.pending && context.has_heard_since(since)
}

/// Above every revision that a reachable node has seen.
pub(super) fn revision_ceiling(context: &Context) -> Option<Revision> {
    let reported = context
        .reports()
        .filter_map(|(_, report)| report.revision_ceiling);
    let answered = context
        .seen
        .peers
        .iter()
        .filter_map(|peer| Some(peer.etcd_view()?.revision.ceiling()));
    let of_others = reported.chain(answered).max();
    of_others.max(context.stored.revision_ceiling)
}

/// Every cluster that this node, another agent or another host's etcd names.
pub(super) fn known_clusters(context: &Context) -> Vec<ClusterId> {
    let mut clusters: Vec<ClusterId> = context
        .reports()
        .filter_map(|(_, report)| report.role.cluster())
        .chain(context.stored.role.cluster())
        .chain(context.others().filter_map(Peer::etcd_cluster))
        .collect();
    clusters.sort();
    clusters.dedup();
    clusters
}
