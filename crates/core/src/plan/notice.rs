//! Updates the planner's memory from an observation, before anything is decided.

use std::{mem, time::Duration};

use super::{
    context::Context,
    cure, defrag, health, heir, hold, image, joins,
    memory::{Exit, GivenUp, Memory, RecoveryStage, Span, Trials},
    neighbour, seats, silence, soak,
    trial::{self, Outcome},
};
use crate::model::{Member, Moment, Observation, Peer, Process, Stage, Staging, Stop, Stored};

/// How long after a binary is replaced a reload still belongs to that.
const INSTALLING: Duration = Duration::from_secs(10);

/// The order matters: each part goes by what the parts before it have noticed.
pub(super) fn observation(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    memory.planned = seen.now;
    notice_network(memory, seen);
    notice_role(memory, stored, seen);
    memory.acquaintances = neighbour::advanced(&Context::new(stored, seen, memory));
    notice_outage(memory, stored, seen);
    notice_recovery(memory, seen);
    notice_upkeep(memory, stored, seen);
    notice_service(memory, stored, seen);
    memory.health = health::advanced(&Context::new(stored, seen, memory));
    memory.joins = joins::advanced(&Context::new(stored, seen, memory));
    memory.pauses = seats::advanced(&Context::new(stored, seen, memory));
    memory.silences = silence::advanced(&Context::new(stored, seen, memory));
    if heir::awaited(&Context::new(stored, seen, memory)).is_some() {
        memory.heir_awaited = Some(seen.now);
    }
    notice_marks(memory, stored, seen);
    notice_wanted_setup(&mut memory.trials, seen);
    notice_trials(memory, stored, seen);
    judge_trial(memory, stored, seen);
    notice_passed_image(memory, stored, seen);
}

fn notice_network(memory: &mut Memory, seen: &Observation) {
    let advertised = match &seen.local.placement {
        Ok(placement) => placement.advertised.as_slice(),
        Err(_) => &[],
    };
    if memory.network.advertised != advertised {
        memory.network.advertised = advertised.to_vec();
        memory.network.since = seen.now;
    }
}

fn notice_role(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    // Once the learner is stored, only the stored state may say whether it has run.
    if stored.role.membership().is_some() {
        memory.calls.added = None;
    }

    let is_sealed = matches!(stored.role.charter(), Some((_, Stage::Sealed)));
    memory.sealed_since = is_sealed.then_some(memory.sealed_since.unwrap_or(seen.now));

    if memory.outage.cluster != stored.role.cluster() {
        memory.outage.cluster = stored.role.cluster();
        memory.outage.own_list = Vec::new();
        memory.outage.committed = None;
    }

    if seen.local.is_terminating && memory.voters_before_termination.is_none() {
        let voters = stored.members.iter().filter(|member| !member.learner);
        memory.voters_before_termination = Some(voters.count());
    }
}

fn notice_outage(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    let context = Context::new(stored, seen, memory);
    let lacks_quorum = context.read().is_none();
    let is_succeeded = lacks_quorum && !context.successors().is_empty();
    let answered = context.own_view().map(|view| view.raft_index);
    let listed: Vec<Member> = match context.own().and_then(Peer::raft_view) {
        Some(view) => view.members.clone(),
        None => Vec::new(),
    };

    if context.own_roster().is_some() || stored.role.membership().is_none() {
        memory.dialled = Vec::new();
    } else if !listed.is_empty() {
        memory.dialled.clone_from(&listed);
    }

    let outage = &mut memory.outage;
    outage.succeeded_since = is_succeeded.then_some(outage.succeeded_since.unwrap_or(seen.now));
    outage.committed = match seen.local.committed {
        Some(on_disk) if lacks_quorum => Some(on_disk).max(answered).max(outage.committed),
        _ => None,
    };
    if !lacks_quorum || stored.role.membership().is_none() {
        outage.own_list = Vec::new();
    } else if !listed.is_empty() {
        outage.own_list = listed;
    }
}

fn notice_recovery(memory: &mut Memory, seen: &Observation) {
    let Some(request) = seen.request else {
        memory.outage.recovery = None;
        return;
    };
    let is_ready = matches!(seen.local.staging, Staging::Done { .. })
        && matches!(seen.local.process, Process::Stopped { .. });
    let since = match memory.outage.recovery {
        Some(known) if known.request == request && known.is_ready == is_ready => known.since,
        _ => seen.now,
    };
    memory.outage.recovery = Some(RecoveryStage {
        request,
        is_ready,
        since,
    });
}

fn notice_upkeep(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    if seen.local.defragmenting {
        // Reads from before the end of a defragmentation show the old size.
        memory.upkeep.defragmented = Some(seen.now);
        memory.acted = seen.now;
    }

    let context = Context::new(stored, seen, memory);
    let pinned = defrag::pinned(&context);
    let no_space = context.own_roster().map(|roster| roster.no_space);
    memory.upkeep.pinned = pinned;
    memory.upkeep.no_space = no_space.unwrap_or(memory.upkeep.no_space);

    let is_due = defrag::is_due(&Context::new(stored, seen, memory));
    let upkeep = &mut memory.upkeep;
    upkeep.fragmented_since = is_due.then_some(upkeep.fragmented_since.unwrap_or(seen.now));
}

fn notice_service(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    let context = Context::new(stored, seen, memory);
    let is_answered = context.is_answered();
    let failed = failed_read(&context);

    let service = &mut memory.service;
    service.failing = failed.map(|asked| Span::extended(service.failing, asked));
    if is_answered {
        service.last_served = seen.now;
    }
}

/// When the latest read of the running etcd was asked for, if that read found no quorum.
fn failed_read(context: &Context) -> Option<Moment> {
    let (_, started) = context.running()?;
    let own = context.own()?;
    // Being turned away says nothing of a quorum.
    let is_turned_away = own.client_rebuff().is_some();
    if own.roster().is_some() || is_turned_away || context.seen.local.defragmenting {
        return None;
    }
    let asked = own.etcd.as_ref()?.asked;
    (asked >= started).then_some(asked)
}

/// Merges the stored marks, and those of the other agents of this cluster.
fn notice_marks(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    let mut marks = mem::take(&mut memory.trials.marks);
    marks.merge(&stored.rollout.marks);

    let cluster = stored.role.cluster();
    for (_, report) in Context::new(stored, seen, memory).reports() {
        if cluster.is_some() && report.role.cluster() == cluster {
            marks.merge(&report.marks);
        }
    }
    memory.trials.marks = marks;
}

/// Lifts the wanted setup's mark when an operator asks for another try.
fn notice_wanted_setup(trials: &mut Trials, seen: &Observation) {
    let Ok(wanted) = &seen.local.wanted else {
        return;
    };
    if trials.wanted.as_ref() != Some(wanted) {
        let earlier = trials.wanted.as_ref();
        let is_new_binary = earlier.is_some_and(|earlier| earlier.binary != wanted.binary);
        let has_failed = is_new_binary && trials.marks.failure_of(wanted).is_some();
        trials.came_failed = has_failed.then_some(seen.now);
        trials.wanted = Some(wanted.clone());
    }

    // A reload that comes with a new binary is part of installing it, and does not ask to overlook
    // a failure.
    let is_installing = trials
        .came_failed
        .is_some_and(|came| seen.now.since(came) < INSTALLING);
    if seen.asks_again && !is_installing {
        trials.marks.lift(wanted);
        trials.given_up = None;
    }
}

fn notice_trials(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    let context = Context::new(stored, seen, memory);
    let soak = soak::advanced(&context);
    let ready = image::advanced_readiness(&context);
    let holds = hold::advanced(&context);
    let is_out = cure::is_out_and_informed(&context);
    let is_on_trial = context.on_trial().is_some();
    let is_permitted = matches!(seen.local.last_stop, Some(Stop::Planned(Some(_))));

    let trials = &mut memory.trials;
    trials.soak = soak;
    trials.ready = ready;
    trials.holds = holds;
    trials.out_since = is_out.then_some(trials.out_since.unwrap_or(seen.now));
    trials.permitted_since = is_permitted.then_some(trials.permitted_since.unwrap_or(seen.now));
    if is_on_trial {
        trials.last_on_trial = Some(seen.now);
    }
}

/// Marks a setup whose trial has failed, or notes that its trial was given up.
fn judge_trial(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    // An exit is judged once, while the full disk or the lost address that caused it can still be
    // seen.
    let exit = last_exit(seen);
    if exit.is_some() && exit == memory.trials.judged_exit {
        return;
    }
    memory.trials.judged_exit = exit;

    match trial::outcome(&Context::new(stored, seen, memory)) {
        Some(Outcome::Failed { setup, account }) => {
            let setup = setup.clone();
            memory.trials.marks.fail(&setup, account);
        }
        Some(Outcome::Inconclusive { setup }) => {
            let setup = setup.id();
            memory.trials.given_up = Some(GivenUp {
                setup,
                at: seen.now,
            });
        }
        None => {}
    }
}

/// An earlier trial of the image may have marked its etcd, which would keep new nodes out.
fn notice_passed_image(memory: &mut Memory, stored: &Stored, seen: &Observation) {
    let context = Context::new(stored, seen, memory);
    if let Some((launch, _)) = context.running()
        && image::has_passed(&context)
    {
        let setup = launch.setup.clone();
        memory.trials.marks.lift(&setup);
    }
}

fn last_exit(seen: &Observation) -> Option<Exit> {
    match (&seen.local.last_stop, &seen.local.process) {
        (Some(Stop::Exited(launch)), Process::Stopped { retry_at }) => Some(Exit {
            launch: launch.clone(),
            retry_at: *retry_at,
        }),
        _ => None,
    }
}
