//! When a voter's etcd has to restart, and whether that needs a turn.

use super::{context::Context, cure, health, moved, setup, trial};
use crate::model::{
    Blocker, Change, Launch, MemberId, Membership, Operation, Permit, Placement, Rebuff,
};

pub(super) enum Restart {
    /// Without a turn: the member is outside a quorum, is the only voter, or runs on an expired CA.
    Now,
    ForCure(Permit),
    InTurn(Change),
}

/// A restart that waits until every voter is healthy.
pub(super) fn routine(member: MemberId) -> Change {
    Change::Restart {
        member,
        urgent: false,
    }
}

pub(super) fn needed(
    context: &Context,
    membership: &Membership,
    placement: &Placement,
) -> Option<Restart> {
    let (launch, _) = context.running()?;
    let is_misplaced = !launch.placement.covers(placement)
        || launch.relayed != should_be_relayed(context, membership, launch);
    let goes_back = trial::must_go_back(context);
    let is_urgent = is_misplaced || goes_back || is_locked_out(context, launch);
    let is_asked = is_asked_for(context);
    let has_new_identity = launch.identity != context.seen.local.identity;
    let is_outdated = has_new_identity || context.wanted() != Ok(&launch.setup);
    if !(is_urgent || is_asked || is_outdated) || can_restart(context).is_err() {
        return None;
    }

    let is_out = context.is_stalled() && (is_urgent || is_asked);
    // The only voter has nobody to take turns with, and the setup that failed may not let it write
    // the key.
    let is_alone = goes_back && context.fellow_voters().next().is_none();
    if is_out || is_alone || mends_expired_ca(context, launch) {
        return Some(Restart::Now);
    }
    if is_urgent {
        return Some(Restart::InTurn(Change::Restart {
            member: membership.member,
            urgent: true,
        }));
    }
    if let Some(permit) = cure::after_stall(context) {
        return Some(Restart::ForCure(permit));
    }

    let has_reason = is_asked || has_new_identity || setup::next_to_try(context).is_some();
    let may_serve = context.own_roster().is_some() || context.own_rebuff().is_some();
    // The way back is stored before it is needed.
    let is_kept = trial::newly_served(context).is_none();
    (has_reason && may_serve && is_kept).then_some(Restart::InTurn(routine(membership.member)))
}

/// A running etcd goes behind the relay only once it finds no quorum, and stays there for as long
/// as a voter is not where etcd looks for it.
fn should_be_relayed(context: &Context, membership: &Membership, launch: &Launch) -> bool {
    // No relay helps an etcd that is mute, and a restart would end its trial before the verdict.
    let is_mute = context.own().is_none_or(|own| own.etcd_cluster().is_none());
    let hangs_on_trial = context.on_trial().is_some() && is_mute;
    let is_lost = context.is_stalled() && context.read().is_none() && !hangs_on_trial;
    if moved::has_missed_a_move(context, membership) {
        let is_stuck = context.is_stalled() && health::is_idle_for(context, context.stall());
        if launch.relayed || is_stuck {
            return true;
        }
    }
    (launch.relayed || is_lost) && moved::needs_relay(context, membership)
}

/// An etcd whose CA has expired, and that does not trust the new one, can make no new connection
/// whatever the others do.
fn mends_expired_ca(context: &Context, launch: &Launch) -> bool {
    context.seen.local.runs_on_expired_ca && lacks_issuer(context, launch)
}

/// Whether etcd rejects its own agent for want of a CA, while other voters serve. Two such members
/// would each wait for the other to be healthy.
fn is_locked_out(context: &Context, launch: &Launch) -> bool {
    context.own_rebuff() == Some(Rebuff::Rejected)
        && context.read().is_some()
        && lacks_issuer(context, launch)
}

fn lacks_issuer(context: &Context, launch: &Launch) -> bool {
    !context.seen.local.cas.is_issuer_among(&launch.setup.trust)
}

/// Whether the running etcd differs from what is asked for, in a way that a restart will mend.
pub(super) fn is_pending(context: &Context) -> bool {
    let Some((launch, _)) = context.running() else {
        return false;
    };
    let local = &context.seen.local;
    let is_misplaced = local
        .placement
        .as_ref()
        .is_ok_and(|wanted| !launch.placement.covers(wanted));
    is_misplaced
        || launch.relayed
        || launch.identity != local.identity
        || setup::next_to_try(context).is_some()
}

/// Whether an operator has asked for a restart since the running etcd started.
pub(super) fn is_asked_for(context: &Context) -> bool {
    let Some((_, started)) = context.running() else {
        return false;
    };
    context.seen.request.is_some_and(|request| {
        request.operation == Operation::Restart && started < request.received
    })
}

/// A running etcd is never stopped for a start that is known to fail.
pub(super) fn can_restart(context: &Context) -> Result<(), Blocker> {
    context.fit_to_start()?;
    let next = setup::without_permit(context)?;
    // With no way back, the start is on the wanted setup. That is no worse if it is what runs now.
    if context.wanted() == Ok(&next.setup) && setup::way_back(context).is_err() {
        setup::pending(context)?;
    }
    Ok(())
}
