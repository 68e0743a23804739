//! What an operator can ask the planner for.

use super::{MemberId, Moment, Token};

/// An operator's command that is waiting for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub operation: Operation,
    /// Tells this request from an earlier one for the same operation.
    pub token: Token,
    pub received: Moment,
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Found a cluster with this node as its only founder.
    Bootstrap,
    /// Take this node's member out of the cluster, and retire the node.
    Leave,
    /// Leave before a reset, if this node has a member of its own.
    Vacate,
    /// Take the named member out of the cluster.
    Remove(MemberId),
    /// Hand leadership to another voter.
    Forfeit,
    /// Restart this node's etcd.
    Restart,
    /// Defragment this node's member.
    Defragment,
    /// Reboot the machine once the cluster can spare its member.
    Reboot,
    /// Make a new cluster that supersedes one whose quorum is lost.
    Recover(Recovery),
}

/// The options of a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// The new cluster's data comes from a snapshot, and not from this node's own data.
    pub from_snapshot: bool,
    /// Only checks, and says what would happen.
    pub is_dry_run: bool,
    /// Goes past nodes that cannot say whether a quorum answers.
    pub is_forced: bool,
}
