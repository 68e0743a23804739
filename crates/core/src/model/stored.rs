//! What a node keeps across a power cut: its role, and the promises that it made while founding.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{
    ClusterId, Data, Member, MemberId, NodeId, Pause, Release, Revision, Rollout, Token, Url,
};

/// Everything that the agent keeps across a power cut. It is synced before it is reported or acted
/// on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    pub node: NodeId,
    pub role: Role,
    /// Why the data directory has to go. Set together with the role that ends a membership, and
    /// cleared once the data is out of the way.
    pub discard: Option<Discard>,
    /// The last known members: hints for discovery, and the addresses that this member is
    /// registered at.
    pub members: Vec<Member>,
    /// The last known version of the cluster.
    pub cluster_release: Option<Release>,
    #[serde(default, skip_serializing_if = "Rollout::is_empty")]
    pub rollout: Rollout,
    /// Above every revision that this node has seen, in this cluster or an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision_ceiling: Option<Revision>,
    /// The latest values that `clusterName` has had while this node was a member, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_names: Vec<String>,
    /// On a node that has no member: the listed hosts through which it knows its cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub introducers: Vec<IpAddr>,
}

impl Stored {
    /// The newest format that this release reads.
    pub const NEWEST_FORMAT: u32 = 2;

    /// The format that this state is written in. Only a fenced member's is 2: a release that knows
    /// no fence then refuses the state, and so starts no etcd.
    pub fn format(&self) -> u32 {
        match self.role.fence() {
            Some(_) => 2,
            None => 1,
        }
    }

    /// The state of a node that has never held or seen a cluster.
    pub fn new(node: NodeId) -> Stored {
        let role = Role::Fresh {
            promised: Ballot::default(),
            attempt: None,
        };
        Stored {
            node,
            role,
            discard: None,
            members: Vec::new(),
            cluster_release: None,
            rollout: Rollout::default(),
            revision_ceiling: None,
            cluster_names: Vec::new(),
            introducers: Vec::new(),
        }
    }

    /// The state of a member whose data did not come from a join. What was known of the last
    /// cluster's members no longer holds.
    pub fn restarted_as(&self, membership: Membership) -> Stored {
        Stored {
            role: Role::Member(membership),
            discard: None,
            members: Vec::new(),
            cluster_release: None,
            ..self.clone()
        }
    }

    pub fn with_role(&self, role: Role) -> Stored {
        Stored {
            role,
            ..self.clone()
        }
    }
}

/// What a node has to do with a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Role {
    /// Has never held or seen a cluster. Only such a node takes part in founding.
    Fresh {
        /// The ballot that the node has promised itself to. The promise yields only to a higher
        /// ballot.
        promised: Ballot,
        /// The charter that the node has proposed or accepted, if any.
        attempt: Option<Attempt>,
    },
    /// Knows that a cluster exists, and has no member in it. It never founds.
    Outsider { cluster: Option<ClusterId> },
    /// Has a member, as a learner or as a voter.
    Member(Membership),
    /// Left, or was removed by an operator. It stays out until it is reset, or asked to rejoin.
    Retired { cluster: Option<ClusterId> },
}

impl Role {
    pub fn cluster(&self) -> Option<ClusterId> {
        match self {
            Role::Fresh { .. } => None,
            Role::Outsider { cluster } | Role::Retired { cluster } => *cluster,
            Role::Member(membership) => Some(membership.cluster),
        }
    }

    pub fn membership(&self) -> Option<&Membership> {
        match self {
            Role::Member(membership) => Some(membership),
            _ => None,
        }
    }

    pub fn fence(&self) -> Option<&Fence> {
        self.membership()?.fence.as_ref()
    }

    /// How far this node has gone with a charter. A founder that has become a member counts as
    /// sealed.
    pub fn charter(&self) -> Option<(&Charter, Stage)> {
        match self {
            Role::Fresh { attempt, .. } => {
                let attempt = attempt.as_ref()?;
                Some((&attempt.charter, attempt.stage))
            }
            Role::Member(membership) => Some((membership.charter.as_ref()?, Stage::Sealed)),
            Role::Outsider { .. } | Role::Retired { .. } => None,
        }
    }

    /// Whether the node holds a charter, and has yet to see that cluster work.
    pub fn is_founding(&self) -> bool {
        let is_proven = self
            .membership()
            .is_some_and(|membership| membership.proven);
        self.charter().is_some() && !is_proven
    }

    /// How far this node has gone with the charter of this ballot, if it holds that one.
    pub fn stage_of(&self, ballot: Ballot) -> Option<Stage> {
        match self.charter() {
            Some((charter, stage)) if charter.ballot == ballot => Some(stage),
            _ => None,
        }
    }
}

/// A node's own member, and what is known of its past.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    pub cluster: ClusterId,
    pub member: MemberId,
    /// A valid WAL has existed. From then on the member never starts without it, as it would forget
    /// its votes.
    pub has_data: bool,
    /// The charter that this member was founded under, if it was a founder.
    pub charter: Option<Charter>,
    /// The cluster is known to have had a quorum, so its charter can no longer be void.
    pub proven: bool,
    /// On the node that a recovery was made on: the clusters that the recovery superseded. Their
    /// members heed this before etcd serves.
    #[serde(default)]
    pub supersedes: Vec<ClusterId>,
    /// The pause for which this member's etcd was stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<Fence>,
}

/// A voter's promise to run no etcd, so that one node can make its cluster's successor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fence {
    /// The only node that may rely on the promise.
    pub restorer: NodeId,
    /// The voters as they were known then. The restorer's own list may be older.
    pub voters: Vec<MemberId>,
}

impl Membership {
    /// A member with its data, in a cluster that has had a quorum.
    pub fn new(cluster: ClusterId, member: MemberId) -> Membership {
        Membership {
            cluster,
            member,
            has_data: true,
            charter: None,
            proven: true,
            supersedes: Vec::new(),
            pause: None,
            fence: None,
        }
    }

    /// What this member's data directory shows.
    pub fn data(&self) -> Data {
        Data::Member {
            cluster: self.cluster,
            member: self.member,
        }
    }
}

/// Orders the attempts to found a cluster, and names each one. The default is below every real
/// ballot.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ballot {
    pub round: u64,
    pub proposer: NodeId,
}

/// The terms on which a new cluster is founded.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Charter {
    pub ballot: Ballot,
    /// etcd derives its IDs from this, so that no two clusters share one.
    pub token: Token,
    /// The proposer comes first, and starts first.
    pub founders: Vec<Founder>,
    /// Every node whose consent the charter needs, the founders among them. Sorted.
    pub witnesses: Vec<NodeId>,
    /// An operator's `bootstrap` asked for the charter.
    pub by_operator: bool,
}

impl Charter {
    pub fn founder(&self, node: NodeId) -> Option<&Founder> {
        self.founders.iter().find(|founder| founder.node == node)
    }
}

/// A node that a charter names as one of the cluster's first members.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Founder {
    pub node: NodeId,
    pub peer_urls: Vec<Url>,
}

/// A charter, and how far one node has gone with it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub charter: Charter,
    pub stage: Stage,
}

/// How far a node has gone with a charter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The proposer is collecting promises.
    Proposed,
    /// The charter is synced. Its holder promises nothing else until it has proof that the charter
    /// is dead.
    Accepted,
    /// The proposer saw every witness accept. Founders start etcd.
    Sealed,
    /// An unstarted founder gave the charter up, because its proposer seems to be gone.
    Renounced,
}

/// Why a data directory has to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Discard {
    /// The cluster went on without this member.
    Replaced,
    /// The data never held a write: its first start was cut short, or its charter is void.
    Unused,
    /// A join did not get as far as a vote, so the cluster never counted on this data.
    Learner,
    /// The directory has a database and no usable WAL.
    Incomplete,
    /// A recovery made a new cluster. The old data may hold writes that the new cluster lacks, so
    /// it is never pruned.
    Superseded,
    /// An operator asked the member to leave. This alone deletes the data.
    Left,
}

impl fmt::Display for Discard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Discard::Replaced => "replaced",
            Discard::Unused => "unused",
            Discard::Learner => "learner",
            Discard::Incomplete => "incomplete",
            Discard::Superseded => "superseded",
            Discard::Left => "left",
        })
    }
}
