//! An operator's pause: a key in etcd keeps the voter's seat, and its own state keeps it stopped.
//!
//! 1. The key is written, while nobody has the turn.
//! 2. etcd is stopped in a turn, once the other voters are seen to be a quorum by themselves.
//! 3. The pause is stored. From then on etcd stays stopped for as long as `seats` says.
//!
//! The key alone never stops a member. One that is to run again, for whatever reason, deletes it.

use std::time::Duration;

use super::{
    check,
    context::{Context, Read, is_under_alarm},
    decision::Decision,
    refusal, seats,
    step::{Answer, Call, Step},
};
use crate::model::{
    Blocker, Change, Code, KeptSeat, Member, MemberId, Membership, Operation, Pause, Phase,
    Request, Role,
};

/// Why a pause is refused, apart from the check of the quorum.
#[derive(Debug, thiserror::Error)]
enum Objection {
    #[error("this member is a learner, and has no seat to keep")]
    Learner,
    #[error("with fewer than three voters, the cluster has no quorum without this one")]
    TooFewVoters,
    #[error(
        "the agent of {0} is of an earlier release, which would not keep the seat. \
         Upgrade it first."
    )]
    Unheeded(Member),
    #[error("etcd takes no write from this agent now, so it cannot keep the seat. See status.")]
    NoWrites,
}

/// `None` unless this member is being paused, or is paused.
pub(super) fn decide(context: &Context, membership: &Membership, phase: Phase) -> Option<Decision> {
    if let Some(request) = context.seen.request
        && let Operation::Pause(length) = request.operation
        && let Some(decision) = begin(context, membership, request, length)
    {
        return Some(decision);
    }
    let pause = membership.pause?;
    let is_ended = context.is_asked(Operation::Resume) || context.is_running();
    if !is_ended && seats::goes_on(context, membership.member, pause) {
        return Some(Decision::wait(phase, paused()));
    }
    let blocker = Blocker::passing(Code::Starting, "the pause has ended");
    Some(Decision::act(
        phase,
        blocker,
        store(context, membership, None),
    ))
}

fn paused() -> Blocker {
    let message = "this member is paused, and its seat is kept";
    let hint = "It starts when the pause ends, or when the others need it for their quorum. \
        To start it now, run `quorumd resume`.";
    Blocker::new(Code::Paused, message, hint)
}

/// `None` while the pause cannot go further, so that the member is looked after as usual.
fn begin(
    context: &Context,
    membership: &Membership,
    request: Request,
    length: Duration,
) -> Option<Decision> {
    let member = membership.member;
    let change = Change::Pause { member };
    let read = context.read()?;
    check_possible(context, read).ok()?;
    let pausing = Blocker::passing(Code::Changing, "this member is being paused");
    let decision = Decision::wait(Phase::Voter, pausing);

    let Some(seat) = seat_kept_for(read, member, request) else {
        check::foresee(context, read.roster, &change).ok()?;
        let step = keep_seat(context, member, request, length)?;
        return Some(decision.taking(step));
    };
    if context.is_running() && !context.is_stalled() {
        return Some(decision.wanting(change));
    }
    if context.is_running() {
        return Some(decision.taking(Step::StopEtcd));
    }
    if membership.pause == Some(seat.pause) {
        return None;
    }
    Some(decision.taking(store(context, membership, Some(seat.pause))))
}

fn store(context: &Context, membership: &Membership, pause: Option<Pause>) -> Step {
    let next = Membership {
        pause,
        ..membership.clone()
    };
    Step::Store(context.stored.with_role(Role::Member(next)))
}

fn check_possible(context: &Context, read: Read) -> Result<(), Objection> {
    if context.is_learner() {
        return Err(Objection::Learner);
    }
    if read.roster.voters().count() < 3 {
        return Err(Objection::TooFewVoters);
    }
    for voter in context.fellow_voters() {
        let report = context.claimant(read.roster.cluster, voter.id);
        if report.is_some_and(|report| !report.heeds_pauses) {
            return Err(Objection::Unheeded(voter.clone()));
        }
    }
    if !takes_writes(context, read) {
        return Err(Objection::NoWrites);
    }
    Ok(())
}

pub(super) fn takes_writes(context: &Context, read: Read) -> bool {
    !is_under_alarm(read.roster) && !context.is_key_refused()
}

/// The key that was written for this request.
pub(super) fn seat_kept_for(read: Read, member: MemberId, request: Request) -> Option<KeptSeat> {
    let seat = *read.roster.kept_seat(member)?;
    (seat.pause.request == request.token).then_some(seat)
}

/// `None` while another change has the turn, or the last call's effect is yet to be read.
pub(super) fn keep_seat(
    context: &Context,
    member: MemberId,
    request: Request,
    length: Duration,
) -> Option<Step> {
    let read = context.up_to_date_read()?;
    // An agent of an earlier release may be about to answer for the first time.
    let has_asked_agents = context
        .others()
        .filter(|peer| context.hosts_a_fellow(peer))
        .all(|peer| peer.agent_asked_since(request.received));
    if read.roster.intent.is_some() || !has_asked_agents {
        return None;
    }
    let pause = Pause {
        request: request.token,
        seconds: length.as_secs(),
        until: context.seen.wall + length,
    };
    Some(Step::Call {
        via: read.via,
        call: Call::KeepSeat(member, pause),
    })
}

/// Deletes the key of any pause that is over. For a member that is not paused itself.
pub(super) fn free_seat(context: &Context) -> Option<Step> {
    let read = context.up_to_date_read()?;
    if !read.roster.corrupt.is_empty() || context.is_key_refused() {
        return None;
    }
    let mut seats = read.roster.kept_seats.iter();
    let seat = seats.find(|seat| is_over(context, read, seat))?;
    Some(Step::Call {
        via: read.via,
        call: Call::FreeSeat(*seat),
    })
}

fn is_over(context: &Context, read: Read, seat: &KeptSeat) -> bool {
    if context.own_member() == Some(seat.member) {
        let request = context.seen.request;
        let is_asked_for = request.is_some_and(|request| request.token == seat.pause.request);
        return !is_asked_for && context.image_on_trial().is_none();
    }
    read.roster.member(seat.member).is_none() || !context.is_paused(seat.member)
}

pub(super) fn answer(
    context: &Context,
    request: Request,
    membership: &Membership,
) -> Option<Answer> {
    let is_stored = membership.pause.map(|pause| pause.request) == Some(request.token);
    if is_stored && !context.is_running() {
        return Some(Answer::Done(
            "etcd has stopped, and its seat is kept".to_owned(),
        ));
    }
    let Some(read) = context.read() else {
        if !context.has_heard_since(refusal::cutoff(context, request)) {
            return None;
        }
        return refusal::without_read(context, "the cluster has no quorum");
    };
    if let Err(objection) = check_possible(context, read) {
        return Some(Answer::Refused(objection.to_string()));
    }
    let member = membership.member;
    refusal::of_interruption(context, request, read.roster, Change::Pause { member })
}

/// Done once etcd is back in its cluster, or as far back as it can get.
pub(super) fn answer_resume(context: &Context, membership: &Membership) -> Option<Answer> {
    if membership.pause.is_some() {
        return None;
    }
    if context.is_answered() {
        let has_key = context
            .own_roster()
            .is_some_and(|roster| roster.kept_seat(membership.member).is_some());
        if has_key && !context.is_key_refused() && context.own_roster()?.corrupt.is_empty() {
            return None;
        }
        return Some(Answer::Done("this member serves".to_owned()));
    }
    if let Err(blocker) = context.fit_to_start() {
        return Some(Answer::Refused(blocker.explained()));
    }
    // Of a fenced cluster, the first member to resume finds no quorum.
    if context.is_running() && !context.does_a_fellow_serve() {
        let message = "etcd runs, and serves once a majority of the voters do";
        return Some(Answer::Done(message.to_owned()));
    }
    let failure = context.etcd_failed()?;
    Some(Answer::Refused(failure.explained()))
}
