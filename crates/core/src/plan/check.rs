//! The agent's own check that a change keeps quorum. etcd's check misses a silent peer for 39 s, and misses a dead
//! learner altogether.

use std::time::Duration;

use super::{
    context::{Context, Read},
    doubt, hold, restart,
};
use crate::model::{
    Blocker, Change, Code, Member, MemberId, Moment, Permit, Rebuff, Revision, Roster, listed,
    majority,
};

/// The oldest read that may justify a change. It stops an agent that was paused from acting on what it knew before.
const CHECK_LIFETIME: Duration = Duration::from_secs(3);

/// A change that was found not to cost quorum. Only this module makes one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Checked {
    change: Change,
    permit: Option<Permit>,
}

impl Checked {
    fn new(context: &Context, change: &Change) -> Checked {
        Checked {
            change: change.clone(),
            permit: restart::permit_for(context, change),
        }
    }

    pub fn change(&self) -> &Change {
        &self.change
    }

    pub fn permit(&self) -> Option<Permit> {
        self.permit
    }
}

/// Whether the change looks safe by the latest results. If not, there is no point in taking a turn for it.
pub(super) fn foresee(context: &Context, roster: &Roster, change: &Change) -> Result<(), Blocker> {
    judge(&roster.members, change, |voter| {
        is_serving(context, roster, voter.id)
    })?;
    if lacks_transferee(context, roster, change, context.recently()) {
        let message =
            format!("to {change} needs a new leader, and no other voter answers at its address");
        return Err(Blocker::new(
            Code::QuorumAtRisk,
            message,
            "Check TCP port 2379 between the members.",
        ));
    }
    hold::check(context, change)
}

/// Whether the leader would pause with nobody to hand over to. Voters that follow it may not reach each other.
fn lacks_transferee(context: &Context, roster: &Roster, change: &Change, since: Moment) -> bool {
    let member = change.member();
    let leads = context
        .reads()
        .any(|read| is_from(read, roster, member) && read.etcd.leader == Some(member));
    change.is_pause()
        && leads
        && roster.voters().count() >= 3
        && transferee(context, roster, member, since).is_none()
}

/// Without the key no agent can vouch for its voter, so only this agent's own reads count.
pub(super) fn foresee_by_reads(
    context: &Context,
    roster: &Roster,
    change: &Change,
) -> Result<(), Blocker> {
    if takes_reports_word(context, roster, change) {
        return Ok(());
    }
    judge(&roster.members, change, |voter| {
        context.reads().any(|read| is_from(read, roster, voter.id))
    })
}

/// Two voters that listen on lost addresses cannot read each other. With no key to vouch by, their reports have to do.
fn takes_reports_word(context: &Context, roster: &Roster, change: &Change) -> bool {
    match change {
        Change::Restart { urgent, .. } => *urgent,
        // Their restarts may have to wait until a dead voter is out.
        Change::Leave { member } => roster
            .member(*member)
            .is_some_and(|it| !context.shows_life(roster.cluster, it)),
        _ => false,
    }
}

/// For an agent that has no read.
pub(super) fn foresee_by_reports(context: &Context, change: &Change) -> Result<(), Blocker> {
    judge(context.members(), change, |voter| {
        is_reported_live(context, change, voter, context.recently())
    })
}

/// Counts only voters whose agents have answered since this one claimed the turn.
pub(super) fn confirm_by_reports(context: &Context, change: &Change) -> Option<Checked> {
    let is_live =
        |voter: &Member| is_reported_live(context, change, voter, start_of_check(context));
    let is_listed = context.voters().any(|voter| voter.id == change.member());
    (is_listed && judge(context.members(), change, is_live).is_ok())
        .then(|| Checked::new(context, change))
}

/// No quorum counts on a member that is outside one.
pub(super) fn outside_quorum(context: &Context, change: &Change) -> Option<Checked> {
    context.is_stalled().then(|| Checked::new(context, change))
}

fn is_reported_live(context: &Context, change: &Change, voter: &Member, since: Moment) -> bool {
    let cluster = context.stored.role.cluster().unwrap_or_default();
    let mut reports = context
        .reports()
        .filter(|(peer, _)| peer.agent_asked_since(since));
    let Some((peer, report)) =
        reports.find(|(_, report)| report.member_of(cluster) == Some(voter.id))
    else {
        return false;
    };
    // There is no hand-over here, and a voter that listens on a lost address may reach this member and no other.
    let listens =
        peer.etcd_view().is_some() || peer.etcd_failures().any(|failure| failure.listening);
    let is_urgent = matches!(change, Change::Restart { urgent: true, .. });
    let is_at_its_address = listens && peer.etcd_asked_since(since);
    if !is_urgent && !is_at_its_address {
        return false;
    }
    // An older agent does not say that it is denied.
    let denies_us = peer.etcd_asked_since(since) && peer.client_rebuff() == Some(Rebuff::Denied);
    let is_denied = report.rebuff == Some(Rebuff::Denied) || denies_us;
    // While certificates are rejected, nothing more can be known of a voter than that it runs.
    let shares_our_trouble = context.own_rebuff() == Some(Rebuff::Rejected)
        && (report.rebuff == Some(Rebuff::Rejected) || doubt::runs_on_our_ca(context, voter));
    report.serving || is_denied || shares_our_trouble
}

fn start_of_check(context: &Context) -> Moment {
    Moment(context.seen.now.0.saturating_sub(CHECK_LIFETIME)).max(context.memory.acted)
}

pub(super) fn is_serving(context: &Context, roster: &Roster, voter: MemberId) -> bool {
    context.reads().any(|read| is_from(read, roster, voter))
        || context
            .claimant(roster.cluster, voter)
            .is_some_and(|report| report.serving)
}

/// Counts only voters that answered a linearizable read during this turn. A read that shows the turn's `intent` proves
/// that by itself, so a voter's own agent may vouch for one, as it must for a voter that listens on a lost address. That
/// read has to be from after any hand-over, which it is if it names the same leader.
pub(super) fn confirm(
    context: &Context,
    Read { roster, etcd, .. }: Read,
    change: &Change,
    intent: Option<Revision>,
) -> Option<Checked> {
    let since = start_of_check(context);
    let in_turn = |read: &Read| read.asked >= since && read.roster.intent == roster.intent;
    let is_live = |&Member { id: voter, .. }: &Member| {
        let vouched = context.reports().any(|(peer, report)| {
            let has_read = match intent {
                Some(_) => report.intent_read == intent,
                None => report.serving && takes_reports_word(context, roster, change),
            };
            let in_turn = peer.agent_asked_since(since) && has_read;
            in_turn
                && report.leader == etcd.leader
                && report.member_of(roster.cluster) == Some(voter)
        });
        vouched
            || context
                .reads()
                .filter(in_turn)
                .any(|read| is_from(read, roster, voter))
    };
    // A learner answers even when it is cut off from the leader. Having applied this turn's key shows that it is not.
    let learner_follows = || {
        let view = context
            .own()
            .filter(|own| own.etcd_asked_since(since))
            .and_then(|own| own.etcd_view());
        view.zip(intent)
            .is_some_and(|(view, intent)| view.revision >= intent)
    };
    let ready = !matches!(change, Change::Promote { .. }) || learner_follows();
    let ready = ready && !lacks_transferee(context, roster, change, context.memory.acted);
    (ready && judge(&roster.members, change, is_live).is_ok())
        .then(|| Checked::new(context, change))
}

/// Of the voters other than `member` that have answered a linearizable read since a moment, the one furthest along.
pub(super) fn transferee<'a>(
    context: &Context<'a>,
    roster: &Roster,
    member: MemberId,
    since: Moment,
) -> Option<Read<'a>> {
    let others = context
        .reads()
        .filter(|read| read.roster.cluster == roster.cluster && read.etcd.member != member);
    others
        .filter(|read| read.asked >= since)
        .max_by_key(|read| (read.etcd.raft_index, read.asked))
}

pub(super) fn is_from(read: Read, roster: &Roster, voter: MemberId) -> bool {
    (read.roster.cluster, read.etcd.member) == (roster.cluster, voter)
}

fn judge(
    members: &[Member],
    change: &Change,
    is_live: impl Fn(&Member) -> bool,
) -> Result<(), Blocker> {
    let subject = change.member();
    let voters = || members.iter().filter(|member| !member.learner);
    let subject_votes = voters().any(|voter| voter.id == subject);
    let (live, silent): (Vec<&Member>, Vec<&Member>) = voters()
        .filter(|voter| voter.id != subject)
        .partition(|voter| is_live(voter));
    let rest = live.len() + silent.len();

    let needed = match change {
        // The learner itself is one of the new majority.
        Change::Promote { .. } => majority(rest + 1) - 1,
        Change::Replace { .. } | Change::Leave { .. } if subject_votes && rest == 0 => {
            let hint = "Join another node first. To end the cluster, reset this node.";
            return Err(Blocker::new(
                Code::QuorumAtRisk,
                "the last voter cannot leave: no quorum would remain",
                hint,
            ));
        }
        Change::Replace { .. } | Change::Leave { .. } => majority(rest),
        Change::Move { .. } => majority(rest + 1) - 1,
        // With fewer than three voters every restart pauses the cluster, so it cannot wait for a time when none does.
        Change::Restart { urgent: true, .. } => majority(rest + 1).min(rest),
        Change::Restart { urgent: false, .. } | Change::Defragment { .. } => rest,
    };
    if live.len() >= needed {
        return Ok(());
    }
    let harm = match change {
        Change::Restart { urgent: false, .. } | Change::Defragment { .. } => {
            "needs every voter healthy, to keep quorum"
        }
        _ => "would cost quorum",
    };
    Err(Blocker::new(
        Code::QuorumAtRisk,
        format!(
            "to {change} {harm}: no linearizable read from {}",
            listed(silent)
        ),
        "Bring the silent voters back, or start a node to replace them.",
    ))
}
