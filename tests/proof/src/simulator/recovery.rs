//! Recoveries: the work behind them, the operator who repairs a lost quorum, and what they must not do.

use super::{Agent, Simulation};
use crate::{etcd::Cluster, model::*, plan::Step, world::Broken};

impl Simulation {
    /// Each quorum commits an entry in each round. A member may hear of it a round late.
    pub(super) fn replicate(&mut self) {
        for id in Vec::from_iter(
            self.world
                .clusters
                .iter()
                .map(|cluster| cluster.roster.cluster),
        ) {
            let hosts: Vec<usize> = self.world.quorum_of(id).map(|(host, _)| host).collect();
            let known = hosts
                .iter()
                .map(|host| self.world.hosts[*host].committed)
                .max()
                .unwrap_or(0)
                .max(100);
            hosts.into_iter().for_each(|host| {
                self.world.hosts[host].committed = known + u64::from(self.random.bool())
            });
        }
    }

    pub(super) fn work_on_staging(&mut self, host: usize, agent: &mut Agent) {
        let Some((urls, mut supersedes)) = agent.blueprint.take_if(|_| self.random.bool()) else {
            return;
        };
        if self.is_faulty && self.random.u8(..6) == 0 {
            agent.staging = Staging::Failed("the snapshot is damaged".to_owned());
            return;
        }
        // The data names its own cluster and all that that one superseded. A snapshot is of the latest cluster.
        let origin = match self.world.hosts[host].data {
            Data::Member { cluster, .. } if !is_from_snapshot(agent) => Some(cluster),
            _ => self.world.recovered.last().copied().or(self.world.founded),
        };
        supersedes.extend(origin.iter().flat_map(|id| {
            self.world
                .roster(*id)
                .unwrap()
                .supersedes
                .iter()
                .chain([id])
        }));
        let cluster = ClusterId((1 << 60) + 1000 * self.world.clusters.len() as u64);
        self.world
            .clusters
            .push(Cluster::recovered(cluster, urls, supersedes.clone()));
        self.world.have_run.push((cluster, MemberId(cluster.0)));
        self.world.have_run.sort();
        self.world.hosts[host].staged = Data::Member {
            cluster,
            member: MemberId(cluster.0),
        };
        agent.staging = Staging::Done {
            cluster,
            member: MemberId(cluster.0),
            supersedes,
        };
    }

    /// Power may fail between any two steps of a recovery, which the other faults seldom hit.
    pub(super) fn interrupt_recovery(&mut self, host: usize) -> Result<(), Broken> {
        if self.world.hosts[host].staged == Data::Empty
            || self.history.interruptions == 3
            || self.random.u8(..4) > 0
        {
            return Ok(());
        }
        self.trace(format_args!("PowerCut {host}, in a recovery"));
        (self.history.last_fault, self.world.hosts[host].etcd) = (self.now, None);
        self.history.interruptions += 1;
        self.boot(host);
        self.world.elect()
    }

    /// Tries nodes at random, and leaves it to them to refuse. A snapshot is the last resort.
    pub(super) fn repair(&mut self) {
        if self
            .agents
            .iter()
            .flatten()
            .all(|agent| agent.request.is_none())
        {
            self.history.repairs += 1;
            let (host, from_snapshot) = (
                self.random.usize(..self.agents.len()),
                self.history.repairs > 20,
            );
            self.ask(
                host,
                Operation::Recover(Recovery {
                    from_snapshot,
                    is_dry_run: false,
                    is_forced: false,
                }),
            );
        }
    }

    /// Whether an operator has forced a recovery, and this host's etcd turns the recovering agent away.
    pub(super) fn is_forced_past(&self, host: usize, agent: &Agent, other: usize) -> bool {
        let operation = agent.request.map(|request| request.operation);
        let is_rebuffed = agent.peers[other].client_rebuff().is_some();
        let is_in_doubt = is_rebuffed
            || self.world.hosts[host]
                .tls_failure(&self.world.hosts[other])
                .is_some();
        matches!(
            operation,
            Some(Operation::Recover(Recovery {
                is_forced: true,
                ..
            }))
        ) && is_in_doubt
    }

    /// Judges the step that decides a recovery by the hosts that its agent has been able to ask since the request.
    pub(super) fn judge_recovery(
        &self,
        host: usize,
        agent: &Agent,
        step: &Step,
    ) -> Result<(), Broken> {
        let (Step::Store(stored), Staging::Done { cluster, .. }, Some(request)) =
            (step, &agent.staging, agent.request)
        else {
            return Ok(());
        };
        let (world, own) = (&self.world, &self.world.hosts[host]);
        let asked = agent.booted + request.received.0;
        if stored.role.cluster() != Some(*cluster)
            || world.recovered.contains(cluster)
            || self.history.last_fault > asked
        {
            return Ok(());
        }
        let is_awake = |other: &usize| {
            self.agents[*other]
                .as_ref()
                .is_some_and(|it| it.frozen_until.max(it.booted) < asked)
        };
        for other in (0..world.hosts.len())
            .filter(|other| world.reaches(host, *other))
            .filter(is_awake)
        {
            if self.has_been_flawless(other) && !self.is_forced_past(host, agent, other) {
                return Err("a recovery went ahead beside a quorum");
            }
            let theirs = &world.hosts[other];
            let is_fellow = matches!(theirs.data, Data::Member { cluster, .. } if own.stored.role.cluster() == Some(cluster));
            let is_member = theirs
                .stored
                .role
                .membership()
                .is_some_and(|it| it.has_data);
            if !is_from_snapshot(agent)
                && is_fellow
                && is_member
                && theirs.committed > own.committed
                && !world.serves(other)
            {
                return Err("no lost write: a recovery passed over a node that was further ahead");
            }
            let is_rival = world
                .recovered
                .last()
                .is_some_and(|last| theirs.stored.role.cluster() == Some(*last));
            if is_rival && self.history.last_recovery > asked && world.reaches(other, host) {
                return Err("one cluster: two recoveries at once both went ahead");
            }
        }
        Ok(())
    }
}

fn is_from_snapshot(agent: &Agent) -> bool {
    matches!(
        agent.request.map(|request| request.operation),
        Some(Operation::Recover(Recovery {
            from_snapshot: true,
            ..
        }))
    )
}
