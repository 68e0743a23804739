//! etcd's alarms: when NOSPACE is disarmed, and what people are told of it and of CORRUPT.

use super::{
    advice::{MAKE_ROOM, MEND_CORRUPTION},
    context::Context,
    defrag, report,
    step::{Call, Step},
};
use crate::model::{Blocker, Code, MemberId, Roster, listed, readable_size};

/// The leader's agent disarms once every voter has a tenth of the quota free.
pub(super) fn disarm(context: &Context) -> Option<Step> {
    let roster = context.own_roster()?;
    if !roster.no_space || !context.seen.policy.upkeep.disarm {
        return None;
    }
    let own = context.own()?;
    let view = own.etcd_view()?;

    let is_time = view.leader == Some(view.member)
        && context.has_rested(context.memory.upkeep.disarmed, defrag::PAUSE_UNDER_ALARM)
        && is_quiet(context, roster)
        && roster
            .voters()
            .all(|voter| has_room(context, roster, voter.id));
    is_time.then_some(Step::Call {
        via: own.address,
        call: Call::Disarm,
    })
}

/// Whether no voter has a pause ahead of it. One that has yet to restart may still have a lower
/// quota.
fn is_quiet(context: &Context, roster: &Roster) -> bool {
    let own = report::of(context);
    roster
        .voters()
        .filter_map(|voter| context.claimant(roster.cluster, voter.id))
        .chain([&own])
        .all(|report| !report.restart_pending && !report.fragmented && !report.wants_turn)
}

fn has_room(context: &Context, roster: &Roster, voter: MemberId) -> bool {
    context
        .reads()
        .filter(|read| read.is_from(roster, voter) && context.is_up_to_date(*read))
        // A read from before the alarm shows the size from before it too.
        .any(|read| read.roster.no_space && read.etcd.database.size <= defrag::size_limit(context))
}

pub(super) fn corruption(roster: &Roster) -> Option<Blocker> {
    if roster.corrupt.is_empty() {
        return None;
    }
    let names = roster.corrupt.iter().map(|id| match roster.member(*id) {
        Some(member) => member.to_string(),
        None => id.to_string(),
    });
    let message = format!(
        "etcd's CORRUPT alarm names {}, so it takes no writes",
        listed(names)
    );
    Some(Blocker::new(Code::Corrupt, message, MEND_CORRUPTION))
}

pub(super) fn warnings(context: &Context, roster: &Roster) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(blocker) = corruption(roster) {
        warnings.push(blocker.explained());
    }
    if roster.no_space {
        let advice = no_space_advice(context, roster);
        warnings.push(format!(
            "etcd's NOSPACE alarm is raised, so it takes no writes. {advice}"
        ));
    }
    warnings
}

fn no_space_advice(context: &Context, roster: &Roster) -> String {
    let silent = listed(context.silent_voters(roster));
    if !silent.is_empty() {
        return format!(
            "First bring back {silent}, or remove it with `talosctl etcd remove-member`."
        );
    }
    let is_full = context
        .reads_of(roster.cluster)
        .any(|read| defrag::is_full(context, roster, read.etcd));
    if is_full {
        return format!(
            "Its data fills over 90% of the quota of {}. {MAKE_ROOM}",
            readable_size(defrag::quota(context))
        );
    }
    let advice = if context.seen.policy.upkeep.disarm {
        "It is disarmed once every voter answers and has been defragmented."
    } else {
        "upkeep.disarm is off: once there is room, run `talosctl etcd alarm disarm`."
    };
    advice.to_owned()
}
