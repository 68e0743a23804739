//! One change at a time across the cluster: take the intent key, check the voters, act, and give the key back.
//!
//! The key has no lease, because etcd cannot fence a membership call. It goes when the change is visibly over, when its
//! holder gives it up, or when the voters' agents confirm that it has stood for longer than any holder may use it.

use std::net::IpAddr;

use super::{
    check::{self, Checked},
    context::{Context, Read},
    keyless,
    step::{Call, Step},
    trial,
};
use crate::model::{Blocker, Change, Claim, Code, Intent};

pub(super) enum Turn {
    Idle,
    /// Answers are awaited that should come at once.
    Busy,
    Act(Step),
    Blocked(Blocker),
    /// The key cannot be written, so the report carries the claim.
    WithoutKey(Option<Step>),
}

pub(super) fn take(context: &Context, want: Option<&Change>) -> Turn {
    // The turn lasts for as long as the member is out of service.
    if context.seen.local.defragmenting {
        return if context.memory.wants_turn {
            Turn::WithoutKey(None)
        } else {
            Turn::Busy
        };
    }
    let Some(read) = context.read() else {
        return want.map_or(Turn::Idle, |change| keyless::without_reads(context, change));
    };
    let want = want
        .map(|change| check::foresee(context, read.roster, change).map(|()| change))
        .transpose();
    let wanted = want.clone().ok().flatten();

    // Under the CORRUPT alarm a key that is over cannot be deleted either. Nor can it while the voters refuse writes,
    // and a restart may be the cure for that. It waits until the way back is stored, which is the last of all steps.
    let is_stuck = !read.roster.corrupt.is_empty()
        || wanted.is_some_and(|change| must_do_without_key(context, change))
        || (context.memory.is_key_refused(context.seen.now)
            && trial::newly_served(context).is_some());
    let standing = read
        .roster
        .intent
        .as_ref()
        .filter(|intent| !is_stuck || !is_over(context, read, intent));
    let turn = match standing {
        _ if !context.is_up_to_date(read) && context.memory.wants_turn => Turn::WithoutKey(None),
        _ if !context.is_up_to_date(read) => Turn::Busy,
        Some(intent) => match &intent.claim {
            Some(claim) if claim.holder == context.stored.node => {
                own_turn(context, read, intent, claim, wanted)
            }
            _ => other_turn(context, read, intent, wanted),
        },
        // A call of this agent's may still land, and nothing may be decided that it could upset.
        None if context.memory.wants_turn && context.memory.sent_in_doubt(context.seen.now) => {
            Turn::WithoutKey(None)
        }
        None => wanted.map_or(Turn::Idle, |change| begin(context, read, change)),
    };
    match (turn, want) {
        (Turn::Idle | Turn::Busy, Err(blocker)) => Turn::Blocked(blocker),
        (turn, _) => turn,
    }
}

fn must_do_without_key(context: &Context, change: &Change) -> bool {
    context.memory.is_key_refused(context.seen.now) && !change.needs_key()
}

fn begin(context: &Context, read: Read, change: &Change) -> Turn {
    if read.roster.no_space
        || !read.roster.corrupt.is_empty()
        || must_do_without_key(context, change)
    {
        return keyless::without_writes(context, read, change);
    }
    if context.memory.is_yielding(context.seen.now) {
        return Turn::Busy;
    }
    let Some(address) = context.advertised().first().copied() else {
        return Turn::Idle;
    };
    let claim = Claim {
        holder: context.stored.node,
        address,
        change: change.clone(),
    };
    Turn::Act(Step::Call {
        via: writer(context, read),
        call: Call::TakeIntent(claim),
    })
}

/// The voter to send a write to. One that is on trial may refuse it, and so may one whose first launch had a bad flag.
fn writer(context: &Context, latest: Read) -> IpAddr {
    let cluster = latest.roster.cluster;
    let own = context
        .stored
        .role
        .membership()
        .map(|membership| membership.member);
    let is_on_trial = |read: &Read| match context.claimant(cluster, read.etcd.member) {
        Some(report) => report.trial.is_some(),
        None => own == Some(read.etcd.member) && context.on_trial().is_some(),
    };
    if context.memory.is_key_refused(context.seen.now) {
        let voters: Vec<Read> = context
            .reads()
            .filter(|read| read.roster.cluster == cluster)
            .collect();
        return voters[context.memory.key_refusals % voters.len()].via;
    }
    let proven = context
        .reads()
        .filter(|read| read.roster.cluster == cluster && !is_on_trial(read));
    proven.max_by_key(|read| read.asked).unwrap_or(latest).via
}

fn own_turn(
    context: &Context,
    read: Read,
    intent: &Intent,
    claim: &Claim,
    wanted: Option<&Change>,
) -> Turn {
    if claim.change.is_settled_in(read.roster) {
        return end(context, read, intent);
    }
    if wanted == Some(&claim.change) && context.memory.has_turn(context.seen.now) {
        if may_another_have_turn(context) {
            return Turn::Busy;
        }
        let checked = check::confirm(context, read, &claim.change, Some(intent.revision));
        return checked
            .and_then(|checked| apply(context, read, checked))
            .map_or(Turn::Busy, Turn::Act);
    }
    let may_still_land = context.memory.in_doubt(context.seen.now) && !claim.change.is_pause();
    if may_still_land {
        Turn::Busy
    } else {
        end(context, read, intent)
    }
}

/// A turn that is taken through reports, or a trial, shows only there. So each voter's agent that answers at all has to
/// have done so since the key was taken.
fn may_another_have_turn(context: &Context) -> bool {
    let is_stale = context
        .fellow_reports()
        .any(|(peer, _)| !peer.agent_asked_since(context.memory.acted));
    is_stale || context.reports().any(|(_, report)| report.claims_turn())
}

fn other_turn(context: &Context, read: Read, intent: &Intent, wanted: Option<&Change>) -> Turn {
    if is_over(context, read, intent) {
        return end(context, read, intent);
    }
    if wanted.is_none() {
        return Turn::Idle;
    }
    let message = match &intent.claim {
        Some(claim) => format!(
            "the node at {} has the turn, to {}",
            claim.address, claim.change
        ),
        None => "the key /quorumd/intent holds something that this release cannot read".to_owned(),
    };
    let hint = "The voters' agents clear the turn of a dead node. If they run no quorumd, delete /quorumd/intent.";
    Turn::Blocked(Blocker::new(Code::Queued, message, hint))
}

fn is_over(context: &Context, read: Read, intent: &Intent) -> bool {
    let settled = intent
        .claim
        .as_ref()
        .is_some_and(|claim| claim.change.is_settled_in(read.roster));
    settled
        || context.voters_confirm(read.roster, |report| {
            report.abandoned_intent == Some(intent.revision)
        })
}

fn end(context: &Context, read: Read, intent: &Intent) -> Turn {
    let unmark = match intent.claim.as_ref().map(|claim| &claim.change) {
        Some(Change::Replace { member }) if read.roster.member(*member).is_some() => Some(*member),
        _ => None,
    };
    Turn::Act(Step::Call {
        via: writer(context, read),
        call: Call::DropIntent {
            revision: intent.revision,
            unmark,
        },
    })
}

pub(super) fn apply(context: &Context, read: Read, checked: Checked) -> Option<Step> {
    let member = checked.change().member();
    let transferee = check::transferee(context, read.roster, member, context.memory.acted);
    let leading = context
        .reads()
        .find(|it| check::is_from(*it, read.roster, member) && it.etcd.leader == Some(member));
    Some(match (checked.change(), leading) {
        // The check is made again under the new leader: voters that reach this one may not reach each other.
        (
            Change::Leave { .. } | Change::Restart { .. } | Change::Defragment { .. },
            Some(leader),
        ) if transferee.is_some() => Step::Call {
            via: leader.via,
            call: Call::HandOver(transferee?.etcd.member),
        },
        (Change::Restart { .. }, _) => Step::StopVoter(checked),
        (Change::Defragment { .. }, _) => Step::Defragment(checked),
        // A member that removes itself may stop before it answers.
        (Change::Leave { .. }, _) => Step::Call {
            via: transferee?.via,
            call: Call::Apply(checked),
        },
        _ => Step::Call {
            via: read.via,
            call: Call::Apply(checked),
        },
    })
}
