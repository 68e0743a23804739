//! What the planner hands to the agent: the plan, its step, and the calls that a step may make.

use std::{fmt, net::IpAddr, time::Duration};

use super::check::Checked;
use crate::model::{
    Blocker, Charter, Claim, ClusterId, Discard, KeptSeat, Launch, Member, MemberId, Pause, Permit,
    Phase, Report, Revision, Stored, Token, Url, listed,
};

/// The planner's whole answer: what to do next, and what to tell people and other agents.
#[derive(Clone, Debug)]
pub struct Plan {
    pub step: Option<Step>,
    pub phase: Phase,
    /// `None` only on a healthy voter.
    pub blocker: Option<Blocker>,
    /// The answer to the operator's request, once there is one.
    pub answer: Option<Answer>,
    pub report: Report,
    /// An answer from elsewhere is awaited, so probing should not idle.
    pub busy: bool,
}

/// How an operator's command ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Done(String),
    /// A bootstrap met a cluster, or a charter for one.
    AlreadyExists(String),
    NotFound(String),
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Store(Stored),
    StartEtcd {
        launch: Launch,
        start: Start,
    },
    /// Stops an etcd that no quorum counts on, or whose member is fenced.
    StopEtcd,
    /// Stops a working voter.
    StopVoter(Checked),
    /// Stops a member that is outside a quorum, to see whether the pending setup is the cure.
    StopForCure(Permit),
    /// Reboots a node whose etcd has stopped.
    Reboot,
    Slot(SlotStep),
    /// Begins to defragment this node's member.
    Defragment(Checked),
    DiscardData(Discard),
    /// Begins to build a new cluster's data from the source that the operator named. Nothing else
    /// changes.
    Stage {
        peer_urls: Vec<Url>,
        supersedes: Vec<ClusterId>,
        /// Above every revision that a reachable node has seen.
        revision_ceiling: Option<Revision>,
    },
    /// Puts the staged data where etcd's was.
    InstallStaged,
    DropStaged,
    Call {
        via: IpAddr,
        call: Call,
    },
}

impl Step {
    /// The permit of a stop that a trial is to follow. The next observations carry it, as
    /// [`Stop::Planned`](crate::model::Stop).
    pub fn permit(&self) -> Option<Permit> {
        match self {
            Step::StopVoter(checked) => checked.permit(),
            Step::StopForCure(permit) => Some(*permit),
            _ => None,
        }
    }
}

/// A change to which slot the machine boots next.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SlotStep {
    /// The next boot tries the idle slot, if it holds this image, for at most so long.
    Arm {
        image: Token,
        limit: Duration,
    },
    Disarm,
    /// Makes the running slot the good one, and stops the watchdog.
    Confirm,
    /// Records why the running slot has failed its trial.
    Reject(String),
    /// Gives the trial its whole time once more.
    Extend,
}

/// How etcd learns which cluster it is in: from a charter, from a member list, or from its data.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    Found(Charter),
    Join {
        member: MemberId,
        members: Vec<Member>,
    },
    Resume,
}

/// A request to a voter's etcd.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    AddLearner(Vec<Url>),
    /// Writes the intent if there is none. For a replacement it writes the member's mark too.
    TakeIntent(Claim),
    /// Deletes the intent if it is still this one, and the mark of a removal that did not happen.
    DropIntent {
        revision: Revision,
        unmark: Option<MemberId>,
    },
    HandOver(MemberId),
    Apply(Checked),
    /// Clears every NOSPACE alarm, and no other.
    Disarm,
    /// A write that changes nothing of importance, to see whether a member on trial takes one.
    TryWrite,
    /// Writes a pause's key if nobody has the turn. So any later removal knows of the pause.
    KeepSeat(MemberId, Pause),
    /// Deletes a pause's key, if it is still this one.
    FreeSeat(KeptSeat),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Added(MemberId),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// etcd's strict reconfiguration check: some voter is down, or has been connected for under
    /// five seconds.
    #[error("etcd's own check finds a voter down, or connected for under 5 s")]
    Unhealthy,
    /// The call certainly had no effect.
    #[error("{0}")]
    Refused(String),
    /// As `Refused`, because etcd takes no such request from anyone.
    #[error("{0}")]
    Invalid(String),
    /// As `Refused`, because etcd's authentication does not allow it to this agent.
    #[error("{0}")]
    Denied(String),
    /// The call may have had its effect, or may yet have it.
    #[error("no answer: {0}")]
    InDoubt(String),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Store(_) => f.write_str("save state"),
            Step::StartEtcd {
                start: Start::Found(_),
                ..
            } => f.write_str("start etcd as a founder"),
            Step::StartEtcd {
                start: Start::Join { .. },
                ..
            } => f.write_str("start etcd as a learner"),
            Step::StartEtcd { launch, .. } if launch.trial.is_some() => {
                f.write_str("start etcd on trial")
            }
            Step::StartEtcd { launch, .. } if launch.relayed => {
                f.write_str("start etcd behind the relay")
            }
            Step::StartEtcd { .. } => f.write_str("start etcd"),
            Step::StopEtcd | Step::StopVoter(_) | Step::StopForCure(_) => f.write_str("stop etcd"),
            Step::Reboot => f.write_str("reboot"),
            Step::Slot(SlotStep::Arm { image, .. }) => write!(f, "arm a trial of image {image}"),
            Step::Slot(SlotStep::Disarm) => f.write_str("call off the trial boot"),
            Step::Slot(SlotStep::Confirm) => f.write_str("make the running slot the good one"),
            Step::Slot(SlotStep::Reject(reason)) => write!(f, "reject the running slot: {reason}"),
            Step::Slot(SlotStep::Extend) => f.write_str("extend the trial of the running slot"),
            Step::DiscardData(Discard::Left) => f.write_str("delete etcd's data"),
            Step::DiscardData(reason) => write!(f, "set etcd's data aside as {reason}"),
            Step::Defragment(_) => f.write_str("begin to defragment"),
            Step::Stage { .. } => f.write_str("begin to build the recovered data"),
            Step::InstallStaged => f.write_str("put the recovered data in place"),
            Step::DropStaged => f.write_str("delete what a recovery left"),
            Step::Call { call, .. } => call.fmt(f),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Call::AddLearner(urls) => write!(f, "add a learner at {}", listed(urls)),
            Call::TakeIntent(claim) => write!(f, "take the turn to {}", claim.change),
            Call::DropIntent { .. } => f.write_str("end the turn"),
            Call::HandOver(member) => write!(f, "hand leadership to {member}"),
            Call::Apply(checked) => checked.change().fmt(f),
            Call::Disarm => f.write_str("disarm the NOSPACE alarm"),
            Call::TryWrite => f.write_str("try a write"),
            Call::KeepSeat(member, _) => write!(f, "keep the seat of {member}"),
            Call::FreeSeat(seat) => write!(f, "end the pause of {}", seat.member),
        }
    }
}
