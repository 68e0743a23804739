//! A witness's side of founding: it promises, accepts, and then follows the seal or renounces.

use super::{charters, preconditions, transitions};
use crate::{
    model::{Ballot, Blocker, Charter, Code, NodeId, Phase, Stage, majority},
    plan::{context::Context, decision::Decision},
};

/// Accepts the charter that this node promised itself to, or promises itself to a higher one.
pub(super) fn follow(context: &Context, promised: Ballot) -> Option<Decision> {
    let (charter, stage) = offers(context)
        .filter(|(charter, _)| charter.ballot >= promised && consents(context, charter))
        .max_by_key(|(charter, _)| charter.ballot)?;
    if charter.ballot > promised {
        return Some(transitions::promise(context, charter.ballot));
    }
    if stage != Stage::Accepted {
        return None;
    }
    let message = "accepting a charter";
    Some(transitions::hold(context, charter, stage, message))
}

/// Unsealed charters that name this node, from their proposers' own reports.
pub(super) fn offers<'a>(context: &Context<'a>) -> impl Iterator<Item = (&'a Charter, Stage)> {
    context.reports().filter_map(|(_, report)| {
        let (charter, stage) = report.role.charter()?;
        let is_open = matches!(stage, Stage::Proposed | Stage::Accepted)
            && charter.ballot.proposer == report.node;
        (is_open && charter.witnesses.contains(&context.stored.node)).then_some((charter, stage))
    })
}

/// A witness goes by its own view too. If discovery shows it a node that the proposer missed, two
/// charters with no witness in common could otherwise be sealed.
fn consents(context: &Context, charter: &Charter) -> bool {
    if charter.by_operator {
        return preconditions::veto(context, Some(charter.ballot)).is_ok();
    }
    let Ok(own) = preconditions::automatic(context, Some(charter.ballot)) else {
        return false;
    };
    own.witnesses
        .iter()
        .all(|node| charter.witnesses.contains(node))
}

/// Whether another node has the charter sealed, and this one may take it as sealed too.
pub(super) fn may_follow_seal(context: &Context, charter: &Charter, stage: Stage) -> bool {
    let is_sealed = context
        .reports()
        .any(|(_, report)| report.role.stage_of(charter.ballot) == Some(Stage::Sealed));
    is_sealed && (stage == Stage::Accepted || may_take_back_renunciation(context, charter))
}

/// Others may be counting this node's renunciation, so it is taken back only once too few founders
/// remain to void the charter.
fn may_take_back_renunciation(context: &Context, charter: &Charter) -> bool {
    let sealed_followers = charters::founders_at(context, charter, Stage::Sealed)
        .filter(|founder| founder.node != charter.ballot.proposer);
    // The proposer seals first, so it counts whether or not it is heard.
    let committed = sealed_followers.count() + 1;
    let founders = charter.founders.len();
    committed + majority(founders) > founders
}

/// Waits for the proposer. A founder renounces the charter if the proposer seems gone for good.
pub(super) fn await_seal(context: &Context, charter: &Charter, stage: Stage) -> Decision {
    let is_founder = charter.founder(context.stored.node).is_some();
    if stage == Stage::Accepted && is_founder && is_proposer_replaced(context, charter) {
        let message = "renouncing a charter whose proposer is gone";
        return transitions::hold(context, charter, Stage::Renounced, message);
    }
    let message = format!(
        "bound by a charter from the node at {}",
        charter.founders.first().map_or("?", charters::place)
    );
    let hint =
        "If this lasts, bring its founders back. If most are gone for good, reset every node.";
    Decision::wait(Phase::Founding, Blocker::new(Code::Agreeing, message, hint))
}

/// Renouncing is safe at any time, but hard to take back. So it waits until the proposer is
/// missing, and there is a new node for each witness that is.
fn is_proposer_replaced(context: &Context, charter: &Charter) -> bool {
    let is_missing = |node: NodeId| {
        node != context.stored.node && !context.reports().any(|(_, report)| report.node == node)
    };
    let missing = charter.witnesses.iter().filter(|node| is_missing(**node));
    let newcomers = context
        .reports()
        .filter(|(_, report)| report.role.membership().is_none())
        .filter(|(_, report)| !charter.witnesses.contains(&report.node));
    is_missing(charter.ballot.proposer) && newcomers.count() >= missing.count()
}
