//! The promises that depend on time, and what it means to have converged. The world checks the others.

use std::time::Duration;

use super::{Agent, Simulation};
use crate::{
    model::*,
    plan::{Call, Step},
    world::{Broken, Fragmentation},
};

/// Longer than any result that a planner still acts on.
pub(super) const LONG_ENOUGH: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct History {
    pub wipes: usize,
    pub last_fault: Duration,
    /// When an etcd last died outside a trial that began in full health.
    pub last_crash: Duration,
    pub turn_began: Duration,
    pub last_recovery: Duration,
    /// An alarm or etcd's authentication has kept the agents from writing.
    pub has_barred_writes: bool,
    pub repairs: usize,
    pub interruptions: usize,
    pub asked_to_leave: [bool; 8],
    /// Since when each host has been a serving voter at its registered address that every other voter reaches.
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
    /// The faults destroyed the data of half the voters or more. It is no ending: the operator recovers.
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

    /// The cluster of three voters or more that this host serves in. No agent may take its quorum away.
    pub(super) fn guarded_cluster(&self, host: usize) -> Option<ClusterId> {
        let (id, _) = self.world.hosts[host].running_as()?;
        (self.world.serves(host) && self.world.roster(id)?.voters().count() >= 3).then_some(id)
    }

    /// Whether a host has served for so long that every agent that reaches it knows.
    pub(super) fn has_long_served(&self, host: usize) -> bool {
        self.history.serving_since[host].is_some_and(|since| self.now - since >= LONG_ENOUGH / 2)
    }

    /// Judges any step by what it has done, whatever the agent took it for.
    pub(super) fn judge_effect(
        &self,
        host: usize,
        agent: &Agent,
        guarded: Option<ClusterId>,
    ) -> Result<(), Broken> {
        if guarded.is_none_or(|id| self.world.has_quorum(id))
            || self.is_forced_past(host, agent, host)
        {
            return Ok(());
        }
        let is_excused = if has_turn(agent) {
            self.history.last_failure() >= self.turn_began(agent)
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
            (0..self.agents.len()).find(|it| {
                self.world
                    .entry(*it)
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
                    && !self.is_forced_past(host, agent, host)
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

    pub(super) fn ending(&self) -> Option<Ending> {
        let world = &self.world;
        // Long enough for an agent to do harm, or to mend what it can.
        let has_waited =
            self.now - self.history.last_fault.max(self.history.last_recovery) > 3 * LONG_ENOUGH;
        let clusters = || world.founded.iter().chain(&world.recovered).copied();
        let working: Vec<ClusterId> = clusters()
            .filter(|id| world.quorum_of(*id).next().is_some())
            .collect();
        // A successor that has lost its quorum holds its members for ever, beside any older cluster that has one.
        let is_stranded = |host: &crate::world::Host| {
            let own = host
                .stored
                .role
                .membership()
                .map(|membership| membership.cluster);
            own.is_some_and(|own| {
                working
                    .iter()
                    .any(|it| *it != own && !world.roster(*it).unwrap().supersedes.contains(&own))
            })
        };
        if !world.recovered.is_empty() && (working.len() > 1 || world.hosts.iter().any(is_stranded))
        {
            let is_told = self
                .agents
                .iter()
                .flatten()
                .any(|agent| agent.code == Some(Code::SplitCluster) || agent.warns_of_split);
            return (has_waited && is_told).then_some(Ending::Split);
        }
        if working.is_empty()
            && clusters()
                .map(Some)
                .chain(world.founded.is_none().then_some(None))
                .all(|id| self.is_quorum_lost(id))
        {
            let is_retired = world
                .hosts
                .iter()
                .all(|host| matches!(host.stored.role, Role::Retired { .. }));
            return has_waited.then_some(if world.founded.is_none() || is_retired {
                Ending::NeedsReset
            } else {
                Ending::QuorumLost
            });
        }
        let roster = world.roster(*working.first()?)?;
        let available = world
            .hosts
            .iter()
            .filter(|host| !matches!(host.stored.role, Role::Retired { .. }))
            .count();
        let serving: Vec<usize> = (0..world.hosts.len())
            .filter(|host| world.serves(*host))
            .collect();
        let is_tidy = |host: &usize| {
            let is_restarted = self.agents[*host]
                .iter()
                .flat_map(|agent| &agent.report)
                .all(|it| !it.restart_pending);
            is_restarted
                && self.has_right_setup(*host)
                && world.hosts[*host].database != Fragmentation::Defragmenting
                && world.entry(*host).unwrap().peer_urls
                    == Url::peers(&[world.hosts[*host].address()])
        };
        // A dead voter stays listed until a node waits for its place. Until then it holds its URL, and delays restarts.
        let is_whole = match roster.members.len() == serving.len() {
            true => serving.len() == self.size.min(available) && serving.iter().all(is_tidy),
            false => serving.len() == available,
        };
        let is_quiet = !roster.no_space
            && roster.intent.is_none()
            && roster.learners().next().is_none()
            && self.late.is_empty();
        (is_whole && is_quiet && self.agents.iter().flatten().all(|agent| agent.is_settled))
            .then_some(if world.recovered.contains(&roster.cluster) {
                Ending::Recovered
            } else {
                Ending::Converged
            })
    }

    fn is_quorum_lost(&self, cluster: Option<ClusterId>) -> bool {
        let world = &self.world;
        // While a successor's member exists, the former members rightly start no etcd, whatever data they have.
        let mut memberships = world
            .hosts
            .iter()
            .filter_map(|host| host.stored.role.membership());
        if cluster.is_some_and(|id| memberships.any(|it| it.supersedes.contains(&id))) {
            return true;
        }
        // Until a cluster has had a quorum, its charter says who the voters are.
        let charters = || {
            world
                .hosts
                .iter()
                .filter_map(|host| Some((host, host.stored.role.charter()?.0)))
        };
        let can_start = |host: &crate::world::Host, charter: &Charter| {
            charter.founder(host.stored.node).is_some()
                && (host.stored.role.membership().is_none() || host.data != Data::Empty)
        };
        let Some(roster) = cluster.and_then(|id| world.roster(id)) else {
            let is_doomed = |charter: &Charter| {
                charters()
                    .filter(|(host, it)| *it == charter && can_start(host, charter))
                    .count()
                    < majority(charter.founders.len())
            };
            // A founder that has lost its data has held a cluster, and no longer knows the charter that it sealed.
            let has_forgotten = world.hosts.iter().any(|host| {
                matches!(
                    host.stored.role,
                    Role::Outsider { .. } | Role::Retired { .. }
                )
            });
            let is_sealed = world
                .hosts
                .iter()
                .any(|host| matches!(host.stored.role.charter(), Some((_, Stage::Sealed))));
            let are_all_doomed =
                charters().next().is_some() && charters().all(|(_, it)| is_doomed(it));
            return self.history.wipes > 0 && (are_all_doomed || (has_forgotten && !is_sealed));
        };
        let has_data = (0..world.hosts.len())
            .filter(|host| {
                world.is_voter(*host)
                    && world.hosts[*host]
                        .stored
                        .role
                        .cluster()
                        .is_none_or(|it| it == roster.cluster)
            })
            .count();
        let has_data = has_data
            + world
                .hosts
                .iter()
                .filter(|it| {
                    it.stored
                        .role
                        .membership()
                        .is_some_and(|own| own.cluster == roster.cluster && own.data() == it.staged)
                })
                .count();
        let unstarted = charters()
            .filter(|(host, it)| host.stored.role.membership().is_none() && can_start(host, it))
            .count();
        has_data + unstarted < majority(roster.voters().count())
    }
}
