//! A learner whose etcd runs: it catches up and asks to vote, or starts its join over.

use crate::{
    model::{Blocker, Change, Code, Launch, Member, Phase, Placement},
    plan::{
        context::{Context, Read},
        cure,
        decision::Decision,
        joining, launch, restart,
        step::Step,
        trial,
    },
};

pub(super) fn decide(
    context: &Context,
    entry: &Member,
    running: &Launch,
    phase: Phase,
) -> Decision {
    let placement = match context.placement() {
        Ok(placement) => placement,
        Err(blocker) => return Decision::wait(phase, blocker),
    };
    let Some(read) = context.read() else {
        return Decision {
            step: step_without_quorum(context),
            ..Decision::wait(phase, joining::no_cluster(context))
        };
    };

    let member = entry.id;
    if let Some(reason) = reason_to_withdraw(context, read, entry, placement) {
        return Decision::wait(phase, reason).wanting(Change::Replace { member });
    }
    if let Some(reason) = reason_to_restart(context, running, placement, phase)
        && restart::can_restart(context).is_ok()
    {
        return Decision::act(phase, reason, Step::StopEtcd);
    }
    if is_full(context, read) {
        let message = "the only voter's agent has to say that it still leaves";
        let hint = "See that node's status. Raise size if this node is to join beside it.";
        return Decision::wait(phase, Blocker::new(Code::ClusterFull, message, hint));
    }
    if phase != Phase::Learner || !has_caught_up(context, read) {
        let blocker = context.etcd_failed().unwrap_or_else(|| {
            Blocker::passing(Code::CatchingUp, "etcd is catching up with the leader")
        });
        return Decision::wait(phase, blocker);
    }
    let blocker = Blocker::passing(Code::Changing, "asking to become a voter");
    Decision::wait(phase, blocker).wanting(Change::Promote { member })
}

/// The stored list may be from before this member's promotion, and its own setup may be why no
/// quorum answers.
fn step_without_quorum(context: &Context) -> Option<Step> {
    if trial::must_go_back(context) && context.is_stalled() {
        return Some(Step::StopEtcd);
    }
    cure::after_stall(context).map(Step::StopForCure)
}

/// Why this learner removes itself.
fn reason_to_withdraw(
    context: &Context,
    read: Read,
    entry: &Member,
    placement: &Placement,
) -> Option<Blocker> {
    // Updating a learner's URL makes etcd 3.5 list it as a voter, so it starts over instead.
    if !entry.is_registered_at(&placement.advertised) {
        let message = "the address changed, so the join starts over";
        return Some(Blocker::passing(Code::Changing, message));
    }
    if is_full(context, read) && !may_be_heir(context, read) {
        let message = "the cluster filled up during the join";
        return Some(Blocker::passing(Code::ClusterFull, message));
    }
    None
}

fn is_full(context: &Context, read: Read) -> bool {
    read.roster.voters().count() >= context.size_limit(read.roster)
}

/// The silence of the only voter's agent does not show that it has stopped leaving.
fn may_be_heir(context: &Context, read: Read) -> bool {
    let voters: Vec<&Member> = read.roster.voters().collect();
    matches!(voters[..], [only] if context.claimant(read.roster.cluster, only.id).is_none())
}

/// No quorum counts on a learner, so its restart needs no turn.
fn reason_to_restart(
    context: &Context,
    running: &Launch,
    placement: &Placement,
    phase: Phase,
) -> Option<Blocker> {
    if is_outdated(context, running, placement) || restart::is_asked_for(context) {
        return Some(Blocker::passing(Code::Starting, "etcd's settings changed"));
    }
    // The leader's snapshot swallows the answer to etcd's first request, and its client port stays
    // mute until that times out.
    let is_mute = context.own_view().is_none();
    if context.seen.local.applied_snapshot && is_mute && phase == Phase::Learner {
        let message = "etcd restarts on the leader's snapshot";
        return Some(Blocker::passing(Code::CatchingUp, message));
    }
    None
}

/// Whether a start now would differ from the running one, other than in its kind of trial.
fn is_outdated(context: &Context, running: &Launch, placement: &Placement) -> bool {
    let Ok(mut next) = launch::next(context, placement) else {
        return false;
    };
    next.trial = running.trial;

    // A trial that began as a learner's cure, or as its only way to run, goes on when it votes.
    let stays_on_trial = running.trial.is_some()
        && context.wanted() == Ok(&running.setup)
        && !trial::must_go_back(context);
    if stays_on_trial {
        next.setup = running.setup.clone();
    }
    next != *running
}

/// etcd's own measure is 90% of the leader's log. Asking sooner would hold the turn for nothing.
fn has_caught_up(context: &Context, read: Read) -> bool {
    let enough = read.etcd.raft_index - read.etcd.raft_index / 10;
    context
        .own_view()
        .is_some_and(|own| own.raft_index >= enough)
}
