//! What an operator's command needs done, when it is over, and how it ended.

use super::{
    check,
    context::{Context, Read},
    doubt, founding, pause, recovery,
    step::{Answer, Call, Decision, Step},
};
use crate::model::{Change, Code, MemberId, Moment, Operation, Request, Role, Stage};

/// Adds what the command needs to what the node's own rules have decided.
pub(super) fn pursue(context: &Context, decision: Decision) -> Decision {
    let Some(request) = context.seen.request else {
        let is_terminating = context.seen.local.is_terminating;
        return if is_terminating {
            leave(context, decision, context.memory.network_since)
        } else {
            decision
        };
    };
    match request.operation {
        Operation::Recover(asked) => recovery::pursue(context, asked, decision),
        Operation::Leave | Operation::Vacate => leave(context, decision, request.received),
        Operation::Defragment => pause::pursue_defragment(context, decision),
        Operation::Reboot => pause::pursue_reboot(context, decision),
        Operation::Remove(member)
            if context
                .read()
                .is_some_and(|read| read.roster.member(member).is_some()) =>
        {
            decision.wanting(Change::Leave { member })
        }
        Operation::Forfeit => {
            let hand_over = led_from_here(context, request).and_then(|own| {
                let transferee = fresh_transferee(context, request, own)?;
                Some(Step::Call {
                    via: own.via,
                    call: Call::HandOver(transferee),
                })
            });
            Decision {
                step: decision.step.or(hand_over),
                ..decision
            }
        }
        _ => decision,
    }
}

fn leave(context: &Context, decision: Decision, asked: Moment) -> Decision {
    let Some(own) = context.stored.role.membership() else {
        return decision;
    };
    // A copied disk has the original's member ID, which is not its own to remove.
    let may_be_a_copy = context.running().is_none() && !context.has_heard_since(asked);
    if may_be_a_copy || decision.is_blocked_by(Code::Clone) {
        return decision;
    }
    decision.wanting(Change::Leave { member: own.member })
}

pub(super) fn answer(context: &Context, decision: &Decision) -> Option<Answer> {
    let request = context.seen.request?;
    let refused = |why: &str| Some(Answer::Refused(why.to_owned()));
    match (request.operation, &context.stored.role) {
        (Operation::Bootstrap, _) => bootstrap(context, request, decision),
        (Operation::Recover(asked), _) => recovery::answer(context, asked),
        (Operation::Reboot, _) => pause::answer_reboot(context, request, decision),
        (Operation::Vacate, role)
            if role.membership().is_none() || decision.is_blocked_by(Code::Clone) =>
        {
            Some(Answer::Done(
                "this node has no member of its own".to_owned(),
            ))
        }
        (_, Role::Fresh { .. }) => refused("this node is in no cluster"),
        (Operation::Leave, Role::Outsider { .. }) => None,
        (Operation::Leave, Role::Retired { .. }) => {
            let finished = context.stored.discard.is_none() && context.running().is_none();
            finished.then(|| {
                Answer::Done("this node has left, and stays out until it is reset".to_owned())
            })
        }
        (Operation::Leave, _) if decision.is_blocked_by(Code::Clone) => decision
            .blocker
            .as_ref()
            .map(|blocker| Answer::Refused(blocker.explained())),
        (Operation::Leave | Operation::Vacate, Role::Member(own)) => {
            refusal(context, request, Change::Leave { member: own.member })
        }
        (Operation::Remove(member), Role::Outsider { .. } | Role::Member(_)) => {
            remove(context, request, member)
        }
        (Operation::Forfeit, Role::Member(_)) => forfeit(context, request),
        (Operation::Restart, Role::Member(own)) => {
            pause::answer_restart(context, request, own.member)
        }
        (Operation::Defragment, Role::Member(_)) => pause::answer_defragment(context, request),
        _ => refused("this node has no member"),
    }
}

fn bootstrap(context: &Context, request: Request, decision: &Decision) -> Option<Answer> {
    let role = &context.stored.role;
    let charter = role.charter();
    if charter
        .is_some_and(|(charter, stage)| charter.token == request.token && stage == Stage::Sealed)
    {
        return context
            .own_roster()
            .map(|roster| Answer::Done(format!("founded cluster {}", roster.cluster)));
    }
    match (role, role.cluster()) {
        (Role::Fresh { .. }, _) if charter.is_some_and(|(_, stage)| stage == Stage::Sealed) => {
            Some(Answer::AlreadyExists(
                "another node has just founded a cluster".to_owned(),
            ))
        }
        // A step may be about to turn a sign of a cluster into its ID.
        (Role::Fresh { .. }, _) if decision.step.is_some() => None,
        (Role::Fresh { .. }, _) => {
            let blocker =
                founding::draft(context, charter.map(|(charter, _)| charter.ballot)).err()?;
            match blocker.code {
                Code::Discovering | Code::Agreeing => None,
                Code::ClusterExists => Some(Answer::AlreadyExists(blocker.explained())),
                _ => Some(Answer::Refused(blocker.explained())),
            }
        }
        (_, Some(cluster)) => Some(Answer::AlreadyExists(format!(
            "cluster {cluster} already exists"
        ))),
        (_, None) => Some(Answer::AlreadyExists(
            "this node has held data from a cluster".to_owned(),
        )),
    }
}

fn remove(context: &Context, request: Request, member: MemberId) -> Option<Answer> {
    match context
        .read()
        .filter(|read| read.asked >= request.received.max(context.memory.acted))
    {
        Some(read) if read.roster.member(member).is_some() => {
            refusal(context, request, Change::Leave { member })
        }
        Some(_) if has_sent_removal(context, request, member) => {
            Some(Answer::Done(format!("removed member {member}")))
        }
        Some(read) => Some(Answer::NotFound(format!(
            "cluster {} has no member {member}",
            read.roster.cluster
        ))),
        None => refusal(context, request, Change::Leave { member }),
    }
}

fn has_sent_removal(context: &Context, request: Request, member: MemberId) -> bool {
    context
        .memory
        .removal_sent
        .is_some_and(|(sent, at)| sent == member && at >= request.received)
}

/// Done, with the new leader's name; or with no name if this member did not lead.
fn forfeit(context: &Context, request: Request) -> Option<Answer> {
    let Some(own) = own_read(context, request) else {
        return unread(context, "this member is not within a quorum");
    };
    if led_from_here(context, request).is_none() {
        let leader = own
            .roster
            .member(own.etcd.leader?)
            .filter(|_| context.memory.acted > request.received);
        return Some(Answer::Done(
            leader.map(|leader| leader.name.clone()).unwrap_or_default(),
        ));
    }
    let is_alone =
        has_heard_everyone(context, request) && fresh_transferee(context, request, own).is_none();
    is_alone.then(|| {
        Answer::Refused(
            "no other voter answers a linearizable read, so none can take over".to_owned(),
        )
    })
}

fn own_read<'a>(context: &Context<'a>, request: Request) -> Option<Read<'a>> {
    let own = context.own()?.address;
    context.reads().find(|read| {
        read.via == own && read.asked >= request.received && context.is_up_to_date(*read)
    })
}

fn led_from_here<'a>(context: &Context<'a>, request: Request) -> Option<Read<'a>> {
    own_read(context, request).filter(|own| own.etcd.leader == Some(own.etcd.member))
}

/// A voter that has answered a linearizable read since the request is both live and caught up.
fn fresh_transferee(context: &Context, request: Request, own: Read) -> Option<MemberId> {
    let since = request.received.max(context.memory.acted);
    check::transferee(context, own.roster, own.etcd.member, since).map(|read| read.etcd.member)
}

fn has_heard_everyone(context: &Context, request: Request) -> bool {
    context.has_heard_since(request.received.max(context.memory.acted))
}

/// Refuses only on answers from after the request, and never while the change may yet happen.
pub(super) fn refusal(context: &Context, request: Request, change: Change) -> Option<Answer> {
    // Only a later read shows whether a removal worked, and etcd can stall for seconds while it drops a silent member.
    let is_shown = context
        .read()
        .is_some_and(|read| context.is_up_to_date(read));
    if context.memory.sent_in_doubt(context.seen.now)
        || (has_sent_removal(context, request, change.member()) && !is_shown)
    {
        return None;
    }
    if let Err(blocker) = context.placement() {
        return Some(Answer::Refused(blocker.message));
    }
    if !has_heard_everyone(context, request) {
        return None;
    }
    let Some(read) = context.read() else {
        return unread(context, "the cluster has no quorum");
    };
    read.roster.member(change.member())?;
    let blocker = check::foresee(context, read.roster, &change).err()?;
    (blocker.code != Code::Queued).then(|| Answer::Refused(blocker.explained()))
}

/// The refusal of a command that needs a read, once it is known that none will come.
fn unread(context: &Context, if_no_quorum: &str) -> Option<Answer> {
    if !context.is_certainly_out() && context.own_rebuff().is_none() {
        return None;
    }
    let doubt = doubt::in_own_cluster(context);
    Some(Answer::Refused(doubt.map_or_else(
        || if_no_quorum.to_owned(),
        |blocker| blocker.explained(),
    )))
}
