//! Defragmentation, and etcd's alarms.

use std::time::Duration;

use super::{
    check,
    context::Context,
    step::{Call, Step},
};
use crate::model::{Blocker, Code, Database, Moment, Roster, Setup, listed, readable_size};

pub(super) const MAKE_ROOM: &str =
    "Delete keys and compact, or raise quota-backend-bytes, until the alarm is disarmed.";
pub(super) const MEND: &str =
    "Reset that member, then run `talosctl etcd alarm disarm`. quorumd never clears this alarm.";

/// Routine work has to free half of the file, and this much.
const WORTHWHILE: u64 = 32 << 20;
const ROUTINE_PAUSE: Duration = Duration::from_secs(3600);
const PAUSE_UNDER_ALARM: Duration = Duration::from_secs(30);
/// Long enough for the other voters' agents to notice the same compaction, and to say so.
const LEADER_DELAY: Duration = Duration::from_secs(6);
/// What the disk needs besides the new copy of the database.
const SPARE_ROOM: u64 = 128 << 20;

/// This member's database, if rewriting it would free a worthwhile share.
fn wasteful(context: &Context, roster: &Roster) -> Option<Database> {
    let own = context
        .own()
        .filter(|own| own.etcd_asked_since(context.memory.defragmented.unwrap_or_default()))?;
    let database = own.etcd_view()?.database;
    let free = database.size.saturating_sub(database.in_use);
    let enough = if roster.no_space {
        database.size / 10
    } else {
        (database.size / 2).max(WORTHWHILE)
    };
    let ends_alarm =
        roster.no_space && database.size > limit(context) && database.in_use <= limit(context);
    (free > enough || ends_alarm).then_some(database)
}

/// Why the agent leaves a wasteful database as it is.
fn obstacle(context: &Context, roster: &Roster, database: Database) -> Option<&'static str> {
    if !context.seen.policy.upkeep.defragment {
        Some("upkeep.defragment is off")
    } else if context.seen.local.free_bytes < database.in_use.saturating_add(SPARE_ROOM) {
        Some("the disk has no room for the new copy")
    } else if roster.voters().count() < 3 && !roster.no_space {
        Some("it would pause a cluster of fewer than three voters")
    } else {
        None
    }
}

fn has_rested(context: &Context, since: Option<Moment>, pause: Duration) -> bool {
    since.is_none_or(|since| context.seen.now.since(since) >= pause)
}

pub(super) fn is_due(context: &Context) -> bool {
    context.own_roster().is_some_and(|roster| {
        let pause = if roster.no_space {
            PAUSE_UNDER_ALARM
        } else {
            ROUTINE_PAUSE
        };
        let is_free =
            wasteful(context, roster).is_some_and(|it| obstacle(context, roster, it).is_none());
        is_free
            && roster.corrupt.is_empty()
            && has_rested(context, context.memory.defragmented, pause)
    })
}

/// Only in full health, and the leader last. The turn's own check then demands a read from every other voter.
pub(super) fn may_defragment(context: &Context) -> bool {
    let Some((since, roster)) = context.memory.fragmented_since.zip(context.own_roster()) else {
        return false;
    };
    let leads = context
        .own()
        .and_then(|own| own.etcd_view())
        .is_some_and(|view| view.leader == Some(view.member));
    let others = || {
        roster
            .voters()
            .filter_map(|voter| context.claimant(roster.cluster, voter.id))
    };
    let is_last =
        has_rested(context, Some(since), LEADER_DELAY) && !others().any(|report| report.fragmented);
    // Under the alarm nobody can join, so a cluster that is short of voters would stay short.
    let is_whole = roster.no_space
        || (roster.learners().next().is_none()
            && context
                .seen
                .policy
                .size
                .is_none_or(|size| roster.voters().count() >= size));
    is_whole
        && (is_last || !leads)
        && !context.seen.local.snapshotting
        && context.on_trial().is_none()
}

/// The leader's agent disarms once every voter has a tenth of the quota free.
pub(super) fn disarm(context: &Context) -> Option<Step> {
    let roster = context
        .own_roster()
        .filter(|roster| roster.no_space && context.seen.policy.upkeep.disarm)?;
    let own = context.own()?;
    own.etcd_view()
        .filter(|view| view.leader == Some(view.member))?;
    let has_room = |voter| {
        let mut reads = context
            .reads()
            .filter(|read| context.is_up_to_date(*read) && check::is_from(*read, roster, voter));
        // A read from before the alarm shows the size from before it too.
        reads.any(|read| read.roster.no_space && read.etcd.database.size <= limit(context))
    };
    // A member that has yet to restart may still have a lower quota.
    let own_report = context.report();
    let mut reports = roster
        .voters()
        .filter_map(|voter| context.claimant(roster.cluster, voter.id))
        .chain([&own_report]);
    let is_quiet =
        reports.all(|report| !report.restart_pending && !report.fragmented && !report.wants_turn);
    let is_time = is_quiet && has_rested(context, context.memory.disarmed, PAUSE_UNDER_ALARM);
    (is_time && roster.voters().all(|voter| has_room(voter.id))).then_some(Step::Call {
        via: own.address,
        call: Call::Disarm,
    })
}

/// The running etcd's, since the config may ask for one that never comes into force.
fn quota(context: &Context) -> u64 {
    context
        .setup_in_force()
        .unwrap_or(&Setup::default())
        .quota()
}

fn limit(context: &Context) -> u64 {
    quota(context) / 10 * 9
}

pub(super) fn corruption(roster: &Roster) -> Option<Blocker> {
    let name = |id: &_| {
        roster
            .member(*id)
            .map_or_else(|| id.to_string(), ToString::to_string)
    };
    let message = format!(
        "etcd's CORRUPT alarm names {}, so it takes no writes",
        listed(roster.corrupt.iter().map(name))
    );
    (!roster.corrupt.is_empty()).then(|| Blocker::new(Code::Corrupt, message, MEND))
}

pub(super) fn warnings(context: &Context, roster: &Roster) -> Vec<String> {
    let mut warnings = Vec::from_iter(corruption(roster).map(|blocker| blocker.explained()));
    let upkeep = context.seen.policy.upkeep;
    if roster.no_space {
        let in_use = context
            .reads()
            .filter(|read| read.roster.cluster == roster.cluster)
            .map(|it| it.etcd.database.in_use);
        let silent = listed(
            roster
                .voters()
                .filter(|voter| !context.shows_life(roster.cluster, voter)),
        );
        let advice = match in_use.max().unwrap_or(0) {
            _ if !silent.is_empty() => {
                format!(
                    "First bring back {silent}, or remove it with `talosctl etcd remove-member`."
                )
            }
            in_use if in_use > limit(context) => {
                format!(
                    "Its data fills over 90% of the quota of {}. {MAKE_ROOM}",
                    readable_size(quota(context))
                )
            }
            _ if !upkeep.disarm => {
                "upkeep.disarm is off: once there is room, run `talosctl etcd alarm disarm`."
                    .to_owned()
            }
            _ => "It is disarmed once every voter answers and has been defragmented.".to_owned(),
        };
        warnings.push(format!(
            "etcd's NOSPACE alarm is raised, so it takes no writes. {advice}"
        ));
    }
    let obstacle =
        wasteful(context, roster).and_then(|database| obstacle(context, roster, database));
    if let Some(obstacle) = obstacle.filter(|_| upkeep.defragment || roster.no_space) {
        warnings
            .push(format!("`talosctl etcd defrag` would shrink the database; it is not automatic, since {obstacle}"));
    }
    warnings
}
