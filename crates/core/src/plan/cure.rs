//! A member outside a quorum may try the pending setup without a turn, since that may be the cure.

use super::{context::Context, hold, setup, trial};
use crate::model::{Permit, Setup, Stop, Token, Trial, majority};

/// After a trial that did not help, a member rests for this many times its patience.
const REST: u32 = 3;

/// Whether this member does not serve, and hears enough agents to know of any mark.
pub(super) fn is_out_and_informed(context: &Context) -> bool {
    let is_out = !context.is_answered()
        && context.own_rebuff().is_none()
        && !context.seen.local.defragmenting;
    let voters = context.voters().count();
    let heard = context
        .fellow_reports()
        .filter(|(peer, _)| peer.agent_asked_since(context.memory.service.last_served));
    is_out && heard.count() + 1 >= majority(voters)
}

/// The permit for an etcd that runs and does not serve.
pub(super) fn after_stall(context: &Context) -> Option<Permit> {
    let (_, started) = context.running()?;
    // When a network returns, agents reach each other before etcd has a leader. So the wait counts
    // only from when they are heard.
    let since = context.memory.trials.out_since?.max(started);
    let has_waited = context.time_since(since) >= context.patience();
    // A trial that has ended goes on running where there is no way back.
    let awaits_verdict = context.on_trial().is_some() && trial::outcome(context).is_none();
    if !context.is_stalled() || awaits_verdict || !has_waited {
        return None;
    }
    permit(context, setup::next_to_try(context)?, Trial::InOutage)
}

/// The permit for an etcd that keeps exiting on the setup that last served.
pub(super) fn after_crash(context: &Context) -> Option<Permit> {
    let Some(Stop::Exited(launch)) = &context.seen.local.last_stop else {
        return None;
    };
    if context.time_since(context.memory.trials.out_since?) < context.stall() {
        return None;
    }
    let wanted = setup::candidate(context).ok()?;
    if *wanted == launch.setup {
        return None;
    }
    permit(context, wanted, Trial::AfterCrash)
}

fn permit(context: &Context, wanted: &Setup, trial: Trial) -> Option<Permit> {
    let id = wanted.id();
    // A cluster that works must not have two members on trial. One that does not may need the cure
    // on several.
    if hold::is_any_open(context, id) && context.does_a_fellow_serve() {
        return None;
    }
    if hold::may_have_caused_outage(context, id) {
        return None;
    }
    if is_resting(context, id) {
        return None;
    }
    Some(Permit { setup: id, trial })
}

/// Whether this member gave up a trial of the same setup too recently to try it again.
fn is_resting(context: &Context, setup: Token) -> bool {
    let Some(given_up) = context.memory.trials.given_up else {
        return false;
    };
    // The rest is shorter while another voter tries this setup, as the cure may need both at once.
    // This is narrower than `hold::is_any_open`, which also counts trials of other setups, and
    // voters whose agents have fallen silent.
    let is_tried_elsewhere = context
        .fellow_reports()
        .any(|(_, report)| report.trial == Some(setup));
    let rest = if is_tried_elsewhere { 1 } else { REST };
    given_up.setup == setup && context.time_since(given_up.at) < context.patience() * rest
}
