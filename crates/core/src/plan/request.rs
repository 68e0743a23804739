//! What an operator's command needs done, when it is over, and how it ended.

use super::{
    check,
    context::{Context, Read},
    decision::Decision,
    fence, founding, heir, interruption, pause, recovery, refusal,
    step::{Answer, Call, Step},
    upgrade,
};
use crate::model::{Change, Code, MemberId, Moment, Operation, Request, Role, Stage};

/// Adds what the command needs to what the node's own rules have decided.
pub(super) fn pursue(context: &Context, decision: Decision) -> Decision {
    let Some(request) = context.seen.request else {
        if context.seen.local.is_terminating {
            return pursue_leave(context, decision, context.memory.network.since);
        }
        return decision;
    };
    match request.operation {
        Operation::Recover(asked) => recovery::pursue(context, asked, decision),
        Operation::Leave | Operation::Vacate => pursue_leave(context, decision, request.received),
        Operation::Defragment => interruption::pursue_defragment(context, decision),
        Operation::Reboot => interruption::pursue_reboot(context, request, decision),
        Operation::BootIdle(image) => upgrade::pursue(context, request, image, decision),
        Operation::CheckImage(_) | Operation::RejectImage => decision,
        Operation::Remove(member) => pursue_remove(context, decision, member),
        Operation::Forfeit => Decision {
            step: decision.step.or_else(|| hand_over(context, request)),
            ..decision
        },
        // The rules of the role look for these themselves.
        Operation::Bootstrap
        | Operation::Restart
        | Operation::Pause(_)
        | Operation::Fence(_)
        | Operation::Resume
        | Operation::Rejoin => decision,
    }
}

/// `None` while there is no command, or it is still under way.
pub(super) fn answer(context: &Context, decision: &Decision) -> Option<Answer> {
    let request = context.seen.request?;
    let refused = |why: &str| Some(Answer::Refused(why.to_owned()));
    let is_a_copy = decision.is_blocked_by(Code::Clone);
    match (request.operation, &context.stored.role) {
        (Operation::Bootstrap, _) => answer_bootstrap(context, request, decision),
        (Operation::Recover(asked), _) => recovery::answer(context, asked),
        (Operation::Reboot, _) => interruption::answer_reboot(context, request, decision),
        (Operation::BootIdle(image), _) => upgrade::answer(context, request, image, decision),
        (Operation::RejectImage, _) => upgrade::answer_rejection(context),
        (Operation::CheckImage(image), _) => Some(upgrade::answer_check(context, &image)),
        (Operation::Vacate, Role::Member(own)) if !is_a_copy => {
            refuse_leave(context, request, own.member)
        }
        (Operation::Vacate, _) => {
            let message = "this node has no member of its own";
            Some(Answer::Done(message.to_owned()))
        }
        (_, Role::Fresh { .. }) => refused("this node is in no cluster"),
        (Operation::Leave, Role::Outsider { .. }) => None,
        (Operation::Leave, Role::Retired { .. }) => answer_leave_once_retired(context),
        (Operation::Leave, Role::Member(_)) if is_a_copy => {
            Some(Answer::Refused(decision.blocker.as_ref()?.explained()))
        }
        (Operation::Leave, Role::Member(own)) => refuse_leave(context, request, own.member),
        (Operation::Remove(member), Role::Outsider { .. } | Role::Member(_)) => {
            answer_remove(context, request, member)
        }
        (Operation::Rejoin, _) => answer_rejoin(context),
        (Operation::Resume, Role::Member(own)) => match &own.fence {
            Some(fence) => fence::answer_resume(context, own, fence),
            None => pause::answer_resume(context, own),
        },
        (Operation::Resume, _) => {
            Some(Answer::Done("this node has no member to resume".to_owned()))
        }
        (Operation::Fence(restorer), Role::Member(_)) => fence::answer(context, restorer),
        (Operation::Pause(_), Role::Member(own)) if own.fence.is_none() => {
            pause::answer(context, request, own)
        }
        (_, Role::Member(_)) if context.is_suspended() => {
            Some(Answer::Refused(decision.blocker.as_ref()?.explained()))
        }
        (Operation::Forfeit, Role::Member(_)) => answer_forfeit(context, request),
        (Operation::Restart, Role::Member(own)) => {
            interruption::answer_restart(context, request, own.member)
        }
        (Operation::Defragment, Role::Member(_)) => {
            interruption::answer_defragment(context, request)
        }
        _ => refused("this node has no member"),
    }
}

fn pursue_leave(context: &Context, decision: Decision, asked: Moment) -> Decision {
    let Some(member) = context.own_member() else {
        return decision;
    };
    // A copied disk has the original's member ID, which is not its own to remove.
    let may_be_a_copy = !context.is_running() && !context.has_heard_since(asked);
    if may_be_a_copy || decision.is_blocked_by(Code::Clone) {
        return decision;
    }
    if let Some(blocker) = heir::awaited(context) {
        return Decision {
            blocker: Some(blocker),
            ..decision
        };
    }
    decision.wanting(Change::Leave { member })
}

fn refuse_leave(context: &Context, request: Request, member: MemberId) -> Option<Answer> {
    if heir::is_expected(context, request) {
        return None;
    }
    refusal::of_change(context, request, Change::Leave { member })
}

fn answer_leave_once_retired(context: &Context) -> Option<Answer> {
    if context.stored.discard.is_some() || context.is_running() {
        return None;
    }
    let message = "this node has left, and stays out until it is reset or asked to rejoin";
    Some(Answer::Done(message.to_owned()))
}

fn answer_rejoin(context: &Context) -> Option<Answer> {
    if context.seen.local.is_terminating {
        let message = "the cloud is about to take this machine away";
        return Some(Answer::Refused(message.to_owned()));
    }
    let message = match context.stored.role {
        Role::Member(_) => "this node has a member already",
        Role::Outsider { .. } if context.stored.discard.is_none() => {
            "this node joins its cluster, or stands by"
        }
        _ => return None,
    };
    Some(Answer::Done(message.to_owned()))
}

fn answer_bootstrap(context: &Context, request: Request, decision: &Decision) -> Option<Answer> {
    let role = &context.stored.role;
    let sealed = match role.charter() {
        Some((charter, Stage::Sealed)) => Some(charter),
        _ => None,
    };
    if sealed.is_some_and(|charter| charter.token == request.token) {
        let roster = context.own_roster()?;
        return Some(Answer::Done(format!("founded cluster {}", roster.cluster)));
    }

    if !matches!(role, Role::Fresh { .. }) {
        let message = match role.cluster() {
            Some(cluster) => format!("cluster {cluster} already exists"),
            None => "this node has held data from a cluster".to_owned(),
        };
        return Some(Answer::AlreadyExists(message));
    }
    if sealed.is_some() {
        let message = "another node has just founded a cluster";
        return Some(Answer::AlreadyExists(message.to_owned()));
    }
    // A step may be about to turn a sign of a cluster into its ID.
    if decision.step.is_some() {
        return None;
    }

    let own_ballot = role.charter().map(|(charter, _)| charter.ballot);
    let blocker = founding::draft(context, own_ballot).err()?;
    match blocker.code {
        Code::Discovering | Code::Agreeing => None,
        Code::ClusterExists => Some(Answer::AlreadyExists(blocker.explained())),
        _ => Some(Answer::Refused(blocker.explained())),
    }
}

fn pursue_remove(context: &Context, decision: Decision, member: MemberId) -> Decision {
    let is_listed = context
        .read()
        .is_some_and(|read| read.roster.member(member).is_some());
    if is_listed {
        decision.wanting(Change::Leave { member })
    } else {
        decision
    }
}

fn answer_remove(context: &Context, request: Request, member: MemberId) -> Option<Answer> {
    let read_without_member = context.read().filter(|read| {
        read.asked >= refusal::cutoff(context, request) && read.roster.member(member).is_none()
    });
    let Some(read) = read_without_member else {
        return refusal::of_change(context, request, Change::Leave { member });
    };
    if refusal::has_sent_removal(context, request, member) {
        return Some(Answer::Done(format!("removed member {member}")));
    }
    let message = format!("cluster {} has no member {member}", read.roster.cluster);
    Some(Answer::NotFound(message))
}

fn hand_over(context: &Context, request: Request) -> Option<Step> {
    let own = own_read(context, request)?;
    if !own.is_from_leader() {
        return None;
    }
    Some(Step::Call {
        via: own.via,
        call: Call::HandOver(transferee(context, request, own)?),
    })
}

/// Done, with the new leader's name; or with no name if this member did not lead.
fn answer_forfeit(context: &Context, request: Request) -> Option<Answer> {
    let Some(own) = own_read(context, request) else {
        return refusal::without_read(context, "this member is not within a quorum");
    };
    if !own.is_from_leader() {
        let has_handed_over = context.memory.acted > request.received;
        let name = match own.roster.member(own.etcd.leader?) {
            Some(leader) if has_handed_over => leader.name.clone(),
            _ => String::new(),
        };
        return Some(Answer::Done(name));
    }

    let has_heard_all = context.has_heard_since(refusal::cutoff(context, request));
    if !has_heard_all || transferee(context, request, own).is_some() {
        return None;
    }
    let message = "no other voter answers a linearizable read, so none can take over";
    Some(Answer::Refused(message.to_owned()))
}

/// A read of this node's own etcd that counts for the request.
fn own_read<'a>(context: &Context<'a>, request: Request) -> Option<Read<'a>> {
    let own = context.own()?.address;
    let since = refusal::cutoff(context, request);
    context
        .reads()
        .find(|read| read.via == own && read.asked >= since)
}

/// A voter that has answered a linearizable read since the request is both live and caught up.
fn transferee(context: &Context, request: Request, own: Read) -> Option<MemberId> {
    let since = refusal::cutoff(context, request);
    let read = check::transferee(context, own.roster, own.etcd.member, since)?;
    Some(read.etcd.member)
}
