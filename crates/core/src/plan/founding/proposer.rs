//! The proposer's side of founding: it proposes a charter, accepts it and seals it.

use super::{
    charters,
    preconditions::{self, Draft},
    transitions,
};
use crate::{
    model::{Ballot, Blocker, Charter, Code, NodeId, Phase, Report, Role, Stage, listed},
    plan::{context::Context, decision::Decision},
};

/// Proposes a charter, if founding is allowed and this node would be its first founder.
pub(super) fn propose(context: &Context, promised: Ballot) -> Decision {
    let draft = match preconditions::draft(context, None) {
        Ok(draft) => draft,
        Err(blocker) => return Decision::wait(Phase::Waiting, blocker),
    };
    if let Some(first) = draft.founders.first()
        && first.node != context.stored.node
    {
        let message = format!(
            "waiting for the node at {} to lead the founding",
            charters::place(first)
        );
        let blocker = Blocker::new(Code::Agreeing, message, "If this lasts, see its status.");
        return Decision::wait(Phase::Waiting, blocker);
    }

    let request = preconditions::bootstrap_request(context);
    let charter = Charter {
        ballot: next_ballot(context, promised),
        token: request.map_or(context.seen.entropy, |request| request.token),
        founders: draft.founders,
        witnesses: draft.witnesses,
        by_operator: request.is_some(),
    };
    transitions::hold(context, &charter, Stage::Proposed, "proposing a charter")
}

/// A ballot above every promise that is known.
fn next_ballot(context: &Context, own_promise: Ballot) -> Ballot {
    let mut highest = own_promise.round;
    for (_, report) in context.reports() {
        if let Role::Fresh { promised, .. } = report.role {
            highest = highest.max(promised.round);
        }
    }
    Ballot {
        round: highest.saturating_add(1),
        proposer: context.stored.node,
    }
}

/// Moves on when every witness has, and gives up when this node would no longer propose the same.
pub(super) fn lead(context: &Context, charter: &Charter, stage: Stage) -> Decision {
    if charters::founders_at(context, charter, Stage::Renounced).count() > 0 {
        let message = "withdrawing a charter that a founder renounced";
        return transitions::release(context, charter, message);
    }
    match preconditions::draft(context, Some(charter.ballot)) {
        Ok(draft) if is_same(context, charter, &draft) => {}
        Err(blocker) if blocker.code == Code::Discovering => {
            return Decision::wait(Phase::Founding, blocker);
        }
        Ok(_) | Err(_) => {
            let message = "withdrawing a charter, as the candidates changed";
            return transitions::release(context, charter, message);
        }
    }

    let missing = missing_witnesses(context, charter, stage);
    if missing.is_empty() {
        let next = match stage {
            Stage::Proposed => Stage::Accepted,
            _ => Stage::Sealed,
        };
        return transitions::hold(context, charter, next, "every candidate has agreed");
    }

    let addresses = context
        .reports()
        .filter(|(_, report)| missing.contains(&report.node))
        .map(|(peer, _)| peer.address);
    let message = format!("waiting for {} to agree to the charter", listed(addresses));
    let hint = "If this lasts, see their status. \
                A node refuses if its discovery finds a node that this one's does not.";
    Decision::wait(Phase::Founding, Blocker::new(Code::Agreeing, message, hint))
}

/// Whether the charter has the draft's nodes, and answers the bootstrap that is asked for now.
fn is_same(context: &Context, charter: &Charter, draft: &Draft) -> bool {
    let has_same_cause = match preconditions::bootstrap_request(context) {
        Some(request) => charter.by_operator && charter.token == request.token,
        None => !charter.by_operator,
    };
    has_same_cause && draft.founders == charter.founders && draft.witnesses == charter.witnesses
}

/// The other witnesses that have yet to follow the proposer to this stage.
fn missing_witnesses(context: &Context, charter: &Charter, stage: Stage) -> Vec<NodeId> {
    let has_agreed = |report: &Report| match stage {
        Stage::Proposed => {
            matches!(report.role, Role::Fresh { promised, .. } if promised == charter.ballot)
        }
        _ => report.role.stage_of(charter.ballot) == Some(Stage::Accepted),
    };
    let mut missing = charter.witnesses.clone();
    missing.retain(|witness| *witness != context.stored.node);
    for (_, report) in context.reports() {
        if has_agreed(report) {
            missing.retain(|witness| *witness != report.node);
        }
    }
    missing
}
