//! Members that are not where etcd has them registered: after an address change, or because a disk was copied.

use std::{net::IpAddr, time::Duration};

use super::context::Context;
use crate::model::{Blocker, Code, Member, MemberId, Membership, Placement, Roster, Url, listed};

/// How long a member without subnets waits for its registered address before it settles for another.
const ADDRESS_GRACE: Duration = Duration::from_secs(30);

/// Where the relay sends a connection that etcd addressed to a member's registered URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub registered: Url,
    /// `None` when the member has not moved, as far as is known.
    pub moved_to: Option<IpAddr>,
}

/// One route for each URL of each other member. The relay reaches nothing else.
pub(super) fn routes(context: &Context, membership: &Membership) -> Vec<Route> {
    let others = context
        .members()
        .iter()
        .filter(|member| member.id != membership.member);
    let routes = others.flat_map(|member| {
        let now_at = context
            .claimant(membership.cluster, member.id)
            .map_or(&[][..], |report| &report.advertised);
        member.peer_urls.iter().map(move |url| {
            let stayed = url
                .address()
                .is_none_or(|address| now_at.contains(&address));
            Route {
                registered: url.clone(),
                moved_to: now_at.first().copied().filter(|_| !stayed),
            }
        })
    });
    routes.collect()
}

/// A learner that has moved starts its join over, so the relay is of no use to it.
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
    let taken = |url: &Url| {
        roster
            .members
            .iter()
            .any(|other| other.id != member && other.peer_urls.contains(url))
    };
    let free = |mut url: Url| {
        while taken(&url) {
            url = url.placeholder();
        }
        url
    };
    let mut urls: Vec<Url> = Url::peers(&placement.advertised)
        .into_iter()
        .map(free)
        .collect();
    urls.sort();
    (roster.member(member)?.peer_urls != urls).then_some(urls)
}

/// Without subnets, the first address to appear may be a public one while the registered one is merely late.
pub(super) fn await_own_address(context: &Context, entry: Option<&Member>) -> Result<(), Blocker> {
    let Some(entry) = entry.filter(|entry| entry.addresses().next().is_some()) else {
        return Ok(());
    };
    let waited = context.seen.now.since(context.memory.network_since);
    if context.seen.policy.has_subnets
        || entry.is_registered_at(context.advertised())
        || waited >= ADDRESS_GRACE
    {
        return Ok(());
    }
    let (registered, held) = (listed(entry.addresses()), listed(context.advertised()));
    let message = format!(
        "waiting up to {} s for {registered} before moving to {held}",
        ADDRESS_GRACE.as_secs()
    );
    Err(Blocker::new(
        Code::NoAddress,
        message,
        "Set cluster.etcd.advertisedSubnets to keep etcd on one network.",
    ))
}

/// Says so if this disk is a copy, and another host has the better claim to its member.
pub(super) fn find_original(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
) -> Option<Blocker> {
    let at_home = entry.is_some_and(|entry| entry.is_registered_at(context.advertised()));
    let runs = context.running().is_some();
    let original = context.others().find(|peer| {
        let identity = (membership.cluster, membership.member);
        // Without an agent to ask, an etcd with this ID may be this node's own, seen through another address.
        let bare = !runs
            && peer.agent_failure().is_some()
            && peer
                .etcd_view()
                .is_some_and(|it| (it.cluster, it.member) == identity);
        let twin = peer
            .report()
            .filter(|report| report.member_of(membership.cluster) == Some(membership.member));
        let outranks = twin.is_some_and(|twin| {
            let twin_at_home = entry.is_some_and(|entry| entry.is_registered_at(&twin.advertised));
            (twin.etcd_runs, twin_at_home, twin.instance)
                > (runs, at_home, context.seen.local.instance)
        });
        bare || outranks
    })?;
    let message = format!(
        "this disk is a copy: member {} also lives at {}",
        membership.member, original.address
    );
    Some(Blocker::new(
        Code::Clone,
        message,
        "Reset this node, so that it joins as a member of its own.",
    ))
}
