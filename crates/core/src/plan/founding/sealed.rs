//! A node whose charter is sealed: a founder starts etcd, and any other witness waits to join.

use std::time::Duration;

use super::{preconditions, transitions};
use crate::{
    model::{Blocker, Charter, Code, Founder, Moment, Phase, Roster},
    plan::{
        context::Context,
        decision::Decision,
        launch, setup,
        step::{Start, Step},
    },
};

/// How long the other founders give the first one to open its peer port.
const HEAD_START: Duration = Duration::from_secs(2);

pub(super) fn decide(context: &Context, charter: &Charter) -> Decision {
    let Some(founder) = charter.founder(context.stored.node) else {
        return match preconditions::proven_cluster(context) {
            Some(cluster) => transitions::join_existing(context, cluster),
            None => starting("waiting for the founders to start the cluster"),
        };
    };
    if let Some((_, started)) = context.running() {
        return await_wal(context, started);
    }
    // A founder joins like any node if the cluster went on without it, or if its place there has
    // been used by data that is now lost.
    if let Some(read) = context.read()
        && !has_unused_place(read.roster, founder)
    {
        return transitions::join_existing(context, read.roster.cluster);
    }

    let next = context
        .fit_to_start()
        .and_then(|placement| launch::next(context, placement));
    let next = match next {
        Ok(next) => next,
        Err(blocker) => return Decision::wait(Phase::Founding, blocker),
    };
    if awaits_first_founder(context, charter) {
        return starting("waiting for the first founder to start");
    }
    let start = Start::Found(charter.clone());
    launch::start(context, Phase::Founding, next, start)
}

/// An etcd that has no WAL yet is in no quorum, so one that hangs may be stopped for new settings.
fn await_wal(context: &Context, started: Moment) -> Decision {
    let hangs = context.time_since(started) >= context.patience();
    if hangs && setup::next_to_try(context).is_some() {
        return starting("etcd's settings changed").taking(Step::StopEtcd);
    }
    starting("etcd is starting")
}

fn has_unused_place(roster: &Roster, founder: &Founder) -> bool {
    roster
        .members
        .iter()
        .any(|member| member.peer_urls == founder.peer_urls && !member.has_started())
}

fn awaits_first_founder(context: &Context, charter: &Charter) -> bool {
    let first = charter.ballot.proposer;
    let is_first_up = context
        .reports()
        .any(|(_, report)| report.node == first && report.etcd_answers);
    let has_waited = context.has_rested(context.memory.sealed_since, HEAD_START);
    first != context.stored.node && !is_first_up && !has_waited
}

fn starting(message: &str) -> Decision {
    Decision::wait(Phase::Founding, Blocker::passing(Code::Starting, message))
}
