//! A member on trial holds off the other members' planned pauses, for a bounded time.

use std::{collections::BTreeMap, time::Duration};

use super::{context::Context, doubt, restart};
use crate::model::{Blocker, Change, Code, Member, MemberId, Moment, Rebuff, Token};

/// The other voters that are on trial, or whose agents do not say whether they are.
#[derive(Clone, Debug, Default)]
pub(super) struct Holds(BTreeMap<MemberId, Hold>);

#[derive(Clone, Copy, Debug)]
struct Hold {
    /// What it was last heard to have on trial.
    setup: Option<Token>,
    since: Moment,
}

impl Holds {
    pub fn advanced(&self, context: &Context) -> Holds {
        let Some(own) = context.stored.role.membership() else {
            return Holds::default();
        };
        let hold_of = |voter: &Member| {
            let known = self.0.get(&voter.id).copied();
            let new = |setup| Hold {
                setup,
                since: context.seen.now,
            };
            let hold = match context.claimant(own.cluster, voter.id) {
                None => known.unwrap_or(new(None)),
                Some(report) => {
                    let setup = Some(report.trial?);
                    known
                        .filter(|known| known.setup == setup)
                        .unwrap_or(new(setup))
                }
            };
            Some((voter.id, hold))
        };
        Holds(context.fellow_voters().filter_map(hold_of).collect())
    }
}

/// Time for a trial to start, begin its soak again twice, and come to a verdict.
pub(super) fn limit(context: &Context) -> Duration {
    (context.seen.policy.soak + context.patience()) * 3
}

/// Whether this member's own trial still holds off agents that go by `wants_turn` alone.
pub(super) fn is_holding(context: &Context) -> bool {
    let since = context
        .running()
        .map(|(_, started)| started)
        .or(context.memory.permitted_since);
    let is_overdue = since.is_some_and(|since| context.seen.now.since(since) >= limit(context));
    // A released agent waits with the key in hand, and would act on a read from before the trial's exit.
    let has_just_ended = context
        .memory
        .last_on_trial
        .is_some_and(|last| context.seen.now.since(last) < context.stall());
    match context.own_trial() {
        Some(_) => !is_overdue,
        None => has_just_ended && !context.is_answered(),
    }
}

/// Whether another voter has this setup on trial, or has had another for no longer than a trial may take.
pub(super) fn is_any_open(context: &Context, setup: Token) -> bool {
    context.memory.holds.0.values().any(|hold| {
        let is_in_time = context.seen.now.since(hold.since) < limit(context);
        hold.setup
            .is_some_and(|theirs| theirs == setup || is_in_time)
    })
}

/// Whether another voter's trial of this setup began just as this member ceased to serve, and may yet come to a verdict.
pub(super) fn may_have_caused_outage(context: &Context, setup: Token) -> bool {
    context.memory.holds.0.values().any(|hold| {
        let came_with_outage = hold.since.since(context.memory.last_served) < context.stall();
        hold.setup == Some(setup)
            && came_with_outage
            && context.seen.now.since(hold.since) < limit(context)
    })
}

/// Why this pause has to wait for another member. A restart that cannot wait for full health waits for no trial either.
pub(super) fn check(context: &Context, change: &Change) -> Result<(), Blocker> {
    if !matches!(
        change,
        Change::Restart { urgent: false, .. } | Change::Defragment { .. }
    ) {
        return Ok(());
    }
    let Some(cluster) = context.stored.role.cluster() else {
        return Ok(());
    };
    let to_try = restart::permit_for(context, change).map(|permit| permit.setup);
    for voter in context.fellow_voters() {
        let Some(hold) = context.memory.holds.0.get(&voter.id) else {
            continue;
        };
        let is_in_time = context.seen.now.since(hold.since) < limit(context);
        let is_heard = context.claimant(cluster, voter.id).is_some();
        // That member can serve only once others have the new CA too.
        if context.own_rebuff() == Some(Rebuff::Rejected) && doubt::runs_on_our_ca(context, voter) {
            continue;
        }
        // However long it takes, a setup goes no further while its trial is known to be open.
        let is_same_trial = is_heard && hold.setup == to_try;
        if hold.setup.is_some() && (is_in_time || is_same_trial) {
            return Err(Blocker::passing(
                Code::Queued,
                format!("{voter} has a change on trial"),
            ));
        }
        if to_try.is_some() && !is_heard {
            doubt::about(context, voter).map_or(Ok(()), Err)?;
            if is_in_time {
                let message =
                    format!("the agent of {voter} does not answer, so that member may be on trial");
                let hint = format!(
                    "Start that agent. Without it, the trial here begins after {} s.",
                    limit(context).as_secs()
                );
                return Err(Blocker::new(Code::Queued, message, hint));
            }
        }
    }
    Ok(())
}
