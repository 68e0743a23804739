//! How fresh nodes agree on one charter.
//!
//! 1. A proposer stores a charter under a new ballot. Each witness promises that ballot, unless it
//!    has promised higher.
//! 2. With every promise in, the proposer accepts the charter, and then so does each witness that
//!    has not moved on.
//! 3. With every acceptance in, the proposer seals it. Founders that learn of the seal start etcd.
//!
//! Only the proposer seals, so it may give up until then. A node that gives up a charter raises its
//! promise, and any witness with a higher promise is proof that the charter is dead. Each rule
//! reads only facts that stay true once reported, so a late report is as good as a new one.

mod charters;
mod listings;
mod preconditions;
mod proposer;
mod sealed;
mod transitions;
mod witness;

pub(super) use charters::{is_dead, released};
pub(super) use preconditions::draft;

use super::{context::Context, decision::Decision};
use crate::model::{Attempt, Ballot, Blocker, Charter, Code, Operation, Phase, Stage};

pub(super) fn decide(context: &Context, promised: Ballot, attempt: Option<&Attempt>) -> Decision {
    let Some(Attempt { charter, stage }) = attempt else {
        return unbound(context, promised, None);
    };
    if is_dead(context, charter) {
        return transitions::release(context, charter, "giving up a charter that cannot be used");
    }
    match stage {
        Stage::Proposed => unbound(context, promised, Some(charter)),
        Stage::Accepted | Stage::Renounced => unsealed(context, charter, *stage),
        Stage::Sealed => sealed::decide(context, charter),
    }
}

/// A node that no charter binds. It may have a proposal of its own out.
fn unbound(context: &Context, promised: Ballot, proposal: Option<&Charter>) -> Decision {
    if let Some(cluster) = preconditions::proven_cluster(context) {
        return transitions::join_existing(context, cluster);
    }
    if let Some(decision) = witness::follow(context, promised) {
        return decision;
    }
    if let Some(charter) = proposal {
        return proposer::lead(context, charter, Stage::Proposed);
    }

    // Only an operator's bootstrap overrides a promise, and only one made to an automatic charter.
    let rival = witness::offers(context).find(|(charter, _)| charter.ballot == promised);
    if let Some((charter, _)) = rival
        && (charter.by_operator || !context.is_asked(Operation::Bootstrap))
    {
        let blocker = Blocker::passing(Code::Agreeing, "promised to another node's charter");
        return Decision::wait(Phase::Founding, blocker);
    }
    proposer::propose(context, promised)
}

/// A node that holds a charter and does not know that it is sealed, or has renounced it.
fn unsealed(context: &Context, charter: &Charter, stage: Stage) -> Decision {
    if witness::may_follow_seal(context, charter, stage) {
        return transitions::hold(context, charter, Stage::Sealed, "the charter is sealed");
    }
    if let Some(cluster) = preconditions::proven_cluster(context) {
        return transitions::join_existing(context, cluster);
    }
    if charter.ballot.proposer == context.stored.node {
        return proposer::lead(context, charter, stage);
    }
    witness::await_seal(context, charter, stage)
}
