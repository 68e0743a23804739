//! Tells this node's own cluster from a neighbour's. Two clusters may share a CA, and a host of one
//! may be listed in the other's config by mistake.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    context::{Context, Read},
    memory::{Acquaintance, Reservation},
};
use crate::model::{Blocker, ClusterId, Code, Member, Moment, Origin, Peer, Report, Role, Stored};

/// How long a cluster's voters get to say what it is called.
const VETTING: Duration = Duration::from_secs(5);
/// How long a node that knows one cluster has to see another before it joins that.
const FAMILIAR_AFTER: Duration = Duration::from_secs(30);
/// How many earlier values of `clusterName` a member keeps.
const MAX_NAMES: usize = 8;

/// The acquaintances to remember after this observation.
pub(super) fn advanced(context: &Context) -> BTreeMap<ClusterId, Acquaintance> {
    let mut acquaintances = BTreeMap::new();
    if context.stored.role.membership().is_some() {
        return acquaintances;
    }
    // Another name is not forgotten when a voter's agent, or the whole cluster, falls silent.
    for (cluster, known) in &context.memory.acquaintances {
        if matches!(known.reservation, Some(Reservation::OtherName(_))) {
            acquaintances.insert(*cluster, known.clone());
        }
    }
    let now = context.seen.now;
    let known_cluster = context.stored.role.cluster();
    let is_known_read = context
        .reads()
        .any(|read| Some(read.roster.cluster) == known_cluster);
    for read in context.reads() {
        let cluster = read.roster.cluster;
        let earlier = context.memory.acquaintances.get(&cluster);
        let alone_since = earlier.and_then(|earlier| earlier.alone_since);
        let mut acquaintance = Acquaintance {
            since: earlier.map_or(now, |earlier| earlier.since),
            alone_since: (!is_known_read).then(|| alone_since.unwrap_or(now)),
            reservation: None,
        };
        acquaintance.reservation = reservation(context, read, &acquaintance);
        acquaintances.insert(cluster, acquaintance);
    }
    acquaintances
}

fn reservation(context: &Context, read: Read, acquaintance: &Acquaintance) -> Option<Reservation> {
    let roster = read.roster;
    let known = context.stored.role.cluster();
    // A known ID outranks any name.
    if known.is_some_and(|known| known == roster.cluster || roster.supersedes.contains(&known)) {
        return None;
    }

    let is_tied = hosts_of(context, roster.cluster).any(|peer| is_tie(context, peer))
        || roster
            .members
            .iter()
            .any(|member| context.is_registered_here(member));
    if !is_tied {
        return Some(Reservation::Unlisted);
    }
    if let Some(reservation) = about_name(context, read, acquaintance.since) {
        return Some(reservation);
    }
    // While both clusters answer, that is a split, and neither is joined.
    let is_new = !context.has_rested(acquaintance.alone_since, FAMILIAR_AFTER);
    (known.is_some() && is_new).then_some(Reservation::Unfamiliar)
}

/// The hosts whose agent or etcd says that it is in this cluster.
fn hosts_of<'a>(context: &Context<'a>, cluster: ClusterId) -> impl Iterator<Item = &'a Peer> {
    context.others().filter(move |peer| {
        let membership = peer.report().and_then(|report| report.role.membership());
        peer.etcd_cluster() == Some(cluster)
            || membership.is_some_and(|membership| membership.cluster == cluster)
    })
}

/// Whether this node's own config or past leads to the host.
fn is_tie(context: &Context, peer: &Peer) -> bool {
    let discovery = &context.seen.discovery;
    match peer.origin {
        Origin::Listed | Origin::Hint | Origin::Own => true,
        // A former member's address may have gone to a neighbour, so a source has the last word.
        Origin::Member => context.stored.role.cluster().is_some() && !discovery.has_sources,
        // A node that has nowhere to look can only be found.
        Origin::Caller => !discovery.has_sources && !discovery.has_endpoint,
        Origin::Referred => false,
    }
}

/// A name blocks a join only when every voter reports one, and none has ever had this node's.
fn about_name(context: &Context, read: Read, since: Moment) -> Option<Reservation> {
    context.seen.local.cluster_name.as_ref()?;
    let cluster = read.roster.cluster;

    let mut theirs = None;
    let mut unheard: Vec<&Member> = Vec::new();
    for voter in read.roster.voters() {
        match context.claimant(cluster, voter.id) {
            Some(report) => theirs = Some(other_name(context, report)?),
            None => unheard.push(voter),
        }
    }
    if unheard.is_empty() {
        return theirs.cloned().map(Reservation::OtherName);
    }
    if let Some(known @ Reservation::OtherName(_)) = context.reservation_about(cluster) {
        return Some(known.clone());
    }

    let was_asked = |voter: &&Member| {
        let mut hosts = context.others().filter(|peer| peer.hosts(voter));
        context.is_registered_here(voter) || hosts.any(|peer| peer.agent_asked_since(since))
    };
    let has_no_agents = theirs.is_none() && unheard.iter().all(was_asked);
    let is_waiting = !has_no_agents && context.time_since(since) < VETTING;
    is_waiting.then_some(Reservation::Unvetted)
}

/// The name that an agent goes by, unless it has had this node's. An absent name matches any.
fn other_name<'r>(context: &Context, report: &'r Report) -> Option<&'r String> {
    let ours = context.seen.local.cluster_name.as_ref()?;
    if report.cluster_names.contains(ours) {
        return None;
    }
    report.cluster_names.last()
}

/// Whether a member's word is enough for a fresh node to take that member's cluster for its own.
pub(super) fn may_believe(context: &Context, peer: &Peer, report: &Report) -> bool {
    let has_reservation = report
        .role
        .cluster()
        .is_some_and(|cluster| context.reservation_about(cluster).is_some());
    is_tie(context, peer) && other_name(context, report).is_none() && !has_reservation
}

/// The voters that have to be asked before a cluster can be accepted. A voter that was only
/// referred to refers to nobody, so that a cluster is forgotten once nothing else leads to it.
pub(super) fn referrals(context: &Context) -> Vec<Member> {
    let mut voters = Vec::new();
    for peer in context.others() {
        if let Some(roster) = peer.roster()
            && peer.origin != Origin::Referred
            && context.reservation_about(roster.cluster).is_some()
        {
            // Only a look-up shows whether a member's name stands for this node.
            let has_name = |voter: &Member| voter.host_names().next().is_some();
            let is_worth_asking = |voter: &&Member| is_tie(context, peer) || has_name(voter);
            voters.extend(roster.voters().filter(is_worth_asking).cloned());
        }
    }
    voters
}

/// Why this node joins none of the clusters that answer.
pub(super) fn blocker(context: &Context) -> Option<Blocker> {
    let clusters = context.clusters_with_quorum();
    let cluster = *clusters.first()?;
    if !context.joinable_clusters().is_empty() {
        return None;
    }
    Some(match context.reservation_about(cluster)? {
        Reservation::Unlisted => Blocker::new(
            Code::WrongCluster,
            format!("cluster {cluster} calls this node, whose discovery lists none of its hosts"),
            "If this node belongs there, list one of that cluster's hosts. \
             If not, take this node out of that cluster's discovery.",
        ),
        Reservation::OtherName(theirs) => {
            let ours = context.seen.local.cluster_name.as_deref()?;
            Blocker::new(
                Code::WrongCluster,
                format!("cluster {cluster} is called {theirs:?}, and this node's config {ours:?}"),
                "Correct this node's discovery, or its clusterName.",
            )
        }
        Reservation::Unvetted => Blocker::passing(
            Code::Discovering,
            format!("asking the voters of cluster {cluster} for its name"),
        ),
        Reservation::Unfamiliar => Blocker::new(
            Code::WrongCluster,
            format!("cluster {cluster} answers, and is not the one that this node knows"),
            format!(
                "This node joins it after {} s. If it should not, correct its discovery.",
                FAMILIAR_AFTER.as_secs()
            ),
        ),
    })
}

/// What a node with no member makes of the cluster that it knows.
#[derive(PartialEq, Eq)]
pub(super) enum Standing {
    Listed,
    /// Its introducers are not listed, and discovery has yet to finish.
    Undecided,
    /// It answers, and the config no longer leads to it.
    Mistaken,
}

pub(super) fn standing(context: &Context) -> Standing {
    let introducers = &context.stored.introducers;
    let Some(cluster) = context.stored.role.cluster() else {
        return Standing::Listed;
    };
    // Silence and errors prove nothing, so only a cluster that answers is ever forgotten.
    let discovery = &context.seen.discovery;
    let has_failed = !discovery.failed_sources.is_empty()
        || discovery
            .unresolved
            .iter()
            .any(|name| name.origin == Origin::Listed);
    let is_introduced = context
        .others()
        .any(|peer| peer.origin == Origin::Listed && introducers.contains(&peer.address));
    if introducers.is_empty() || is_introduced || has_failed {
        return Standing::Listed;
    }

    let is_configured = |peer: &Peer| matches!(peer.origin, Origin::Listed | Origin::Hint);
    if hosts_of(context, cluster).next().is_none() || hosts_of(context, cluster).any(is_configured)
    {
        return Standing::Listed;
    }
    if context.has_searched_since(context.recently()) {
        Standing::Mistaken
    } else {
        Standing::Undecided
    }
}

/// The node has still seen a cluster, so it goes on vetoing any founding.
pub(super) fn forgotten(stored: &Stored) -> Stored {
    Stored {
        members: Vec::new(),
        cluster_release: None,
        introducers: Vec::new(),
        ..stored.with_role(Role::Outsider { cluster: None })
    }
}

/// The introducers to store beside this role. They stay as they are for as long as one is listed.
pub(super) fn introducers(context: &Context, role: &Role) -> Vec<IpAddr> {
    let Role::Outsider {
        cluster: Some(cluster),
    } = role
    else {
        return Vec::new();
    };
    let known = &context.stored.introducers;
    let listed: Vec<IpAddr> = hosts_of(context, *cluster)
        .filter(|peer| peer.origin == Origin::Listed)
        .map(|peer| peer.address)
        .collect();
    if listed.is_empty() || listed.iter().any(|address| known.contains(address)) {
        return known.clone();
    }
    listed
}

/// The names that this node's cluster has had, the current one last.
pub(super) fn names(context: &Context) -> Vec<String> {
    let mut names = context.stored.cluster_names.clone();
    if let Some(current) = &context.seen.local.cluster_name {
        names.retain(|name| name != current);
        names.push(current.clone());
    }
    names.split_off(names.len().saturating_sub(MAX_NAMES))
}
