//! What the planner has to say about the cluster as a whole. None of it leads to a step.

use super::{
    check,
    context::Context,
    member,
    moved::{self, Route},
    recovery::{self, Holding},
    upkeep,
};
use crate::model::{Blocker, ClusterId, Code, Member, MemberId, Peer, Roster, listed};

#[derive(Clone, Debug, Default)]
pub struct Outlook {
    /// Each known member, and whether it is a voter that serves or a learner that answers.
    pub members: Vec<(Member, bool)>,
    pub leader: Option<MemberId>,
    /// Who should lead if this member, being the leader, stops.
    pub successor: Option<MemberId>,
    /// `None` once every voter serves with its current settings, and no change is under way.
    pub cluster_blocker: Option<Blocker>,
    pub warnings: Vec<String>,
    pub routes: Vec<Route>,
    /// How far each reachable node's data goes. Empty while a quorum answers.
    pub holdings: Vec<Holding>,
    pub supersedes: Vec<ClusterId>,
    pub no_space: bool,
    pub corrupt: bool,
}

pub(super) fn survey(context: &Context) -> Outlook {
    let read = context.read();
    let roster = read.map(|read| read.roster);
    let membership = context.stored.role.membership();
    let is_healthy = |member: &Member| {
        roster.is_some_and(|roster| match member.learner {
            true => context.shows_life(roster.cluster, member),
            false => check::is_serving(context, roster, member.id),
        })
    };
    let leader = read.and_then(|read| read.etcd.leader);
    let leading = membership.map(|it| it.member).filter(|member| Some(*member) == leader).zip(roster);
    Outlook {
        members: context.members().iter().map(|member| (member.clone(), is_healthy(member))).collect(),
        leader,
        successor: leading
            .and_then(|(member, roster)| check::successor(context, roster, member, context.recently()))
            .map(|it| it.etcd.member),
        cluster_blocker: match roster {
            Some(roster) => cluster_blocker(context, roster),
            None => Some(Blocker::new(Code::NoQuorum, "no quorum answers", "This node's own blocker says more.")),
        },
        warnings: roster.map(|roster| warnings(context, roster)).unwrap_or_default(),
        holdings: if roster.is_some() { Vec::new() } else { recovery::holdings(context) },
        supersedes: roster.map(|roster| roster.supersedes.clone()).unwrap_or_default(),
        no_space: roster.is_some_and(|roster| roster.no_space),
        corrupt: roster.is_some_and(|roster| !roster.corrupt.is_empty()),
        routes: membership.map(|membership| moved::routes(context, membership)).unwrap_or_default(),
    }
}

fn cluster_blocker(context: &Context, roster: &Roster) -> Option<Blocker> {
    let degraded = |message: String| Some(Blocker::new(Code::Degraded, message, "Those nodes' own status says why."));
    if let Some(blocker) = upkeep::corruption(roster) {
        return Some(blocker);
    }
    let silent = listed(roster.voters().filter(|voter| !check::is_serving(context, roster, voter.id)));
    if !silent.is_empty() {
        return degraded(format!("no linearizable read from {silent}"));
    }
    if let Some(learner) = roster.learners().next() {
        return degraded(format!("{learner} is still a learner"));
    }
    let voters = roster.voters().count();
    if let Some(size) = context.seen.policy.size.filter(|size| voters < *size) {
        return degraded(format!("the cluster has {voters} of {size} voters"));
    }
    let own = context.report();
    let report_of = |voter: &Member| {
        let own = (own.member_of(roster.cluster) == Some(voter.id)).then_some(&own);
        own.or_else(|| context.claimant(roster.cluster, voter.id))
    };
    let unsettled = listed(roster.voters().filter(|voter| {
        report_of(voter).is_some_and(|report| report.restart_pending || !voter.is_registered_at(&report.advertised))
    }));
    if !unsettled.is_empty() {
        return degraded(format!("a restart or an address change is pending on {unsettled}"));
    }
    roster.intent.as_ref().map(|_| Blocker::passing(Code::Changing, "a change is under way"))
}

fn warnings(context: &Context, roster: &Roster) -> Vec<String> {
    let mut warnings = Vec::new();
    for member in roster.members.iter().filter(|member| !context.shows_life(roster.cluster, member)) {
        // A fellow founder's report may be from before its start.
        let is_starting = |peer: &Peer| peer.report().is_some_and(|report| report.role.is_founding());
        let asked = context.others().any(|peer| peer.hosts(member) && peer.etcd.is_some() && !is_starting(peer));
        if context.is_confirmed_dead(roster, member) && !member.learner {
            warnings.push(format!("voter {member} is dead; a new node would take its place"));
        } else if asked && member.has_started() {
            warnings.push(format!("member {member} does not answer"));
        }
    }
    let size = |size: Option<usize>| size.map_or_else(|| "none".to_owned(), |size| size.to_string());
    for (peer, report) in context.reports().filter(|(_, report)| report.size != context.seen.policy.size) {
        let (theirs, ours) = (size(report.size), size(context.seen.policy.size));
        warnings.push(format!("{} is configured with size {theirs}, and this node with {ours}", peer.address));
    }
    for other in context.clusters_with_quorum().into_iter().filter(|cluster| *cluster != roster.cluster) {
        warnings.push(format!("{}: discovery also leads to cluster {other}", Code::SplitCluster));
    }
    warnings.extend(upkeep::warnings(context, roster));
    if context.report().restart_pending {
        warnings.push(match member::can_restart(context) {
            Err(blocker) => format!("etcd keeps its old settings: {}", blocker.message),
            Ok(()) if roster.voters().count() < 3 => {
                "etcd must restart, which pauses a cluster of fewer than three voters".to_owned()
            }
            Ok(()) => "etcd restarts when its turn comes and the other voters are healthy".to_owned(),
        });
    }
    warnings
}
