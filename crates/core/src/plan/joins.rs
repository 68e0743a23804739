//! A node whose join has failed lets any other node go first.

use std::time::Duration;

use super::{context::Context, health, memory::Joins};

/// Long enough for a node that waits to see the free place, and take it.
const HEAD_START: Duration = Duration::from_secs(5);

/// What to remember after this observation.
pub(super) fn advanced(context: &Context) -> Joins {
    let known = context.memory.joins;
    let read = context.read();
    let has_failed = match (context.own_member(), read) {
        (Some(own), Some(read)) => match read.roster.member(own) {
            Some(entry) => entry.learner && is_getting_nowhere(context),
            None => known.has_failed,
        },
        _ => known.has_failed,
    };

    let is_vacant = read.is_some_and(|read| {
        let roster = read.roster;
        roster.learners().next().is_none() && roster.voters().count() < context.size_limit(roster)
    });
    Joins {
        has_failed,
        vacant_since: is_vacant.then(|| known.vacant_since.unwrap_or(context.seen.now)),
    }
}

/// This has to hold before the voters' agents remove the learner, however short `replaceAfter` is.
fn is_getting_nowhere(context: &Context) -> bool {
    let replace_after = context.seen.policy.replace_after.unwrap_or(Duration::MAX);
    health::is_idle_for(context, context.stall().min(replace_after / 2))
}

/// Whether this node leaves the learner's place free for now.
pub(super) fn yields(context: &Context) -> bool {
    let joins = context.memory.joins;
    joins.has_failed && !context.has_rested(joins.vacant_since, HEAD_START)
}
