//! Evidence has three values. A node that turns this one away is alive, and that is all that is known of it.

use super::{context::Context, founding::preconditions};
use crate::model::{Blocker, Cause, Code, Failure, Member, Moment, Origin, Peer, Rebuff};

const ALLOW: &str = "etcd's authentication is on. Give each node's name an etcd user with the role root, \
                     or run `etcdctl auth disable`. Do not recover: the cluster may be working.";
const UPGRADE: &str = "Give this node the release of quorumd that the other one runs.";

/// What turned this agent away at a host, on any of its ports.
fn at(peer: &Peer) -> Option<Blocker> {
    let host = if peer.origin == Origin::Own {
        "this node".to_owned()
    } else {
        peer.address.to_string()
    };
    let is_doubtful = |failure: &&Failure| {
        failure.cause.rebuff().is_some() || failure.cause == Cause::UnreadableReport
    };
    let Some(failure) = peer
        .etcd_failures()
        .chain(peer.agent_failure())
        .find(is_doubtful)
    else {
        return told_by(peer);
    };
    Some(match failure.cause {
        Cause::Denied => Blocker::new(
            Code::Denied,
            format!("etcd on {host} denies this agent's reads"),
            ALLOW,
        ),
        Cause::UnreadableReport => Blocker::new(
            Code::UnreadableReport,
            format!("{host} answers, but {}", failure.detail),
            UPGRADE,
        ),
        _ => {
            let message =
                format!("{host} answers, but no secure connection comes about ({failure})");
            Blocker::new(Code::WrongCa, message, preconditions::advice(failure))
        }
    })
}

/// What a host's agent says that its own etcd does to it.
fn told_by(peer: &Peer) -> Option<Blocker> {
    let host = peer.address;
    Some(match peer.report()?.rebuff? {
        Rebuff::Denied => Blocker::new(
            Code::Denied,
            format!("etcd on {host} denies its agent's reads"),
            ALLOW,
        ),
        Rebuff::Rejected => {
            let message =
                format!("etcd on {host} and its agent do not accept each other's certificates");
            Blocker::new(
                Code::WrongCa,
                message,
                "Give every node the same CAs, and check their clocks.",
            )
        }
    })
}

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
    let unread = context.others().filter(|peer| peer.roster().is_none());
    unread
        .filter(|peer| context.fellow_voters().any(|voter| peer.hosts(voter)))
        .find_map(at)
}

/// The same for a node that has no member, at any host that discovery or the last member list names.
pub(super) fn among_candidates(context: &Context) -> Option<Blocker> {
    context
        .others()
        .filter(|peer| peer.origin >= Origin::Member)
        .find_map(at)
}

/// A host that may be running any member, since neither its agent nor its etcd can be understood.
pub(super) fn unknown_host(context: &Context) -> Option<Blocker> {
    let unknown = context
        .others()
        .filter(|peer| peer.report().is_none() && peer.etcd_view().is_none());
    unknown
        .filter(|peer| peer.origin >= Origin::Member)
        .find_map(at)
}

/// A host that listens and cannot say whether a quorum answers, by what it was asked since a moment.
pub(super) fn about_any_quorum(context: &Context, since: Moment) -> Option<Blocker> {
    let mut asked = context
        .own()
        .into_iter()
        .chain(context.others())
        .filter(|peer| peer.asked_since(since));
    asked.find_map(|peer| at(peer).or_else(|| unexplained(peer)))
}

/// A known host where something listens, while neither an agent nor etcd says how things stand. A mere hint may be a load
/// balancer, which listens whatever is behind it.
fn unexplained(peer: &Peer) -> Option<Blocker> {
    let has_told = |failure: &Failure| matches!(failure.cause, Cause::NoLeader | Cause::Learner);
    if peer.origin == Origin::Hint || peer.report().is_some() || peer.etcd_failures().any(has_told)
    {
        return None;
    }
    let mut failures = peer.etcd_failures().chain(peer.agent_failure());
    let failure = failures.find(|failure| match peer.origin {
        // This agent knows since when its etcd has been mute. Only an error that it does not know leaves it in doubt.
        Origin::Own => failure.cause == Cause::Protocol,
        _ => failure.listening && failure.cause != Cause::Maintenance,
    })?;
    let message = format!(
        "{} listens, but gives no answer that can be used ({failure})",
        peer.address
    );
    Some(Blocker::new(
        Code::PeersUnreachable,
        message,
        "Start its agent, or stop its etcd.",
    ))
}

/// Whether a voter's etcd was started with the CAs of this node's config.
pub(super) fn runs_on_our_ca(context: &Context, voter: &Member) -> bool {
    let report = context
        .stored
        .role
        .cluster()
        .and_then(|cluster| context.claimant(cluster, voter.id));
    let trust = report.and_then(|report| report.trust.as_ref());
    trust.is_some_and(|trust| {
        !trust.running_etcd.is_empty() && trust.running_etcd == context.seen.local.cas.etcd
    })
}
