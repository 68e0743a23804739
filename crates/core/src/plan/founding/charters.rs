//! What the reports show of a charter and its founders.

use crate::{
    model::{Ballot, Charter, Founder, NodeId, Role, Stage, majority},
    plan::context::Context,
};

/// Whether the charter can never give a quorum: a witness has moved past it, or most of its
/// founders renounced it.
pub(in crate::plan) fn is_dead(context: &Context, charter: &Charter) -> bool {
    let has_moved_on = context.reports().any(|(_, report)| {
        let has_promised_higher =
            matches!(report.role, Role::Fresh { promised, .. } if promised > charter.ballot);
        has_promised_higher && charter.witnesses.contains(&report.node)
    });
    let renounced = founders_at(context, charter, Stage::Renounced).count();
    has_moved_on || renounced >= majority(charter.founders.len())
}

/// The role of a node that has given up a charter.
pub(in crate::plan) fn released(charter: &Charter) -> Role {
    let promised = Ballot {
        round: charter.ballot.round.saturating_add(1),
        proposer: NodeId(0),
    };
    Role::Fresh {
        promised,
        attempt: None,
    }
}

/// The founders, this node included, that are known to be at a stage.
pub(super) fn founders_at<'a>(
    context: &Context,
    charter: &'a Charter,
    stage: Stage,
) -> impl Iterator<Item = &'a Founder> {
    charter.founders.iter().filter(move |founder| {
        let is_at_stage = |node: NodeId, role: &Role| {
            node == founder.node && role.stage_of(charter.ballot) == Some(stage)
        };
        is_at_stage(context.stored.node, &context.stored.role)
            || context
                .reports()
                .any(|(_, report)| is_at_stage(report.node, &report.role))
    })
}

/// A founder's host, for people.
pub(super) fn place(founder: &Founder) -> &str {
    founder
        .peer_urls
        .first()
        .and_then(|url| url.host())
        .unwrap_or("?")
}
