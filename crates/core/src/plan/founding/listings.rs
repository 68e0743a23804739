//! A name or a server with several addresses is one candidate, so a node that has answered at one
//! of them need not answer at the others. But several nodes may share a name, and a silent one may
//! hold a cluster. So an address is excused only on evidence that no further node is behind it.

use std::{collections::BTreeSet, net::IpAddr};

use crate::{
    model::{Listing, NodeId, Report},
    plan::context::Context,
};

/// Whether everything that lists this address has been heard from at another.
pub(super) fn is_spoken_for(context: &Context, address: IpAddr) -> bool {
    let listings: Vec<&Listing> = context
        .seen
        .discovery
        .listings
        .iter()
        .filter(|listing| listing.addresses.contains(&address))
        .collect();
    let is_heard = |listing: &&Listing| {
        is_claimed(context, listing, address) || has_a_node_for_each(context, listing)
    };
    !listings.is_empty() && listings.iter().all(is_heard)
}

/// Whether a node at one of the listing's addresses says that this one is its own too.
fn is_claimed(context: &Context, listing: &Listing, address: IpAddr) -> bool {
    let is_own = listing.has_this_node && context.seen.discovery.listed_at.contains(&address);
    is_own || reports_at(context, listing).any(|report| report.listed_at.contains(&address))
}

/// A node has an address in each family, so the larger family says how many nodes there can be.
fn has_a_node_for_each(context: &Context, listing: &Listing) -> bool {
    let others: BTreeSet<NodeId> = reports_at(context, listing)
        .map(|report| report.node)
        .collect();
    let leads_here =
        listing.has_this_node
            || context.seen.peers.iter().any(|peer| {
                listing.addresses.contains(&peer.address) && context.is_this_node(peer)
            });
    let nodes = others.len() + usize::from(leads_here);
    nodes >= largest_family(&listing.addresses)
}

fn reports_at<'a>(context: &Context<'a>, listing: &Listing) -> impl Iterator<Item = &'a Report> {
    context
        .reports()
        .filter(|(peer, _)| listing.addresses.contains(&peer.address))
        .map(|(_, report)| report)
}

fn largest_family(addresses: &[IpAddr]) -> usize {
    let ipv4 = addresses.iter().filter(|address| address.is_ipv4()).count();
    ipv4.max(addresses.len() - ipv4)
}
