//! Clients that write to every cluster that has a quorum, and the promise that no acknowledged
//! write is lost.
//!
//! A member's log is the number of the last write that it holds. Each cluster is judged by itself,
//! since only an operator makes a successor, and accepts its losses.

use std::collections::BTreeMap;

use super::{Event, Simulation};
use crate::{model::*, world::Broken};

#[derive(Default)]
pub(super) struct Clients {
    acknowledged: BTreeMap<ClusterId, u64>,
    /// An entry counts only while some host has that member's data.
    logs: BTreeMap<(ClusterId, MemberId), u64>,
}

impl Clients {
    fn log(&self, data: &Data, id: ClusterId) -> u64 {
        match *data {
            Data::Member { cluster, member } if cluster == id => {
                self.logs.get(&(id, member)).copied().unwrap_or(0)
            }
            _ => 0,
        }
    }

    fn acknowledged(&self, id: ClusterId) -> u64 {
        self.acknowledged.get(&id).copied().unwrap_or(0)
    }
}

impl Simulation {
    /// One write through each cluster's voter. It reaches a bare majority for certain, and the rest
    /// by chance.
    pub(super) fn write(&mut self) -> Result<(), Broken> {
        for index in 0..self.world.clusters.len() {
            let id = self.world.clusters[index].roster.cluster;
            let mut members: Vec<(usize, MemberId)> = self.world.quorum_of(id).collect();
            if members.is_empty() {
                continue;
            }
            let next = self.latest_write(id)? + 1;
            let is_full = |(host, _): &(usize, MemberId)| {
                let launch = self.world.hosts[*host].etcd.as_ref();
                launch.is_some_and(|launch| launch.setup.quota() <= self.world.database_bytes)
            };
            self.world.clusters[index].roster.no_space |= members.iter().any(is_full);

            self.random.shuffle(&mut members);
            let roster = &self.world.clusters[index].roster;
            if roster.no_space || self.world.refuses_writes(members[0].0) {
                continue;
            }
            let mut missing = majority(roster.voters().count());
            for (host, member) in members {
                if missing > 0 || self.random.bool() {
                    self.clients.logs.insert((id, member), next);
                    missing = missing.saturating_sub(self.world.is_voter(host).into());
                }
            }
            self.clients.acknowledged.insert(id, next);
            self.events.insert(Event::WriteAcknowledged);
        }
        Ok(())
    }

    /// A membership change is a log entry, so those who commit it have every write before it.
    pub(super) fn catch_up(&mut self, callee: Option<usize>) -> Result<(), Broken> {
        let Some((id, _)) = callee.and_then(|callee| self.world.hosts[callee].running_as()) else {
            return Ok(());
        };
        if self.world.has_quorum(id) {
            let latest = self.latest_write(id)?;
            self.clients.logs.extend(
                self.world
                    .quorum_of(id)
                    .map(|(_, member)| ((id, member), latest)),
            );
        }
        Ok(())
    }

    /// A quorum goes on from the longest log among its voters.
    fn latest_write(&self, id: ClusterId) -> Result<u64, Broken> {
        let voters = self
            .world
            .quorum_of(id)
            .filter(|(host, _)| self.world.is_voter(*host));
        let latest = voters
            .map(|(host, _)| self.clients.log(&self.world.hosts[host].data, id))
            .max()
            .unwrap_or(0);
        if latest < self.clients.acknowledged(id) {
            return Err("no lost write: a quorum lacks one that was acknowledged");
        }
        Ok(latest)
    }

    /// No data goes unasked that has the last copy of a write, unless a fault has destroyed the
    /// others.
    pub(super) fn judge_discard(&self, host: usize, reason: Discard) -> Result<(), Broken> {
        let Data::Member { cluster, .. } = self.world.hosts[host].data else {
            return Ok(());
        };
        if reason == Discard::Left || self.world.is_superseded(cluster) || self.history.wipes > 0 {
            return Ok(());
        }
        let others = self
            .world
            .hosts
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != host);
        let elsewhere = others
            .map(|(_, other)| self.clients.log(&other.data, cluster))
            .max()
            .unwrap_or(0);
        if elsewhere < self.clients.acknowledged(cluster) {
            return Err("no lost write: the last copy of one was set aside");
        }
        Ok(())
    }
}
