//! Hosts, a network and etcd, as far as a planner can observe or change them. It has no clock and no randomness.

use std::{net::IpAddr, time::Duration};

use crate::{
    etcd::{Beliefs, Cluster},
    model::*,
    plan::{Call, CallError, Reply, Start, Step},
    setups::{self, Nature},
};

/// A promise that was broken.
pub type Broken = &'static str;

pub const UPKEEP: Upkeep = Upkeep {
    defragment: true,
    disarm: true,
};
/// Every member has applied every intent.
pub const REVISION: Revision = Revision(i64::MAX);
pub const SOAK: Duration = Duration::from_secs(6);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub number: u8,
    pub has_address: bool,
    pub stored: Stored,
    pub data: Data,
    pub etcd: Option<Launch>,
    /// How its last etcd ended, as long as the agent that saw it lives.
    pub last_stop: Option<Stop>,
    /// The installed binary with the config's flags and etcd CAs.
    pub wanted: Setup,
    /// A change of this needs a restart, and no trial.
    pub identity: Token,
    pub staged: Data,
    /// The last entry that its data shows to be committed.
    pub committed: u64,
    pub database: Fragmentation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fragmentation {
    Compact,
    Wasteful,
    /// Its etcd answers nothing meanwhile.
    Defragmenting,
}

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
    /// The clusters that operators' recoveries have made, oldest first. Only these may have a quorum beside it.
    pub recovered: Vec<ClusterId>,
    /// For each host whose etcd is within a quorum, the leader that it follows.
    pub leaders: [Option<u8>; 8],
    /// The size of every member's database.
    pub database_bytes: u64,
}

pub fn refusal<T>(asked: Moment) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::silent(Cause::Refused, "")),
    })
}

pub fn rebuff<T>(asked: Moment, cause: Cause) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::from_listener(cause, "")),
    })
}

pub fn answer<T>(asked: Moment, value: Option<T>) -> Option<Probe<T>> {
    value.map_or_else(
        || refusal(asked),
        |value| {
            Some(Probe {
                asked,
                result: Ok(value),
            })
        },
    )
}

pub fn seconds(count: u64) -> Moment {
    Moment(Duration::from_secs(count))
}

impl Host {
    pub fn new(number: u8, node: NodeId) -> Host {
        Host {
            number,
            has_address: true,
            stored: Stored::new(node),
            data: Data::Empty,
            etcd: None,
            last_stop: None,
            wanted: setups::first(),
            identity: Token(0),
            staged: Data::Empty,
            committed: 0,
            database: Fragmentation::Compact,
        }
    }

    pub fn address(&self) -> IpAddr {
        [10, 0, 0, self.number].into()
    }

    pub fn placement(&self) -> Placement {
        Placement {
            advertised: vec![self.address()],
            listen: vec![self.address()],
        }
    }

    /// The member that its etcd is running as, unless that hangs.
    pub fn running_as(&self) -> Option<(ClusterId, MemberId)> {
        match self.data {
            Data::Member { cluster, member } if self.etcd.is_some() && !self.hangs() => {
                Some((cluster, member))
            }
            _ => None,
        }
    }

    pub fn hangs(&self) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|launch| Nature::of_binary(&launch.setup) == Nature::Hangs)
    }

    /// The setup that its etcd runs on, until that has passed its trial.
    pub fn on_trial(&self) -> Option<&Setup> {
        let launch = self.etcd.as_ref()?;
        let is_kept = self.stored.rollout.kept.as_ref() == Some(&launch.setup);
        (launch.trial.is_some() && !is_kept).then_some(&launch.setup)
    }

    /// Its etcd ends by itself, or is killed.
    pub fn exit(&mut self) {
        if let Some(launch) = self.etcd.take() {
            self.last_stop = Some(Stop::Exited(launch));
        }
    }

    pub fn lose_power(&mut self) {
        (self.etcd, self.last_stop) = (None, None);
    }

    /// The same machine with the same config and binary, and an empty disk.
    pub fn wiped(&self, node: NodeId) -> Host {
        Host {
            wanted: self.wanted.clone(),
            ..Host::new(self.number, node)
        }
    }

    /// Certificates come from the config's issuer, and etcd goes by the trust that it was started with.
    fn etcd_accepts(&self, other: &Host) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|launch| other.is_issued_by(&launch.setup.trust))
    }

    pub fn is_issued_by(&self, trusted: &[Token]) -> bool {
        self.wanted
            .trust
            .first()
            .is_none_or(|issuer| trusted.contains(issuer))
    }

    /// Why this host's agent gets no secure connection to an etcd that runs.
    pub fn tls_failure(&self, server: &Host) -> Option<Cause> {
        if !server.is_issued_by(&self.wanted.trust) {
            return Some(Cause::UnknownCa);
        }
        (!server.etcd_accepts(self)).then_some(Cause::CertificateRejected)
    }

    pub fn is_defragmenting(&self) -> bool {
        self.database == Fragmentation::Defragmenting && self.etcd.is_some()
    }

    fn listens(&self) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|launch| launch.placement.listen == [self.address()])
    }

    pub fn observation(
        &self,
        now: Moment,
        etcd_since: Moment,
        policy: Policy,
        peers: Vec<Peer>,
    ) -> Observation {
        let stopped = Process::Stopped {
            retry_at: Moment::default(),
        };
        let local = Local {
            instance: Token(self.stored.node.0),
            placement: self
                .has_address
                .then(|| self.placement())
                .ok_or_else(|| Blocker::new(Code::NoAddress, "", "")),
            agent_version: "",
            config: Token(0),
            cas: Cas {
                etcd: self.wanted.trust.clone(),
                machine: Vec::new(),
            },
            identity: self.identity,
            wanted: Ok(self.wanted.clone()),
            flag_refusal: (Nature::of(&self.wanted) == Nature::UnknownFlag).then(String::new),
            kept_problem: None,
            fault: None,
            data: self.data.clone(),
            contents: Contents::default(),
            process: self
                .etcd
                .clone()
                .map_or(stopped, |launch| Process::Running {
                    launch,
                    since: etcd_since,
                }),
            last_stop: self.last_stop.clone(),
            runs_on_expired_ca: false,
            has_ca_expired: false,
            last_failure: matches!(self.last_stop, Some(Stop::Exited(_))).then(String::new),
            free_bytes: u64::MAX,
            is_terminating: false,
            applied_snapshot: false,
            defragmenting: false,
            snapshotting: false,
            committed: matches!(self.data, Data::Member { .. }).then_some(self.committed),
            staged: self.staged.clone(),
            staging: Staging::Idle,
        };
        let round = if let Role::Fresh { promised, .. } = self.stored.role {
            promised.round
        } else {
            0
        };
        let (discovery, entropy) = (
            Discovery {
                lists_this_node: true,
                ..Discovery::default()
            },
            self.stored.node.0 << 16 | round,
        );
        Observation {
            now,
            policy,
            local,
            discovery,
            peers,
            request: None,
            asks_again: false,
            entropy: Token(entropy),
        }
    }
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
        let mut world = World::new(
            (1..=hosts)
                .map(|number| Host::new(number, NodeId(number.into())))
                .collect(),
        );
        world.clusters.push(Cluster::new(
            id,
            world.hosts[..voters]
                .iter()
                .map(|host| Url::peers(&[host.address()])),
        ));
        for host in &mut world.hosts[..voters] {
            let member = MemberId(host.number.into());
            let membership = Membership {
                cluster: id,
                member,
                has_data: true,
                charter: None,
                proven: true,
                supersedes: Vec::new(),
            };
            host.data = membership.data();
            host.stored.role = Role::Member(membership);
            host.stored.rollout.kept = Some(host.wanted.clone());
            host.etcd = Some(Launch {
                placement: host.placement(),
                relayed: false,
                identity: host.identity,
                setup: host.wanted.clone(),
                trial: None,
            });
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
            self.hosts[host]
                .running_as()
                .filter(|it| it.0 == id)
                .map(|it| (host, it.1))
        })
    }

    pub fn is_superseded(&self, id: ClusterId) -> bool {
        self.recovered
            .iter()
            .any(|it| self.roster(*it).unwrap().supersedes.contains(&id))
    }

    /// The entry of the member whose data a host holds.
    pub fn entry(&self, host: usize) -> Option<&Member> {
        let Data::Member { cluster, member } = self.hosts[host].data else {
            return None;
        };
        self.roster(cluster)?.member(member)
    }

    pub fn is_voter(&self, host: usize) -> bool {
        self.entry(host).is_some_and(|entry| !entry.learner)
    }

    pub fn serves(&self, host: usize) -> bool {
        self.leaders[host].is_some() && self.is_voter(host)
    }

    pub fn reaches(&self, from: usize, to: usize) -> bool {
        from == to
            || (self.hosts[from].has_address
                && self.hosts[to].has_address
                && self.blocked[from] & 1 << to == 0)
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

    /// What `from` hears on the two etcd ports of `to`.
    pub fn probe_etcd(&self, from: usize, to: usize, asked: Moment, peer: &mut Peer) {
        let is_heard = from == to || (self.reaches(from, to) && self.hosts[to].listens());
        let running = self.hosts[to].running_as().filter(|_| is_heard);
        if running.is_some()
            && let Some(cause) = self.hosts[from].tls_failure(&self.hosts[to])
        {
            (peer.etcd, peer.raft) = (rebuff(asked, cause), rebuff(asked, cause));
            return;
        }
        let view = running
            .zip(self.leaders[to])
            .map(|((cluster, member), leader)| EtcdView {
                cluster,
                member,
                leader: self.hosts[usize::from(leader)]
                    .running_as()
                    .map(|(_, leader)| leader),
                raft_index: self.hosts[to].committed,
                revision: REVISION,
                cluster_release: None,
                storage_release: None,
                is_downgrading: false,
                database: Database {
                    size: self.database_bytes,
                    in_use: if self.hosts[to].database == Fragmentation::Compact {
                        self.database_bytes
                    } else {
                        0
                    },
                },
                roster: self
                    .roster(cluster)
                    .filter(|_| self.is_voter(to))
                    .cloned()
                    .ok_or(Failure::from_listener(Cause::Learner, "")),
            });
        let raft = || {
            running.map(|(cluster, _)| RaftView {
                cluster,
                members: self.roster(cluster).unwrap().members.clone(),
            })
        };
        if view
            .as_ref()
            .is_some_and(|view| self.denies_agents(view.cluster))
        {
            (peer.etcd, peer.raft) = (rebuff(asked, Cause::Denied), answer(asked, raft()));
            return;
        }
        peer.raft = if view.is_some() {
            None
        } else {
            answer(asked, raft())
        };
        peer.etcd = answer(asked, view);
    }

    /// Carries out any step but a call.
    pub fn act(&mut self, host: usize, step: &Step) -> Result<(), Broken> {
        match step {
            Step::Store(stored) => {
                if let Data::Member { cluster, .. } = self.hosts[host].staged
                    && stored.role.cluster() == Some(cluster)
                    && !self.recovered.contains(&cluster)
                {
                    self.recovered.push(cluster);
                }
                self.hosts[host].stored = stored.clone();
                return Ok(());
            }
            Step::StartEtcd { launch, start } => self.start(host, launch, start)?,
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => {
                self.hosts[host].etcd = None;
                self.hosts[host].last_stop = Some(Stop::Planned(step.permit()));
            }
            Step::Reboot => self.hosts[host].lose_power(),
            Step::Defragment(_) => self.hosts[host].database = Fragmentation::Defragmenting,
            Step::Stage { .. } => self.hosts[host].staged = Data::Partial,
            Step::DropStaged if matches!(self.hosts[host].staged, Data::Member { cluster, .. } if self.recovered.contains(&cluster)) =>
            {
                return Err(
                    "a recovery leaves the old state or the new: its data was dropped once it was decided",
                );
            }
            Step::DropStaged => self.hosts[host].staged = Data::Empty,
            Step::InstallStaged if self.hosts[host].data != Data::Empty => {
                return Err("no lost write: data was overwritten");
            }
            Step::InstallStaged => {
                self.hosts[host].data =
                    std::mem::replace(&mut self.hosts[host].staged, Data::Partial)
            }
            Step::DiscardData(Discard::Superseded) => {
                if matches!(self.hosts[host].data, Data::Member { cluster, .. } if !self.is_superseded(cluster))
                {
                    return Err("no lost write: data that nothing supersedes was set aside");
                }
                self.hosts[host].data = Data::Empty;
            }
            Step::DiscardData(reason) => {
                let is_founded = matches!(self.hosts[host].data, Data::Member { cluster, .. } if self.founded == Some(cluster) || self.recovered.contains(&cluster));
                if is_founded && (self.is_voter(host) || *reason == Discard::Unused) {
                    return Err("no lost write: a voter's data was discarded");
                }
                self.hosts[host].data = Data::Empty;
            }
            Step::Call { .. } => unreachable!("a call takes time"),
        }
        self.elect()
    }

    fn start(&mut self, host: usize, launch: &Launch, start: &Start) -> Result<(), Broken> {
        let nature = Nature::of(&launch.setup);
        if nature.exits_at_once() {
            self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
            return Ok(());
        }
        let stored = &self.hosts[host].stored;
        let identity = match start {
            _ if nature == Nature::Hangs => None,
            Start::Resume => None,
            Start::Found(charter) => {
                let id = ClusterId(charter.token.0);
                if self.roster(id).is_none() {
                    self.clusters.push(Cluster::new(
                        id,
                        charter.founders.iter().map(|it| it.peer_urls.clone()),
                    ));
                    self.clusters.sort_by_key(|cluster| cluster.roster.cluster);
                }
                Some((
                    id,
                    MemberId(
                        1 + charter
                            .founders
                            .iter()
                            .position(|it| it.node == stored.node)
                            .unwrap() as u64,
                    ),
                ))
            }
            Start::Join { member, .. } => {
                let id = stored.role.cluster().unwrap();
                let can_ask = self
                    .quorum_of(id)
                    .any(|(other, _)| self.serves(other) && self.reaches(host, other));
                if !can_ask || self.roster(id).unwrap().member(*member).is_none() {
                    self.hosts[host].data = Data::Partial;
                    self.hosts[host].last_stop = Some(Stop::Exited(launch.clone()));
                    return Ok(());
                }
                Some((id, *member))
            }
        };
        if let Some((cluster, member)) = identity {
            let Err(place) = self.have_run.binary_search(&(cluster, member)) else {
                return Err("no lost write: a member started again without its votes");
            };
            self.have_run.insert(place, (cluster, member));
            (self.hosts[host].data, self.hosts[host].committed) =
                (Data::Member { cluster, member }, 0);
        }
        self.hosts[host].etcd = Some(launch.clone());
        self.hosts[host].last_stop = None;
        if self.hosts[host].database == Fragmentation::Defragmenting {
            self.hosts[host].database = Fragmentation::Wasteful;
        }
        Ok(())
    }

    pub fn refuses_writes(&self, host: usize) -> bool {
        self.hosts[host]
            .etcd
            .as_ref()
            .is_some_and(|launch| setups::stifles_writes(&launch.setup))
    }

    /// The host at which an agent's call arrives.
    pub fn callee(&self, from: usize, via: IpAddr) -> Option<usize> {
        let at_address = |to: &usize| self.hosts[*to].address() == via && self.reaches(from, *to);
        let callee = if via.is_loopback() {
            from
        } else {
            (0..self.hosts.len()).find(at_address)?
        };
        let is_rejected = self.hosts[callee].etcd.is_some()
            && self.hosts[from].tls_failure(&self.hosts[callee]).is_some();
        (!is_rejected).then_some(callee)
    }

    /// With `is_blind`, etcd has noticed no failure, so only the agents' own checks guard quorum.
    pub fn call(
        &mut self,
        callee: Option<usize>,
        call: &Call,
        is_blind: bool,
    ) -> Result<Reply, CallError> {
        if !callee.is_some_and(|callee| self.serves(callee)) {
            return Err(CallError::InDoubt(String::new()));
        }
        let (id, _) = self.hosts[callee.unwrap()].running_as().unwrap();
        if self.denies_agents(id) {
            return Err(CallError::Denied(String::new()));
        }
        let is_write = matches!(
            call,
            Call::TryWrite | Call::TakeIntent(_) | Call::DropIntent { .. }
        );
        if is_write && self.refuses_writes(callee.unwrap()) {
            return Err(CallError::Invalid("the request is too large".to_owned()));
        }
        let connected: Vec<(usize, MemberId)> = self.quorum_of(id).collect();
        if let Call::HandOver(successor) = call
            && let Some((host, _)) = connected.iter().find(|(_, member)| member == successor)
        {
            connected
                .iter()
                .for_each(|(follower, _)| self.leaders[*follower] = Some(*host as u8));
        }
        let beliefs = Beliefs {
            is_connected: &|member| is_blind || connected.iter().any(|(_, it)| *it == member),
            is_caught_up: &|member| self.have_run.contains(&(id, member)),
        };
        self.clusters
            .iter_mut()
            .find(|it| it.roster.cluster == id)
            .unwrap()
            .call(call, &beliefs)
    }

    /// Whether fewer voters are within the quorum than it needs, once `change` is made.
    pub fn costs_quorum(&self, change: &Change) -> bool {
        let mut rosters = self
            .founded
            .iter()
            .chain(&self.recovered)
            .filter_map(|id| self.roster(*id));
        let Some(roster) = rosters.find(|roster| roster.member(change.member()).is_some()) else {
            return false;
        };
        let Some(subject) = roster.member(change.member()) else {
            return false;
        };
        let follows = |id: MemberId| {
            (0..self.hosts.len())
                .any(|it| self.leaders[it].is_some() && self.entry(it).unwrap().id == id)
        };
        let others = || roster.voters().filter(|voter| voter.id != subject.id);
        let (live, rest) = (
            others().filter(|voter| follows(voter.id)).count(),
            others().count(),
        );
        match change {
            Change::Promote { .. } => live + usize::from(follows(subject.id)) < majority(rest + 1),
            Change::Replace { .. } | Change::Leave { .. } => live < majority(rest),
            // With fewer than three voters, any restart pauses the cluster.
            Change::Restart { .. } | Change::Defragment { .. } => {
                !subject.learner && follows(subject.id) && rest >= 2 && live < majority(rest + 1)
            }
            Change::Move { .. } => false,
        }
    }
}
