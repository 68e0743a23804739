//! A member that is neither alive nor dead mends itself: a hung etcd is restarted, and a member that
//! cannot go on gives up its place, to join anew.

use crate::{
    model::{Blocker, Change, Code, Member, Phase, Roster},
    plan::{
        check,
        context::{Context, is_under_alarm},
        decision::Decision,
        health, restart,
        step::Step,
        trial,
    },
};

/// `None` unless the member needs mending, and that is safe.
pub(super) fn decide(context: &Context, entry: Option<&Member>, phase: Phase) -> Option<Decision> {
    withdraw(context, entry, phase).or_else(|| restart_hung_etcd(context, phase))
}

/// No quorum can count on an etcd that hangs, so this takes no turn.
fn restart_hung_etcd(context: &Context, phase: Phase) -> Option<Decision> {
    // A setup that hangs has to fail its trial, and a restart would end that before the verdict.
    let awaits_verdict = context.on_trial().is_some() && trial::outcome(context).is_none();
    if !health::hangs(context) || awaits_verdict || restart::can_restart(context).is_err() {
        return None;
    }
    let message = "etcd hangs: it answers nothing and does no work, so it is restarted";
    let blocker = Blocker::passing(Code::EtcdFailed, message);
    Some(Decision::act(phase, blocker, Step::StopEtcd))
}

/// The removal comes first. The data is set aside only once a quorum shows that it has happened.
fn withdraw(context: &Context, entry: Option<&Member>, phase: Phase) -> Option<Decision> {
    let message = if health::is_damaged(context) {
        "this member's data keeps etcd from running, so the node gives up its place and joins anew"
    } else if health::is_stuck_learner(context) {
        "this learner makes no progress, so it gives up its place"
    } else {
        return None;
    };
    let entry = entry?;
    let roster = context.read()?.roster;
    let change = Change::Replace { member: entry.id };

    // While the removal cannot be made, etcd goes on being started.
    let is_possible = !is_under_alarm(roster)
        && !context.is_key_refused()
        && check::foresee(context, roster, &change).is_ok();
    if !is_possible || may_be_a_copy(context, roster, entry) {
        return None;
    }
    Some(Decision::wait(phase, Blocker::passing(Code::Changing, message)).wanting(change))
}

/// A damaged copy of a disk must not remove the member that the original runs.
fn may_be_a_copy(context: &Context, roster: &Roster, entry: &Member) -> bool {
    let is_at_home = context.is_registered_here(entry);
    !context.has_searched_since(context.memory.network.since)
        || context.is_serving(roster, entry.id)
        || !(is_at_home || context.is_confirmed_dead(roster, entry))
}
