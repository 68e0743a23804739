//! The promises that depend on time, and what it means to have converged. The world checks the others.

use std::time::Duration;

use super::Simulation;
use crate::{
    model::*,
    plan::{Call, Step},
    world::Broken,
};

/// Longer than any result that a planner still acts on.
const LONG_ENOUGH: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct History {
    pub wipes: usize,
    pub last_fault: Duration,
    pub turn_began: Duration,
    pub asked_to_leave: [bool; 8],
    /// Since when each host has been a serving voter at its registered address that every other voter reaches.
    flawless_since: [Option<Duration>; 8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Converged,
    /// The faults destroyed the data of half the voters or more. Only an operator may repair that.
    QuorumLost,
}

impl Simulation {
    pub(super) fn note_health(&mut self) {
        let world = &self.world;
        for (index, host) in world.hosts.iter().enumerate() {
            let is_reached = (0..world.hosts.len()).all(|other| !world.is_voter(other) || world.reaches(other, index));
            let is_at_home = world.entry(index).is_some_and(|entry| entry.is_registered_at(&[host.address()]));
            let is_placed = host.etcd.as_ref().is_some_and(|launch| launch.placement == host.placement());
            let since = &mut self.history.flawless_since[index];
            *since = (world.serves(index) && is_reached && is_at_home && is_placed).then(|| since.unwrap_or(self.now));
        }
    }

    /// A failure after the turn began may have come after the check, which no promise covers.
    pub(super) fn costs_quorum(&self, change: &Change) -> bool {
        self.history.last_fault < self.history.turn_began && self.world.costs_quorum(change)
    }

    pub(super) fn judge_decision(&self, host: usize, step: &Step) -> Result<(), Broken> {
        let is_flawless =
            |host: usize| self.history.flawless_since[host].is_some_and(|since| self.now - since >= LONG_ENOUGH);
        let holder = |member: MemberId| {
            (0..self.agents.len()).find(|it| self.world.entry(*it).is_some_and(|entry| entry.id == member))
        };
        match step {
            Step::StopVoter(checked) if self.costs_quorum(checked.change()) => {
                Err("no step costs quorum: a restart did")
            }
            Step::StopEtcd if is_flawless(host) => Err("no step costs quorum: a working voter was stopped out of turn"),
            Step::Call { call: Call::Apply(checked), .. } => match checked.change() {
                Change::Replace { member } if holder(*member).is_some_and(is_flawless) => {
                    Err("a working voter was evicted")
                }
                _ => Ok(()),
            },
            Step::Store(Stored { role: Role::Retired { .. }, .. }) if !self.history.asked_to_leave[host] => {
                Err("only an operator retires a node")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        let world = &self.world;
        if self.is_quorum_lost() {
            // Long enough for an agent to do harm about it.
            return (self.now - self.history.last_fault > 3 * LONG_ENOUGH).then_some(Ending::QuorumLost);
        }
        let roster = world.roster(world.founded?)?;
        let available = world.hosts.iter().filter(|host| !matches!(host.stored.role, Role::Retired { .. })).count();
        let serving: Vec<usize> = (0..world.hosts.len()).filter(|host| world.serves(*host)).collect();
        let is_tidy = |host: &usize| {
            let is_restarted = self.agents[*host].iter().flat_map(|agent| &agent.report).all(|it| !it.restart_pending);
            is_restarted && world.entry(*host).unwrap().peer_urls == Url::peers(&[world.hosts[*host].address()])
        };
        // A dead voter stays listed until a node waits for its place. Until then it holds its URL, and delays restarts.
        let is_whole = match roster.members.len() == serving.len() {
            true => serving.len() == self.size.min(available) && serving.iter().all(is_tidy),
            false => serving.len() == available,
        };
        let is_quiet = roster.intent.is_none() && roster.learners().next().is_none() && self.late.is_empty();
        (is_whole && is_quiet && self.agents.iter().flatten().all(|agent| agent.is_settled))
            .then_some(Ending::Converged)
    }

    fn is_quorum_lost(&self) -> bool {
        let world = &self.world;
        // Until a cluster has had a quorum, its charter says who the voters are.
        let charters = || world.hosts.iter().filter_map(|host| Some((host, host.stored.role.charter()?.0)));
        let can_start = |host: &crate::world::Host, charter: &Charter| {
            charter.founder(host.stored.node).is_some()
                && (host.stored.role.membership().is_none() || host.data != Data::Empty)
        };
        let Some(roster) = world.founded.and_then(|id| world.roster(id)) else {
            let is_doomed = |charter: &Charter| {
                charters().filter(|(host, it)| *it == charter && can_start(host, charter)).count()
                    < majority(charter.founders.len())
            };
            // A founder that has lost its data has held a cluster, and no longer knows the charter that it sealed.
            let has_forgotten =
                world.hosts.iter().any(|host| matches!(host.stored.role, Role::Outsider { .. } | Role::Retired { .. }));
            let is_sealed =
                world.hosts.iter().any(|host| matches!(host.stored.role.charter(), Some((_, Stage::Sealed))));
            let are_all_doomed = charters().next().is_some() && charters().all(|(_, it)| is_doomed(it));
            return self.history.wipes > 0 && (are_all_doomed || (has_forgotten && !is_sealed));
        };
        let has_data = (0..world.hosts.len()).filter(|host| world.is_voter(*host)).count();
        let unstarted =
            charters().filter(|(host, it)| host.stored.role.membership().is_none() && can_start(host, it)).count();
        has_data + unstarted < majority(roster.voters().count())
    }
}
