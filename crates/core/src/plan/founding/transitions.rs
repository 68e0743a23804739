//! The changes that founding makes to the stored role. Each is synced before it is reported.

use super::charters;
use crate::{
    model::{Attempt, Ballot, Blocker, Charter, ClusterId, Code, Phase, Role, Stage, Stored},
    plan::{context::Context, decision::Decision, neighbour, step::Step},
};

pub(super) fn promise(context: &Context, ballot: Ballot) -> Decision {
    let role = Role::Fresh {
        promised: ballot,
        attempt: None,
    };
    store(context, role, "promising to a charter")
}

pub(super) fn hold(context: &Context, charter: &Charter, stage: Stage, message: &str) -> Decision {
    let attempt = Attempt {
        charter: charter.clone(),
        stage,
    };
    let role = Role::Fresh {
        promised: charter.ballot,
        attempt: Some(attempt),
    };
    store(context, role, message)
}

pub(super) fn release(context: &Context, charter: &Charter, message: &str) -> Decision {
    store(context, charters::released(charter), message)
}

/// Ends this node's part in founding, for good.
pub(super) fn join_existing(context: &Context, cluster: ClusterId) -> Decision {
    let blocker = Blocker::passing(Code::Changing, format!("found cluster {cluster}"));
    let role = Role::Outsider {
        cluster: Some(cluster),
    };
    let next = Stored {
        introducers: neighbour::introducers(context, &role),
        ..context.stored.with_role(role)
    };
    Decision::act(Phase::Joining, blocker, Step::Store(next))
}

fn store(context: &Context, role: Role, message: &str) -> Decision {
    let blocker = Blocker::passing(Code::Agreeing, message);
    let next = context.stored.with_role(role);
    Decision::act(Phase::Founding, blocker, Step::Store(next))
}
