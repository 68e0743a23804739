//! How this node's own member is doing while it does not serve: whether it advances, hangs, or is
//! kept from running by its data.

use std::time::Duration;

use super::{
    context::Context,
    memory::{Health, Run, Span},
};
use crate::model::{Cause, Culprit, Data, Failure, Launch, Moment, Process, Progress, Stop};

/// An etcd that has yet to answer gets this many times its patience to open its data.
const PATIENCES_TO_OPEN: u32 = 6;
/// A new leader sends its snapshot from the start. A member that needs more tries gets nowhere.
const MAX_RESENDS: u32 = 3;

/// The health to remember after this observation.
pub(super) fn advanced(context: &Context) -> Health {
    let now = context.seen.now;
    let mut health = context.memory.health;
    if health.member != context.own_member() {
        health = Health {
            member: context.own_member(),
            first_seen: now,
            // A member with data is not new, however new its agent is.
            advanced: (context.seen.local.data == Data::Empty).then_some(now),
            ..Health::default()
        };
    }

    if let Some((_, started)) = context.running() {
        if health.run.started != Some(started) {
            health.starts += 1;
            health.run = Run {
                started: Some(started),
                ..Run::default()
            };
        }
        health.run = advanced_run(context, health.run, started);
    }

    let is_serving = context.is_answered();
    let has_progressed = note_progress(context, &mut health);
    if is_serving || has_progressed || is_level_learner(context) {
        health.advanced = Some(now);
    }
    if is_serving {
        health.starts = 0;
        health.has_taken_snapshot = false;
    }
    health.serving_since = is_serving.then(|| health.serving_since.unwrap_or(now));
    health.quorum_since = context.read().map(|_| health.quorum_since.unwrap_or(now));
    health.damage = advanced_damage(context, &health);
    health.retry_at = retry_at(context);
    health
}

/// Returns whether the member has come further than this agent had seen it come.
fn note_progress(context: &Context, health: &mut Health) -> bool {
    let earlier = health.furthest;
    let progress = progress(context, earlier);
    health.furthest = earlier.max(progress);

    let has_started_over = (1..earlier.snapshot_bytes).contains(&progress.snapshot_bytes);
    if progress.index > earlier.index {
        health.resends = 0;
        health.has_taken_snapshot |= earlier.snapshot_bytes > 0;
    } else if has_started_over && health.resends < MAX_RESENDS {
        health.resends += 1;
        health.furthest = progress;
    }

    // The first look only shows where the member stood.
    let is_first_look = earlier == Progress::default() && health.advanced.is_none();
    progress > earlier && !is_first_look
}

/// A snapshot that arrives counts from the furthest index so far, whichever source gave that.
fn progress(context: &Context, furthest: Progress) -> Progress {
    let on_disk = context.seen.local.vitals.progress;
    // A voter's etcd names what it knows to be committed, even if it applies nothing any more.
    let answered = match context.own_view() {
        Some(view) if context.is_learner() => view.raft_index,
        _ => 0,
    };
    Progress {
        index: furthest.index.max(on_disk.index).max(answered),
        ..on_disk
    }
}

/// A learner that has all there is can make no progress, however long its promotion takes.
fn is_level_learner(context: &Context) -> bool {
    let (Some(own), Some(read)) = (context.own_view(), context.read()) else {
        return false;
    };
    context.is_learner() && own.raft_index >= read.etcd.raft_index
}

fn advanced_run(context: &Context, mut run: Run, started: Moment) -> Run {
    let Some(own) = context.own() else {
        return run;
    };
    let peer_port = own.raft.as_ref().map(|probe| probe.result.as_ref());
    let client_port = own.etcd.as_ref().map(|probe| probe.result.as_ref());
    let is_peer_port_mute = peer_port.is_some_and(|result| result.is_err_and(is_silence));
    let is_client_port_mute = client_port.is_some_and(|result| result.is_err_and(is_silence));
    run.has_peer_port_answered |= peer_port.is_some() && !is_peer_port_mute;
    run.has_client_port_answered |= client_port.is_some() && !is_client_port_mute;

    // The client port is mute by design until etcd has found a quorum, and never again after that.
    let has_client_port_hung = run.has_client_port_answered
        && own
            .client_failure()
            .is_some_and(|failure| failure.cause == Cause::Timeout);
    let is_mute = has_client_port_hung || (is_client_port_mute && is_peer_port_mute);

    run.mute = match &own.etcd {
        Some(probe) if is_mute && probe.asked >= started => {
            // Time in which the agent was held up does not count.
            let unbroken = run.mute.filter(|mute| mute.last >= context.recently());
            Some(Span::extended(unbroken, probe.asked))
        }
        _ => None,
    };
    run
}

/// A refusal of this agent, or an error, is an answer.
fn is_silence(failure: &Failure) -> bool {
    matches!(
        failure.cause,
        Cause::Timeout | Cause::Refused | Cause::Closed
    )
}

fn advanced_damage(context: &Context, health: &Health) -> Option<Span> {
    let has_lasted = |since, time| context.time_since(since) >= time;
    let has_served = health
        .serving_since
        .is_some_and(|since| has_lasted(since, context.steady_time()));
    let has_run = has_answered(&health.run)
        && context
            .running()
            .is_some_and(|(_, started)| has_lasted(started, context.patience()));
    if has_served || has_run || context.fit_to_start().is_err() {
        return None;
    }
    let has_just_exited = retry_at(context).is_some_and(|at| Some(at) != health.retry_at);
    if !has_just_exited || exit_for_data(context).is_none() {
        return health.damage;
    }
    Some(Span::extended(health.damage, context.seen.now))
}

/// When etcd is started again, while it is down after an exit.
fn retry_at(context: &Context) -> Option<Moment> {
    let local = &context.seen.local;
    match (&local.last_stop, &local.process) {
        (Some(Stop::Exited(_)), Process::Stopped { retry_at }) => Some(*retry_at),
        _ => None,
    }
}

/// The launch that has just exited, if the member's data is to blame and nothing else may be.
fn exit_for_data<'a>(context: &Context<'a>) -> Option<&'a Launch> {
    let local = &context.seen.local;
    let Some(Stop::Exited(launch)) = &local.last_stop else {
        return None;
    };
    let is_data_blamed = match local.culprit {
        Culprit::Data => true,
        Culprit::Unknown => matches!(local.data, Data::Unreadable(_)),
        Culprit::Host => false,
    };
    let setup = &launch.setup;
    let is_setup_sound = match context.kept() {
        Some(kept) => kept.binary == setup.binary && kept.flags == setup.flags,
        None => context.memory.trials.marks.failure_of(setup).is_none(),
    };
    (is_data_blamed && is_setup_sound && local.fault.is_none()).then_some(launch)
}

/// Whether the member's data has kept etcd from running for `replaceAfter`.
pub(super) fn is_damaged(context: &Context) -> bool {
    let Some(replace_after) = context.seen.policy.replace_after else {
        return false;
    };
    let damage = context.memory.health.damage;
    exit_for_data(context).is_some() && Span::length(damage) >= replace_after
}

/// Whether the member serves or is getting closer to that, as its agent tells the others.
pub(super) fn advances(context: &Context) -> bool {
    // A learner that reaches no voter cannot ask for its vote, however far it gets.
    if !context.is_running() || (context.is_learner() && context.read().is_none()) {
        return false;
    }
    let has_advanced = !context.has_rested(context.memory.health.advanced, context.grace());
    has_advanced || context.seen.local.defragmenting || is_opening(context)
}

/// Whether the member has neither served nor made progress for so long.
pub(super) fn is_idle_for(context: &Context, time: Duration) -> bool {
    idle_time(context) >= time && !is_opening(context)
}

fn idle_time(context: &Context) -> Duration {
    let health = &context.memory.health;
    context.time_since(health.advanced.unwrap_or(health.first_seen))
}

/// Whether etcd is at work on its data, or on a snapshot that has arrived. Only its first try gets
/// that credit, or a slow crash loop would count as life.
fn is_opening(context: &Context) -> bool {
    let Some((_, started)) = context.running() else {
        return false;
    };
    let local = &context.seen.local;
    let health = &context.memory.health;
    let limit = context.patience() * PATIENCES_TO_OPEN;

    let opens_data =
        health.starts <= 1 && !has_answered(&health.run) && context.time_since(started) < limit;
    let opens_snapshot =
        health.has_taken_snapshot && local.last_failure.is_none() && idle_time(context) < limit;
    let is_at_work = context.time_since(local.vitals.last_active.max(started)) < context.grace();
    is_at_work && (opens_data || opens_snapshot)
}

fn has_answered(run: &Run) -> bool {
    run.has_client_port_answered || run.has_peer_port_answered
}

/// Whether this node's learner has made no progress for `replaceAfter`, while there was a quorum to
/// take the data from.
pub(super) fn is_stuck_learner(context: &Context) -> bool {
    let (Some(replace_after), Some(quorum_since)) = (
        context.seen.policy.replace_after,
        context.memory.health.quorum_since,
    ) else {
        return false;
    };
    let limit = replace_after.max(context.grace());
    context.is_learner() && context.time_since(quorum_since) >= limit && is_idle_for(context, limit)
}

/// Whether the running etcd answers nothing on loopback, and does no work either.
pub(super) fn hangs(context: &Context) -> bool {
    let Some((_, started)) = context.running() else {
        return false;
    };
    let run = &context.memory.health.run;
    // An etcd that was adopted has had its time to start.
    let has_started = has_answered(run) || started == Moment::default();
    let local = &context.seen.local;
    let limit = if local.defragmenting {
        // A defragmentation waits for any client of etcd that has a snapshot open. Only while that
        // keeps the cluster from taking writes is it worth a restart to cut the client off.
        if !context.memory.upkeep.no_space {
            return false;
        }
        context.patience()
    } else if has_started {
        context.grace()
    } else {
        context.patience() * PATIENCES_TO_OPEN
    };
    let is_at_work = context.time_since(local.vitals.last_active) < limit;
    Span::length(run.mute) >= limit && !is_at_work
}
