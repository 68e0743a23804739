//! The soak of a setup or an image on trial: keeps count of etcd's reads, tries writes, and keeps a
//! setup once it has passed.

use std::time::Duration;

use super::{
    context::Context,
    memory::{Soak, Span},
    step::{Call, Step},
    trial,
};
use crate::model::{Launch, Moment, Rollout, Stored};

const WRITE_EVERY: Duration = Duration::from_secs(1);

/// The soak to remember after this observation.
pub(super) fn advanced(context: &Context) -> Soak {
    let mut soak = context.memory.trials.soak.clone();
    let Some((launch, started)) = context.running() else {
        // The verdict on an exit depends on what came before it.
        return soak;
    };
    if soak.started != Some(started) {
        soak = Soak {
            started: Some(started),
            ..Soak::default()
        };
    }
    if context.on_trial().is_none() && context.image_on_trial().is_none() {
        return soak;
    }

    match latest_read(context, started) {
        Some(asked) => count_read(&mut soak, context, launch, asked),
        None => {
            soak.served = None;
            soak.idle = None;
            soak.outdone = None;
            soak.calm = None;
        }
    }
    soak
}

/// When this node's etcd was last asked for a read, if the result says anything of its setup.
fn latest_read(context: &Context, started: Moment) -> Option<Moment> {
    // etcd answers nothing while it is defragmented, whatever its setup.
    if context.seen.local.defragmenting {
        return None;
    }
    // An old result means that the agent was held up, or that the network has changed.
    let asked = context.own()?.etcd.as_ref()?.asked;
    (asked >= started.max(context.recently())).then_some(asked)
}

fn count_read(soak: &mut Soak, context: &Context, launch: &Launch, asked: Moment) {
    // A learner serves no reads on any setup, and may wait for its promotion for any length of
    // time.
    let is_calm = !context.is_learner() && do_others_serve(context);
    let could_pass = is_calm && soak.is_to_blame(launch);
    soak.calm = could_pass.then_some(Span::extended(soak.calm, asked));

    if context.is_answered() {
        soak.has_served = true;
        soak.served = Some(Span::extended(soak.served, asked));
        soak.idle = None;
        soak.outdone = None;
    } else {
        soak.served = None;
        soak.refused = None;
        soak.idle = Some(Span::extended(soak.idle, asked));
        soak.outdone = is_calm.then_some(Span::extended(soak.outdone, asked));
    }
}

/// With two voters the other cannot serve alone, so there it is enough that it runs.
fn do_others_serve(context: &Context) -> bool {
    let Some(cluster) = context.stored.role.cluster() else {
        return false;
    };
    match context.fellow_voters().collect::<Vec<_>>()[..] {
        [] => true,
        [only] => context.shows_life(cluster, only),
        _ => context.does_a_fellow_serve(),
    }
}

/// The next write of the soak, or the step that ends it well.
pub(super) fn step(context: &Context) -> Option<Step> {
    let Some(launch) = context.on_trial() else {
        return context.image_on_trial().and_then(|_| write(context));
    };
    if trial::must_go_back(context) {
        return None;
    }

    let trials = &context.memory.trials;
    if trial::has_passed(context) && context.seen.local.fault.is_none() {
        let rollout = Rollout {
            kept: Some(launch.setup.clone()),
            marks: trials.marks.clone(),
        };
        return Some(Step::Store(Stored {
            rollout,
            ..context.stored.clone()
        }));
    }
    write(context)
}

fn write(context: &Context) -> Option<Step> {
    if !is_write_due(context) || !trial::takes_writes(context) {
        return None;
    }
    Some(Step::Call {
        via: context.own()?.address,
        call: Call::TryWrite,
    })
}

/// A trial passes only on a write from after the soak's end, so that one does not wait.
fn is_write_due(context: &Context) -> bool {
    let soak = &context.memory.trials.soak;
    let is_last_due = soak.served.is_some_and(|served| {
        let end = served.first + context.seen.policy.soak;
        served.last >= end && soak.write_tried < Some(end)
    });
    is_last_due || context.has_rested(soak.write_tried, WRITE_EVERY)
}
