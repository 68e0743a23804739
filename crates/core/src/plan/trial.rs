//! The verdict on a setup on trial: it is kept, marked as failed, or given up without blame.

use super::{
    context::{Context, is_under_alarm},
    memory::Span,
    setup,
};
use crate::model::{Change, Launch, Operation, Permit, Rebuff, Setup, Stop, Trial, listed};

/// A trial that has ended badly.
pub(super) enum Outcome<'a> {
    Failed {
        setup: &'a Setup,
        /// What failed where, and why.
        account: String,
    },
    /// The setup was tried as a cure and did not help, and nothing shows that it is at fault.
    Inconclusive { setup: &'a Setup },
}

/// The trial that follows this change, if one does.
pub(super) fn permit_for(context: &Context, change: &Change) -> Option<Permit> {
    let is_routine_restart = matches!(change, Change::Restart { urgent: false, .. });
    let is_for_reboot = context.is_asked(Operation::Reboot) || context.image_to_try().is_some();
    if !is_routine_restart || is_for_reboot {
        return None;
    }
    let wanted = setup::next_to_try(context)?;
    // A member whose own etcd rejects its agent was not known to serve before the trial.
    let trial = match context.own_rebuff() {
        Some(Rebuff::Rejected) => Trial::InOutage,
        Some(Rebuff::Denied) | None => Trial::InHealth,
    };
    Some(Permit {
        setup: wanted.id(),
        trial,
    })
}

/// Whether the soak includes writes. Under an alarm no member takes one, and the setup on trial may
/// be the cure.
pub(super) fn takes_writes(context: &Context) -> bool {
    context
        .own_roster()
        .is_some_and(|roster| !is_under_alarm(roster))
}

/// Whether etcd has served for the whole soak, and taken a write at its end.
pub(super) fn has_passed(context: &Context) -> bool {
    let soak = &context.memory.trials.soak;
    let Some(served) = soak.served else {
        return false;
    };
    let end = served.first + context.seen.policy.soak;
    let has_written = !takes_writes(context) || soak.write_taken >= Some(end);
    served.last >= end && has_written
}

/// `None` unless a trial has ended badly.
pub(super) fn outcome<'a>(context: &Context<'a>) -> Option<Outcome<'a>> {
    if let Some(Stop::Exited(launch)) = &context.seen.local.last_stop {
        return outcome_of_exit(context, launch);
    }
    let launch = context.on_trial()?;
    if let Some(reason) = failure_while_running(context, launch) {
        return Some(failed(context, launch, &reason));
    }

    // A trial that can neither pass nor fail is given up. Otherwise a setup that hangs would stay
    // for good on a member that the others need for their quorum.
    let soak = &context.memory.trials.soak;
    let may_yet_fail = soak.is_to_blame(launch) && soak.outdone.is_some();
    if may_yet_fail || Span::length(soak.idle) < context.patience() {
        return None;
    }
    Some(Outcome::Inconclusive {
        setup: &launch.setup,
    })
}

/// Why the trial of an etcd that still runs has failed, if it has.
fn failure_while_running(context: &Context, launch: &Launch) -> Option<String> {
    if let Some(reason) = refusal_of_writes(context) {
        return Some(reason);
    }
    let soak = &context.memory.trials.soak;

    // With a short `replaceAfter` the others replace this member before its patience ends. With no
    // verdict by then, this node would join and try again for ever.
    let limit = if is_replaced(context) {
        context.stall()
    } else {
        context.patience()
    };
    if soak.is_to_blame(launch) && Span::length(soak.outdone) >= limit {
        let cause = match context.own().and_then(|own| own.etcd_failures().next()) {
            Some(failure) => format!(" ({failure})"),
            None => String::new(),
        };
        return Some(format!(
            "etcd did not serve for {} s{cause}",
            limit.as_secs()
        ));
    }

    // A setup may fail too often to pass, and never for long enough to fail.
    if Span::length(soak.calm) >= context.trial_limit() && !has_passed(context) {
        let reason = "etcd's reads or writes kept failing, so it never got through the soak";
        return Some(reason.to_owned());
    }
    None
}

/// etcd's reason, once it has refused the soak's writes for too long.
pub(super) fn refusal_of_writes(context: &Context) -> Option<String> {
    let refused = context.memory.trials.soak.refused.as_ref()?;
    let has_lasted = Span::length(Some(refused.span)) >= context.stall();
    has_lasted.then(|| format!("etcd refuses writes: {}", refused.reason))
}

fn is_replaced(context: &Context) -> bool {
    let Some(own) = context.own_member() else {
        return false;
    };
    context
        .read()
        .is_some_and(|read| read.roster.replaced.contains(&own))
}

/// An exit fails the trial, unless something other than the setup explains it.
fn outcome_of_exit<'a>(context: &Context<'a>, launch: &'a Launch) -> Option<Outcome<'a>> {
    let local = &context.seen.local;
    let trial = launch.trial?;
    if context.kept() == Some(&launch.setup) {
        return None;
    }

    let has_its_address = local
        .placement
        .as_ref()
        .is_ok_and(|wanted| launch.placement.covers(wanted));
    let was_crashing = trial == Trial::AfterCrash && !context.memory.trials.soak.has_served;
    if local.fault.is_some() || !has_its_address || was_crashing {
        return Some(Outcome::Inconclusive {
            setup: &launch.setup,
        });
    }
    let reason = local.last_failure.as_deref().unwrap_or("it gave no reason");
    Some(failed(context, launch, &format!("etcd stopped: {reason}")))
}

fn failed<'a>(context: &Context, launch: &'a Launch, reason: &str) -> Outcome<'a> {
    let place = listed(&launch.placement.advertised);
    let account = format!(
        "the change of {} failed its trial on {place}: {reason}",
        changes(context, &launch.setup)
    );
    Outcome::Failed {
        setup: &launch.setup,
        account,
    }
}

/// What a setup changes on this node, for people.
pub(super) fn changes(context: &Context, setup: &Setup) -> String {
    setup.changes_from(context.kept().unwrap_or(&Setup::default()))
}

/// Whether the running trial has ended badly, here or on another member, and there is something
/// else to run.
pub(super) fn must_go_back(context: &Context) -> bool {
    let Some(launch) = context.on_trial() else {
        return false;
    };
    let marks = &context.memory.trials.marks;
    let has_ended = outcome(context).is_some() || marks.failure_of(&launch.setup).is_some();
    has_ended && setup::way_back(context).is_ok_and(|fallback| fallback != launch.setup)
}

/// The running setup, if it is due to be kept. A launch that is no trial is kept as soon as it
/// serves.
pub(super) fn newly_served<'a>(context: &Context<'a>) -> Option<&'a Setup> {
    let (launch, _) = context.running()?;
    let is_new = launch.trial.is_none()
        && launch.setup.binary.is_some()
        && context.kept() != Some(&launch.setup);
    (is_new && context.is_answered()).then_some(&launch.setup)
}
