//! The planner's inputs, and the questions that several of its rules ask of them.

use std::{net::IpAddr, time::Duration};

use super::{
    memory::Memory,
    report,
    step::{Decision, Step},
};
use crate::model::{
    Blocker, ClusterId, Code, Data, Discard, EtcdView, Launch, Member, MemberId, Moment,
    Observation, Operation, Origin, Peer, Phase, Placement, Process, Rebuff, Recovery, Report,
    Role, Roster, Setup, Stop, Stored, Token, listed, majority,
};

/// Every port is asked again well within this, so an older result means that the agent itself was held up.
const MAX_AGE: Duration = Duration::from_secs(8);
/// An election takes at most two timeouts, unless the vote is split.
const ELECTIONS_TO_STALL: u32 = 4;
/// The agent's probes cannot tell a shorter outage from a slow answer.
const SHORTEST_STALL: Duration = Duration::from_secs(4);
const STALLS_TO_START: u32 = 5;
/// How much of its database etcd opens and checks in a second, on a slow disk.
const OPENING_RATE: u64 = 16 << 20;

pub(super) struct Context<'a> {
    pub stored: &'a Stored,
    pub seen: &'a Observation,
    pub memory: &'a Memory,
}

/// A roster, with the voter that gave it.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub via: IpAddr,
    pub asked: Moment,
    pub etcd: &'a EtcdView,
    pub roster: &'a Roster,
}

impl<'a> Context<'a> {
    pub fn new(stored: &'a Stored, seen: &'a Observation, memory: &'a Memory) -> Context<'a> {
        Context {
            stored,
            seen,
            memory,
        }
    }

    /// The earliest moment whose results are still current. An address change breaks every connection.
    pub fn recently(&self) -> Moment {
        Moment(self.seen.now.0.saturating_sub(MAX_AGE)).max(self.memory.network_since)
    }

    pub fn placement(&self) -> Result<&'a Placement, Blocker> {
        self.seen.local.placement.as_ref().map_err(Blocker::clone)
    }

    /// The placement, provided that nothing on this node keeps etcd from starting.
    pub fn fit_to_start(&self) -> Result<&'a Placement, Blocker> {
        let placement = self.placement()?;
        self.seen.local.fault.clone().map_or(Ok(placement), Err)
    }

    pub fn advertised(&self) -> &'a [IpAddr] {
        self.seen
            .local
            .placement
            .as_ref()
            .map_or(&[], |placement| &placement.advertised)
    }

    pub fn running(&self) -> Option<(&'a Launch, Moment)> {
        match &self.seen.local.process {
            Process::Running { launch, since } => Some((launch, *since)),
            Process::Stopped { .. } => None,
        }
    }

    pub fn wanted(&self) -> Result<&'a Setup, Blocker> {
        self.seen.local.wanted.as_ref().map_err(Blocker::clone)
    }

    pub fn kept(&self) -> Option<&'a Setup> {
        self.stored.rollout.kept.as_ref()
    }

    /// The running etcd's launch, until its trial has passed.
    pub fn on_trial(&self) -> Option<&'a Launch> {
        let (launch, _) = self.running()?;
        (launch.trial.is_some() && self.kept() != Some(&launch.setup)).then_some(launch)
    }

    /// The setup that this member has on trial, or has stopped for.
    pub fn own_trial(&self) -> Option<Token> {
        match self.seen.local.last_stop {
            Some(Stop::Planned(Some(permit))) => Some(permit.setup),
            _ => self.on_trial().map(|launch| launch.setup.id()),
        }
    }

    /// The setup whose timers and quota are in force here.
    pub fn setup_in_force(&self) -> Option<&'a Setup> {
        let running = self
            .running()
            .map(|(launch, _)| &launch.setup)
            .filter(|setup| **setup != Setup::default());
        running
            .or(self.kept())
            .or(self.seen.local.wanted.as_ref().ok())
    }

    /// How long etcd must have had no leader, or been mute, before it counts as outside a quorum.
    pub fn stall(&self) -> Duration {
        let election = self
            .setup_in_force()
            .map(Setup::election_timeout)
            .unwrap_or_default();
        (election * ELECTIONS_TO_STALL).max(SHORTEST_STALL)
    }

    /// How long an etcd gets to open its data and find its place in the cluster.
    pub fn patience(&self) -> Duration {
        let opening = Duration::from_secs(self.seen.local.contents.database_bytes / OPENING_RATE);
        self.stall() * STALLS_TO_START + opening
    }

    pub fn is_stalled(&self) -> bool {
        self.memory.failed_for() >= self.stall()
    }

    /// Whether this node is outside a quorum, and not merely between two leaders or unable to tell.
    pub fn is_certainly_out(&self) -> bool {
        self.running().is_none() || self.is_stalled()
    }

    /// Whether etcd is expected to serve again by itself, and soon.
    pub fn is_starting(&self) -> bool {
        self.running()
            .is_some_and(|(_, started)| started >= self.memory.last_served)
            && !self.is_stalled()
    }

    pub fn is_asked(&self, operation: Operation) -> bool {
        self.seen
            .request
            .is_some_and(|request| request.operation == operation)
    }

    /// This node's own etcd, as long as the results are about the process that runs now.
    pub fn own(&self) -> Option<&'a Peer> {
        let (_, since) = self.running()?;
        let current = |asked: Moment| asked >= since;
        self.seen
            .peers
            .iter()
            .find(|peer| peer.origin == Origin::Own)
            .filter(|own| {
                let stale_etcd = own
                    .etcd
                    .as_ref()
                    .is_some_and(|probe| probe.result.is_ok() && !current(probe.asked));
                let stale_raft = own
                    .raft
                    .as_ref()
                    .is_some_and(|probe| probe.result.is_ok() && !current(probe.asked));
                !stale_etcd && !stale_raft
            })
    }

    pub fn own_roster(&self) -> Option<&'a Roster> {
        // A member that is about to be defragmented may still answer, and nobody may count on it.
        let own = self.own().filter(|own| {
            own.etcd_asked_since(self.recently()) && !self.seen.local.defragmenting
        })?;
        own.roster()
            .filter(|roster| Some(roster.cluster) == self.stored.role.cluster())
    }

    /// How the running etcd has turned this agent away, if it has.
    pub fn own_rebuff(&self) -> Option<Rebuff> {
        let (_, started) = self.running()?;
        self.own()
            .filter(|own| own.etcd_asked_since(started.max(self.recently())))?
            .client_rebuff()
    }

    /// Whether this node's etcd took its latest linearizable read as far as the agent is allowed to go.
    pub fn is_answered(&self) -> bool {
        self.own_roster().is_some() || self.own_rebuff() == Some(Rebuff::Denied)
    }

    /// Every host that is not this node, under whatever address.
    pub fn others(&self) -> impl Iterator<Item = &'a Peer> + '_ {
        self.seen
            .peers
            .iter()
            .filter(|peer| peer.origin != Origin::Own && !self.is_this_node(peer))
    }

    pub fn is_this_node(&self, peer: &Peer) -> bool {
        peer.report()
            .is_some_and(|report| report.instance == self.seen.local.instance)
    }

    /// The other agents' current reports.
    pub fn reports(&self) -> impl Iterator<Item = (&'a Peer, &'a Report)> + '_ {
        let current = self
            .others()
            .filter(|peer| peer.agent_asked_since(self.recently()));
        current.filter_map(|peer| Some((peer, peer.report()?)))
    }

    /// The report of the agent that claims a member, if it is another agent.
    pub fn claimant(&self, cluster: ClusterId, member: MemberId) -> Option<&'a Report> {
        self.reports()
            .map(|(_, report)| report)
            .find(|report| report.member_of(cluster) == Some(member))
    }

    /// Every current linearizable read, of any cluster.
    pub fn reads(&self) -> impl Iterator<Item = Read<'a>> + '_ {
        self.others().chain(self.own()).filter_map(|peer| {
            let asked = peer.etcd.as_ref()?.asked;
            let read = Read {
                via: peer.address,
                asked,
                etcd: peer.etcd_view()?,
                roster: peer.roster()?,
            };
            (asked >= self.recently()).then_some(read)
        })
    }

    /// The latest read of the cluster that this node is in or, if it has no member, of the only one that answers.
    pub fn read(&self) -> Option<Read<'a>> {
        let cluster = match &self.stored.role {
            Role::Member(membership) => membership.cluster,
            _ => match self.clusters_with_quorum()[..] {
                [only] => only,
                _ => return None,
            },
        };
        self.reads()
            .filter(|read| read.roster.cluster == cluster)
            .max_by_key(|read| read.asked)
    }

    /// Whether a read shows the effect of every call that this agent has made.
    pub fn is_up_to_date(&self, read: Read) -> bool {
        read.asked >= self.memory.acted
    }

    pub fn clusters_with_quorum(&self) -> Vec<ClusterId> {
        let mut clusters: Vec<ClusterId> = self.reads().map(|read| read.roster.cluster).collect();
        clusters.sort();
        clusters.dedup();
        clusters
    }

    /// The members as well as they are known: from a quorum, else from this node's etcd, else from disk.
    pub fn members(&self) -> &'a [Member] {
        let from_own_etcd = Some(&self.memory.own_list).filter(|members| !members.is_empty());
        self.read()
            .map(|read| &read.roster.members)
            .or(from_own_etcd)
            .unwrap_or(&self.stored.members)
    }

    pub fn voters(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        self.members().iter().filter(|member| !member.learner)
    }

    /// Whether this node's member is a learner, as far as is known.
    pub fn is_learner(&self) -> bool {
        let own = self
            .stored
            .role
            .membership()
            .map(|membership| membership.member);
        self.members()
            .iter()
            .any(|member| Some(member.id) == own && member.learner)
    }

    /// The voters other than this node's own member.
    pub fn fellow_voters(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        let own = self
            .stored
            .role
            .membership()
            .map(|membership| membership.member);
        self.voters().filter(move |voter| Some(voter.id) != own)
    }

    /// One current report for each of those whose agent answers: the latest.
    pub fn fellow_reports(&self) -> impl Iterator<Item = (&'a Peer, &'a Report)> + '_ {
        let cluster = self
            .read()
            .map(|read| read.roster.cluster)
            .or(self.stored.role.cluster());
        self.fellow_voters().filter_map(move |voter| {
            let claims = self.reports().filter(|(_, report)| {
                cluster.and_then(|id| report.member_of(id)) == Some(voter.id)
            });
            claims.max_by_key(|(peer, _)| peer.agent.as_ref().map(|probe| probe.asked))
        })
    }

    /// Whether another voter is seen, or says, that it is within a quorum.
    pub fn does_a_fellow_serve(&self) -> bool {
        let is_fellow = |read: Read| {
            Some(read.roster.cluster) == self.stored.role.cluster()
                && self
                    .fellow_voters()
                    .any(|voter| voter.id == read.etcd.member)
        };
        let says_so = |report: &Report| report.serving || report.rebuff == Some(Rebuff::Denied);
        self.reads().any(is_fellow) || self.fellow_reports().any(|(_, report)| says_so(report))
    }

    /// Whether the member's etcd answers at all, to this agent or to its own.
    pub fn shows_life(&self, cluster: ClusterId, member: &Member) -> bool {
        let answers = |peer: &Peer| match peer.etcd_view() {
            Some(view) => (view.cluster, view.member) == (cluster, member.id),
            // The peer port does not say which member it is, so it counts only where no agent says otherwise.
            None => {
                let someone_else = peer
                    .report()
                    .is_some_and(|report| report.member_of(cluster) != Some(member.id));
                peer.etcd_cluster() == Some(cluster) && peer.hosts(member) && !someone_else
            }
        };
        self.others().chain(self.own()).any(answers)
            || self
                .claimant(cluster, member.id)
                .is_some_and(|report| report.etcd_answers)
    }

    /// Whether the agents on a majority of the voters, this one included if it is on a voter, say so.
    pub fn voters_confirm(&self, roster: &Roster, says: impl Fn(&Report) -> bool) -> bool {
        let own = self.report();
        let confirms = |voter: &&Member| {
            let mut reports = self.reports().map(|(_, report)| report).chain([&own]);
            reports.any(|report| report.member_of(roster.cluster) == Some(voter.id) && says(report))
        };
        roster.voters().filter(confirms).count() >= majority(roster.voters().count())
    }

    pub fn is_confirmed_dead(&self, roster: &Roster, member: &Member) -> bool {
        self.seen.policy.replace_after.is_some()
            && !self.shows_life(roster.cluster, member)
            && self.voters_confirm(roster, |report| report.dead.contains(&member.id))
    }

    pub fn report(&self) -> Report {
        report::of(self)
    }

    pub fn store(&self, role: Role) -> Step {
        Step::Store(self.stored.with_role(role))
    }

    /// Whether every host has been asked on every port since a moment.
    pub fn has_heard_since(&self, moment: Moment) -> bool {
        self.seen.peers.iter().all(|peer| peer.asked_since(moment))
    }

    /// The recovery that an operator waits for, unless it is a dry run.
    pub fn recovery(&self) -> Option<Recovery> {
        match self.seen.request?.operation {
            Operation::Recover(recovery) if !recovery.is_dry_run => Some(recovery),
            _ => None,
        }
    }

    /// The clusters with a quorum that a recovery made the successor of this member's.
    pub fn successors(&self) -> Vec<ClusterId> {
        let Some(own) = self.stored.role.membership() else {
            return Vec::new();
        };
        let supersedes = |cluster: &ClusterId| {
            self.reads().any(|read| {
                read.roster.cluster == *cluster && read.roster.supersedes.contains(&own.cluster)
            })
        };
        self.clusters_with_quorum()
            .into_iter()
            .filter(supersedes)
            .collect()
    }

    /// Starts etcd, once the remains of an unfinished first start are gone and the back-off is over.
    pub fn start_etcd(&self, phase: Phase, step: Step) -> Decision {
        let blocker = self
            .etcd_failed()
            .unwrap_or_else(|| Blocker::passing(Code::Starting, "etcd is starting"));
        match (&self.seen.local.process, &self.seen.local.data) {
            (Process::Stopped { retry_at }, _) if *retry_at > self.seen.now => {
                Decision::wait(phase, blocker)
            }
            (_, Data::Partial) => Decision::act(phase, blocker, Step::DiscardData(Discard::Unused)),
            _ => Decision::act(phase, blocker, step),
        }
    }

    pub fn etcd_failed(&self) -> Option<Blocker> {
        let hint = "etcd is started again after a pause. Its log is /var/log/quorumd/etcd.log.";
        let failure = self.seen.local.last_failure.as_ref()?;
        Some(Blocker::new(
            Code::EtcdFailed,
            format!("etcd stopped: {failure}"),
            hint,
        ))
    }

    /// Each of the hosts with the reason that its etcd gives no roster.
    pub fn describe_etcd_failures(&self, hosts: impl Iterator<Item = &'a Peer>) -> String {
        listed(hosts.map(|peer| match peer.etcd_failures().next() {
            Some(failure) => format!("{} ({})", peer.address, failure.cause),
            None => peer.address.to_string(),
        }))
    }
}
