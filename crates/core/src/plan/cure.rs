//! A member outside a quorum may try the pending setup without a turn, since that may be the cure.

use super::{context::Context, hold, setup, trial};
use crate::model::{Moment, Permit, Setup, Stop, Trial, majority};

/// After a trial that did not help, a member rests for this many times its patience.
const REST: u32 = 3;

/// Whether this member does not serve, and hears enough agents to know of any mark.
pub(super) fn is_out_and_informed(context: &Context) -> bool {
    let voters = context.voters().count();
    let heard = context
        .fellow_reports()
        .filter(|(peer, _)| peer.agent_asked_since(context.memory.last_served));
    let is_out = !context.is_answered()
        && context.own_rebuff().is_none()
        && !context.seen.local.defragmenting;
    is_out && heard.count() + 1 >= majority(voters)
}

/// For an etcd that runs. When a network returns, agents reach each other before etcd has a leader, so the wait counts
/// only from then.
pub(super) fn after_stall(context: &Context) -> Option<Permit> {
    let (_, started) = context.running()?;
    let since = context.memory.out_since?.max(started);
    // A trial that has ended goes on running where there is no way back.
    let awaits_verdict = context.on_trial().is_some() && trial::outcome(context).is_none();
    if !context.is_stalled() || awaits_verdict || context.seen.now.since(since) < context.patience()
    {
        return None;
    }
    let wanted = setup::pending(context).ok()??;
    permit(context, wanted, Trial::InOutage)
}

/// For an etcd that keeps exiting on the setup that last served.
pub(super) fn after_crash(context: &Context) -> Option<Permit> {
    let Some(Stop::Exited(launch)) = &context.seen.local.last_stop else {
        return None;
    };
    if context.seen.now.since(context.memory.out_since?) < context.stall() {
        return None;
    }
    let wanted = setup::candidate(context)
        .ok()
        .filter(|wanted| **wanted != launch.setup)?;
    permit(context, wanted, Trial::AfterCrash)
}

fn permit(context: &Context, wanted: &Setup, trial: Trial) -> Option<Permit> {
    let id = wanted.id();
    let mut trials = context
        .fellow_reports()
        .filter_map(|(_, report)| report.trial);
    // A cluster that works must not have two members on trial. One that does not may need the cure on several.
    if hold::is_any_open(context, id) && context.does_a_fellow_serve() {
        return None;
    }
    if hold::may_have_caused_outage(context, id) {
        return None;
    }
    let rest = if trials.any(|theirs| theirs == id) {
        1
    } else {
        REST
    };
    let has_rested = |since: Moment| context.seen.now.since(since) >= context.patience() * rest;
    let given_up = context.memory.given_up.filter(|(setup, _)| *setup == id);
    given_up
        .is_none_or(|(_, since)| has_rested(since))
        .then_some(Permit { setup: id, trial })
}
