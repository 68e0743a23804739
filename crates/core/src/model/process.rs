//! This node's etcd process: whether it runs, what it was started with, and how it ended.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Moment, Permit, Setup, Token, Trial};

/// Whether this node's etcd runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Process {
    /// etcd is not to be started again before `retry_at`.
    Stopped {
        retry_at: Moment,
    },
    Running {
        launch: Launch,
        since: Moment,
    },
}

/// What an etcd process was started with.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Launch {
    pub placement: Placement,
    /// Its peer traffic goes through the agent's relay, because members are not where they are
    /// registered.
    pub relayed: bool,
    /// [`Local::identity`](super::Local::identity) as it was at the start.
    #[serde(default)]
    pub identity: Token,
    /// Blank for an adopted etcd whose agent did not record it.
    #[serde(default)]
    pub setup: Setup,
    /// How the trial of `setup` began, if this start was one. The trial is over once the setup is
    /// the kept one.
    #[serde(default)]
    pub trial: Option<Trial>,
}

/// The addresses that etcd uses on this node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    /// The addresses that other members and clients are told to dial.
    pub advertised: Vec<IpAddr>,
    /// Empty means every address.
    pub listen: Vec<IpAddr>,
}

impl Placement {
    /// Whether an etcd that was started here can stand in for one started at `wanted`.
    pub fn covers(&self, wanted: &Placement) -> bool {
        let listens_on_each = wanted
            .listen
            .iter()
            .all(|address| self.listen.contains(address));
        let agrees_on_wildcard = self.listen.is_empty() == wanted.listen.is_empty();
        self.advertised == wanted.advertised && listens_on_each && agrees_on_wildcard
    }
}

/// What the agent can tell of an etcd that does not serve, without asking it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vitals {
    /// How far the files on disk have come.
    pub progress: Progress,
    /// When the process last read or wrote its files, or computed more than an idle one does.
    pub last_active: Moment,
}

/// How far a member has come in taking the cluster's data. The fields are compared in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Progress {
    /// The last log entry that it has.
    pub index: u64,
    /// How much has arrived of a snapshot that the leader is sending.
    pub snapshot_bytes: u64,
}

/// What etcd's last words blame for its exit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Culprit {
    /// Its database or its log.
    Data,
    /// The machine, as with a port that is taken or a lack of memory. New data would not help.
    Host,
    #[default]
    Unknown,
}

/// How an etcd process ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stop {
    /// The agent stopped it, with the permit that its step carried.
    Planned(Option<Permit>),
    /// It ended by itself, or its binary could not be run.
    Exited(Launch),
    /// It ended on hearing that its member was removed.
    Removed,
}
