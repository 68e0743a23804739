//! An upgrade of the operating system: the idle slot gets one trial boot, and becomes the good one
//! only once etcd has served on it.
//!
//! 1. etcd is stopped as for a guarded reboot. Only then is the trial armed, so that no power cut
//!    begins one out of turn.
//! 2. The bootloader strikes the trial off before it boots the slot. Any later boot is of the good
//!    slot, and a watchdog forces one at the deadline.
//! 3. The agent confirms the slot, or rejects it and reboots.
//!
//! The seat stays kept throughout, and the report holds off the other members' planned restarts.

use super::{
    context::Context,
    decision::Decision,
    image::{self, WayBack},
    interruption,
    step::{Answer, SlotStep, Step},
};
use crate::model::{Blocker, Boot, Code, Image, Operation, Request, Token};

/// Reboots into the idle slot, which an operator expects to hold this image.
pub(super) fn pursue(context: &Context, request: Request, id: Token, usual: Decision) -> Decision {
    if image::check_idle(context, id).is_err() {
        return usual;
    }
    let decision = interruption::pursue_reboot(context, request, usual);
    if decision.step != Some(Step::Reboot) || is_armed(context) {
        return decision;
    }
    // A member that did not serve has stopped with no turn, and so has no seat yet.
    if let Some(member) = context.own_member()
        && interruption::is_seat_due(context, request, member)
    {
        return Decision {
            step: interruption::keep_seat(context, request, member),
            ..decision
        };
    }
    let limit = image::trial_length(context);
    decision.taking(Step::Slot(SlotStep::Arm { image: id, limit }))
}

pub(super) fn answer(
    context: &Context,
    request: Request,
    id: Token,
    decision: &Decision,
) -> Option<Answer> {
    match image::check_idle(context, id) {
        Ok(()) => interruption::answer_reboot(context, request, decision),
        Err(objection) => Some(Answer::Refused(objection.to_string())),
    }
}

pub(super) fn answer_check(context: &Context, image: &Image) -> Answer {
    match image::check(context, image) {
        Ok(()) => Answer::Done("this node would take the image".to_owned()),
        Err(objection) => Answer::Refused(objection.to_string()),
    }
}

pub(super) fn answer_rejection(context: &Context) -> Option<Answer> {
    match context.seen.local.slots.map(|slots| slots.boot) {
        Some(Boot::OnTrial { .. }) => None,
        Some(Boot::Rejected { .. }) => Some(Answer::Done("the machine goes back".to_owned())),
        _ => Some(Answer::Refused("the trial is over; ask again".to_owned())),
    }
}

fn is_armed(context: &Context) -> bool {
    let slots = context.seen.local.slots;
    slots.is_some_and(|slots| slots.boot == Boot::Armed)
}

/// Calls off a trial whose reboot never came.
pub(super) fn disarm(context: &Context) -> Option<Step> {
    let is_wanted = context.image_to_try().is_some();
    (is_armed(context) && !is_wanted).then_some(Step::Slot(SlotStep::Disarm))
}

/// While an image is on trial, its verdict comes before whatever else the node has decided.
pub(super) fn judge(context: &Context, decision: Decision) -> Decision {
    let Some(slots) = context.seen.local.slots else {
        return decision;
    };
    let Some(running) = context.image_on_trial() else {
        return decision;
    };
    let Some(good) = image::fallback(context) else {
        return decision.taking(Step::Slot(SlotStep::Confirm));
    };
    let is_rejected = matches!(slots.boot, Boot::Rejected { .. });
    if context.is_asked(Operation::RejectImage) && !is_rejected {
        let reason = "an operator rolled it back".to_owned();
        return decision.taking(Step::Slot(SlotStep::Reject(reason)));
    }
    if image::has_passed(context) {
        return decision.taking(Step::Slot(SlotStep::Confirm));
    }
    if image::is_overdue(context) && image::is_needed_for_quorum(context) {
        return decision.taking(Step::Slot(SlotStep::Extend));
    }
    if is_rejected {
        return go_back(context, decision);
    }

    let decision = guard_start(context, running, good, decision);
    match image::failure(context).or_else(|| lateness(context, &decision)) {
        Some(reason) => decision.taking(Step::Slot(SlotStep::Reject(reason))),
        None => decision,
    }
}

/// A slot whose etcd will raise the cluster's version is confirmed before that etcd starts.
fn guard_start(context: &Context, running: Image, good: Image, decision: Decision) -> Decision {
    if !matches!(decision.step, Some(Step::StartEtcd { .. })) {
        return decision;
    }
    match image::way_back_after_start(context, running, good) {
        WayBack::Stays => decision,
        WayBack::Closes => decision.taking(Step::Slot(SlotStep::Confirm)),
        WayBack::Unknown(blocker) => Decision::wait(decision.phase, blocker),
    }
}

/// What the node still waits for, once the trial's time is up.
fn lateness(context: &Context, decision: &Decision) -> Option<String> {
    if !image::is_overdue(context) {
        return None;
    }
    Some(
        match (&decision.blocker, &context.seen.local.kubernetes_awaited) {
            (Some(blocker), _) => format!("etcd did not serve in time: {}", blocker.message),
            (None, Some(awaited)) => format!("Kubernetes did not serve in time: {awaited}"),
            (None, None) => "etcd did not get through the soak in time".to_owned(),
        },
    )
}

fn go_back(context: &Context, decision: Decision) -> Decision {
    // The change that the node wants, such as a dead voter's removal, may be what lets it go.
    if decision.want.is_some() && image::is_needed_for_quorum(context) {
        return decision;
    }
    let message = "this image has failed its trial, so the machine goes back to the old one";
    let going_back = Decision::wait(decision.phase, Blocker::passing(Code::TrialFailed, message));
    if !context.is_running() {
        return going_back.taking(Step::Reboot);
    }
    match image::stop_in_turn(context) {
        Some(stop) if context.fellow_voters().next().is_some() => going_back.wanting(stop),
        _ => going_back.taking(Step::StopEtcd),
    }
}
