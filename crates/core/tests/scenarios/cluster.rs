//! The nodes of a scenario in their made-up world: what each agent observes, and how time passes.

use std::{fmt, net::Ipv4Addr, time::Duration};

use proof::{
    neighbour::Neighbour,
    setups,
    world::{self, Ailment, Broken, Flaw, Host, UPKEEP, World},
};
use quorumd_core::model::{
    Blocker, Cause, ClusterId, Data, Failure, Moment, NodeId, Observation, Origin, Peer, Phase,
    Policy, Probe, Rebuff, Release, Report, Roster, Setup, Token, Version, WallTime,
};

use crate::{
    agent::{Agent, Status, TICK},
    circumstances::{self, Circumstances, ConfigState, Replication},
    error::ScenarioError,
    script,
};

/// How long `soon` may take. It is well below `replaceAfter`, so that nothing is mended by
/// accident.
pub const SOON: Duration = Duration::from_secs(120);
pub const FIRST_CA: Token = Token(1);

const FIRST_VERSION: Version = Version {
    release: Release::v3(5),
    patch: 30,
};
/// The timers are the config's defaults.
const FIRST_POLICY: Policy = Policy {
    size: Some(3),
    auto_bootstrap: true,
    replace_after: Some(Duration::from_secs(5 * 60)),
    has_subnets: true,
    upkeep: UPKEEP,
    soak: Duration::from_secs(10),
    boot_timeout: Duration::from_secs(5 * 60),
};
/// How many entries a member has once it has caught up.
const LOG_LENGTH: u64 = 1000;
/// How long an etcd that keeps crashing serves after each start.
const BRIEF_LIFE: Duration = Duration::from_secs(2);
/// The world's limit.
const MAX_NODES: usize = 8;

pub struct Cluster {
    pub world: World,
    /// In the order of the world's hosts.
    pub nodes: Vec<Node>,
    pub policy: Policy,
    pub neighbour: Neighbour,
    pub has_snapshot: bool,
    pub is_downgrading: bool,
    ticks: u128,
    last_id: u64,
}

pub struct Node {
    pub name: String,
    pub agent: Option<Agent>,
    pub circumstances: Circumstances,
}

impl Node {
    pub fn status(&self) -> Option<&Status> {
        self.agent.as_ref()?.status.as_ref()
    }
}

impl Cluster {
    pub fn new() -> Cluster {
        Cluster {
            world: World::new(Vec::new()),
            nodes: Vec::new(),
            policy: FIRST_POLICY,
            neighbour: Neighbour {
                name: None,
                voters: 1,
            },
            has_snapshot: false,
            is_downgrading: false,
            ticks: 0,
            last_id: 0,
        }
    }

    /// Stands in for a random ID.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Powers on a new node with an empty disk.
    pub fn add(&mut self, name: &str) -> Result<(), ScenarioError> {
        let Some(number) = script::node_number(name) else {
            return Err(ScenarioError::bad_value(name, "a name such as n1"));
        };
        if self.host_of(name).is_ok() {
            return Err(ScenarioError::DuplicateNode(name.to_owned()));
        }
        if self.nodes.len() == MAX_NODES {
            return Err(ScenarioError::TooManyNodes);
        }

        let mut host = Host::new(number, NodeId(self.next_id()));
        host.wanted = setups::with_version(&setups::first(), FIRST_VERSION);
        host.wanted.trust = vec![FIRST_CA];
        self.world.hosts.push(host);
        self.nodes.push(Node {
            name: name.to_owned(),
            agent: Some(Agent::default()),
            circumstances: Circumstances::default(),
        });
        Ok(())
    }

    /// A node's index, among both the nodes and the world's hosts.
    pub fn host_of(&self, name: &str) -> Result<usize, ScenarioError> {
        self.nodes
            .iter()
            .position(|node| node.name == name)
            .ok_or_else(|| ScenarioError::UnknownNode(name.to_owned()))
    }

    /// That of the newest etcd cluster that has a quorum or, if none has, of the newest.
    pub fn roster(&self) -> Option<&Roster> {
        let rosters = || self.world.clusters.iter().map(|cluster| &cluster.roster);
        rosters()
            .rfind(|roster| self.world.has_quorum(roster.cluster))
            .or_else(|| rosters().next_back())
    }

    /// Whether there are voters, and none of their agents has a blocker for itself or the cluster.
    pub fn is_healthy(&self) -> bool {
        let voters: Vec<usize> = (0..self.nodes.len())
            .filter(|host| self.world.is_voter(*host))
            .collect();
        let is_clear =
            |status: &Status| status.blocker.is_none() && status.cluster_blocker.is_none();
        !voters.is_empty()
            && voters
                .iter()
                .all(|host| self.nodes[*host].status().is_some_and(is_clear))
    }
}

/// The passing of time.
impl Cluster {
    pub fn wait(&mut self, duration: Duration) -> Result<(), ScenarioError> {
        for _ in 0..ticks_in(duration) {
            self.tick()?;
        }
        Ok(())
    }

    /// Lets etcd react to whatever has changed, and then each agent in turn.
    pub fn tick(&mut self) -> Result<(), ScenarioError> {
        self.ticks += 1;
        self.apply_cuts();
        self.crash_etcds();
        self.run_watchdogs();
        self.world.elect().map_err(ScenarioError::BrokenPromise)?;
        self.replicate();

        for host in 0..self.nodes.len() {
            self.run_agent(host).map_err(ScenarioError::BrokenPromise)?;
            self.name_members();
        }
        Ok(())
    }

    fn apply_cuts(&mut self) {
        let mut cut_off = 0_u8;
        for (host, node) in self.nodes.iter().enumerate() {
            if node.circumstances.is_cut_off {
                cut_off |= 1 << host;
            }
        }
        for (blocked, node) in self.world.blocked.iter_mut().zip(&self.nodes) {
            *blocked = if node.circumstances.is_cut_off {
                u8::MAX
            } else {
                cut_off | node.circumstances.hidden
            };
        }
    }

    fn crash_etcds(&mut self) {
        for (host, node) in self.world.hosts.iter_mut().zip(&self.nodes) {
            let has_lived = |agent: &Agent| agent.now.since(agent.etcd_since) >= BRIEF_LIFE;
            if host.ailment == Some(Ailment::Crashing) && node.agent.as_ref().is_some_and(has_lived)
            {
                host.exit();
            }
        }
    }

    fn now(&self) -> Duration {
        TICK * self.ticks as u32
    }

    fn run_watchdogs(&mut self) {
        let now = self.now();
        for host in 0..self.nodes.len() {
            let disk = self.world.hosts[host].disk.as_mut();
            if disk.is_some_and(|disk| disk.is_reset_due(now)) {
                self.world.hosts[host].lose_power();
                self.start_agent(host);
            }
        }
    }

    pub fn start_agent(&mut self, host: usize) {
        let own = &mut self.world.hosts[host];
        // Only the agent that saw an etcd stop knows how it did.
        own.last_stop = None;
        self.nodes[host].agent = (own.flaw() != Some(Flaw::DoesNotBoot)).then(Agent::default);
    }

    fn replicate(&mut self) {
        let is_full_minute = self.ticks.is_multiple_of(ticks_in(Duration::from_secs(60)));
        for (host, node) in self.nodes.iter().enumerate() {
            if self.world.leaders[host].is_none() {
                continue;
            }
            let committed = &mut self.world.hosts[host].committed;
            match node.circumstances.replication {
                Replication::Instant => *committed = LOG_LENGTH,
                Replication::Slow if is_full_minute => *committed += 1,
                Replication::Slow | Replication::Stalled => {}
            }
        }
    }

    /// The world gives every member the same name. Messages read better with the nodes' names.
    fn name_members(&mut self) {
        for (host, node) in self.nodes.iter().enumerate() {
            let Some((cluster, id)) = self.world.hosts[host].running_as() else {
                continue;
            };
            for member in &mut self.world.cluster_mut(cluster).roster.members {
                if member.id == id && member.has_started() {
                    member.name.clone_from(&node.name);
                }
            }
        }
    }

    fn run_agent(&mut self, host: usize) -> Result<(), Broken> {
        let Some(mut agent) = self.nodes[host].agent.take() else {
            return Ok(());
        };
        agent.advance(&mut self.world, host);

        let circumstances = &self.nodes[host].circumstances;
        let result = if circumstances.config == ConfigState::Present {
            let seen = self.observe(host, &agent);
            agent.work(&mut self.world, host, seen)
        } else {
            let trouble = circumstances.config_trouble();
            agent.await_config(&self.world.hosts[host], trouble.as_ref());
            Ok(())
        };

        // The answer outlasts the reboot, as it does for the operator.
        if agent.has_rebooted && self.world.hosts[host].disk.is_some() {
            self.start_agent(host);
            if let Some(next) = &mut self.nodes[host].agent {
                next.answer = agent.answer;
            }
        } else {
            self.nodes[host].agent = Some(agent);
        }
        result
    }
}

pub fn ticks_in(duration: Duration) -> u128 {
    duration.as_millis() / TICK.as_millis()
}

/// What an agent observes. Discovery lists every node, and every probe is answered at once.
impl Cluster {
    fn observe(&self, host: usize, agent: &Agent) -> Observation {
        let peers = (0..self.nodes.len())
            .map(|other| self.probe(host, other, agent.now))
            .collect();
        let mut seen =
            self.world.hosts[host].observation(agent.now, agent.etcd_since, self.policy, peers);
        seen.wall = WallTime(self.now().as_secs());
        let disk = self.world.hosts[host].disk;
        seen.local.slots = disk.map(|disk| disk.as_seen(self.now(), agent.now));

        // The world takes the instance from the node's ID, which a copied disk shares.
        seen.local.instance = Token(host as u64);
        if self.has_snapshot {
            seen.discovery.snapshot_veto = Some(circumstances::snapshot_veto());
        }
        let circumstances = &self.nodes[host].circumstances;
        let stored = &self.world.hosts[host].stored;
        self.neighbour
            .appear(stored, circumstances.lead_to_neighbour, &mut seen);
        self.world.resolve_names(host, &mut seen);
        circumstances.apply(&mut seen);
        seen
    }

    fn probe(&self, from: usize, to: usize, asked: Moment) -> Peer {
        let mut peer = Peer::unasked(Ipv4Addr::LOCALHOST.into(), Origin::Own);
        if from != to {
            peer = Peer::unasked(self.world.hosts[to].address(), Origin::Listed);
            peer.agent = self.probe_agent(from, to, asked);
        }

        self.world.probe_etcd(from, to, asked, &mut peer);
        match peer.etcd.as_mut().map(|probe| &mut probe.result) {
            Some(Ok(view)) => {
                view.cluster_release = self.release_of(view.cluster);
                view.is_downgrading = self.is_downgrading;
            }
            Some(Err(failure)) if failure.cause.rebuff() == Some(Rebuff::Rejected) => {
                failure.detail = "the handshake failed".to_owned();
            }
            _ => {}
        }
        peer
    }

    fn probe_agent(&self, from: usize, to: usize, asked: Moment) -> Option<Probe<Report>> {
        let node = &self.nodes[to];
        if !self.world.reaches(from, to) {
            return world::refusal(asked);
        }
        if node
            .status()
            .is_some_and(|status| status.phase == Phase::Maintenance)
        {
            return world::rebuff(asked, Cause::Maintenance);
        }

        let report = node.agent.as_ref().and_then(|agent| agent.report.clone());
        let is_unreadable = node.circumstances.has_later_release
            && !self.nodes[from].circumstances.has_later_release;
        if report.is_some() && is_unreadable {
            let detail = "its report has format 2, which this release cannot read";
            return Some(Probe {
                asked,
                result: Err(Failure::from_listener(Cause::UnreadableReport, detail)),
            });
        }
        world::answer(asked, report)
    }

    /// An etcd cluster's version is the lowest that any of its members runs, or last served on.
    fn release_of(&self, id: ClusterId) -> Option<Release> {
        let release_on = |host: &Host| {
            let running = host.etcd.as_ref().map(|launch| &launch.setup);
            let setup = running.or(host.stored.rollout.kept.as_ref())?;
            setup.version.map(|version| version.release)
        };
        self.world
            .hosts
            .iter()
            .filter(|host| matches!(host.data, Data::Member { cluster, .. } if cluster == id))
            .filter_map(release_on)
            .min()
    }
}

/// What every node says, for the account of a failure.
impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (node, host) in self.nodes.iter().zip(&self.world.hosts) {
            match &host.etcd {
                Some(launch) => {
                    let Setup { version, flags, .. } = &launch.setup;
                    let version = version.map(|version| version.to_string());
                    let version = version.unwrap_or_default();
                    writeln!(f, "  {} runs etcd {version} with {flags:?}", node.name)?;
                }
                None => writeln!(f, "  {} runs no etcd", node.name)?,
            }

            let Some(status) = node.status() else {
                writeln!(f, "    no agent answers")?;
                continue;
            };
            writeln!(f, "    phase: {}", status.phase)?;
            write_blocker(f, "it waits", status.blocker.as_ref())?;
            write_blocker(f, "the cluster waits", status.cluster_blocker.as_ref())?;
            if let Some(answer) = node.agent.as_ref().and_then(|agent| agent.answer.as_ref()) {
                writeln!(f, "    its last answer: {answer:?}")?;
            }
        }
        Ok(())
    }
}

fn write_blocker(f: &mut fmt::Formatter<'_>, lead: &str, blocker: Option<&Blocker>) -> fmt::Result {
    match blocker {
        Some(blocker) => writeln!(f, "    {lead}: {}: {}", blocker.code, blocker.message),
        None => Ok(()),
    }
}
