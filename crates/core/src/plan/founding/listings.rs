//! A name or a server with several addresses is one candidate, so a node that has answered at one
//! of them need not answer at the others.

use std::{collections::BTreeSet, net::IpAddr};

use crate::{
    model::{Listing, NodeId, Origin},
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
    // While nodes are lacking, a silent address may be one of them.
    !listings.is_empty()
        && has_enough_nodes(context)
        && listings.iter().all(|listing| is_heard(context, listing))
}

fn has_enough_nodes(context: &Context) -> bool {
    let others: BTreeSet<NodeId> = context
        .reports()
        .filter(|(peer, _)| peer.origin == Origin::Listed)
        .map(|(_, report)| report.node)
        .collect();
    let found = others.len() + 1;
    context.seen.policy.size.is_none_or(|size| found >= size)
}

fn is_heard(context: &Context, listing: &Listing) -> bool {
    match nodes_at(context, listing) {
        0 => false,
        1 => true,
        // A name that several nodes share may have a node behind each address of one family.
        nodes => nodes >= largest_family(&listing.addresses),
    }
}

/// How many different nodes answer at the listing's addresses, this one included.
fn nodes_at(context: &Context, listing: &Listing) -> usize {
    let others: BTreeSet<NodeId> = context
        .reports()
        .filter(|(peer, _)| listing.addresses.contains(&peer.address))
        .map(|(_, report)| report.node)
        .collect();
    let leads_here =
        listing.has_this_node
            || context.seen.peers.iter().any(|peer| {
                listing.addresses.contains(&peer.address) && context.is_this_node(peer)
            });
    others.len() + usize::from(leads_here)
}

fn largest_family(addresses: &[IpAddr]) -> usize {
    let ipv4 = addresses.iter().filter(|address| address.is_ipv4()).count();
    ipv4.max(addresses.len() - ipv4)
}
