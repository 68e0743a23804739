//! The set of hosts under watch: every candidate, and this node's own etcd.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use tokio::{sync::watch, task::JoinSet};

use super::{
    pace::Pace,
    task::{Findings, Prober},
};
use crate::{
    agent::{
        clock::{Clock, skew_warning},
        handle::Handle,
    },
    discovery::Candidate,
    model::{Failure, Origin, Peer},
    rpc::{AGENT_PORT, Channel, Target},
    status::Endpoint,
};

/// Where this node's own etcd is asked.
pub const OWN_ETCD: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

struct Watched {
    prober: Prober,
    pace: watch::Sender<Pace>,
    /// Dropping it ends the probing.
    tasks: JoinSet<()>,
}

pub struct Probes {
    hosts: BTreeMap<IpAddr, Watched>,
    pace: Pace,
    handle: Arc<Handle>,
    clock: Clock,
}

impl Probes {
    pub fn new(handle: Arc<Handle>, clock: Clock) -> Probes {
        Probes {
            hosts: BTreeMap::new(),
            pace: Pace::BRISK,
            handle,
            clock,
        }
    }

    /// Watches exactly these hosts from now on.
    pub fn follow(&mut self, others: Vec<Candidate>) {
        let mut earlier = std::mem::take(&mut self.hosts);
        for candidate in others
            .into_iter()
            .chain([Candidate::new(OWN_ETCD, Origin::Own)])
        {
            let mut watched = earlier
                .remove(&candidate.address)
                .unwrap_or_else(|| self.unasked(&candidate));
            let known = &watched.prober.candidate;
            let is_same = (known.client_port(), known.peer_port())
                == (candidate.client_port(), candidate.peer_port());
            watched.prober.findings.send_if_modified(|findings| {
                (findings.peer.origin, findings.peer.names) =
                    (candidate.origin, candidate.names.clone());
                false
            });
            watched.prober.candidate = candidate;
            if !is_same || watched.tasks.is_empty() {
                watched.restart();
            }
            self.hosts.insert(watched.prober.candidate.address, watched);
        }
    }

    fn unasked(&self, candidate: &Candidate) -> Watched {
        let findings = Findings {
            peer: Peer::unasked(candidate.address, candidate.origin),
            etcd: None,
            skew: 0,
        };
        let pace = watch::Sender::new(self.pace);
        let prober = Prober {
            candidate: candidate.clone(),
            findings: watch::Sender::new(findings),
            pace: pace.subscribe(),
            handle: self.handle.clone(),
            clock: self.clock,
            is_awaited: true,
        };
        Watched {
            prober,
            pace,
            tasks: JoinSet::new(),
        }
    }

    /// Drops every connection and every question in flight, and asks again.
    pub fn redial(&mut self) {
        self.hosts.values_mut().for_each(Watched::restart);
    }

    /// What was known of this node's etcd was about a process that is no longer the current one.
    pub fn forget_own(&mut self) {
        self.hosts.remove(&OWN_ETCD);
    }

    pub fn set_pace(&mut self, pace: Pace) {
        let is_faster = pace.overtakes(&self.pace);
        self.pace = pace;
        for watched in self.hosts.values() {
            watched.pace.send_if_modified(|current| {
                *current = pace;
                is_faster
            });
        }
    }

    /// Asks one host at once, or every host.
    pub fn poke(&self, only: Option<IpAddr>) {
        for (_, watched) in self
            .hosts
            .iter()
            .filter(|(address, _)| only.is_none_or(|only| only == **address))
        {
            watched.pace.send_modify(|_| {});
        }
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.hosts
            .values()
            .map(|watched| watched.prober.findings.borrow().peer.clone())
            .collect()
    }

    pub fn etcd(&self, address: IpAddr) -> Option<Channel> {
        self.hosts
            .get(&address)?
            .prober
            .findings
            .borrow()
            .etcd
            .clone()
            .filter(Channel::is_open)
    }

    pub fn skew_warnings(&self) -> impl Iterator<Item = String> {
        self.hosts.iter().filter_map(|(address, watched)| {
            let findings = watched.prober.findings.borrow();
            findings
                .peer
                .report()
                .and_then(|_| skew_warning(*address, findings.skew))
        })
    }

    /// A row for each port of each other host that has been asked.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let mut rows = Vec::new();
        for Watched { prober, .. } in self
            .hosts
            .values()
            .filter(|it| it.prober.candidate.origin != Origin::Own)
        {
            let (candidate, peer) = (&prober.candidate, &prober.findings.borrow().peer);
            let mut row = |target: Target, failure: Option<&Failure>| {
                let (cause, detail) = (
                    failure.map(|it| it.cause),
                    failure.map(|it| it.detail.clone()),
                );
                rows.push(Endpoint {
                    endpoint: target.socket.to_string(),
                    cause,
                    detail: detail.unwrap_or_default(),
                });
            };
            if let Some(probe) = &peer.etcd {
                row(
                    candidate.client_port(),
                    probe
                        .result
                        .as_ref()
                        .map_or_else(Some, |it| it.roster.as_ref().err()),
                );
            }
            if let Some(probe) = &peer.raft {
                row(candidate.peer_port(), probe.result.as_ref().err());
            }
            if let Some(probe) = &peer.agent {
                row(candidate.at(AGENT_PORT), probe.result.as_ref().err());
            }
        }
        rows
    }
}

impl Watched {
    fn restart(&mut self) {
        self.prober.pace.mark_unchanged();
        self.tasks = JoinSet::new();
        self.tasks.spawn(self.prober.clone().follow_client_port());
        self.tasks.spawn(self.prober.clone().follow_peer_port());
        if self.prober.candidate.origin != Origin::Own {
            self.tasks.spawn(self.prober.clone().follow_agent());
        }
    }
}
