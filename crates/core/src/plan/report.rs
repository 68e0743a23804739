//! What this agent tells the others.

use super::{
    context::Context,
    defrag, fence, health, hold, image, moved, neighbour, restart, setup,
    step::{Call, Step},
};
use crate::model::{Code, Data, Moment, Report, Token, Trust};

/// The report as things stand, before the next step is known. [`complete`] adds the rest.
pub(super) fn of(context: &Context) -> Report {
    let local = &context.seen.local;
    let memory = context.memory;
    let now = context.seen.now;
    let roster = context.own_roster();
    let intent = roster.and_then(|roster| roster.intent.as_ref());
    let leader = match context.own_view() {
        Some(view) if roster.is_some() => view.leader,
        _ => None,
    };
    let image_on_trial = context.image_on_trial().map(|image| image.id);
    Report {
        node: context.stored.node,
        instance: local.instance,
        role: context.stored.role.clone(),
        advertised: context.advertised().to_vec(),
        size: context.seen.policy.size,
        etcd_runs: context.is_running(),
        etcd_answers: context
            .own()
            .is_some_and(|own| own.etcd_cluster().is_some()),
        serving: roster.is_some(),
        intent_read: intent.map(|intent| intent.revision),
        leader,
        restart_pending: restart::is_pending(context),
        dead: memory.silences.dead(context.seen),
        abandoned_intent: memory.silences.abandoned_intent(now),
        wants_turn: memory.turn.is_claimed,
        fragmented: local.defragmenting || defrag::is_due(context),
        recovering: is_recovering(context),
        committed: memory.outage.committed,
        version: None,
        config: Some(local.config),
        trust: Some(trust(context)),
        rebuff: context.own_rebuff(),
        trial: image_on_trial.or(context.own_trial()),
        only_holds: false,
        marks: memory.trials.marks.clone(),
        held_back: held_back(context),
        holds_key: memory.turn.is_held(now) || memory.calls.sent_in_doubt(now),
        paused: local.defragmenting || is_between_runs(context),
        revision_ceiling: context.stored.revision_ceiling,
        keeps_v2_entries: local.contents.keeps_v2_entries,
        advances: Some(health::advances(context)),
        relayed_to: moved::relayed_to(context),
        listed_at: context.seen.discovery.listed_at.clone(),
        heeds_pauses: true,
        lifts_fence: fence::is_lifting(context),
        leaving: context.is_leaving(),
        cluster_names: match local.cluster_name {
            Some(_) => neighbour::names(context),
            None => Vec::new(),
        },
    }
}

/// Readies a report for publishing, with what the others have to know before the step is taken.
pub(super) fn complete(context: &Context, report: &mut Report, step: Option<&Step>) {
    report.version = Some(context.seen.local.agent_version.to_owned());

    if let Some(Step::Call { call, .. }) = step {
        report.holds_key |= matches!(call, Call::TakeIntent(_));
    }

    let begun_trial = step.and_then(trial_begun_by);
    if context.image_on_trial().is_none() {
        report.trial = begun_trial.or(report.trial);
    }

    // Agents that know nothing of trials are held off by `wants_turn`.
    let is_holding = begun_trial.is_some() || is_holding(context);
    report.only_holds = is_holding && !report.wants_turn;
    report.wants_turn |= is_holding;
}

/// Whether this member's own trial still holds off agents that go by `wants_turn` alone.
fn is_holding(context: &Context) -> bool {
    // Its watchdog bounds the trial of an image, unless the quorum needs this member. No planned
    // restart can happen then, and the others need the turn to replace their dead voter.
    if context.image_on_trial().is_some() {
        return !image::is_needed_for_quorum(context);
    }
    hold::is_holding(context)
}

/// A cure after a crash has no stop before it, so there the start is the first that others hear.
fn trial_begun_by(step: &Step) -> Option<Token> {
    match step {
        Step::StartEtcd { launch, .. } => launch.trial.map(|_| launch.setup.id()),
        _ => step.permit().map(|permit| permit.setup),
    }
}

/// On a disk that hangs, the write that decides a rollback may outlast its request.
fn is_recovering(context: &Context) -> bool {
    let is_staged = matches!(context.seen.local.staged, Data::Member { .. });
    context.recovery().is_some() || (is_staged && context.stored.role.fence().is_some())
}

fn trust(context: &Context) -> Trust {
    let cas = &context.seen.local.cas;
    let running_etcd = match context.running() {
        Some((launch, _)) => launch.setup.trust.clone(),
        None => Vec::new(),
    };
    Trust {
        etcd_issuer: cas.etcd.first().copied(),
        running_etcd,
        machine: cas.machine.clone(),
        signers: cas.signers.clone(),
    }
}

fn held_back(context: &Context) -> Option<Code> {
    match setup::pending(context).err()?.code {
        Code::TrialFailed => Some(Code::TrialFailed),
        _ => Some(Code::HeldBack),
    }
}

/// Whether an etcd that has served is being restarted.
fn is_between_runs(context: &Context) -> bool {
    let has_served_before = context.memory.service.last_served > Moment::default();
    let is_coming_back = context.is_starting() && !context.is_answered();
    has_served_before && !context.is_suspended() && (context.was_stopped() || is_coming_back)
}
