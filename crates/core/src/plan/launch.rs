//! Starts etcd: on the wanted setup if a trial of it is permitted, and otherwise on the safest one.

use super::{
    context::Context,
    cure,
    decision::Decision,
    setup::{self, Choice},
    step::{Start, Step},
};
use crate::model::{Blocker, Code, Data, Discard, Launch, Permit, Phase, Placement, Process, Stop};

/// What a start would be right now, without the relay.
pub(super) fn next(context: &Context, placement: &Placement) -> Result<Launch, Blocker> {
    let Choice { setup, trial } = choose(context)?;
    let is_proven = context.kept() == Some(&setup);
    Ok(Launch {
        placement: placement.clone(),
        relayed: false,
        identity: context.seen.local.identity,
        setup,
        trial: if is_proven { None } else { trial },
    })
}

fn choose(context: &Context) -> Result<Choice, Blocker> {
    if let Some(permit) = permit(context)
        && let Ok(wanted) = setup::candidate(context)
        && wanted.id() == permit.setup
    {
        return Ok(Choice {
            setup: wanted.clone(),
            trial: Some(permit.trial),
        });
    }
    setup::without_permit(context)
}

fn permit(context: &Context) -> Option<Permit> {
    match context.seen.local.last_stop {
        Some(Stop::Planned(_)) if is_permit_stale(context) => None,
        Some(Stop::Planned(permit)) => permit,
        _ => cure::after_crash(context),
    }
}

/// A start that was held up for this long has no turn any more, and another member may have begun a
/// trial.
fn is_permit_stale(context: &Context) -> bool {
    let permitted_since = context.memory.trials.permitted_since;
    permitted_since.is_some_and(|since| context.time_since(since) >= context.trial_limit())
}

/// Starts etcd, once the back-off is over and the remains of an unfinished first start are gone.
pub(super) fn start(context: &Context, phase: Phase, launch: Launch, start: Start) -> Decision {
    let local = &context.seen.local;
    let blocker = context
        .etcd_failed()
        .unwrap_or_else(|| Blocker::passing(Code::Starting, "etcd is starting"));
    if let Process::Stopped { retry_at } = local.process
        && retry_at > context.seen.now
    {
        return Decision::wait(phase, blocker);
    }
    if local.data == Data::Partial {
        return Decision::act(phase, blocker, Step::DiscardData(Discard::Unused));
    }
    Decision::act(phase, blocker, Step::StartEtcd { launch, start })
}
