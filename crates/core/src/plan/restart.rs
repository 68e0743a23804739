//! When a voter's etcd has to restart, and whether that needs a turn.

use super::{context::Context, cure, setup, trial};
use crate::model::{Blocker, Change, Launch, MemberId, Operation, Permit, Placement};

pub(super) enum Restart {
    Now,
    ForCure(Permit),
    InTurn(Change),
}

pub(super) fn needed(
    context: &Context,
    member: MemberId,
    placement: &Placement,
    relayed: bool,
) -> Option<Restart> {
    let (launch, _) = context.running()?;
    let is_misplaced = !launch.placement.covers(placement) || launch.relayed != relayed;
    let goes_back = trial::must_go_back(context);
    let is_asked = is_asked_for(context);
    let is_outdated =
        launch.identity != context.seen.local.identity || context.wanted() != Ok(&launch.setup);
    if !(is_misplaced || goes_back || is_asked || is_outdated) {
        return None;
    }
    can_restart(context).ok()?;

    let is_out = context.is_stalled() && (is_misplaced || goes_back || is_asked);
    // The only voter has nobody to take turns with, and the setup that failed may not let it write the key.
    let is_alone = goes_back && context.fellow_voters().next().is_none();
    if is_out || is_alone || mends_expired_ca(context, launch) {
        return Some(Restart::Now);
    }
    if is_misplaced || goes_back {
        return Some(Restart::InTurn(Change::Restart {
            member,
            urgent: true,
        }));
    }
    if let Some(permit) = cure::after_stall(context) {
        return Some(Restart::ForCure(permit));
    }

    let has_reason =
        is_asked || launch.identity != context.seen.local.identity || is_setup_pending(context);
    let may_serve = context.own_roster().is_some() || context.own_rebuff().is_some();
    // The way back is stored before it is needed.
    let is_kept = trial::newly_served(context).is_none();
    (has_reason && may_serve && is_kept).then_some(Restart::InTurn(Change::Restart {
        member,
        urgent: false,
    }))
}

/// An etcd whose CA has expired, and that does not trust its successor, can make no new connection whatever the others do.
fn mends_expired_ca(context: &Context, launch: &Launch) -> bool {
    let local = &context.seen.local;
    local.runs_on_expired_ca
        && local
            .cas
            .etcd
            .first()
            .is_some_and(|issuer| !launch.setup.trust.contains(issuer))
}

fn is_setup_pending(context: &Context) -> bool {
    matches!(setup::pending(context), Ok(Some(_)))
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
    is_misplaced || launch.relayed || launch.identity != local.identity || is_setup_pending(context)
}

/// The trial that follows this change, if one does.
pub(super) fn permit_for(context: &Context, change: &Change) -> Option<Permit> {
    if !matches!(change, Change::Restart { urgent: false, .. })
        || context.is_asked(Operation::Reboot)
    {
        return None;
    }
    let wanted = setup::pending(context).ok()??;
    Some(Permit {
        setup: wanted.id(),
        trial: trial::kind_in_turn(context),
    })
}

pub(super) fn is_asked_for(context: &Context) -> bool {
    let request = context
        .seen
        .request
        .filter(|request| request.operation == Operation::Restart);
    request
        .zip(context.running())
        .is_some_and(|(request, (_, started))| started < request.received)
}

/// A running etcd is never stopped for a start that is known to fail.
pub(super) fn can_restart(context: &Context) -> Result<(), Blocker> {
    context.fit_to_start()?;
    let (next, _) = setup::without_permit(context)?;
    // With no way back, the start is on the wanted setup. That is no worse if it is what runs now.
    if context.wanted() == Ok(&next) && setup::way_back(context).is_err() {
        setup::pending(context)?;
    }
    Ok(())
}
