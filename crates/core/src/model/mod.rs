//! The vocabulary that the planner shares with the rest of the agent. Plain data: no I/O and no clock.

mod blocker;
mod id;
mod intent;
mod member;
mod moment;
mod observation;
mod peer;
mod report;
mod setup;
mod stored;
mod trial;
mod version;

pub use blocker::{Blocker, Code, Phase};
pub use id::{ClusterId, MemberId, NodeId, Token};
pub use intent::{Change, Claim, Intent, Revision};
pub use member::{CLIENT_PORT, Member, PEER_PORT, Roster, Url, majority};
pub use moment::Moment;
pub use observation::{
    Cas, Contents, Data, Discovery, Launch, Local, Observation, Operation, Placement, Policy,
    Process, Proposal, Recovery, Request, Staging, Stop, Unresolved, Upkeep,
};
pub use peer::{Cause, Database, EtcdView, Failure, Origin, Peer, Probe, RaftView, Rebuff};
pub use report::{Report, Trust};
pub use setup::{ExtraArgs, Setup, fnv};
pub use stored::{Attempt, Ballot, Charter, Discard, Founder, Membership, Role, Stage, Stored};
pub use trial::{Marks, Permit, Rollout, Trial};
pub use version::{Release, Version};

/// A size for a message.
pub fn readable_size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        _ => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
    }
}

/// Lists items for a message: `a, b, c`.
pub fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}
