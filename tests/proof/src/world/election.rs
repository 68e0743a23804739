//! Which members can talk to each other, and which of them form a quorum.

use super::{Broken, World};
use crate::model::*;

impl World {
    /// Lets etcd react to whatever has changed: a leader stays while it can, and the next is the first who can.
    pub fn elect(&mut self) -> Result<(), Broken> {
        let (hosts, earlier) = (0..self.hosts.len(), std::mem::take(&mut self.leaders));
        for leader in earlier
            .into_iter()
            .flatten()
            .map(usize::from)
            .chain(hosts.clone())
        {
            let Some((id, _)) = self.hosts[leader]
                .running_as()
                .filter(|_| self.is_voter(leader))
            else {
                continue;
            };
            if self.quorum_of(id).next().is_some() {
                continue;
            }
            let linked: Vec<usize> = hosts
                .clone()
                .filter(|other| self.are_linked(leader, *other))
                .collect();
            let index = self
                .clusters
                .iter()
                .position(|cluster| cluster.roster.cluster == id)
                .unwrap();
            if linked.iter().filter(|it| self.is_voter(**it)).count()
                < majority(self.clusters[index].roster.voters().count())
            {
                continue;
            }
            if !self.recovered.contains(&id) && *self.founded.get_or_insert(id) != id {
                return Err("one cluster: a second one has a quorum");
            }
            for host in linked {
                self.leaders[host] = Some(leader as u8);
                self.clusters[index].publish(self.hosts[host].running_as().unwrap().1);
            }
        }
        Ok(())
    }

    /// One side's dialling is enough for raft, which is why a member that has moved still works.
    fn are_linked(&self, a: usize, b: usize) -> bool {
        let dials = |from: usize, to: usize| {
            let is_relayed = self.hosts[from]
                .etcd
                .as_ref()
                .is_some_and(|launch| launch.relayed);
            let is_found = self
                .entry(to)
                .is_some_and(|it| is_relayed || it.is_registered_at(&[self.hosts[to].address()]));
            self.reaches(from, to) && self.hosts[to].listens() && is_found
        };
        let cluster = |host: usize| {
            self.entry(host)
                .and(self.hosts[host].running_as())
                .filter(|_| !self.hosts[host].is_defragmenting())
                .map(|it| it.0)
        };
        let accepts =
            |server: usize, client: usize| self.hosts[server].etcd_accepts(&self.hosts[client]);
        let is_connected = || (dials(a, b) || dials(b, a)) && accepts(a, b) && accepts(b, a);
        cluster(a).is_some() && cluster(a) == cluster(b) && (a == b || is_connected())
    }
}
