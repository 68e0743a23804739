//! An operator's restart, defragmentation or reboot: each takes this node's member out of service for a while.

use super::{
    check,
    context::Context,
    request, restart,
    step::{Answer, Decision, Step},
};
use crate::model::{Change, MemberId, Request, Stop};

/// This node's member, if it is a voter as far as is known.
fn own_voter(context: &Context) -> Option<MemberId> {
    let own = context.stored.role.membership()?.member;
    (!context.is_learner()).then_some(own)
}

pub(super) fn answer_restart(
    context: &Context,
    request: Request,
    member: MemberId,
) -> Option<Answer> {
    if let Err(blocker) = restart::can_restart(context) {
        return Some(Answer::Refused(blocker.explained()));
    }
    if context.running()?.1 < request.received {
        // Outside a quorum it restarts freely, once that is certain.
        return refusal(
            context,
            request,
            Change::Restart {
                member,
                urgent: false,
            },
        );
    }
    // Where the cluster has no quorum, being back outside one is all that a restart can achieve.
    let own = context.own()?;
    let has_leader = own.etcd_view().is_some_and(|view| view.leader.is_some());
    let is_back_outside =
        context.is_stalled() && context.read().is_none() && own.etcd_cluster().is_some();
    let is_back = has_leader || is_back_outside || context.own_rebuff().is_some();
    is_back.then(|| Answer::Done(format!("etcd was restarted{}", warning(context, "paused"))))
}

pub(super) fn pursue_defragment(context: &Context, decision: Decision) -> Decision {
    let Some(member) = own_voter(context) else {
        return decision;
    };
    let change = Change::Defragment { member };
    let local = &context.seen.local;
    if decision.step.is_some() || local.defragmenting || local.snapshotting {
        return decision;
    }
    match check::outside_quorum(context, &change) {
        Some(checked) => Decision {
            step: Some(Step::Defragment(checked)),
            ..decision
        },
        None if context.own_roster().is_some() => decision.wanting(change),
        None => decision,
    }
}

/// Only a refusal. Once the work has begun, its own result is the answer.
pub(super) fn answer_defragment(context: &Context, request: Request) -> Option<Answer> {
    let refused = |why: &str| Some(Answer::Refused(why.to_owned()));
    let Some(member) = own_voter(context) else {
        return refused("etcd does not defragment a learner");
    };
    if context.own_rebuff().is_some() {
        return refused("this node's etcd turns its agent away; see status");
    }
    if context.running().is_none() && !was_stopped(context) {
        return refused("etcd does not run on this node; see status");
    }
    refusal(context, request, Change::Defragment { member })
}

pub(super) fn pursue_reboot(context: &Context, decision: Decision) -> Decision {
    let step = match (own_voter(context), context.running()) {
        (None, None) => Step::Reboot,
        (None, Some(_)) => Step::StopEtcd,
        (Some(_), Some(_)) if context.is_stalled() => Step::StopEtcd,
        (Some(member), Some(_)) => {
            return decision.wanting(Change::Restart {
                member,
                urgent: false,
            });
        }
        // An etcd that has only just exited may be needed back for the quorum.
        (Some(_), None) if !was_stopped(context) && !is_long_gone(context) => return decision,
        (Some(_), None) => Step::Reboot,
    };
    Decision {
        step: Some(step),
        want: None,
        ..decision
    }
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
    refusal(
        context,
        request,
        Change::Restart {
            member: own_voter(context)?,
            urgent: false,
        },
    )
}

fn was_stopped(context: &Context) -> bool {
    matches!(context.seen.local.last_stop, Some(Stop::Planned(_)))
}

fn is_long_gone(context: &Context) -> bool {
    context.seen.now.since(context.memory.last_served) >= context.stall()
}

/// A pause waits for another that is under way, and is refused for a voter that is simply down.
fn refusal(context: &Context, request: Request, change: Change) -> Option<Answer> {
    let roster = context.own_roster()?;
    let is_queued = roster.intent.is_some()
        || context
            .fellow_reports()
            .any(|(_, report)| report.paused || report.wants_turn || report.holds_key);
    if is_queued {
        return None;
    }
    request::refusal(context, request, change)
}

fn warning(context: &Context, verb: &str) -> String {
    if own_voter(context).is_some() && context.voters().count() < 3 {
        format!("; with fewer than three voters, that {verb} the cluster")
    } else {
        String::new()
    }
}
