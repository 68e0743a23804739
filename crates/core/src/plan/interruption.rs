//! An operator's restart, defragmentation or reboot: each takes this node's member out of service
//! for a while.

use std::time::Duration;

use super::{
    check,
    context::{Context, Read},
    decision::Decision,
    image, pause, refusal, restart,
    step::{Answer, Step},
};
use crate::model::{Change, MemberId, Operation, Request};

/// How long a reboot keeps the member's seat. A server's firmware alone may take minutes.
const REBOOT_PAUSE: Duration = Duration::from_secs(15 * 60);

pub(super) fn answer_restart(
    context: &Context,
    request: Request,
    member: MemberId,
) -> Option<Answer> {
    if let Err(blocker) = restart::can_restart(context) {
        return Some(Answer::Refused(blocker.explained()));
    }
    let (_, started) = context.running()?;
    if started < request.received {
        return refuse(context, request, restart::routine(member));
    }

    let own = context.own()?;
    let has_leader = own.etcd_view().is_some_and(|view| view.leader.is_some());
    // Where the cluster has no quorum, being back outside one is all that a restart can achieve.
    let is_back_outside =
        context.is_stalled() && context.read().is_none() && own.etcd_cluster().is_some();
    let is_back = has_leader || is_back_outside || context.own_rebuff().is_some();
    if !is_back {
        return None;
    }
    let message = format!("etcd was restarted{}", warning(context, "paused"));
    Some(Answer::Done(message))
}

pub(super) fn pursue_defragment(context: &Context, decision: Decision) -> Decision {
    let Some(member) = own_voter(context) else {
        return decision;
    };
    let local = &context.seen.local;
    if decision.step.is_some() || local.defragmenting || local.snapshotting {
        return decision;
    }

    let change = Change::Defragment { member };
    match check::outside_quorum(context, &change) {
        Some(checked) => decision.taking(Step::Defragment(checked)),
        None if context.own_roster().is_some() => decision.wanting(change),
        None => decision,
    }
}

/// Gives only refusals. Once the work has begun, its own result is the answer.
pub(super) fn answer_defragment(context: &Context, request: Request) -> Option<Answer> {
    let refused = |why: &str| Some(Answer::Refused(why.to_owned()));
    let Some(member) = own_voter(context) else {
        return refused("etcd does not defragment a learner");
    };
    if context.own_rebuff().is_some() {
        return refused("this node's etcd turns its agent away; see status");
    }
    if !context.is_running() && !context.was_stopped() {
        return refused("etcd does not run on this node; see status");
    }
    refuse(context, request, Change::Defragment { member })
}

/// Stops etcd, in a turn if a quorum counts on it, and then reboots.
pub(super) fn pursue_reboot(
    context: &Context,
    request: Request,
    mut decision: Decision,
) -> Decision {
    let voter = own_voter(context);
    let step = if context.is_running() {
        if let Some(member) = voter
            && !context.is_stalled()
        {
            return stop_for_reboot(context, request, member, decision);
        }
        Step::StopEtcd
    } else {
        // A voter's etcd that has only just exited may be needed back for the quorum.
        if voter.is_some() && has_just_exited(context) {
            return decision;
        }
        Step::Reboot
    };
    decision.want = None;
    decision.taking(step)
}

/// The seat is kept first, where that can be done. A reboot may be the cure for what prevents it.
fn stop_for_reboot(
    context: &Context,
    request: Request,
    member: MemberId,
    decision: Decision,
) -> Decision {
    let change = restart::routine(member);
    let may_stop = |read: Read| check::foresee(context, read.roster, &change).is_ok();
    if !is_seat_due(context, request, member) || !context.read().is_some_and(may_stop) {
        return decision.wanting(change);
    }
    Decision {
        step: decision
            .step
            .or_else(|| keep_seat(context, request, member)),
        want: None,
        ..decision
    }
}

pub(super) fn is_seat_due(context: &Context, request: Request, member: MemberId) -> bool {
    context.read().is_some_and(|read| {
        pause::takes_writes(context, read) && pause::seat_kept_for(read, member, request).is_none()
    })
}

pub(super) fn keep_seat(context: &Context, request: Request, member: MemberId) -> Option<Step> {
    let length = match request.operation {
        // A trial that fails ends in a second reboot.
        Operation::BootIdle(_) => 2 * REBOOT_PAUSE + image::trial_length(context),
        _ => REBOOT_PAUSE,
    };
    pause::keep_seat(context, member, request, length)
}

pub(super) fn answer_reboot(
    context: &Context,
    request: Request,
    decision: &Decision,
) -> Option<Answer> {
    if decision.step == Some(Step::Reboot) {
        return Some(Answer::Done(format!(
            "etcd has stopped, and the machine reboots{}",
            warning(context, "pauses")
        )));
    }
    refuse(context, request, restart::routine(own_voter(context)?))
}

/// This node's member, if it is a voter as far as is known.
fn own_voter(context: &Context) -> Option<MemberId> {
    if context.is_learner() {
        return None;
    }
    context.own_member()
}

fn has_just_exited(context: &Context) -> bool {
    let last_served = context.memory.service.last_served;
    let was_planned = context.was_stopped() || context.is_suspended();
    !was_planned && context.time_since(last_served) < context.stall()
}

/// A member outside a quorum is never refused: it stops freely, once it is certain to be outside.
fn refuse(context: &Context, request: Request, change: Change) -> Option<Answer> {
    refusal::of_interruption(context, request, context.own_roster()?, change)
}

fn warning(context: &Context, verb: &str) -> String {
    if own_voter(context).is_some() && context.voters().count() < 3 {
        format!("; with fewer than three voters, that {verb} the cluster")
    } else {
        String::new()
    }
}
