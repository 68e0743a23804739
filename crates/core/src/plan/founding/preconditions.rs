//! Whether the candidates allow founding. Silence, an error or a timeout is never evidence that no cluster exists.

use crate::model::{
    Ballot, Blocker, Cause, ClusterId, Code, Failure, Founder, Moment, NodeId, Origin, Peer,
    Report, Role, Stage, Url, listed,
};
use crate::plan::context::Context;

/// Who would found, and whose consent that needs.
#[derive(PartialEq, Eq)]
pub(in crate::plan) struct Draft {
    pub founders: Vec<Founder>,
    pub witnesses: Vec<NodeId>,
}

/// A cluster that is proven to have existed: it has a quorum now, or one of its members has seen it have one.
pub(in crate::plan) fn proven_cluster(context: &Context) -> Option<ClusterId> {
    let mut members = context
        .reports()
        .filter_map(|(_, report)| report.role.membership());
    let remembered = members
        .find(|membership| membership.proven)
        .map(|membership| membership.cluster);
    context
        .reads()
        .next()
        .map(|read| read.roster.cluster)
        .or(remembered)
}

/// Anything, at any candidate or hint, that may be a cluster or become one. The charter of `own` ballot is not counted.
pub(in crate::plan) fn veto(context: &Context, own: Option<Ballot>) -> Result<(), Blocker> {
    for (peer, report) in context.reports() {
        let address = peer.address;
        if report.recovering {
            return Err(exists(format!("{address} is recovering a cluster")));
        }
        match (&report.role, report.role.charter()) {
            (_, Some((charter, _))) if Some(charter.ballot) == own => {}
            (Role::Fresh { .. }, None | Some((_, Stage::Proposed))) => {}
            (Role::Fresh { .. }, Some((_, Stage::Accepted | Stage::Renounced))) => {
                let hint = "Bring back the node that proposed it. If that node is gone for good, reset every node.";
                return Err(Blocker::new(
                    Code::Agreeing,
                    format!("{address} is bound by another charter"),
                    hint,
                ));
            }
            (Role::Fresh { .. }, _) => {
                return Err(exists(format!(
                    "{address} holds a sealed charter for a cluster"
                )));
            }
            (role, _) => {
                let cluster = role
                    .cluster()
                    .map_or_else(|| "a cluster".to_owned(), |id| format!("cluster {id}"));
                return Err(exists(format!("{address} has held or seen {cluster}")));
            }
        }
    }
    for peer in &context.seen.peers {
        if let Some(cluster) = peer.etcd_cluster() {
            return Err(exists(format!(
                "etcd at {} belongs to cluster {cluster}",
                peer.address
            )));
        }
        if let Some(failure) = peer.etcd_failures().find(|failure| failure.listening) {
            let message = format!(
                "something listens on the etcd ports of {}: {failure}",
                peer.address
            );
            return Err(Blocker::new(Code::ClusterExists, message, advice(failure)));
        }
    }
    Ok(())
}

fn exists(message: String) -> Blocker {
    Blocker::new(
        Code::ClusterExists,
        message,
        "This node joins that cluster once it has a quorum.",
    )
}

pub(in crate::plan) fn advice(failure: &Failure) -> &'static str {
    match failure.cause {
        Cause::UnknownCa | Cause::CertificateRejected => {
            "Give every node the same CAs, and check their clocks."
        }
        Cause::Expired | Cause::NotYetValid => "Check the clocks of both nodes.",
        Cause::NameMismatch => {
            "Its certificate must cover the address or the name that discovery gives."
        }
        Cause::Tls => {
            "Check that both nodes have the same CAs, and that etcd's TLS flags admit the agent."
        }
        Cause::Denied => {
            "That cluster has etcd's authentication on. Give this node's name a user with the role root."
        }
        Cause::UnreadableReport => "Give every node the same release of quorumd.",
        Cause::Maintenance => "Give that node its config.",
        Cause::NoLeader | Cause::Learner => "Bring back a majority of that cluster's voters.",
        _ => {
            "Start those nodes, open TCP ports 2379, 2380 and 50000 between them, or correct the discovery list."
        }
    }
}

/// The draft for automatic founding, which needs a clear answer from every source and every candidate.
pub(in crate::plan) fn automatic(context: &Context, own: Option<Ballot>) -> Result<Draft, Blocker> {
    let discovery = &context.seen.discovery;
    complete(context, own, context.recently(), false)?;

    let size = context
        .seen
        .policy
        .size
        .filter(|_| context.seen.policy.auto_bootstrap);
    let Some(size) = size else {
        return Err(needs_bootstrap(context));
    };
    discovery.snapshot_veto.clone().map_or(Ok(()), Err)?;
    let mut nodes: Vec<(&Peer, &Report)> = context
        .reports()
        .filter(|(peer, _)| peer.origin == Origin::Listed)
        .collect();
    nodes.sort_by_key(|(_, report)| report.node);
    nodes.dedup_by_key(|(_, report)| report.node);

    if let Some((peer, report)) = nodes.iter().find(|(_, report)| report.size != Some(size)) {
        let theirs = report
            .size
            .map_or_else(|| "no size".to_owned(), |size| format!("size {size}"));
        let message = format!(
            "{} is configured with {theirs}, and this node with size {size}",
            peer.address
        );
        return Err(Blocker::new(
            Code::ConfigDiffers,
            message,
            "Give every node the same config.",
        ));
    }
    if let Some((peer, _)) = nodes
        .iter()
        .find(|(_, report)| report.advertised.is_empty())
    {
        let message = format!("the node at {} has no address for etcd yet", peer.address);
        return Err(Blocker::new(
            Code::PeersUnreachable,
            message,
            "Its own status says why.",
        ));
    }
    let is_alias = |peer: &Peer| peer.origin == Origin::Listed && context.is_this_node(peer);
    if !discovery.lists_this_node && !context.seen.peers.iter().any(is_alias) {
        let hint =
            "It joins once the listed nodes have founded. If it should be one of them, list it.";
        return Err(Blocker::new(
            Code::TooFewNodes,
            "discovery does not list this node, so it does not found",
            hint,
        ));
    }
    if nodes.len() + 1 < size {
        let message = format!(
            "discovery finds {} of the {size} nodes that founding needs",
            nodes.len() + 1
        );
        return Err(Blocker::new(
            Code::TooFewNodes,
            message,
            "Start or list more nodes, or lower size.",
        ));
    }

    let own = context.report();
    let all = || nodes.iter().map(|(_, report)| *report).chain([&own]);
    let mut founders: Vec<Founder> = all().map(founder).collect();
    // etcd asks its peers in this order whether it was bootstrapped before, and waits 1 s on one that is half started.
    founders.sort_by(|a, b| a.peer_urls.cmp(&b.peer_urls));
    founders.truncate(size);
    Ok(Draft {
        founders,
        witnesses: sorted_ids(all()),
    })
}

/// The draft for an operator's bootstrap, which overrides silent candidates and nothing else.
pub(in crate::plan) fn by_operator(
    context: &Context,
    own: Option<Ballot>,
    received: Moment,
) -> Result<Draft, Blocker> {
    complete(context, own, context.recently().max(received), true)?;
    let own = context.report();
    let witnesses = sorted_ids(context.reports().map(|(_, report)| report).chain([&own]));
    Ok(Draft {
        founders: vec![founder(&own)],
        witnesses,
    })
}

/// Requires a result from every port of every host, asked for after `since`, and none that forbids founding.
fn complete(
    context: &Context,
    own: Option<Ballot>,
    since: Moment,
    override_silence: bool,
) -> Result<(), Blocker> {
    context.fit_to_start()?;
    context.wanted()?;
    veto(context, own)?;
    let discovery = &context.seen.discovery;
    if !discovery.failed_sources.is_empty() {
        let hint =
            "A source that fails may be hiding a cluster, so nothing is founded until it answers.";
        return Err(Blocker::new(
            Code::DiscoveryFailed,
            discovery.failed_sources.join("; "),
            hint,
        ));
    }

    let listed_peers = context
        .others()
        .filter(|peer| peer.origin == Origin::Listed && peer.agent_asked_since(since));
    let failures: Vec<(&Peer, &Failure)> = listed_peers
        .filter_map(|peer| Some((peer, peer.agent_failure()?)))
        .filter(|(_, failure)| failure.listening || !override_silence)
        .collect();
    let unresolved = discovery
        .unresolved
        .iter()
        .filter(|name| name.origin == Origin::Listed && !override_silence);
    let silent: Vec<String> = failures
        .iter()
        .map(|(peer, failure)| format!("{} ({})", peer.address, failure.cause))
        .chain(unresolved.map(|name| format!("{} ({})", name.name, name.cause)))
        .collect();
    if !silent.is_empty() {
        if !override_silence && !context.seen.policy.auto_bootstrap {
            return Err(needs_bootstrap(context));
        }
        let message = format!(
            "founding needs every candidate's word, and has none from {}",
            listed(silent)
        );
        let hint = failures.first().map_or(
            "Give each an address in DNS or on the private network, or correct the discovery settings.",
            |(_, failure)| advice(failure),
        );
        return Err(Blocker::new(Code::PeersUnreachable, message, hint));
    }
    if discovery.pending || !context.has_heard_since(since) {
        return Err(Blocker::passing(
            Code::Discovering,
            "asking the candidates whether a cluster exists",
        ));
    }
    Ok(())
}

fn needs_bootstrap(context: &Context) -> Blocker {
    let silent = context
        .others()
        .filter(|peer| peer.origin == Origin::Listed && peer.agent_failure().is_some());
    let message = match listed(silent.map(|peer| peer.address)).as_str() {
        "" => "no cluster was found".to_owned(),
        silent => format!("no cluster was found, though {silent} gave no answer"),
    };
    Blocker::new(
        Code::NeedsBootstrap,
        message,
        "If this is a new cluster, run `quorumd bootstrap` on one node.",
    )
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
