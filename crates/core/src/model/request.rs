//! What an operator can ask the planner for.

use std::time::Duration;

use super::{Image, MemberId, Moment, NodeId, Token};

/// An operator's command that is waiting for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub operation: Operation,
    /// Tells this request from an earlier one for the same operation.
    pub token: Token,
    pub received: Moment,
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// Say whether this node could boot the image, and change nothing.
    CheckImage(Image),
    /// Reboot in the same way, and give the image in the idle slot its trial boot.
    BootIdle(Token),
    /// Fail the trial of the running image, so that the machine goes back.
    RejectImage,
    /// Make a new cluster that supersedes one whose quorum is lost.
    Recover(Recovery),
    /// Stop this node's voter, and keep its seat for so long.
    Pause(Duration),
    /// Stop this node's voter until the named node has made its cluster's successor.
    Fence(NodeId),
    /// End a pause, or lift a fence.
    Resume,
    /// Let a retired node join again.
    Rejoin,
}

/// The options of a recovery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Recovery {
    /// The new cluster's data comes from a snapshot, and not from this node's own data.
    pub from_snapshot: bool,
    /// Only checks, and says what would happen.
    pub is_dry_run: bool,
    /// Goes past nodes that cannot say whether a quorum answers.
    pub is_forced: bool,
    /// The cluster may be healthy, so every one of its voters has to be fenced.
    pub replaces_running: bool,
}
