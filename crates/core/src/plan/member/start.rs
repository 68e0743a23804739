//! A member whose etcd is stopped: when it may start, and how.

use crate::{
    model::{Blocker, Code, Member, Membership, Peer, Phase, Placement},
    plan::{context::Context, decision::Decision, joining, launch, moved, step::Start, successor},
};

pub(super) fn decide(
    context: &Context,
    membership: &Membership,
    entry: Option<&Member>,
    phase: Phase,
) -> Result<Decision, Blocker> {
    let placement = context.fit_to_start()?;
    let mut next = launch::next(context, placement)?;
    let are_all_lost = context.read().is_none() && moved::needs_relay(context, membership);
    next.relayed =
        membership.has_data && (are_all_lost || moved::has_missed_a_move(context, membership));
    moved::await_own_address(context, entry)?;

    let start = if membership.has_data {
        await_other_members(context, membership, placement)?;
        successor::await_recovery(context, membership)?;
        Start::Resume
    } else {
        let Some(read) = context.up_to_date_read() else {
            return Err(joining::no_cluster(context));
        };
        Start::Join {
            member: membership.member,
            members: read.roster.members.clone(),
        }
    };
    Ok(launch::start(context, phase, next, start))
}

/// The other hosts are asked before a member resumes, for two reasons. If this disk is a copy, the
/// original has to be heard before a second etcd runs under its ID. If the cluster has a successor,
/// former members that start together would bring the old cluster back beside it.
fn await_other_members(
    context: &Context,
    membership: &Membership,
    placement: &Placement,
) -> Result<(), Blocker> {
    let has_asked_all = !context.seen.discovery.pending
        && context
            .known_hosts()
            .all(|peer| was_asked(context, membership, peer));
    if has_asked_all || is_expected_learner(context, membership, placement) {
        return Ok(());
    }
    let message = "asking the other members before etcd starts";
    Err(Blocker::passing(Code::Starting, message))
}

/// An agent that names no other cluster is answer enough. Any other host's etcd is asked too.
fn was_asked(context: &Context, membership: &Membership, peer: &Peer) -> bool {
    let since = context.memory.network.since;
    let is_fellow = peer.report().is_some_and(|report| {
        let cluster = report.role.cluster();
        cluster.is_none() || cluster == Some(membership.cluster)
    });
    peer.agent_asked_since(since) && (is_fellow || peer.etcd_asked_since(since))
}

/// A learner that a working cluster lists at this address has no vote to misuse, so it may start
/// before the other hosts have answered.
fn is_expected_learner(context: &Context, membership: &Membership, placement: &Placement) -> bool {
    let Some(read) = context.up_to_date_read() else {
        return false;
    };
    read.roster
        .member(membership.member)
        .is_some_and(|entry| entry.learner && entry.is_registered_at(&placement.advertised))
}
