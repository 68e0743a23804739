//! When this member's database is worth defragmenting, and when that may begin.

use std::time::Duration;

use super::context::Context;
use crate::model::{Database, EtcdView, Moment, Roster, Setup};

/// Routine work has to free half of the file, and this much.
const WORTHWHILE: u64 = 32 << 20;
const ROUTINE_PAUSE: Duration = Duration::from_secs(3600);
pub(super) const PAUSE_UNDER_ALARM: Duration = Duration::from_secs(30);
/// Long enough for the other voters' agents to notice the same compaction, and to say so.
const LEADER_DELAY: Duration = Duration::from_secs(6);
/// What the disk needs besides the new copy of the database.
const SPARE_BYTES: u64 = 128 << 20;

/// The running etcd's quota, since the config may ask for one that never comes into force.
pub(super) fn quota(context: &Context) -> u64 {
    context
        .setup_in_force()
        .unwrap_or(&Setup::default())
        .quota()
}

/// The largest database that leaves a tenth of the quota free.
pub(super) fn size_limit(context: &Context) -> u64 {
    quota(context) / 10 * 9
}

/// When this agent last had a snapshot open that may have brought on the alarm. etcd counts the
/// pages that a snapshot has pinned as used until a later write, and under the alarm none comes.
pub(super) fn pinned(context: &Context) -> Option<Moment> {
    let upkeep = &context.memory.upkeep;
    if !upkeep.no_space && context.seen.local.snapshotting {
        return Some(context.seen.now);
    }
    let pinned = upkeep.pinned?;
    let is_over = if upkeep.no_space {
        is_rewritten_since(context, pinned)
    } else {
        context.time_since(pinned) >= context.grace()
    };
    (!is_over).then_some(pinned)
}

fn is_rewritten_since(context: &Context, moment: Moment) -> bool {
    context.memory.upkeep.defragmented >= Some(moment)
        && !context.seen.local.defragmenting
        && is_size_current(context)
}

/// Whether this member's etcd has been asked for its size since the last defragmentation.
fn is_size_current(context: &Context) -> bool {
    let defragmented = context.memory.upkeep.defragmented.unwrap_or_default();
    context
        .own()
        .is_some_and(|own| own.etcd_asked_since(defragmented))
}

/// How much of a member's file holds data. Its own count may include [`pinned`] pages, so under
/// the alarm a voter that holds the same data in far less is believed.
fn in_use(context: &Context, roster: &Roster, view: &EtcdView) -> u64 {
    let Database { size, in_use } = view.database;
    context
        .reads_of(roster.cluster)
        .filter(|read| roster.no_space && read.etcd.revision == view.revision)
        .map(|read| read.etcd.database.in_use)
        .filter(|theirs| *theirs < in_use.saturating_sub(size / 10))
        .min()
        .unwrap_or(in_use)
}

/// Whether a member's data leaves less than a tenth of the quota, so that no defragmentation helps.
pub(super) fn is_full(context: &Context, roster: &Roster, view: &EtcdView) -> bool {
    is_too_much(context, in_use(context, roster, view))
}

fn is_too_much(context: &Context, in_use: u64) -> bool {
    context.memory.upkeep.pinned.is_none() && in_use > size_limit(context)
}

/// This member's database, if rewriting it would free a worthwhile share.
fn wasteful(context: &Context, roster: &Roster) -> Option<Database> {
    if !is_size_current(context) {
        return None;
    }
    let view = context.own()?.etcd_view()?;
    let database = Database {
        in_use: in_use(context, roster, view),
        ..view.database
    };
    let unused = database.size.saturating_sub(database.in_use);

    let is_worthwhile = if roster.no_space {
        let may_end_alarm =
            database.size > size_limit(context) && !is_too_much(context, database.in_use);
        unused > database.size / 10 || may_end_alarm
    } else {
        unused > (database.size / 2).max(WORTHWHILE)
    };
    is_worthwhile.then_some(database)
}

/// Why the agent leaves a wasteful database as it is.
fn obstacle(context: &Context, roster: &Roster, database: Database) -> Option<&'static str> {
    if !context.seen.policy.upkeep.defragment {
        Some("upkeep.defragment is off")
    } else if context.seen.local.free_bytes < database.in_use.saturating_add(SPARE_BYTES) {
        Some("the disk has no room for the new copy")
    } else if roster.voters().count() < 3 && !roster.no_space {
        Some("it would pause a cluster of fewer than three voters")
    } else {
        None
    }
}

pub(super) fn is_due(context: &Context) -> bool {
    let Some(roster) = context.own_roster() else {
        return false;
    };
    let Some(database) = wasteful(context, roster) else {
        return false;
    };
    let pause = if roster.no_space {
        PAUSE_UNDER_ALARM
    } else {
        ROUTINE_PAUSE
    };
    obstacle(context, roster, database).is_none()
        && roster.corrupt.is_empty()
        && context.has_rested(context.memory.upkeep.defragmented, pause)
}

/// A defragmentation that is due begins only in full health, and on the leader last. The turn's own
/// check then demands a read from every other voter.
pub(super) fn may_begin(context: &Context) -> bool {
    let Some(since) = context.memory.upkeep.fragmented_since else {
        return false;
    };
    let Some(roster) = context.own_roster() else {
        return false;
    };
    if context.seen.local.snapshotting || context.on_trial().is_some() {
        return false;
    }
    // Under the alarm nobody can join, so a cluster that is short of voters would stay short.
    if !roster.no_space && !is_whole(context, roster) {
        return false;
    }

    let leads = context
        .own_view()
        .is_some_and(|view| view.leader == Some(view.member));
    let is_another_due = roster
        .voters()
        .filter_map(|voter| context.claimant(roster.cluster, voter.id))
        .any(|report| report.fragmented);
    let is_last = context.time_since(since) >= LEADER_DELAY && !is_another_due;
    is_last || !leads
}

fn is_whole(context: &Context, roster: &Roster) -> bool {
    let size = context.seen.policy.size;
    roster.learners().next().is_none() && size.is_none_or(|size| roster.voters().count() >= size)
}

/// Says that a wasteful database is left as it is, unless the operator chose that and it does no
/// harm.
pub(super) fn warning(context: &Context, roster: &Roster) -> Option<String> {
    if !context.seen.policy.upkeep.defragment && !roster.no_space {
        return None;
    }
    let obstacle = obstacle(context, roster, wasteful(context, roster)?)?;
    Some(format!(
        "`talosctl etcd defrag` would shrink the database; it is not automatic, since {obstacle}"
    ))
}
