//! A member on trial holds off the other members' planned pauses, for a bounded time.

use std::collections::BTreeMap;

use super::{context::Context, doubt, memory::Hold, trial};
use crate::model::{Blocker, Change, ClusterId, Code, Member, MemberId, Rebuff, Token};

/// The holds to remember after this observation.
pub(super) fn advanced(context: &Context) -> BTreeMap<MemberId, Hold> {
    let Some(own) = context.stored.role.membership() else {
        return BTreeMap::new();
    };
    context
        .fellow_voters()
        .filter_map(|voter| Some((voter.id, hold_of(context, own.cluster, voter.id)?)))
        .collect()
}

/// A voter has a hold unless its agent says that it is not on trial.
fn hold_of(context: &Context, cluster: ClusterId, voter: MemberId) -> Option<Hold> {
    let known = context.memory.trials.holds.get(&voter).copied();
    let setup = match context.claimant(cluster, voter) {
        Some(report) => Some(report.trial?),
        None => known.and_then(|known| known.setup),
    };
    let since = match known {
        Some(known) if known.setup == setup => known.since,
        _ => context.seen.now,
    };
    Some(Hold { setup, since })
}

/// Whether a hold is no older than a trial may take.
fn is_in_time(context: &Context, hold: &Hold) -> bool {
    context.time_since(hold.since) < context.trial_limit()
}

/// Whether this member's trial of a setup still holds off agents that go by `wants_turn` alone.
pub(super) fn is_holding(context: &Context) -> bool {
    let trials = &context.memory.trials;
    if context.own_trial().is_some() {
        let since = match context.running() {
            Some((_, started)) => Some(started),
            None => trials.permitted_since,
        };
        return since.is_none_or(|since| context.time_since(since) < context.trial_limit());
    }

    // An agent of an earlier release waits with the key in hand, and would act on a read from
    // before the trial's exit.
    let has_just_ended = trials
        .last_on_trial
        .is_some_and(|last| context.time_since(last) < context.stall());
    has_just_ended && !context.is_answered()
}

/// Whether another voter has this setup on trial, or has had another for no longer than a trial may
/// take. A voter whose agent has fallen silent counts with what it last said.
pub(super) fn is_any_open(context: &Context, setup: Token) -> bool {
    context.memory.trials.holds.values().any(|hold| {
        hold.setup
            .is_some_and(|theirs| theirs == setup || is_in_time(context, hold))
    })
}

/// Whether another voter's trial of this setup began just as this member ceased to serve, and may
/// yet come to a verdict.
pub(super) fn may_have_caused_outage(context: &Context, setup: Token) -> bool {
    let last_served = context.memory.service.last_served;
    context.memory.trials.holds.values().any(|hold| {
        let came_with_outage = hold.since.since(last_served) < context.stall();
        hold.setup == Some(setup) && came_with_outage && is_in_time(context, hold)
    })
}

/// Whether a change is a pause that can wait until every voter is healthy.
pub(super) fn needs_full_health(change: &Change) -> bool {
    matches!(
        change,
        Change::Restart { urgent: false, .. } | Change::Defragment { .. }
    )
}

/// Why this pause has to wait for another member. A restart that cannot wait for full health waits
/// for no trial either.
pub(super) fn check(context: &Context, change: &Change) -> Result<(), Blocker> {
    if !needs_full_health(change) && !matches!(change, Change::Pause { .. }) {
        return Ok(());
    }
    let Some(cluster) = context.stored.role.cluster() else {
        return Ok(());
    };
    let setup_to_try = trial::permit_for(context, change).map(|permit| permit.setup);
    let to_try = setup_to_try.or(context.image_to_try());
    for voter in context.fellow_voters() {
        check_voter(context, cluster, voter, to_try)?;
    }
    Ok(())
}

/// `to_try` is the setup or the image that this member would try after the pause.
fn check_voter(
    context: &Context,
    cluster: ClusterId,
    voter: &Member,
    to_try: Option<Token>,
) -> Result<(), Blocker> {
    let Some(hold) = context.memory.trials.holds.get(&voter.id) else {
        return Ok(());
    };
    // A voter that runs on the new CA can serve only once others have that CA too.
    if context.own_rebuff() == Some(Rebuff::Rejected) && doubt::runs_on_our_ca(context, voter) {
        return Ok(());
    }

    let is_recent = is_in_time(context, hold);
    let is_heard = context.claimant(cluster, voter.id).is_some();
    // However long it takes, a setup goes no further while its trial is known to be open.
    let is_same_trial = is_heard && hold.setup == to_try;
    if hold.setup.is_some() && (is_recent || is_same_trial) {
        let message = format!("{voter} has a change on trial");
        return Err(Blocker::passing(Code::Queued, message));
    }

    if to_try.is_some() && !is_heard {
        if let Some(blocker) = doubt::about(context, voter) {
            return Err(blocker);
        }
        if is_recent {
            return Err(unheard(context, voter));
        }
    }
    Ok(())
}

fn unheard(context: &Context, voter: &Member) -> Blocker {
    let message = format!("the agent of {voter} does not answer, so that member may be on trial");
    let hint = format!(
        "Start that agent. Without it, the trial here begins after {} s.",
        context.trial_limit().as_secs()
    );
    Blocker::new(Code::Queued, message, hint)
}
