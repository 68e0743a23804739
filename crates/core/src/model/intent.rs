//! The changes that need the turn, and the intent: the key in etcd by which an agent takes the
//! turn.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{MemberId, NodeId, Url, listed};

/// An etcd revision. An intent is named by the one at which it was written.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Revision(pub i64);

impl Revision {
    /// More revisions than a cluster writes while nobody watches. A recovery raises the revision by
    /// at least this.
    pub const BUMP: i64 = 1_000_000_000;

    /// The next multiple of [`Revision::BUMP`]. It seldom changes, so it can be stored.
    pub fn ceiling(self) -> Revision {
        Revision((self.0 / Revision::BUMP + 1).saturating_mul(Revision::BUMP))
    }
}

/// Work that could cost quorum, and so is done one at a time across the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Change {
    /// Makes a learner a voter.
    Promote { member: MemberId },
    /// A removal that the agent decided on. It leaves a mark, by which the member knows that it may
    /// join again.
    Replace { member: MemberId },
    /// A removal that an operator asked for.
    Leave { member: MemberId },
    /// Registers a member at new peer URLs.
    Move { member: MemberId, urls: Vec<Url> },
    /// Stops the member's etcd, and starts it again.
    Restart {
        member: MemberId,
        /// The member no longer listens where it should, or has failed a trial. The restart then
        /// waits for a quorum, not for full health.
        urgent: bool,
    },
    /// Rewrites the member's database. The member answers nothing meanwhile.
    Defragment { member: MemberId },
    /// Stops the member's etcd, and leaves it stopped.
    Pause { member: MemberId },
}

impl Change {
    /// The member that the change is made to.
    pub fn member(&self) -> MemberId {
        match self {
            Change::Promote { member }
            | Change::Replace { member }
            | Change::Leave { member }
            | Change::Move { member, .. }
            | Change::Restart { member, .. }
            | Change::Pause { member }
            | Change::Defragment { member } => *member,
        }
    }

    /// Whether the change takes a member out of service for a while, and leaves the membership as
    /// it is.
    pub fn is_interruption(&self) -> bool {
        matches!(
            self,
            Change::Restart { .. } | Change::Defragment { .. } | Change::Pause { .. }
        )
    }

    /// Whether the change relies on what is written with the intent key, and so cannot go ahead
    /// without one.
    pub fn needs_key(&self) -> bool {
        matches!(self, Change::Promote { .. } | Change::Replace { .. })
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
            Change::Pause { member } => write!(f, "pause {member}"),
        }
    }
}

/// The value of the intent key: who has the turn, and for which change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub holder: NodeId,
    /// The holder's address. It is there for people, since the holder need not be a member.
    pub address: IpAddr,
    pub change: Change,
}

/// The intent key, as a read of the cluster showed it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Intent {
    /// The revision at which the key was written, which names this intent.
    pub revision: Revision,
    /// `None` when the value is not one that this release can read.
    pub claim: Option<Claim>,
}
