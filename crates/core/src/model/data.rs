//! etcd's data on this node's disk.

use super::{ClusterId, MemberId, Release};

/// The state of etcd's data directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    Empty,
    /// Files, but no WAL that has recorded a term. A first start that was cut short leaves this.
    Partial,
    /// A valid WAL, which names its member and its cluster.
    Member {
        cluster: ClusterId,
        member: MemberId,
    },
    /// Why the directory cannot be read. It may hold anything, so it is never taken for empty.
    Unreadable(String),
}

/// What a member's files say about which etcd can open them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// The cluster's version or the storage's, whichever is higher, as read while etcd was stopped.
    pub release: Option<Release>,
    /// The members that the database lists as learners. Only read while an upgrade to 3.6 is asked
    /// for.
    pub learners: Vec<MemberId>,
    /// The next start replays log entries that etcd 3.7 cannot read. Only measured on 3.6.
    pub replays_v2_entries: bool,
    /// etcd may still hold entries that 3.7 cannot read, for a member that is behind. Only measured
    /// on 3.6.
    pub keeps_v2_entries: bool,
    pub database_bytes: u64,
}

/// The work of building a new cluster's data, for the recovery that an operator has asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Staging {
    #[default]
    Idle,
    /// Under way. The text says what is being done.
    Working(String),
    /// The text says why.
    Failed(String),
    /// The data is built. It has these IDs, and is the successor of these clusters.
    Done {
        cluster: ClusterId,
        member: MemberId,
        supersedes: Vec<ClusterId>,
    },
}
