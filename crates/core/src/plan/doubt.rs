//! Hosts that can be counted neither as working nor as gone. One that turns this node away is
//! alive, and that is all that is known of it.

use super::{advice, context::Context};
use crate::model::{Blocker, Cause, Code, Failure, Member, Moment, Origin, Peer, Rebuff};

const ALLOW: &str = "etcd's authentication is on. \
                     Give each node's name an etcd user with the role root, \
                     or run `etcdctl auth disable`. Do not recover: the cluster may be working.";
const UPGRADE: &str = "Give this node the release of quorumd that the other one runs.";

/// Why nothing can be told of a member at the hosts where it is registered.
pub(super) fn about(context: &Context, member: &Member) -> Option<Blocker> {
    context
        .others()
        .filter(|peer| peer.hosts(member))
        .find_map(at)
}

/// Why a member that has no read cannot tell whether its cluster has a quorum.
pub(super) fn in_own_cluster(context: &Context) -> Option<Blocker> {
    if context.own_rebuff().is_some() {
        return context.own().and_then(at);
    }
    // A host that gives a read is known to be in another cluster.
    context
        .others()
        .filter(|peer| peer.roster().is_none() && context.hosts_a_fellow(peer))
        .find_map(at)
}

/// Why a node that has no member cannot tell whether a cluster has a quorum.
pub(super) fn among_candidates(context: &Context) -> Option<Blocker> {
    context.known_hosts().find_map(at)
}

/// A host that may be running any member, since neither its agent nor its etcd can be understood.
pub(super) fn unknown_host(context: &Context) -> Option<Blocker> {
    context
        .known_hosts()
        .filter(|peer| peer.report().is_none() && peer.etcd_view().is_none())
        .find_map(at)
}

/// A host that listens and cannot say whether a quorum answers, by what it was asked since a
/// moment.
pub(super) fn about_any_quorum(context: &Context, since: Moment) -> Option<Blocker> {
    let hosts = context.own().into_iter().chain(context.others());
    hosts
        .filter(|peer| peer.asked_since(since))
        .find_map(|peer| at(peer).or_else(|| unexplained(peer)))
}

/// Whether a voter's etcd was started with the CAs of this node's config.
pub(super) fn runs_on_our_ca(context: &Context, voter: &Member) -> bool {
    let Some(cluster) = context.stored.role.cluster() else {
        return false;
    };
    let Some(report) = context.claimant(cluster, voter.id) else {
        return false;
    };
    report.trust.as_ref().is_some_and(|trust| {
        !trust.running_etcd.is_empty() && trust.running_etcd == context.seen.local.cas.etcd
    })
}

/// What turned this agent away at a host, on any of its ports, or else what turns that host's own
/// agent away.
fn at(peer: &Peer) -> Option<Blocker> {
    let doubtful = failures(peer).find(|failure| {
        failure.cause.rebuff().is_some() || failure.cause == Cause::UnreadableReport
    });
    match doubtful {
        Some(failure) => Some(turned_away(peer, failure)),
        None => told_by(peer),
    }
}

fn failures(peer: &Peer) -> impl Iterator<Item = &Failure> {
    peer.etcd_failures().chain(peer.agent_failure())
}

fn turned_away(peer: &Peer, failure: &Failure) -> Blocker {
    let host = if peer.origin == Origin::Own {
        "this node".to_owned()
    } else {
        peer.address.to_string()
    };
    match failure.cause {
        Cause::Denied => {
            let message = format!("etcd on {host} denies this agent's reads");
            Blocker::new(Code::Denied, message, ALLOW)
        }
        Cause::UnreadableReport => {
            let message = format!("{host} answers, but {}", failure.detail);
            Blocker::new(Code::UnreadableReport, message, UPGRADE)
        }
        _ => {
            let message =
                format!("{host} answers, but no secure connection comes about ({failure})");
            Blocker::new(Code::WrongCa, message, advice::for_failure(failure))
        }
    }
}

/// What a host's agent says that its own etcd does to it.
fn told_by(peer: &Peer) -> Option<Blocker> {
    let host = peer.address;
    match peer.report()?.rebuff? {
        Rebuff::Denied => {
            let message = format!("etcd on {host} denies its agent's reads");
            Some(Blocker::new(Code::Denied, message, ALLOW))
        }
        Rebuff::Rejected => {
            let message =
                format!("etcd on {host} and its agent do not accept each other's certificates");
            Some(Blocker::new(Code::WrongCa, message, advice::SAME_CAS))
        }
    }
}

/// A known host where something listens, while neither an agent nor etcd says how things stand. A
/// mere hint may be a load balancer, which listens whatever is behind it.
fn unexplained(peer: &Peer) -> Option<Blocker> {
    let has_etcd_told = peer
        .etcd_failures()
        .any(|failure| matches!(failure.cause, Cause::NoLeader | Cause::Learner));
    if peer.origin <= Origin::Hint || peer.report().is_some() || has_etcd_told {
        return None;
    }
    let failure = failures(peer).find(|failure| match peer.origin {
        // This agent knows since when its own etcd has been mute. Only an error that it does not
        // know leaves it in doubt.
        Origin::Own => failure.cause == Cause::Protocol,
        _ => failure.listening && failure.cause != Cause::Maintenance,
    })?;
    let message = format!(
        "{} listens, but gives no answer that can be used ({failure})",
        peer.address
    );
    let hint = "Start its agent, or stop its etcd.";
    Some(Blocker::new(Code::PeersUnreachable, message, hint))
}
