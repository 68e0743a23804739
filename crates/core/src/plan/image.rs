//! Whether this node may boot an image, and the verdict on the image that it has on trial.

use std::time::Duration;

use super::{check, context::Context, memory::Span, trial, versions};
use crate::model::{
    Blocker, Boot, Change, ClusterId, Code, Image, Member, Role, Setup, Stop, Token, listed,
};

/// Before the watchdog's deadline: the time to stop etcd in a turn, and to shut down.
const TIME_TO_GO_BACK: Duration = Duration::from_secs(30);

/// Why this node does not boot an image.
#[derive(Debug, thiserror::Error)]
pub(super) enum Objection {
    #[error("this machine has no slots")]
    NoSlots,
    #[error("this node's image is on trial, and the other slot is its only good one")]
    OnTrial,
    #[error("the idle slot does not hold the image {0}")]
    NotWritten(Token),
    #[error("this member is paused or fenced, so it could not serve on trial. Resume it first.")]
    Suspended,
    #[error("that image cannot run this member: {}", .0.message)]
    Etcd(Blocker),
    #[error("that image's agent reads state up to format {reads}, and this node's has {has}")]
    State { reads: u32, has: u32 },
}

/// What a start of the running image's etcd would do to the way back.
pub(super) enum WayBack {
    Stays,
    /// The cluster's version would rise above that of the good slot's etcd.
    Closes,
    Unknown(Blocker),
}

/// Whether the image could be written to the idle slot, and then booted.
pub(super) fn check(context: &Context, image: &Image) -> Result<(), Objection> {
    let slots = context.seen.local.slots.ok_or(Objection::NoSlots)?;
    if slots.boot.deadline().is_some() {
        return Err(Objection::OnTrial);
    }
    if context.is_suspended() {
        return Err(Objection::Suspended);
    }
    check_opens_data(context, image)?;
    versions::check_new(context, &setup_of(image)).map_err(Objection::Etcd)
}

/// The same for the image that the idle slot has to hold already.
pub(super) fn check_idle(context: &Context, id: Token) -> Result<(), Objection> {
    let slots = context.seen.local.slots.ok_or(Objection::NoSlots)?;
    match slots.idle {
        Some(idle) if idle.id == id => check(context, &idle),
        _ => Err(Objection::NotWritten(id)),
    }
}

fn check_opens_data(context: &Context, image: &Image) -> Result<(), Objection> {
    let (reads, has) = (image.state_format, context.stored.format());
    if reads < has {
        return Err(Objection::State { reads, has });
    }
    if context.stored.role.membership().is_none() {
        return Ok(());
    }
    versions::check_kept(context, &setup_of(image)).map_err(Objection::Etcd)
}

fn setup_of(image: &Image) -> Setup {
    Setup {
        version: Some(image.etcd),
        ..Setup::default()
    }
}

/// From the kernel's start until the watchdog resets a machine whose trial has not passed.
pub(super) fn trial_length(context: &Context) -> Duration {
    let policy = &context.seen.policy;
    policy.boot_timeout + context.patience() + policy.soak + TIME_TO_GO_BACK
}

/// The good slot's image during a trial, if it can still open this node's data.
pub(super) fn fallback(context: &Context) -> Option<Image> {
    let idle = context.seen.local.slots?.idle?;
    check_opens_data(context, &idle).is_ok().then_some(idle)
}

/// etcd raises the cluster's version as soon as every member runs the later release.
pub(super) fn way_back_after_start(context: &Context, running: Image, good: Image) -> WayBack {
    let Some(own) = context.stored.role.membership() else {
        return WayBack::Stays;
    };
    if running.etcd.release <= good.etcd.release {
        return WayBack::Stays;
    }

    let release_of = |member: &Member| {
        let current = context
            .others()
            .filter(|peer| peer.etcd_asked_since(context.recently()));
        let mut views = current.filter_map(|peer| peer.etcd_view());
        let view = views.find(|view| view.cluster == own.cluster && view.member == member.id)?;
        view.release
    };
    let mut unheard = Vec::new();
    for member in context.members().iter().filter(|it| it.id != own.member) {
        match release_of(member) {
            Some(release) if release <= good.etcd.release => return WayBack::Stays,
            Some(_) => {}
            None => unheard.push(member),
        }
    }
    if unheard.is_empty() {
        return closing(context, own.cluster);
    }
    let message = format!(
        "etcd {} could end the way back to the old image, and nothing shows which etcd runs on {}",
        running.etcd.release,
        listed(unheard)
    );
    let hint = "Check TCP port 2379 between the members. Otherwise this node goes back by itself.";
    WayBack::Unknown(Blocker::new(Code::OnTrial, message, hint))
}

/// The cluster's version ends the way back of every other member too. One that is on trial keeps its
/// seat, which shows even if its agent has died.
fn closing(context: &Context, cluster: ClusterId) -> WayBack {
    let may_be_on_trial = |voter: &Member| match context.claimant(cluster, voter.id) {
        Some(report) => report.trial.is_some(),
        None => context.is_paused(voter.id),
    };
    match context.fellow_voters().find(|voter| may_be_on_trial(voter)) {
        Some(voter) => {
            let message = format!("this image's etcd would end the way back of {voter}");
            WayBack::Unknown(Blocker::passing(Code::OnTrial, message))
        }
        None => WayBack::Closes,
    }
}

/// For how long a node that has no member has done its job: it stands by for a full cluster or,
/// if it is to join none, holds its address.
pub(super) fn advanced_readiness(context: &Context) -> Option<Span> {
    context.image_on_trial()?;
    let is_ready = match context.stored.role {
        // A founder is about to run etcd, and is judged by that.
        Role::Member(_)
        | Role::Fresh {
            attempt: Some(_), ..
        } => false,
        Role::Outsider { .. } => context
            .read()
            .is_some_and(|read| read.roster.voters().count() >= context.size_limit(read.roster)),
        Role::Fresh { .. } | Role::Retired { .. } => context.placement().is_ok(),
    };
    is_ready.then(|| Span::extended(context.memory.trials.ready, context.seen.now))
}

pub(super) fn has_passed(context: &Context) -> bool {
    let boot = context.seen.local.slots.map(|slots| slots.boot);
    if !matches!(boot, Some(Boot::OnTrial { .. })) || context.seen.local.fault.is_some() {
        return false;
    }
    if context.stored.role.membership().is_none() {
        return Span::length(context.memory.trials.ready) >= context.seen.policy.soak;
    }
    context.is_running() && trial::has_passed(context) && !waits_for_kubernetes(context)
}

/// A member that the quorum needs cannot go back, and a trial without end would keep out every
/// config, even one that etcd needs.
fn waits_for_kubernetes(context: &Context) -> bool {
    let has_no_way_back = is_overdue(context) && is_needed_for_quorum(context);
    context.seen.local.kubernetes_awaited.is_some() && !has_no_way_back
}

/// What fails a trial before its time is up.
pub(super) fn failure(context: &Context) -> Option<String> {
    let local = &context.seen.local;
    if let Some(Stop::Exited(_)) = local.last_stop {
        let reason = local.last_failure.as_deref().unwrap_or("it gave no reason");
        return Some(format!("etcd stopped: {reason}"));
    }
    trial::refusal_of_writes(context)
}

pub(super) fn is_overdue(context: &Context) -> bool {
    let slots = context.seen.local.slots;
    let deadline = slots.and_then(|slots| slots.boot.deadline());
    deadline.is_some_and(|deadline| context.seen.now + TIME_TO_GO_BACK >= deadline)
}

/// The stop of this node's voter, if that serves.
pub(super) fn stop_in_turn(context: &Context) -> Option<Change> {
    let member = context.own_member()?;
    let is_counted_on = context.is_running() && !context.is_learner() && !context.is_stalled();
    is_counted_on.then_some(Change::Restart {
        member,
        urgent: true,
    })
}

pub(super) fn is_needed_for_quorum(context: &Context) -> bool {
    let (Some(roster), Some(stop)) = (context.own_roster(), stop_in_turn(context)) else {
        return false;
    };
    check::foresee(context, roster, &stop).is_err()
}
