//! How fresh nodes agree on one charter.
//!
//! 1. A proposer stores a charter under a new ballot. Each witness promises that ballot, unless it has promised higher.
//! 2. With every promise in, the proposer accepts the charter, and then so does each witness that has not moved on.
//! 3. With every acceptance in, the proposer seals it. Founders that learn of the seal start etcd.
//!
//! Only the proposer seals, so it may give up until then. A node that gives up a charter raises its promise, and any
//! witness with a higher promise is proof that the charter is dead. Each rule reads only facts that stay true once
//! reported, so a late report is as good as a new one.

use std::time::Duration;

pub(super) mod preconditions;

use preconditions::Draft;

use super::{
    context::Context,
    setup,
    step::{Decision, Start, Step},
};
use crate::model::{
    Attempt, Ballot, Blocker, Charter, ClusterId, Code, Founder, NodeId, Operation, Phase, Report,
    Request, Role, Stage, listed, majority,
};

/// How long the other founders give the first one to open its peer port.
const HEAD_START: Duration = Duration::from_secs(2);

pub(super) fn decide(context: &Context, promised: Ballot, attempt: Option<&Attempt>) -> Decision {
    let Some(Attempt { charter, stage }) = attempt else {
        return unbound(context, promised, None);
    };
    if is_dead(context, charter) {
        return agreeing(
            context.store(released(charter)),
            "giving up a charter that cannot be used",
        );
    }
    match stage {
        Stage::Proposed => unbound(context, promised, Some(charter)),
        Stage::Accepted | Stage::Renounced => unsealed(context, charter, *stage),
        Stage::Sealed => sealed(context, charter),
    }
}

/// Whether the charter can never give a quorum: a witness has moved past it, or most of its founders renounced it.
pub(super) fn is_dead(context: &Context, charter: &Charter) -> bool {
    let moved_on = context.reports().any(|(_, report)| {
        let higher =
            matches!(report.role, Role::Fresh { promised, .. } if promised > charter.ballot);
        higher && charter.witnesses.contains(&report.node)
    });
    moved_on
        || founders_at(context, charter, Stage::Renounced).count()
            >= majority(charter.founders.len())
}

/// The role of a node that has given up a charter.
pub(super) fn released(charter: &Charter) -> Role {
    let promised = Ballot {
        round: charter.ballot.round.saturating_add(1),
        proposer: NodeId(0),
    };
    Role::Fresh {
        promised,
        attempt: None,
    }
}

/// A node that no charter binds. It may have a proposal of its own out.
fn unbound(context: &Context, promised: Ballot, proposal: Option<&Charter>) -> Decision {
    if let Some(cluster) = preconditions::proven_cluster(context) {
        return join_existing(context, cluster);
    }
    if let Some(decision) = follow(context, promised) {
        return decision;
    }
    if let Some(charter) = proposal {
        return lead(context, charter, Stage::Proposed);
    }

    let request = bootstrap_request(context);
    let rival = offers(context).find(|(charter, _)| charter.ballot == promised);
    if rival.is_some_and(|(charter, _)| charter.by_operator || request.is_none()) {
        return Decision::wait(
            Phase::Founding,
            Blocker::passing(Code::Agreeing, "promised to another node's charter"),
        );
    }
    let draft = match draft(context, None) {
        Ok(draft) => draft,
        Err(blocker) => return Decision::wait(Phase::Waiting, blocker),
    };
    if let Some(first) = draft
        .founders
        .first()
        .filter(|first| first.node != context.stored.node)
    {
        let message = format!(
            "waiting for the node at {} to lead the founding",
            place(first)
        );
        return Decision::wait(
            Phase::Waiting,
            Blocker::new(Code::Agreeing, message, "If this lasts, see its status."),
        );
    }

    let rounds = context
        .reports()
        .filter_map(|(_, report)| match report.role {
            Role::Fresh { promised, .. } => Some(promised.round),
            _ => None,
        });
    let ballot = Ballot {
        round: rounds.fold(promised.round, u64::max).saturating_add(1),
        proposer: context.stored.node,
    };
    let token = request.map_or(context.seen.entropy, |request| request.token);
    let Draft {
        founders,
        witnesses,
    } = draft;
    let charter = Charter {
        ballot,
        token,
        founders,
        witnesses,
        by_operator: request.is_some(),
    };
    agreeing(
        hold(context, &charter, Stage::Proposed),
        "proposing a charter",
    )
}

/// Accepts the charter that this node promised itself to, or promises itself to a higher one.
fn follow(context: &Context, promised: Ballot) -> Option<Decision> {
    let (charter, stage) = offers(context)
        .filter(|(charter, _)| charter.ballot >= promised && consents(context, charter))
        .max_by_key(|(charter, _)| charter.ballot)?;
    if charter.ballot > promised {
        let role = Role::Fresh {
            promised: charter.ballot,
            attempt: None,
        };
        return Some(agreeing(context.store(role), "promising to a charter"));
    }
    (stage == Stage::Accepted).then(|| {
        agreeing(
            hold(context, charter, Stage::Accepted),
            "accepting a charter",
        )
    })
}

/// Unsealed charters that name this node, from their proposers' own reports.
fn offers<'a>(context: &Context<'a>) -> impl Iterator<Item = (&'a Charter, Stage)> {
    context.reports().filter_map(|(_, report)| {
        let (charter, stage) = report.role.charter()?;
        let open = matches!(stage, Stage::Proposed | Stage::Accepted)
            && charter.ballot.proposer == report.node;
        (open && charter.witnesses.contains(&context.stored.node)).then_some((charter, stage))
    })
}

/// A witness goes by its own view too. If discovery shows it a node that the proposer missed, two charters with no
/// witness in common could otherwise be sealed.
fn consents(context: &Context, charter: &Charter) -> bool {
    if charter.by_operator {
        return preconditions::veto(context, Some(charter.ballot)).is_ok();
    }
    preconditions::automatic(context, Some(charter.ballot)).is_ok_and(|own| {
        own.witnesses
            .iter()
            .all(|node| charter.witnesses.contains(node))
    })
}

/// The proposer's side: moves on when every witness has, and gives up when it would no longer propose the same.
fn lead(context: &Context, charter: &Charter, stage: Stage) -> Decision {
    let same =
        |draft: &Draft| draft.founders == charter.founders && draft.witnesses == charter.witnesses;
    let asked_for = bootstrap_request(context).map(|request| request.token);
    match draft(context, Some(charter.ballot)) {
        _ if founders_at(context, charter, Stage::Renounced)
            .next()
            .is_some() =>
        {
            return agreeing(
                context.store(released(charter)),
                "withdrawing a charter that a founder renounced",
            );
        }
        Ok(draft) if same(&draft) && asked_for == charter.by_operator.then_some(charter.token) => {}
        Err(blocker) if blocker.code == Code::Discovering => {
            return Decision::wait(Phase::Founding, blocker);
        }
        _ => {
            return agreeing(
                context.store(released(charter)),
                "withdrawing a charter, as the candidates changed",
            );
        }
    }
    let has_agreed = |report: &Report| match stage {
        Stage::Proposed => {
            matches!(report.role, Role::Fresh { promised, .. } if promised == charter.ballot)
        }
        _ => report.role.stage_of(charter.ballot) == Some(Stage::Accepted),
    };
    let others = charter
        .witnesses
        .iter()
        .filter(|node| **node != context.stored.node);
    let missing: Vec<&NodeId> = others
        .filter(|node| {
            !context
                .reports()
                .any(|(_, it)| it.node == **node && has_agreed(it))
        })
        .collect();
    if missing.is_empty() {
        let next = if stage == Stage::Proposed {
            Stage::Accepted
        } else {
            Stage::Sealed
        };
        return agreeing(hold(context, charter, next), "every candidate has agreed");
    }
    let addresses = context
        .reports()
        .filter(|(_, it)| missing.contains(&&it.node))
        .map(|(peer, _)| peer.address);
    let message = format!("waiting for {} to agree to the charter", listed(addresses));
    let hint = "If this lasts, see their status. A node refuses if its discovery finds a node that this one's does not.";
    Decision::wait(Phase::Founding, Blocker::new(Code::Agreeing, message, hint))
}

/// A node that holds a charter and does not know that it is sealed, or has renounced it.
fn unsealed(context: &Context, charter: &Charter, stage: Stage) -> Decision {
    let node = context.stored.node;
    let is_sealed = context
        .reports()
        .any(|(_, report)| report.role.stage_of(charter.ballot) == Some(Stage::Sealed));
    // Others may be counting a renunciation, so it is taken back only once too few founders remain to void the charter.
    let committed = || {
        1 + founders_at(context, charter, Stage::Sealed)
            .filter(|it| it.node != charter.ballot.proposer)
            .count()
    };
    if is_sealed
        && (stage == Stage::Accepted
            || committed() + majority(charter.founders.len()) > charter.founders.len())
    {
        return agreeing(
            hold(context, charter, Stage::Sealed),
            "the charter is sealed",
        );
    }
    if let Some(cluster) = preconditions::proven_cluster(context) {
        return join_existing(context, cluster);
    }
    if charter.ballot.proposer == node {
        return lead(context, charter, stage);
    }

    // Renouncing is safe at any time, but hard to take back. It waits until the proposer is missing, and there is a new
    // node for each witness that is.
    let is_missing = |witness: &&NodeId| {
        **witness != node && !context.reports().any(|(_, it)| it.node == **witness)
    };
    let newcomers = context
        .reports()
        .filter(|(_, report)| !charter.witnesses.contains(&report.node))
        .count();
    let is_replaced = is_missing(&&charter.ballot.proposer)
        && newcomers >= charter.witnesses.iter().filter(is_missing).count();
    if stage == Stage::Accepted && charter.founder(node).is_some() && is_replaced {
        return agreeing(
            hold(context, charter, Stage::Renounced),
            "renouncing a charter whose proposer is gone",
        );
    }
    let message = format!(
        "bound by a charter from the node at {}",
        charter.founders.first().map_or("?", place)
    );
    let hint =
        "If this lasts, bring its founders back. If most are gone for good, reset every node.";
    Decision::wait(Phase::Founding, Blocker::new(Code::Agreeing, message, hint))
}

fn sealed(context: &Context, charter: &Charter) -> Decision {
    let starting =
        |message: &str| Decision::wait(Phase::Founding, Blocker::passing(Code::Starting, message));
    let Some(founder) = charter.founder(context.stored.node) else {
        return match preconditions::proven_cluster(context) {
            Some(cluster) => join_existing(context, cluster),
            None => starting("waiting for the founders to start the cluster"),
        };
    };
    if let Some((_, started)) = context.running() {
        // This etcd has no WAL yet, so no quorum counts on it.
        let hangs = context.seen.now.since(started) >= context.patience();
        if hangs && matches!(setup::pending(context), Ok(Some(_))) {
            let blocker = Blocker::passing(Code::Starting, "etcd's settings changed");
            return Decision::act(Phase::Founding, blocker, Step::StopEtcd);
        }
        return starting("etcd is starting");
    }
    // The cluster went on while this node was away, or its place there has been used by data that is now lost.
    if let Some(read) = context.read() {
        let unused = read
            .roster
            .members
            .iter()
            .any(|it| it.peer_urls == founder.peer_urls && !it.has_started());
        if !unused {
            return join_existing(context, read.roster.cluster);
        }
    }
    let launch = match context
        .fit_to_start()
        .and_then(|placement| setup::launch(context, placement, false))
    {
        Ok(launch) => launch,
        Err(blocker) => return Decision::wait(Phase::Founding, blocker),
    };
    let first = charter.ballot.proposer;
    let first_is_up = first == founder.node
        || context
            .reports()
            .any(|(_, it)| it.node == first && it.etcd_answers);
    if !first_is_up
        && context
            .memory
            .sealed_since
            .is_some_and(|since| context.seen.now.since(since) < HEAD_START)
    {
        return starting("waiting for the first founder to start");
    }
    let step = Step::StartEtcd {
        launch,
        start: Start::Found(charter.clone()),
    };
    context.start_etcd(Phase::Founding, step)
}

/// The founders, this node included, that are known to be at a stage.
fn founders_at<'a>(
    context: &Context,
    charter: &'a Charter,
    stage: Stage,
) -> impl Iterator<Item = &'a Founder> {
    charter.founders.iter().filter(move |founder| {
        let roles = context
            .reports()
            .map(|(_, report)| (report.node, &report.role));
        let mut roles = roles.chain([(context.stored.node, &context.stored.role)]);
        roles.any(|(node, role)| {
            node == founder.node && role.stage_of(charter.ballot) == Some(stage)
        })
    })
}

fn bootstrap_request(context: &Context) -> Option<Request> {
    context
        .seen
        .request
        .filter(|request| request.operation == Operation::Bootstrap)
}

pub(super) fn draft(context: &Context, own: Option<Ballot>) -> Result<Draft, Blocker> {
    match bootstrap_request(context) {
        Some(request) => preconditions::by_operator(context, own, request.received),
        None => preconditions::automatic(context, own),
    }
}

fn hold(context: &Context, charter: &Charter, stage: Stage) -> Step {
    context.store(Role::Fresh {
        promised: charter.ballot,
        attempt: Some(Attempt {
            charter: charter.clone(),
            stage,
        }),
    })
}

fn agreeing(step: Step, message: &str) -> Decision {
    Decision::act(
        Phase::Founding,
        Blocker::passing(Code::Agreeing, message),
        step,
    )
}

fn join_existing(context: &Context, cluster: ClusterId) -> Decision {
    let blocker = Blocker::passing(Code::Changing, format!("found cluster {cluster}"));
    Decision::act(
        Phase::Joining,
        blocker,
        context.store(Role::Outsider {
            cluster: Some(cluster),
        }),
    )
}

fn place(founder: &Founder) -> &str {
    founder
        .peer_urls
        .first()
        .and_then(|url| url.host())
        .unwrap_or("?")
}
