//! Members that are not where etcd has them registered: after an address change, or because a disk
//! was copied.

use std::{net::IpAddr, time::Duration};

use super::context::Context;
use crate::model::{
    Blocker, Code, Member, MemberId, Membership, Peer, Placement, Roster, Token, Url, listed,
};

/// How long a member without subnets waits for its registered address before it settles for
/// another.
const ADDRESS_GRACE: Duration = Duration::from_secs(30);

/// Where the relay sends a connection that etcd addressed to a member's registered URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub registered: Url,
    /// `None` when the member has not moved, as far as is known.
    pub moved_to: Option<IpAddr>,
}

/// One route for each URL of each other member, and for any earlier URL that this node's etcd still
/// dials. The relay reaches nothing else.
pub(super) fn routes(context: &Context, membership: &Membership) -> Vec<Route> {
    let mut routes: Vec<Route> = Vec::new();
    for member in context.memory.dialled.iter().chain(context.members()) {
        if member.id == membership.member {
            continue;
        }
        for url in &member.peer_urls {
            if !routes.iter().any(|route| route.registered == *url) {
                routes.push(route(context, membership, member.id, url));
            }
        }
    }
    routes
}

fn route(context: &Context, membership: &Membership, member: MemberId, url: &Url) -> Route {
    let now_at = match context.claimant(membership.cluster, member) {
        Some(report) => report.advertised.as_slice(),
        None => &[],
    };
    let registered_at = context.addresses_of(url);
    let has_moved =
        !registered_at.is_empty() && !registered_at.iter().any(|address| now_at.contains(address));
    Route {
        registered: url.clone(),
        moved_to: if has_moved {
            now_at.first().copied()
        } else {
            None
        },
    }
}

/// Whether this node's etcd has missed a voter's move, and dials it where it no longer is. If that
/// voter leads, and holds a dead connection to this member, etcd waits minutes for TCP to notice.
pub(super) fn has_missed_a_move(context: &Context, membership: &Membership) -> bool {
    let Some(read) = context.read() else {
        return false;
    };
    let is_outdated = |voter: &Member, dialled: &Member| {
        let leads_nowhere = |url| route(context, membership, voter.id, url).moved_to.is_some();
        dialled.peer_urls != voter.peer_urls && dialled.peer_urls.iter().any(leads_nowhere)
    };
    context.memory.dialled.iter().any(|dialled| {
        let current = read.roster.member(dialled.id);
        let is_fellow = !context.is_learner() && dialled.id != membership.member;
        is_fellow && current.is_some_and(|voter| !voter.learner && is_outdated(voter, dialled))
    })
}

/// The members that this node's etcd dials where they no longer are, while it is behind the relay.
pub(super) fn relayed_to(context: &Context) -> Vec<Member> {
    let is_relayed = context.running().is_some_and(|(launch, _)| launch.relayed);
    let (true, Some(membership)) = (is_relayed, context.stored.role.membership()) else {
        return Vec::new();
    };
    let has_moved = |member: &&Member| {
        let mut urls = member.peer_urls.iter();
        urls.any(|url| {
            route(context, membership, member.id, url)
                .moved_to
                .is_some()
        })
    };
    context
        .memory
        .dialled
        .iter()
        .filter(has_moved)
        .cloned()
        .collect()
}

/// The URLs at which other members' etcds still dial this one. TLS goes through the relay end to
/// end, so this node's certificate has to cover them.
pub(super) fn former_urls(context: &Context, membership: &Membership) -> Vec<Url> {
    context
        .fellow_reports()
        .flat_map(|(_, report)| &report.relayed_to)
        .filter(|entry| entry.id == membership.member)
        .flat_map(|entry| entry.peer_urls.clone())
        .collect()
}

/// Whether another voter has moved. A learner that has moved starts its join over, so the relay is
/// of no use to it.
pub(super) fn needs_relay(context: &Context, membership: &Membership) -> bool {
    let leads_to_voter = |route: &Route| {
        context
            .voters()
            .any(|voter| voter.peer_urls.contains(&route.registered))
    };
    routes(context, membership)
        .iter()
        .any(|route| route.moved_to.is_some() && leads_to_voter(route))
}

/// The peer URLs that the member should be registered at, if they differ from those it has.
pub(super) fn new_urls(
    roster: &Roster,
    member: MemberId,
    placement: &Placement,
) -> Option<Vec<Url>> {
    let is_taken = |url: &Url| {
        roster
            .members
            .iter()
            .any(|other| other.id != member && other.peer_urls.contains(url))
    };
    let mut urls = Url::peers(&placement.advertised);
    for url in &mut urls {
        while is_taken(url) {
            *url = url.placeholder();
        }
    }
    urls.sort();
    (roster.member(member)?.peer_urls != urls).then_some(urls)
}

/// Without subnets, the first address to appear may be a public one while the registered one is
/// merely late.
pub(super) fn await_own_address(context: &Context, entry: Option<&Member>) -> Result<(), Blocker> {
    let Some(entry) = entry.filter(|entry| entry.addresses().next().is_some()) else {
        return Ok(());
    };
    if context.seen.policy.has_subnets
        || entry.is_registered_at(context.advertised())
        || context.time_since(context.memory.network.since) >= ADDRESS_GRACE
    {
        return Ok(());
    }

    let registered = listed(entry.addresses());
    let held = listed(context.advertised());
    let message = format!(
        "waiting up to {} s for {registered} before moving to {held}",
        ADDRESS_GRACE.as_secs()
    );
    let hint = "Set cluster.etcd.advertisedSubnets to keep etcd on one network.";
    Err(Blocker::new(Code::NoAddress, message, hint))
}

/// Says so if this disk is a copy, and another host has the better claim to its member.
pub(super) fn find_original(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
) -> Option<Blocker> {
    let original = context.others().find(|peer| {
        runs_member_without_agent(context, membership, peer)
            || has_better_claim(context, membership, entry, peer)
    })?;
    let message = format!(
        "this disk is a copy: member {} also lives at {}",
        membership.member, original.address
    );
    let hint = "Reset this node, so that it joins as a member of its own.";
    Some(Blocker::new(Code::Clone, message, hint))
}

/// Without an agent to ask, an etcd with this member's ID may be this node's own, seen through
/// another address. So it counts only while none runs here.
fn runs_member_without_agent(context: &Context, membership: &Membership, peer: &Peer) -> bool {
    let Some(view) = peer.etcd_view() else {
        return false;
    };
    let is_this_member = view.cluster == membership.cluster && view.member == membership.member;
    is_this_member && peer.agent_failure().is_some() && !context.is_running()
}

/// How good a node's claim to a member is. The fields are compared in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    runs_etcd: bool,
    is_at_registered_address: bool,
    instance: Token,
}

fn has_better_claim(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
    peer: &Peer,
) -> bool {
    let Some(report) = peer.report() else {
        return false;
    };
    if report.member_of(membership.cluster) != Some(membership.member) {
        return false;
    }

    let is_registered_at = |addresses: &[IpAddr]| {
        entry.is_some_and(|entry| context.is_registered_at(entry, addresses))
    };
    let theirs = Rank {
        runs_etcd: report.etcd_runs,
        is_at_registered_address: is_registered_at(&report.advertised),
        instance: report.instance,
    };
    let ours = Rank {
        runs_etcd: context.is_running(),
        is_at_registered_address: is_registered_at(context.advertised()),
        instance: context.seen.local.instance,
    };
    theirs > ours
}
