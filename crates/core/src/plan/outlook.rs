//! What the planner has to say about the cluster as a whole. None of it leads to a step.

use super::{
    check,
    context::Context,
    doubt, hold,
    moved::{self, Route},
    recovery::{self, LogPosition},
    restart, setup,
    termination::{self, Termination},
    trial, upkeep,
};
use crate::model::{
    Blocker, Change, ClusterId, Code, Member, MemberId, Peer, Report, Roster, Stop, listed,
};

#[derive(Clone, Debug, Default)]
pub struct Outlook {
    /// Each known member, and whether it is a voter that serves or a learner that answers.
    pub members: Vec<(Member, bool)>,
    pub leader: Option<MemberId>,
    /// Who should lead if this member, being the leader, stops.
    pub transferee: Option<MemberId>,
    /// `None` once every voter serves with its current settings, and no change is under way.
    pub cluster_blocker: Option<Blocker>,
    pub warnings: Vec<String>,
    pub routes: Vec<Route>,
    /// How far each reachable node's data goes. Empty while a quorum answers.
    pub holdings: Vec<LogPosition>,
    pub supersedes: Vec<ClusterId>,
    pub no_space: bool,
    pub corrupt: bool,
    /// `None` unless the cloud is about to take this machine away.
    pub termination: Option<Termination>,
}

pub(super) fn summarize(context: &Context) -> Outlook {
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
    let leading = membership
        .map(|it| it.member)
        .filter(|member| Some(*member) == leader)
        .zip(roster);
    Outlook {
        members: context
            .members()
            .iter()
            .map(|member| (member.clone(), is_healthy(member)))
            .collect(),
        leader,
        transferee: leading
            .and_then(|(member, roster)| {
                check::transferee(context, roster, member, context.recently())
            })
            .map(|it| it.etcd.member),
        cluster_blocker: match roster {
            Some(roster) => cluster_blocker(context, roster),
            None => Some(unread_blocker(context)),
        },
        warnings: [
            roster
                .map(|roster| warnings(context, roster))
                .unwrap_or_default(),
            setup_warnings(context),
        ]
        .concat(),
        termination: context
            .seen
            .local
            .is_terminating
            .then(|| termination::progress(context)),
        holdings: if roster.is_some() {
            Vec::new()
        } else {
            recovery::holdings(context)
        },
        supersedes: roster
            .map(|roster| roster.supersedes.clone())
            .unwrap_or_default(),
        no_space: roster.is_some_and(|roster| roster.no_space),
        corrupt: roster.is_some_and(|roster| !roster.corrupt.is_empty()),
        routes: membership
            .map(|membership| moved::routes(context, membership))
            .unwrap_or_default(),
    }
}

fn unread_blocker(context: &Context) -> Blocker {
    let is_member = context.stored.role.membership().is_some();
    let doubt = if is_member {
        doubt::in_own_cluster(context)
    } else {
        doubt::among_candidates(context)
    };
    doubt.unwrap_or_else(|| {
        Blocker::new(
            Code::NoQuorum,
            "no quorum answers",
            "This node's own blocker says more.",
        )
    })
}

fn cluster_blocker(context: &Context, roster: &Roster) -> Option<Blocker> {
    let degraded = |message: String| {
        Some(Blocker::new(
            Code::Degraded,
            message,
            "Those nodes' own status says why.",
        ))
    };
    if let Some(blocker) = upkeep::corruption(roster) {
        return Some(blocker);
    }
    let silent = listed(
        roster
            .voters()
            .filter(|voter| !check::is_serving(context, roster, voter.id)),
    );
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
    let voters_that = |says: &dyn Fn(&Report) -> bool| {
        let names = listed(
            roster
                .voters()
                .filter(|voter| report_of(voter).is_some_and(says)),
        );
        (!names.is_empty()).then_some(names)
    };
    if let Some(names) = voters_that(&|report| report.trial.is_some()) {
        return Some(Blocker::passing(
            Code::OnTrial,
            format!("a change is on trial on {names}"),
        ));
    }
    for code in [Code::TrialFailed, Code::HeldBack] {
        let Some(names) = voters_that(&|report| report.held_back == Some(code)) else {
            continue;
        };
        return Some(match setup::pending(context) {
            Err(reason) if own.held_back == Some(code) => Blocker { code, ..reason },
            _ => Blocker::new(
                code,
                format!("etcd keeps its old settings on {names}"),
                "Those nodes' own status says why.",
            ),
        });
    }
    // Such a voter may be on trial.
    if let Some(blocker) = roster
        .voters()
        .filter(|voter| report_of(voter).is_none())
        .find_map(|voter| doubt::about(context, voter))
    {
        return Some(blocker);
    }
    let unsettled = listed(roster.voters().filter(|voter| {
        report_of(voter).is_some_and(|report| {
            report.restart_pending || !voter.is_registered_at(&report.advertised)
        })
    }));
    if !unsettled.is_empty() {
        return degraded(format!(
            "a restart or an address change is pending on {unsettled}"
        ));
    }
    roster
        .intent
        .as_ref()
        .map(|_| Blocker::passing(Code::Changing, "a change is under way"))
}

fn warnings(context: &Context, roster: &Roster) -> Vec<String> {
    let mut warnings = Vec::new();
    for member in roster
        .members
        .iter()
        .filter(|member| !context.shows_life(roster.cluster, member))
    {
        // A fellow founder's report may be from before its start.
        let is_starting = |peer: &Peer| {
            peer.report()
                .is_some_and(|report| report.role.is_founding())
        };
        let asked = context
            .others()
            .any(|peer| peer.hosts(member) && peer.etcd.is_some() && !is_starting(peer));
        if context.is_confirmed_dead(roster, member) && !member.learner {
            warnings.push(format!(
                "voter {member} is dead; a new node would take its place"
            ));
        } else if asked && member.has_started() {
            warnings.push(format!("member {member} does not answer"));
        }
    }
    let size =
        |size: Option<usize>| size.map_or_else(|| "none".to_owned(), |size| size.to_string());
    for (peer, report) in context
        .reports()
        .filter(|(_, report)| report.size != context.seen.policy.size)
    {
        let (theirs, ours) = (size(report.size), size(context.seen.policy.size));
        warnings.push(format!(
            "{} is configured with size {theirs}, and this node with {ours}",
            peer.address
        ));
    }
    for other in context
        .clusters_with_quorum()
        .into_iter()
        .filter(|cluster| *cluster != roster.cluster)
    {
        warnings.push(format!(
            "{}: discovery also leads to cluster {other}",
            Code::SplitCluster
        ));
    }
    warnings.extend(upkeep::warnings(context, roster));
    let doubts = roster
        .members
        .iter()
        .filter_map(|member| doubt::about(context, member));
    warnings.extend(doubts.map(|blocker| format!("{}: {}", blocker.code, blocker.explained())));
    warnings
}

/// How this node's etcd differs from what is asked of it.
fn setup_warnings(context: &Context) -> Vec<String> {
    let mut warnings = Vec::new();
    let exited = match &context.seen.local.last_stop {
        Some(Stop::Exited(launch)) => Some(launch),
        _ => None,
    };
    let failed = context
        .on_trial()
        .or(exited)
        .and_then(|launch| context.memory.marks.failure_of(&launch.setup));
    let way_back = setup::way_back(context);
    match (failed, context.on_trial(), &way_back) {
        (Some(failure), _, Err(why)) => {
            warnings.push(format!("{failure}; it is started again, since {why}"))
        }
        (Some(failure), _, Ok(_)) => warnings.push(format!("{failure}; this member goes back")),
        (None, Some(launch), _) => {
            let changes = trial::changes(context, &launch.setup);
            let soak = context.seen.policy.soak.as_secs();
            let risk = way_back
                .err()
                .map(|why| format!("; there is no way back, since {why}"))
                .unwrap_or_default();
            warnings.push(format!(
                "the change of {changes} is on trial here, until it has served for {soak} s{risk}"
            ));
        }
        (None, None, _) => {}
    }
    if let Err(blocker) = setup::pending(context) {
        warnings.push(format!(
            "etcd keeps its old settings: {}",
            blocker.explained()
        ));
    }
    if restart::is_pending(context) {
        warnings.push(pending_restart(context));
    }
    warnings
}

fn pending_restart(context: &Context) -> String {
    if let Err(blocker) = restart::can_restart(context) {
        return format!("etcd keeps its old settings: {}", blocker.message);
    }
    if context.voters().count() < 3 {
        return "etcd must restart, which pauses a cluster of fewer than three voters".to_owned();
    }
    let member = context
        .stored
        .role
        .membership()
        .map(|membership| membership.member)
        .unwrap_or_default();
    let hold = hold::check(
        context,
        &Change::Restart {
            member,
            urgent: false,
        },
    );
    let reason = hold
        .err()
        .map(|blocker| format!("; {}", blocker.message))
        .unwrap_or_default();
    format!("etcd restarts when its turn comes and the other voters are healthy{reason}")
}
