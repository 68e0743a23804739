//! Which members can talk to each other, and which of them form a quorum.

use super::{Ailment, Broken, World};
use crate::model::*;

impl World {
    /// Lets etcd react to whatever has changed: a leader stays while it can, and the next is the
    /// first who can.
    pub fn elect(&mut self) -> Result<(), Broken> {
        let earlier = std::mem::take(&mut self.leaders);
        let incumbents = earlier.into_iter().flatten().map(usize::from);
        for candidate in incumbents.chain(0..self.hosts.len()) {
            self.campaign(candidate)?;
        }
        for host in 0..self.hosts.len() {
            if self.hosts[host].ailment == Some(Ailment::RolledBack) && self.hears_a_quorum(host) {
                self.hosts[host].exit();
            }
        }
        Ok(())
    }

    fn hears_a_quorum(&self, host: usize) -> bool {
        let Some((cluster, _)) = self.hosts[host].running_as() else {
            return false;
        };
        self.quorum_of(cluster)
            .any(|(other, _)| self.reaches(other, host))
    }

    /// Makes a voter the leader, if its cluster has none and it is linked to a majority.
    fn campaign(&mut self, candidate: usize) -> Result<(), Broken> {
        let Some((id, _)) = self.hosts[candidate].running_as() else {
            return Ok(());
        };
        if !self.is_voter(candidate) || self.has_quorum(id) {
            return Ok(());
        }
        let linked: Vec<usize> = (0..self.hosts.len())
            .filter(|other| self.are_linked(candidate, *other))
            .collect();
        let votes = linked.iter().filter(|host| self.is_voter(**host)).count();
        let voters = self.roster(id).unwrap().voters().count();
        if votes < majority(voters) {
            return Ok(());
        }
        if !self.recovered.contains(&id) {
            let founded = *self.founded.get_or_insert(id);
            if founded != id {
                return Err("one cluster: a second one has a quorum");
            }
        }
        for host in linked {
            self.leaders[host] = Some(candidate as u8);
            self.hosts[host].outdated.clear();
            let (_, member) = self.hosts[host].running_as().unwrap();
            self.cluster_mut(id).publish(member);
        }
        Ok(())
    }

    /// One side's dialling is enough for raft, which is why a member that has moved still works.
    fn are_linked(&self, a: usize, b: usize) -> bool {
        let cluster = self.raft_cluster(a);
        if cluster.is_none() || cluster != self.raft_cluster(b) {
            return false;
        }
        if a == b {
            return true;
        }
        (self.dials(a, b) || self.dials(b, a))
            && !self.has_lost_track(a, b)
            && !self.has_lost_track(b, a)
            && self.hosts[a].etcd_accepts(&self.hosts[b])
            && self.hosts[b].etcd_accepts(&self.hosts[a])
    }

    /// A member that has missed another's move dials its old address, while the other holds on to
    /// a dead connection. Only the relay gets past that.
    fn has_lost_track(&self, host: usize, of: usize) -> bool {
        let own = &self.hosts[host];
        let is_relayed = own.etcd.as_ref().is_some_and(|launch| launch.relayed);
        let is_outdated = |entry: &Member| {
            self.entry(of).is_some_and(|current| current.id == entry.id)
                && !entry.is_registered_at(&[self.hosts[of].address()])
        };
        !is_relayed && own.outdated.iter().any(is_outdated)
    }

    /// The cluster in whose raft a host takes part at present.
    fn raft_cluster(&self, host: usize) -> Option<ClusterId> {
        let own = &self.hosts[host];
        let is_ailing = matches!(own.ailment, Some(Ailment::RolledBack | Ailment::Deaf));
        if self.entry(host).is_none() || own.is_defragmenting() || is_ailing {
            return None;
        }
        let (cluster, _) = own.running_as()?;
        Some(cluster)
    }

    /// Whether the etcd on `from` can open a connection to the one on `to`.
    fn dials(&self, from: usize, to: usize) -> bool {
        let is_relayed = self.hosts[from]
            .etcd
            .as_ref()
            .is_some_and(|launch| launch.relayed);
        let Some(entry) = self.entry(to) else {
            return false;
        };
        let is_found = is_relayed || entry.is_registered_at(&[self.hosts[to].address()]);
        is_found && self.reaches(from, to) && self.hosts[to].listens()
    }
}
