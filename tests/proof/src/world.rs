//! Hosts, a network and etcd, as far as a planner can observe or change them. It has no clock and
//! no randomness.

mod calls;
mod election;
mod host;
mod probes;
mod slots;
mod steps;

use std::time::Duration;

pub use self::{
    host::{Ailment, Bloat, Fragmentation, Host},
    probes::{answer, rebuff, refusal},
    slots::{Disk, Flaw, Slot},
};
use crate::{etcd::Cluster, model::*};

/// A promise that was broken.
pub type Broken = &'static str;

pub const UPKEEP: Upkeep = Upkeep {
    defragment: true,
    disarm: true,
};
/// The revision that every member reports. It is so high that each has applied every intent.
pub const REVISION: Revision = Revision(i64::MAX);
pub const SOAK: Duration = Duration::from_secs(6);
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub hosts: Vec<Host>,
    pub clusters: Vec<Cluster>,
    /// Bit `b` of entry `a` is set while `a` cannot open connections to `b`.
    pub blocked: [u8; 8],
    /// Every member that has ever had data, and so may have voted.
    pub have_run: Vec<(ClusterId, MemberId)>,
    /// The cluster that has had a quorum, and so may have acknowledged writes.
    pub founded: Option<ClusterId>,
    /// The clusters that operators' recoveries have made, oldest first. Only these may have a
    /// quorum beside the founded one.
    pub recovered: Vec<ClusterId>,
    /// For each host whose etcd is within a quorum, the leader that it follows.
    pub leaders: [Option<u8>; 8],
    /// The size of every member's database.
    pub database_bytes: u64,
}

pub fn seconds(count: u64) -> Moment {
    Moment(Duration::from_secs(count))
}

impl World {
    pub fn new(hosts: Vec<Host>) -> World {
        World {
            hosts,
            clusters: Vec::new(),
            blocked: [0; 8],
            have_run: Vec::new(),
            founded: None,
            recovered: Vec::new(),
            leaders: [None; 8],
            database_bytes: 1 << 30,
        }
    }

    /// A cluster that has served on the first setup. The hosts after its voters know of it.
    pub fn formed(hosts: u8, voters: usize) -> World {
        let id = ClusterId(1);
        let new_host = |number: u8| Host::new(number, NodeId(number.into()));
        let mut world = World::new((1..=hosts).map(new_host).collect());
        let founders = world.hosts[..voters]
            .iter()
            .map(|host| Url::peers(&[host.address()]));
        let cluster = Cluster::new(id, founders);
        world.clusters.push(cluster);
        for host in &mut world.hosts[..voters] {
            let member = MemberId(host.number.into());
            host.become_proven_voter(id, member);
            world.have_run.push((id, member));
        }
        for host in &mut world.hosts[voters..] {
            host.stored.role = Role::Outsider { cluster: Some(id) };
        }
        world.elect().unwrap();
        for host in &mut world.hosts {
            host.stored
                .members
                .clone_from(&world.clusters[0].roster.members);
            host.stored.revision_ceiling = Some(REVISION.ceiling());
        }
        world
    }

    pub fn cluster_mut(&mut self, id: ClusterId) -> &mut Cluster {
        self.clusters
            .iter_mut()
            .find(|cluster| cluster.roster.cluster == id)
            .unwrap()
    }

    pub fn denies_agents(&self, id: ClusterId) -> bool {
        self.clusters
            .iter()
            .any(|cluster| cluster.roster.cluster == id && cluster.denies_agents)
    }

    pub fn has_quorum(&self, id: ClusterId) -> bool {
        self.quorum_of(id).next().is_some()
    }

    pub fn roster(&self, id: ClusterId) -> Option<&Roster> {
        self.clusters
            .iter()
            .map(|cluster| &cluster.roster)
            .find(|roster| roster.cluster == id)
    }

    /// The hosts that are within a cluster's quorum, each with its member.
    pub fn quorum_of(&self, id: ClusterId) -> impl Iterator<Item = (usize, MemberId)> {
        let within = (0..self.hosts.len()).filter(|host| self.leaders[*host].is_some());
        within.filter_map(move |host| {
            let (cluster, member) = self.hosts[host].running_as()?;
            (cluster == id).then_some((host, member))
        })
    }

    /// The founded cluster, and then those that recoveries have made.
    pub fn established(&self) -> impl Iterator<Item = ClusterId> {
        self.founded.iter().chain(&self.recovered).copied()
    }

    pub fn is_superseded(&self, id: ClusterId) -> bool {
        self.recovered
            .iter()
            .any(|successor| self.roster(*successor).unwrap().supersedes.contains(&id))
    }

    /// The entry of the member whose data a host holds.
    pub fn entry(&self, host: usize) -> Option<&Member> {
        let Data::Member { cluster, member } = self.hosts[host].data else {
            return None;
        };
        self.roster(cluster)?.member(member)
    }

    /// The host's etcd hears of no later move, until it next follows a leader.
    pub fn freeze_member_list(&mut self, host: usize) {
        if let Data::Member { cluster, member } = self.hosts[host].data {
            let mut others = self.roster(cluster).unwrap().members.clone();
            others.retain(|other| other.id != member);
            self.hosts[host].outdated = others;
        }
    }

    /// A snapshot stays open on this host, until its file is full and the alarm is raised.
    pub fn bloat(&mut self, host: usize, bloat: Bloat) {
        let Some((id, _)) = self.hosts[host].running_as() else {
            return;
        };
        self.hosts[host].bloat = Some(bloat);
        for cluster in &mut self.clusters {
            cluster.roster.no_space |= cluster.roster.cluster == id;
        }
    }

    /// Registers a host's member by a DNS name, as other tools do.
    pub fn register_by_name(&mut self, host: usize) {
        let Data::Member { cluster, member } = self.hosts[host].data else {
            return;
        };
        let url = Url(format!("https://Host-{host}.example.org.:2380"));
        for entry in &mut self.cluster_mut(cluster).roster.members {
            if entry.id == member {
                entry.peer_urls = vec![url.clone()];
            }
        }
    }

    /// What DNS says of the names that the agent has stored. So each takes a moment to resolve.
    pub fn resolve_names(&self, host: usize, seen: &mut Observation) {
        let members = self.hosts[host].stored.members.iter();
        for name in members.flat_map(Member::host_names) {
            let is_named = |other: &usize| name == format!("host-{other}.example.org");
            let named = (0..self.hosts.len()).filter(is_named);
            let addresses = named.map(|other| self.hosts[other].address()).collect();
            seen.discovery.resolved.insert(name, addresses);
        }
    }

    pub fn is_voter(&self, host: usize) -> bool {
        self.entry(host).is_some_and(|entry| !entry.learner)
    }

    pub fn serves(&self, host: usize) -> bool {
        self.leaders[host].is_some() && self.is_voter(host)
    }

    pub fn reaches(&self, from: usize, to: usize) -> bool {
        if from == to {
            return true;
        }
        let is_blocked = self.blocked[from] & (1 << to) != 0;
        self.hosts[from].has_address && self.hosts[to].has_address && !is_blocked
    }
}
