//! Whether the candidates allow founding. Silence, an error or a timeout is never evidence that no
//! cluster exists.

use super::listings;
use crate::{
    model::{
        Ballot, Blocker, ClusterId, Code, Failure, Founder, Moment, NodeId, Operation, Origin,
        Peer, Report, Request, Role, Stage, Url, listed,
    },
    plan::{advice, context::Context, neighbour, report},
};

/// Who would found, and whose consent that needs.
pub(in crate::plan) struct Draft {
    pub founders: Vec<Founder>,
    pub witnesses: Vec<NodeId>,
}

/// What a candidate where nothing listens means for founding.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Silence {
    Blocks,
    Overridden,
}

/// The charter that this node would propose now. `own` is the ballot of the one that it holds.
pub(in crate::plan) fn draft(context: &Context, own: Option<Ballot>) -> Result<Draft, Blocker> {
    match bootstrap_request(context) {
        Some(request) => by_operator(context, own, request.received),
        None => automatic(context, own),
    }
}

pub(super) fn bootstrap_request(context: &Context) -> Option<Request> {
    context
        .seen
        .request
        .filter(|request| request.operation == Operation::Bootstrap)
}

/// A cluster that is proven to have existed: it has a quorum now, or one of its members has seen it
/// have one. One that may be a neighbour's does not count, and only vetoes.
pub(super) fn proven_cluster(context: &Context) -> Option<ClusterId> {
    if let Some(cluster) = context.joinable_clusters().first() {
        return Some(*cluster);
    }
    context
        .reports()
        .filter(|(peer, report)| neighbour::may_believe(context, peer, report))
        .filter_map(|(_, report)| report.role.membership())
        .find(|membership| membership.proven)
        .map(|membership| membership.cluster)
}

/// Anything, at any candidate or hint, that may be a cluster or become one. The charter of `own`
/// ballot is not counted.
pub(super) fn veto(context: &Context, own: Option<Ballot>) -> Result<(), Blocker> {
    for (peer, report) in context.reports() {
        veto_by_report(peer, report, own)?;
    }
    for peer in &context.seen.peers {
        veto_by_etcd(peer)?;
    }
    Ok(())
}

fn veto_by_report(peer: &Peer, report: &Report, own: Option<Ballot>) -> Result<(), Blocker> {
    let address = peer.address;
    if report.recovering {
        return Err(exists(format!("{address} is recovering a cluster")));
    }
    match (&report.role, report.role.charter()) {
        (_, Some((charter, _))) if Some(charter.ballot) == own => Ok(()),
        (Role::Fresh { .. }, None | Some((_, Stage::Proposed))) => Ok(()),
        (Role::Fresh { .. }, Some((_, Stage::Accepted | Stage::Renounced))) => {
            let message = format!("{address} is bound by another charter");
            let hint = "Bring back the node that proposed it. \
                        If that node is gone for good, reset every node.";
            Err(Blocker::new(Code::Agreeing, message, hint))
        }
        (Role::Fresh { .. }, Some((_, Stage::Sealed))) => {
            let message = format!("{address} holds a sealed charter for a cluster");
            Err(exists(message))
        }
        (role, _) => {
            let cluster = match role.cluster() {
                Some(id) => format!("cluster {id}"),
                None => "a cluster".to_owned(),
            };
            Err(exists(format!("{address} has held or seen {cluster}")))
        }
    }
}

fn veto_by_etcd(peer: &Peer) -> Result<(), Blocker> {
    if let Some(cluster) = peer.etcd_cluster() {
        let message = format!("etcd at {} belongs to cluster {cluster}", peer.address);
        return Err(exists(message));
    }
    if let Some(failure) = peer.etcd_failures().find(|failure| failure.listening) {
        let message = format!(
            "something listens on the etcd ports of {}: {failure}",
            peer.address
        );
        let hint = advice::for_failure(failure);
        return Err(Blocker::new(Code::ClusterExists, message, hint));
    }
    Ok(())
}

fn exists(message: String) -> Blocker {
    let hint = "This node joins that cluster once it has a quorum.";
    Blocker::new(Code::ClusterExists, message, hint)
}

/// The draft for automatic founding, which needs a clear answer from every source and every
/// candidate.
pub(super) fn automatic(context: &Context, own: Option<Ballot>) -> Result<Draft, Blocker> {
    check_answers(context, own, context.recently(), Silence::Blocks)?;
    let size = match context.seen.policy.size {
        Some(size) if context.seen.policy.auto_bootstrap => size,
        _ => return Err(needs_bootstrap(context)),
    };
    if let Some(veto) = &context.seen.discovery.snapshot_veto {
        return Err(veto.clone());
    }

    let mut candidates: Vec<(&Peer, &Report)> = context
        .reports()
        .filter(|(peer, _)| peer.origin == Origin::Listed)
        .collect();
    candidates.sort_by_key(|(_, report)| report.node);
    candidates.dedup_by_key(|(_, report)| report.node);
    check_ready(&candidates, size)?;
    check_listed(context)?;
    check_count(candidates.len() + 1, size)?;

    let own = report::of(context);
    let all = || candidates.iter().map(|(_, report)| *report).chain([&own]);
    let mut founders: Vec<Founder> = all().map(founder).collect();
    // etcd asks its peers in this order whether it was bootstrapped before, and waits 1 s on one
    // that is half started.
    founders.sort_by(|left, right| left.peer_urls.cmp(&right.peer_urls));
    founders.truncate(size);
    Ok(Draft {
        founders,
        witnesses: sorted_ids(all()),
    })
}

/// Every candidate must have this node's size, and an address.
fn check_ready(candidates: &[(&Peer, &Report)], size: usize) -> Result<(), Blocker> {
    for (peer, report) in candidates {
        let theirs = match report.size {
            Some(theirs) if theirs == size => continue,
            Some(theirs) => format!("size {theirs}"),
            None => "no size".to_owned(),
        };
        let message = format!(
            "{} is configured with {theirs}, and this node with size {size}",
            peer.address
        );
        let hint = "Give every node the same config.";
        return Err(Blocker::new(Code::ConfigDiffers, message, hint));
    }
    for (peer, report) in candidates {
        if report.advertised.is_empty() {
            let message = format!("the node at {} has no address for etcd yet", peer.address);
            let hint = "Its own status says why.";
            return Err(Blocker::new(Code::PeersUnreachable, message, hint));
        }
    }
    Ok(())
}

/// Discovery must list this node, by one of its own addresses or by one that leads to it.
fn check_listed(context: &Context) -> Result<(), Blocker> {
    let is_alias = |peer: &Peer| peer.origin == Origin::Listed && context.is_this_node(peer);
    if context.seen.discovery.lists_this_node || context.seen.peers.iter().any(is_alias) {
        return Ok(());
    }
    let message = "discovery does not list this node, so it does not found";
    let hint = "It joins once the listed nodes have founded. If it should be one of them, list it.";
    Err(Blocker::new(Code::TooFewNodes, message, hint))
}

fn check_count(found: usize, size: usize) -> Result<(), Blocker> {
    if found >= size {
        return Ok(());
    }
    let message = format!("discovery finds {found} of the {size} nodes that founding needs");
    let hint = "Start or list more nodes, or lower size.";
    Err(Blocker::new(Code::TooFewNodes, message, hint))
}

/// The draft for an operator's bootstrap, which overrides silent candidates and nothing else.
fn by_operator(context: &Context, own: Option<Ballot>, received: Moment) -> Result<Draft, Blocker> {
    let since = context.recently().max(received);
    check_answers(context, own, since, Silence::Overridden)?;

    let own = report::of(context);
    let witnesses = sorted_ids(context.reports().map(|(_, report)| report).chain([&own]));
    Ok(Draft {
        founders: vec![founder(&own)],
        witnesses,
    })
}

/// Requires a result from every port of every host, asked for after `since`, and none that forbids
/// founding.
fn check_answers(
    context: &Context,
    own: Option<Ballot>,
    since: Moment,
    silence: Silence,
) -> Result<(), Blocker> {
    context.fit_to_start()?;
    context.wanted()?;
    veto(context, own)?;

    let discovery = &context.seen.discovery;
    if !discovery.failed_sources.is_empty() {
        let message = discovery.failed_sources.join("; ");
        let hint =
            "A source that fails may be hiding a cluster, so nothing is founded until it answers.";
        return Err(Blocker::new(Code::DiscoveryFailed, message, hint));
    }
    check_silence(context, since, silence)?;
    if discovery.pending || !context.has_heard_since(since) {
        let message = "asking the candidates whether a cluster exists";
        return Err(Blocker::passing(Code::Discovering, message));
    }
    Ok(())
}

/// Requires a report from every candidate. Even an operator does not override one that listens.
fn check_silence(context: &Context, since: Moment, silence: Silence) -> Result<(), Blocker> {
    let silence_blocks = silence == Silence::Blocks;
    let is_missed = |peer: &Peer| silence_blocks && !listings::is_spoken_for(context, peer.address);
    let failures: Vec<(&Peer, &Failure)> = context
        .others()
        .filter(|peer| peer.origin == Origin::Listed && peer.agent_asked_since(since))
        .filter_map(|peer| Some((peer, peer.agent_failure()?)))
        .filter(|(peer, failure)| failure.listening || is_missed(peer))
        .collect();

    let mut silent: Vec<String> = failures
        .iter()
        .map(|(peer, failure)| format!("{} ({})", peer.address, failure.cause))
        .collect();
    for name in &context.seen.discovery.unresolved {
        if silence_blocks && name.origin == Origin::Listed {
            silent.push(format!("{} ({})", name.name, name.cause));
        }
    }
    if silent.is_empty() {
        return Ok(());
    }

    if silence_blocks && !context.seen.policy.auto_bootstrap {
        return Err(needs_bootstrap(context));
    }
    let message = format!(
        "founding needs every candidate's word, and has none from {}",
        listed(silent)
    );
    let hint = match failures.first() {
        Some((_, failure)) => advice::for_failure(failure),
        None => {
            "Give each an address in DNS or on the private network, \
             or correct the discovery settings."
        }
    };
    Err(Blocker::new(Code::PeersUnreachable, message, hint))
}

fn needs_bootstrap(context: &Context) -> Blocker {
    let silent = context
        .others()
        .filter(|peer| peer.origin == Origin::Listed && peer.agent_failure().is_some())
        .filter(|peer| !listings::is_spoken_for(context, peer.address));
    let message = match listed(silent.map(|peer| peer.address)).as_str() {
        "" => "no cluster was found".to_owned(),
        silent => format!("no cluster was found, though {silent} gave no answer"),
    };
    let hint = "If this is a new cluster, run `quorumd bootstrap` on one node.";
    Blocker::new(Code::NeedsBootstrap, message, hint)
}

fn founder(report: &Report) -> Founder {
    Founder {
        node: report.node,
        peer_urls: Url::peers(&report.advertised),
    }
}

fn sorted_ids<'a>(reports: impl Iterator<Item = &'a Report>) -> Vec<NodeId> {
    let mut ids: Vec<NodeId> = reports.map(|report| report.node).collect();
    ids.sort();
    ids.dedup();
    ids
}
