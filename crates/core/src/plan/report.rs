//! What this agent tells the others.

use super::{context::Context, restart, setup, upkeep};
use crate::model::{Code, Moment, Report, Stop, Trust};

/// All but what depends on the step that is about to be taken, which [`Planner::next`](super::Planner::next) adds.
pub(super) fn of(context: &Context) -> Report {
    let (local, memory) = (&context.seen.local, context.memory);
    let roster = context.own_roster();
    let trust = Trust {
        etcd_issuer: local.cas.etcd.first().copied(),
        running_etcd: context
            .running()
            .map(|(launch, _)| launch.setup.trust.clone())
            .unwrap_or_default(),
        machine: local.cas.machine.clone(),
    };
    Report {
        node: context.stored.node,
        instance: local.instance,
        role: context.stored.role.clone(),
        advertised: context.advertised().to_vec(),
        size: context.seen.policy.size,
        etcd_runs: context.running().is_some(),
        etcd_answers: context
            .own()
            .is_some_and(|own| own.etcd_cluster().is_some()),
        serving: roster.is_some(),
        intent_read: roster
            .and_then(|roster| roster.intent.as_ref())
            .map(|intent| intent.revision),
        leader: roster
            .and(context.own())
            .and_then(|own| own.etcd_view()?.leader),
        restart_pending: restart::is_pending(context),
        dead: memory.silences.dead(context.seen),
        abandoned_intent: memory.silences.abandoned_intent(context.seen.now),
        wants_turn: memory.wants_turn,
        fragmented: local.defragmenting || upkeep::is_due(context),
        recovering: context.recovery().is_some(),
        committed: memory.committed,
        version: None,
        config: Some(local.config),
        trust: Some(trust),
        rebuff: context.own_rebuff(),
        trial: context.own_trial(),
        only_holds: false,
        marks: memory.marks.clone(),
        held_back: held_back(context),
        holds_key: memory.has_turn(context.seen.now) || memory.sent_in_doubt(context.seen.now),
        paused: local.defragmenting || is_between_runs(context),
        revision_ceiling: context.stored.revision_ceiling,
        keeps_v2_entries: local.contents.keeps_v2_entries,
    }
}

fn held_back(context: &Context) -> Option<Code> {
    let blocker = setup::pending(context).err()?;
    Some(if blocker.code == Code::TrialFailed {
        Code::TrialFailed
    } else {
        Code::HeldBack
    })
}

/// Whether an etcd that has served is being restarted.
fn is_between_runs(context: &Context) -> bool {
    let has_served_before = context.memory.last_served > Moment::default();
    let is_stopped = matches!(context.seen.local.last_stop, Some(Stop::Planned(_)));
    has_served_before && (is_stopped || (context.is_starting() && !context.is_answered()))
}
