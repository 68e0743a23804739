//! What probing another host has shown: the answer of each of its ports, or why there was none.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{ClusterId, Member, MemberId, Moment, Release, Report, Revision, Roster};

/// The latest result of asking one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe<T> {
    /// When the question was sent. The answer is no older than this.
    pub asked: Moment,
    pub result: Result<T, Failure>,
}

/// Why a probe failed. `docs/status.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Refused,
    Timeout,
    Unreachable,
    Dns,
    NoAddress,
    UnknownCa,
    NameMismatch,
    Expired,
    NotYetValid,
    CertificateRejected,
    Tls,
    Closed,
    NoLeader,
    Learner,
    Denied,
    UnreadableReport,
    Maintenance,
    /// A valid connection, and an answer that is an error or cannot be read.
    #[serde(other)]
    Protocol,
}

/// A way of being turned away. Something is alive there, and nothing more is known of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rebuff {
    /// etcd's authentication refuses the read. It does so only once it has found a leader.
    Denied,
    /// One end does not accept the other's certificate.
    #[serde(other)]
    Rejected,
}

impl Cause {
    /// The way in which this cause is a rebuff, if it is one.
    pub fn rebuff(self) -> Option<Rebuff> {
        match self {
            Cause::Denied => Some(Rebuff::Denied),
            Cause::UnknownCa
            | Cause::NameMismatch
            | Cause::Expired
            | Cause::NotYetValid
            | Cause::CertificateRejected
            | Cause::Tls => Some(Rebuff::Rejected),
            _ => None,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A failed probe or call, with its real cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}: {detail}")]
pub struct Failure {
    pub cause: Cause,
    /// The particulars, for people.
    pub detail: String,
    /// The TCP connection was accepted, so something is there.
    pub listening: bool,
}

impl Failure {
    /// A failure with no sign that anything listens there.
    pub fn silent(cause: Cause, detail: impl Into<String>) -> Failure {
        Failure {
            cause,
            detail: detail.into(),
            listening: false,
        }
    }

    /// A failure after the TCP connection was accepted.
    pub fn from_listener(cause: Cause, detail: impl Into<String>) -> Failure {
        Failure {
            cause,
            detail: detail.into(),
            listening: true,
        }
    }
}

/// An answer from etcd's client port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdView {
    pub cluster: ClusterId,
    /// The member that answered.
    pub member: MemberId,
    pub leader: Option<MemberId>,
    /// How far the member has come in the Raft log.
    pub raft_index: u64,
    /// The revision of the last write that the member has applied.
    pub revision: Revision,
    /// The release of the member's own binary.
    pub release: Option<Release>,
    /// The cluster's version. `None` until the cluster has settled on one.
    pub cluster_release: Option<Release>,
    /// The release whose format its own data has. etcd says so from 3.6 on.
    pub storage_release: Option<Release>,
    /// A downgrade is enabled. Only a node that has no member asks.
    pub is_downgrading: bool,
    pub database: Database,
    /// The result of a linearizable read. Only a voter within a quorum gives a roster.
    pub roster: Result<Roster, Failure>,
}

/// The size of a member's database file, and how much of it holds data, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Database {
    pub size: u64,
    pub in_use: u64,
}

/// An answer from etcd's peer port, which needs no quorum and may be out of date.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RaftView {
    pub cluster: ClusterId,
    pub members: Vec<Member>,
}

/// Why a host is probed, weakest reason first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A cluster that this node has yet to accept has a voter there.
    Referred,
    /// The host's agent has called. That may be its own mistake.
    Caller,
    /// The host may lead to a cluster and veto founding, and its silence blocks nothing.
    Hint,
    /// A hint that is a last known member.
    Member,
    /// A discovery source lists it.
    Listed,
    /// This node, through loopback.
    Own,
}

/// One host, and what its three ports last said. `None` means not asked yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub address: IpAddr,
    /// The DNS names that led to it.
    pub names: Vec<String>,
    pub origin: Origin,
    /// The answer of the host's agent.
    pub agent: Option<Probe<Report>>,
    /// The answer of etcd's client port.
    pub etcd: Option<Probe<EtcdView>>,
    /// The answer of etcd's peer port, which is asked only while the client port gives none.
    pub raft: Option<Probe<RaftView>>,
    /// Small packets reach the host, and full-size ones vanish on the way.
    pub loses_large_packets: bool,
}

impl Peer {
    pub fn unasked(address: IpAddr, origin: Origin) -> Peer {
        Peer {
            address,
            names: Vec::new(),
            origin,
            agent: None,
            etcd: None,
            raft: None,
            loses_large_packets: false,
        }
    }

    pub fn report(&self) -> Option<&Report> {
        self.agent.as_ref()?.result.as_ref().ok()
    }

    pub fn etcd_view(&self) -> Option<&EtcdView> {
        self.etcd.as_ref()?.result.as_ref().ok()
    }

    pub fn raft_view(&self) -> Option<&RaftView> {
        self.raft.as_ref()?.result.as_ref().ok()
    }

    pub fn roster(&self) -> Option<&Roster> {
        self.etcd_view()?.roster.as_ref().ok()
    }

    /// The cluster that etcd itself names there, on either port.
    pub fn etcd_cluster(&self) -> Option<ClusterId> {
        match self.etcd_view() {
            Some(view) => Some(view.cluster),
            None => self.raft_view().map(|view| view.cluster),
        }
    }

    pub fn agent_failure(&self) -> Option<&Failure> {
        self.agent.as_ref()?.result.as_ref().err()
    }

    /// Why its etcd gave no roster: the client port's reason, then the peer port's.
    pub fn etcd_failures(&self) -> impl Iterator<Item = &Failure> {
        let client = self.etcd.as_ref().and_then(|probe| match &probe.result {
            Ok(view) => view.roster.as_ref().err(),
            Err(failure) => Some(failure),
        });
        let raft = self
            .raft
            .as_ref()
            .and_then(|probe| probe.result.as_ref().err());
        client.into_iter().chain(raft)
    }

    /// Why the client port gave no answer at all.
    pub fn client_failure(&self) -> Option<&Failure> {
        self.etcd.as_ref()?.result.as_ref().err()
    }

    /// How the client port turned this agent away, if it did.
    pub fn client_rebuff(&self) -> Option<Rebuff> {
        self.client_failure()?.cause.rebuff()
    }

    pub fn agent_asked_since(&self, moment: Moment) -> bool {
        self.agent
            .as_ref()
            .is_some_and(|probe| probe.asked >= moment)
    }

    pub fn etcd_asked_since(&self, moment: Moment) -> bool {
        self.etcd
            .as_ref()
            .is_some_and(|probe| probe.asked >= moment)
    }

    /// Whether each port that matters has a result, good or bad, from after `moment`.
    pub fn asked_since(&self, moment: Moment) -> bool {
        let raft_asked = self
            .raft
            .as_ref()
            .is_some_and(|probe| probe.asked >= moment);
        let is_raft_covered = self.etcd_view().is_some() || raft_asked;
        let is_agent_covered = self.origin == Origin::Own || self.agent_asked_since(moment);
        self.etcd_asked_since(moment) && is_raft_covered && is_agent_covered
    }

    /// Whether the member is registered at this host, by its address or by one of its names.
    pub fn hosts(&self, member: &Member) -> bool {
        member.is_registered_at(&[self.address])
            || member.host_names().any(|name| self.names.contains(&name))
    }
}
