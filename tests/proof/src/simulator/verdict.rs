//! The promises that depend on time, and what it means to have converged. The world checks the
//! others.

use std::time::Duration;

use super::{Agent, Simulation};
use crate::{
    model::*,
    plan::{Call, Step},
    world::{Broken, Fragmentation, Host},
};

/// Longer than any result that a planner still acts on.
pub(super) const LONG_ENOUGH: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct History {
    pub wipes: usize,
    pub last_fault: Duration,
    /// When an etcd last died outside a trial that began in full health.
    pub last_crash: Duration,
    /// When any cluster last had a quorum.
    pub last_quorum: Duration,
    pub turn_began: Duration,
    pub last_recovery: Duration,
    /// An alarm or etcd's authentication has kept the agents from writing.
    pub has_barred_writes: bool,
    pub repairs: usize,
    pub interruptions: usize,
    pub asked_to_leave: [bool; 8],
    /// Since when each host has been a serving voter at its registered address that every other
    /// voter reaches.
    flawless_since: [Option<Duration>; 8],
    /// Since when each host has been a voter within a quorum.
    serving_since: [Option<Duration>; 8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Converged,
    /// It converged as the successor that a recovery made.
    Recovered,
    /// A careless recovery left two clusters with a quorum, and the agents say so.
    Split,
    /// Most founders were wiped during founding, or every node retired. Only a reset repairs that.
    NeedsReset,
    /// The faults destroyed the data of half the voters or more. It is no ending: the operator
    /// recovers.
    QuorumLost,
}

impl History {
    pub fn last_failure(&self) -> Duration {
        self.last_fault.max(self.last_crash)
    }
}

fn has_turn(agent: &Agent) -> bool {
    agent
        .report
        .as_ref()
        .is_some_and(|report| report.holds_key || report.claims_turn())
}

impl Simulation {
    pub(super) fn note_health(&mut self) {
        let world = &self.world;
        self.history.has_barred_writes |= world
            .clusters
            .iter()
            .any(|cluster| cluster.denies_agents || cluster.roster.no_space);
        if world.leaders.iter().any(Option::is_some) {
            self.history.last_quorum = self.now;
        }
        for (index, host) in world.hosts.iter().enumerate() {
            let is_reached = (0..world.hosts.len())
                .all(|other| !world.is_voter(other) || world.reaches(other, index));
            let is_at_home = world
                .entry(index)
                .is_some_and(|entry| entry.is_registered_at(&[host.address()]));
            let is_placed = host
                .etcd
                .as_ref()
                .is_some_and(|launch| launch.placement == host.placement());
            let since = &mut self.history.flawless_since[index];
            *since = (world.serves(index) && is_reached && is_at_home && is_placed)
                .then(|| since.unwrap_or(self.now));
            let since = &mut self.history.serving_since[index];
            *since = world.serves(index).then(|| since.unwrap_or(self.now));
        }
    }

    /// A failure after the turn began may have come after the check, which no promise covers.
    pub(super) fn costs_quorum(&self, change: &Change, checked: Duration) -> bool {
        self.history.last_failure() < checked.max(self.history.turn_began)
            && self.world.costs_quorum(change)
    }

    /// When the key was last taken, or this agent last claimed a turn without it.
    pub(super) fn turn_began(&self, agent: &Agent) -> Duration {
        self.history.turn_began.max(agent.claimed)
    }

    /// The cluster that this host serves in.
    pub(super) fn served_cluster(&self, host: usize) -> Option<ClusterId> {
        let (id, _) = self.world.hosts[host].running_as()?;
        self.world.serves(host).then_some(id)
    }

    /// The cluster of three voters or more that this host serves in. No agent may take its quorum
    /// away.
    pub(super) fn guarded_cluster(&self, host: usize) -> Option<ClusterId> {
        let id = self.served_cluster(host)?;
        let voters = self.world.roster(id)?.voters().count();
        (voters >= 3).then_some(id)
    }

    /// Whether a host has served for so long that every agent that reaches it knows.
    pub(super) fn has_long_served(&self, host: usize) -> bool {
        self.history.serving_since[host].is_some_and(|since| self.now - since >= LONG_ENOUGH / 2)
    }

    /// Whether an operator has this host's etcd stop, whatever that does to the quorum.
    pub(super) fn is_ordered_to_stop(&self, host: usize, agent: &Agent) -> bool {
        self.is_forced_past(host, agent, host) || self.world.hosts[host].fence().is_some()
    }

    /// Judges any step by what it has done, whatever the agent took it for.
    pub(super) fn judge_effect(
        &self,
        host: usize,
        agent: &Agent,
        guarded: Option<ClusterId>,
    ) -> Result<(), Broken> {
        if guarded.is_none_or(|id| self.world.has_quorum(id))
            || self.is_ordered_to_stop(host, agent)
        {
            return Ok(());
        }
        let is_excused = if has_turn(agent) {
            self.history.last_failure() >= self.turn_began(agent)
                || guarded.is_some_and(|id| self.are_links_unseen(id))
        } else {
            // A quorum may come about just as a member acts on having been outside one.
            !self.has_long_served(host)
        };
        if is_excused {
            Ok(())
        } else {
            Err("no agent's own step takes the cluster below quorum")
        }
    }

    /// Whether every voter has moved while etcd denies the agents. They can then neither register
    /// the moves, nor see that one voter is the only link between the others.
    fn are_links_unseen(&self, id: ClusterId) -> bool {
        let world = &self.world;
        let has_moved = |other: usize| {
            let entry = world.entry(other);
            entry.is_some_and(|entry| !entry.is_registered_at(&[world.hosts[other].address()]))
        };
        let mut voters = (0..world.hosts.len()).filter(|other| world.is_voter(*other));
        world.denies_agents(id) && voters.all(has_moved)
    }

    pub(super) fn has_been_flawless(&self, host: usize) -> bool {
        self.history.flawless_since[host].is_some_and(|since| self.now - since >= LONG_ENOUGH)
    }

    pub(super) fn judge_decision(
        &self,
        host: usize,
        agent: &Agent,
        step: &Step,
    ) -> Result<(), Broken> {
        let is_flawless = |host: usize| self.has_been_flawless(host);
        let holder = |member: MemberId| {
            (0..self.agents.len()).find(|other| {
                self.world
                    .entry(*other)
                    .is_some_and(|entry| entry.id == member)
            })
        };
        match step {
            Step::StopVoter(checked) | Step::Defragment(checked)
                if has_turn(agent)
                    && self.costs_quorum(checked.change(), self.turn_began(agent)) =>
            {
                Err("no step costs quorum: a pause did")
            }
            Step::StopVoter(_) if !has_turn(agent) => {
                Err("one change at a time: a voter was stopped without a turn")
            }
            Step::Defragment(_) | Step::StopForCure(_) | Step::Reboot
                if !has_turn(agent) && self.has_long_served(host) =>
            {
                Err("one change at a time: a working voter was paused without a turn")
            }
            Step::Store(Stored {
                discard: Some(Discard::Superseded),
                ..
            }) if is_flawless(host) => Err("no lost write: a working voter left for a successor"),
            Step::StopEtcd
                if is_flawless(host)
                    && !self.is_ordered_to_stop(host, agent)
                    && !self.goes_back_alone(host) =>
            {
                Err("no step costs quorum: a working voter was stopped out of turn")
            }
            Step::Call {
                call: Call::Apply(checked),
                ..
            } => match checked.change() {
                Change::Replace { member } if holder(*member).is_some_and(is_flawless) => {
                    Err("a working voter was evicted")
                }
                _ => Ok(()),
            },
            Step::Store(Stored {
                role: Role::Retired { .. },
                ..
            }) if !self.history.asked_to_leave[host] => Err("only an operator retires a node"),
            _ => Ok(()),
        }
    }

    /// How the schedule has ended, if it has.
    pub(super) fn ending(&self) -> Option<Ending> {
        let world = &self.world;
        // A bad ending counts only once the agents have had time to do harm, or to mend what they
        // can.
        let last_upset = self.history.last_fault.max(self.history.last_recovery);
        let has_waited = self.now - last_upset > 3 * LONG_ENOUGH;
        let working: Vec<ClusterId> = world
            .established()
            .filter(|id| world.has_quorum(*id))
            .collect();
        if self.is_split(&working) {
            let tells_of_split =
                |agent: &Agent| agent.code == Some(Code::SplitCluster) || agent.warns_of_split;
            let is_told = self.agents.iter().flatten().any(tells_of_split);
            return (has_waited && is_told).then_some(Ending::Split);
        }
        if working.is_empty() && self.is_every_quorum_lost() {
            let needs_reset = world.founded.is_none() || world.hosts.iter().all(Host::is_retired);
            let ending = if needs_reset {
                Ending::NeedsReset
            } else {
                Ending::QuorumLost
            };
            return has_waited.then_some(ending);
        }
        let roster = world.roster(*working.first()?)?;
        if !self.is_whole(roster) || !self.is_quiet(roster) {
            return None;
        }
        if world.recovered.contains(&roster.cluster) {
            Some(Ending::Recovered)
        } else {
            Some(Ending::Converged)
        }
    }

    /// Whether a recovery has left the hosts in different clusters. `working` are those with a
    /// quorum.
    fn is_split(&self, working: &[ClusterId]) -> bool {
        let world = &self.world;
        if world.recovered.is_empty() {
            return false;
        }
        // A successor that has lost its quorum holds its members for ever, beside any older cluster
        // that has one.
        let is_stranded = |host: &Host| {
            let Some(membership) = host.stored.role.membership() else {
                return false;
            };
            let own = membership.cluster;
            working.iter().any(|other| {
                *other != own && !world.roster(*other).unwrap().supersedes.contains(&own)
            })
        };
        working.len() > 1 || world.hosts.iter().any(is_stranded)
    }

    /// Whether the cluster has all the voters that it can have.
    fn is_whole(&self, roster: &Roster) -> bool {
        let world = &self.world;
        let available = world.hosts.iter().filter(|host| !host.is_retired()).count();
        let serving: Vec<usize> = (0..world.hosts.len())
            .filter(|host| world.serves(*host))
            .collect();
        // A dead voter stays listed until a node waits for its place. Until then it holds its URL,
        // and delays restarts.
        if roster.members.len() != serving.len() {
            return serving.len() == available;
        }
        // The only voter's leave may have been cut short after the other had joined.
        let was_leave_asked = self.history.asked_to_leave.contains(&true);
        let has_right_size = serving.len() == self.size.min(available)
            || (self.size == 1 && was_leave_asked && serving.len() == 2);
        has_right_size && serving.iter().all(|host| self.is_tidy(*host))
    }

    /// Whether a serving voter has no restart, trial, defragmentation or move left to do.
    fn is_tidy(&self, host: usize) -> bool {
        let own = &self.world.hosts[host];
        let report = self.agents[host]
            .as_ref()
            .and_then(|agent| agent.report.as_ref());
        report.is_none_or(|report| !report.restart_pending)
            && self.has_right_setup(host)
            && own.database != Fragmentation::Defragmenting
            && self.world.entry(host).unwrap().peer_urls == Url::peers(&[own.address()])
    }

    fn is_quiet(&self, roster: &Roster) -> bool {
        let mut disks = self.world.hosts.iter().filter_map(|host| host.disk);
        !roster.no_space
            && roster.intent.is_none()
            && roster.learners().next().is_none()
            && self.late.is_empty()
            && disks.all(|disk| disk.is_good())
            && self.agents.iter().flatten().all(|agent| agent.is_settled)
    }

    fn is_every_quorum_lost(&self) -> bool {
        self.world.established().all(|id| self.is_quorum_lost(id))
            && (self.world.founded.is_some() || self.is_founding_doomed())
    }

    fn is_quorum_lost(&self, id: ClusterId) -> bool {
        let world = &self.world;
        // While a successor's member exists, the former members rightly start no etcd, whatever
        // data they have.
        let has_successor = world
            .hosts
            .iter()
            .filter_map(|host| host.stored.role.membership())
            .any(|membership| membership.supersedes.contains(&id));
        if has_successor {
            return true;
        }
        let Some(roster) = world.roster(id) else {
            return self.is_founding_doomed();
        };
        let has_data = |host: usize| {
            let cluster = world.hosts[host].stored.role.cluster();
            world.is_voter(host)
                && !world.hosts[host].has_damaged_data()
                && !self.is_fenced_for_good(host)
                && cluster.is_none_or(|cluster| cluster == id)
        };
        let with_data = (0..world.hosts.len())
            .filter(|host| has_data(*host))
            .count();
        let staged = world
            .hosts
            .iter()
            .filter(|host| has_staged_membership(host, id))
            .count();
        // No founder has a place in a cluster that a recovery made.
        let unstarted = world
            .hosts
            .iter()
            .filter(|host| is_unstarted_founder(host) && !world.recovered.contains(&id))
            .count();
        with_data + staged + unstarted < majority(roster.voters().count())
    }

    /// Until a cluster has had a quorum, its charter says who the voters are.
    fn is_founding_doomed(&self) -> bool {
        let hosts = &self.world.hosts;
        let is_doomed = |charter: &Charter| {
            let able = hosts
                .iter()
                .filter(|host| charter_of(host) == Some(charter) && can_start(host, charter))
                .count();
            able < majority(charter.founders.len())
        };
        let charters = || hosts.iter().filter_map(charter_of);
        let are_all_doomed = charters().next().is_some() && charters().all(is_doomed);
        // A founder that has lost its data has held a cluster, and no longer knows the charter that
        // it sealed.
        let has_forgotten = hosts.iter().any(|host| {
            matches!(
                host.stored.role,
                Role::Outsider { .. } | Role::Retired { .. }
            )
        });
        let is_sealed = hosts
            .iter()
            .any(|host| matches!(host.stored.role.charter(), Some((_, Stage::Sealed))));
        self.history.wipes > 0 && (are_all_doomed || (has_forgotten && !is_sealed))
    }
}

fn charter_of(host: &Host) -> Option<&Charter> {
    let (charter, _) = host.stored.role.charter()?;
    Some(charter)
}

/// Whether a host is one of a charter's founders, and has lost no data.
fn can_start(host: &Host, charter: &Charter) -> bool {
    charter.founder(host.stored.node).is_some()
        && (host.stored.role.membership().is_none() || matches!(host.data, Data::Member { .. }))
}

fn is_unstarted_founder(host: &Host) -> bool {
    host.stored.role.membership().is_none()
        && charter_of(host).is_some_and(|charter| can_start(host, charter))
}

/// Whether a host is a member of a recovered cluster, with its data yet to be put in place.
fn has_staged_membership(host: &Host, id: ClusterId) -> bool {
    let membership = host.stored.role.membership();
    membership.is_some_and(|own| own.cluster == id && own.data() == host.staged)
}
