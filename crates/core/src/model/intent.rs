use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{MemberId, NodeId, Roster, Url, listed};

/// An etcd revision. An intent is named by the one at which it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Revision(pub i64);

impl Revision {
    /// More than a cluster writes while nobody watches. A recovery raises the revision by at least this.
    pub const BUMP: i64 = 1_000_000_000;

    /// The next multiple of the bump. It seldom changes, so it can be stored.
    pub fn ceiling(self) -> Revision {
        Revision((self.0 / Revision::BUMP + 1).saturating_mul(Revision::BUMP))
    }
}

/// Work that could cost quorum, and so is done one at a time across the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Change {
    Promote {
        member: MemberId,
    },
    /// A removal that the agent decided on. It leaves a mark, by which the member knows that it may join again.
    Replace {
        member: MemberId,
    },
    /// A removal that an operator asked for.
    Leave {
        member: MemberId,
    },
    Move {
        member: MemberId,
        urls: Vec<Url>,
    },
    /// `urgent` when the member no longer listens where it should, or has failed a trial: it then waits for a quorum,
    /// not for full health.
    Restart {
        member: MemberId,
        urgent: bool,
    },
    /// The member answers nothing while its database is rewritten.
    Defragment {
        member: MemberId,
    },
}

impl Change {
    pub fn member(&self) -> MemberId {
        match self {
            Change::Promote { member }
            | Change::Replace { member }
            | Change::Leave { member }
            | Change::Move { member, .. }
            | Change::Restart { member, .. }
            | Change::Defragment { member } => *member,
        }
    }

    /// It takes a member out of service for a while, and leaves the membership as it is.
    pub fn is_pause(&self) -> bool {
        matches!(self, Change::Restart { .. } | Change::Defragment { .. })
    }

    /// It relies on what is written with the intent key, so it cannot go ahead without one.
    pub fn needs_key(&self) -> bool {
        matches!(self, Change::Promote { .. } | Change::Replace { .. })
    }

    /// Whether the roster shows that the change is over, so that a late copy of its call can do nothing.
    pub fn is_settled_in(&self, roster: &Roster) -> bool {
        roster
            .member(self.member())
            .is_none_or(|member| match self {
                Change::Promote { .. } => !member.learner,
                Change::Move { urls, .. } => member.peer_urls == *urls,
                Change::Replace { .. }
                | Change::Leave { .. }
                | Change::Restart { .. }
                | Change::Defragment { .. } => false,
            })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Change::Promote { member } => write!(f, "promote {member}"),
            Change::Replace { member } => write!(f, "remove {member}"),
            Change::Leave { member } => write!(f, "retire {member}"),
            Change::Move { member, urls } => write!(f, "move {member} to {}", listed(urls)),
            Change::Restart { member, .. } => write!(f, "restart {member}"),
            Change::Defragment { member } => write!(f, "defragment {member}"),
        }
    }
}

/// The value of the intent key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub holder: NodeId,
    /// For people: the holder need not be a member.
    pub address: IpAddr,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Intent {
    pub revision: Revision,
    /// `None` when the value is not one that this release can read.
    pub claim: Option<Claim>,
}
