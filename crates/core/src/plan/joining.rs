//! A node that knows of a cluster and has no member in it: it joins, makes room, or stands by.

use super::{
    context::{Context, Read},
    doubt,
    founding::preconditions,
    setup,
    step::{Call, Decision, Step},
    successor,
};
use crate::model::{Blocker, Change, Code, Member, Membership, Phase, Role, Stored, Url, listed};

pub(super) fn decide(context: &Context) -> Decision {
    let placement = match context.fit_to_start() {
        Ok(placement) => placement,
        Err(blocker) => return Decision::wait(Phase::Waiting, blocker),
    };
    let setup = setup::without_permit(context);
    let Some(read) = context.read() else {
        let unusable = setup
            .err()
            .filter(|blocker| blocker.code == Code::EtcdBinary);
        return Decision::wait(
            Phase::Waiting,
            unusable.unwrap_or_else(|| no_cluster(context)),
        );
    };
    let roster = read.roster;

    if let Some(learner) = context
        .memory
        .added
        .and_then(|added| roster.member(added))
        .filter(|it| !it.has_started())
    {
        let membership = Membership {
            cluster: roster.cluster,
            member: learner.id,
            has_data: false,
            charter: None,
            proven: true,
            supersedes: Vec::new(),
        };
        let stored = Stored {
            members: roster.members.clone(),
            ..context.stored.with_role(Role::Member(membership))
        };
        return Decision::act(
            Phase::Joining,
            Blocker::passing(Code::Changing, "added as a learner"),
            Step::Store(stored),
        );
    }
    if let Err(blocker) = setup {
        return Decision::wait(Phase::Waiting, blocker);
    }
    // A learner that cannot start would also keep the downgrade from ever ending.
    if context
        .reads()
        .any(|other| other.roster.cluster == roster.cluster && other.etcd.is_downgrading)
    {
        let message = format!(
            "cluster {} has a downgrade enabled, and no new member can start meanwhile",
            roster.cluster
        );
        let hint = "Finish it by giving every member the older etcd, or run `talosctl etcd downgrade cancel`.";
        return Decision::wait(
            Phase::Waiting,
            Blocker::new(Code::Downgrading, message, hint),
        );
    }
    if let Some(member) = roster
        .members
        .iter()
        .find(|member| member.is_registered_at(&placement.advertised))
    {
        return reclaim_address(context, read, member);
    }

    let voters = roster.voters().count();
    let dead: Vec<&Member> = roster
        .voters()
        .filter(|voter| context.is_confirmed_dead(roster, voter))
        .collect();
    let size = context.seen.policy.size.unwrap_or(usize::MAX);
    let waits_for_a_place = (voters >= size && voters - dead.len() < size)
        || (voters < size && context.memory.add_refused);
    if let Some(dead) = dead.first().filter(|_| waits_for_a_place) {
        return replace(dead, "is dead");
    }
    if voters >= size {
        let message = format!(
            "cluster {} has {voters} voters, and size is {size}",
            roster.cluster
        );
        return Decision::wait(
            Phase::Standby,
            Blocker::new(Code::ClusterFull, message, standby_hint(context)),
        );
    }
    if let Some(learner) = roster.learners().next() {
        let hint =
            "etcd takes one learner at a time. One that shows no life for replaceAfter is removed.";
        return Decision::wait(
            Phase::Joining,
            Blocker::new(Code::Queued, format!("learner {learner} is ahead"), hint),
        );
    }

    let silent = listed(
        roster
            .voters()
            .filter(|voter| !context.shows_life(roster.cluster, voter)),
    );
    let blocker = if context.memory.add_refused && !silent.is_empty() {
        let message = format!("etcd takes no new member while a voter is down: {silent}");
        let hint = "Bring it back, or remove it. Agents on a majority of voters do so themselves after replaceAfter.";
        Blocker::new(Code::Degraded, message, hint)
    } else {
        Blocker::passing(
            Code::Changing,
            format!("asking cluster {} to add a learner", roster.cluster),
        )
    };
    let call = Step::Call {
        via: read.via,
        call: Call::AddLearner(Url::peers(&placement.advertised)),
    };
    Decision {
        step: context.is_up_to_date(read).then_some(call),
        ..Decision::wait(Phase::Joining, blocker)
    }
}

/// This node is empty and holds a member's address. That member is gone, unless it has turned up somewhere else.
fn reclaim_address(context: &Context, read: Read, member: &Member) -> Decision {
    let cluster = read.roster.cluster;
    if context.claimant(cluster, member.id).is_some() || context.shows_life(cluster, member) {
        let message =
            format!("member {member} is registered at this node's address, and lives elsewhere");
        let hint =
            "Its agent registers its new address. If it has none, update the member's peer URL.";
        return Decision::wait(
            Phase::Waiting,
            Blocker::new(Code::AddressTaken, message, hint),
        );
    }
    let since = context.memory.network_since;
    if context.seen.discovery.pending || !context.others().all(|peer| peer.asked_since(since)) {
        let message = format!("asking whether any node claims member {member}");
        return Decision::wait(Phase::Joining, Blocker::passing(Code::Discovering, message));
    }
    // The member may have moved to a host that cannot be understood. The voters' agents see whether it still takes part.
    if let Some(blocker) = doubt::unknown_host(context)
        && !context.is_confirmed_dead(read.roster, member)
    {
        return Decision::wait(Phase::Waiting, blocker);
    }
    replace(member, "has lost its data")
}

fn replace(member: &Member, reason: &str) -> Decision {
    let blocker = Blocker::passing(
        Code::Changing,
        format!("removing member {member}, which {reason}"),
    );
    Decision::wait(Phase::Joining, blocker).wanting(Change::Replace { member: member.id })
}

fn standby_hint(context: &Context) -> &'static str {
    match context.seen.policy.replace_after {
        Some(_) => {
            "This node takes the place of a voter that is dead for replaceAfter, or one that leaves."
        }
        None => "This node takes the place of a voter that leaves or is removed.",
    }
}

pub(super) fn no_cluster(context: &Context) -> Blocker {
    let clusters = context.clusters_with_quorum();
    if clusters.len() > 1 {
        let message = format!(
            "discovery leads to several working clusters: {}",
            listed(clusters)
        );
        return Blocker::new(Code::SplitCluster, message, successor::CHOOSE);
    }
    if let Some(blocker) = doubt::among_candidates(context) {
        return blocker;
    }
    if let Some(cluster) = context.others().find_map(|peer| peer.etcd_cluster()) {
        let message = format!("cluster {cluster} answers, but has no quorum");
        return Blocker::new(
            Code::NoQuorum,
            message,
            "Bring back a majority of its voters, or run `quorumd recover` on one.",
        );
    }
    let cluster = context
        .stored
        .role
        .cluster()
        .map_or_else(|| "a cluster".to_owned(), |id| format!("cluster {id}"));
    let tried = match context.describe_etcd_failures(context.others()).as_str() {
        "" => "discovery gives no other host".to_owned(),
        failures => format!("no voter answers at {failures}"),
    };
    let telling = context
        .others()
        .flat_map(|peer| peer.etcd_failures())
        .find(|failure| failure.listening);
    let hint = telling.map_or(
        "Bring its voters back, or recover from a snapshot. This node never founds again.",
        preconditions::advice,
    );
    Blocker::new(
        Code::PeersUnreachable,
        format!("this node has seen {cluster}, and {tried}"),
        hint,
    )
}
