//! The vocabulary that the planner shares with the rest of the agent. Plain data: no I/O and no
//! clock.
//!
//! Start with [`Observation`], which is what the agent sees, and [`Stored`], which is what it
//! keeps. From those two the planner makes a step, a [`Report`] for the other agents and a
//! [`Blocker`] for people.

mod blocker;
mod data;
mod id;
mod intent;
pub mod kubernetes;
mod member;
mod moment;
mod observation;
mod pause;
mod peer;
mod process;
mod report;
mod request;
mod roster;
mod setup;
mod slots;
mod stored;
mod trial;
mod url;
mod version;

pub use blocker::{Blocker, Code, Phase};
pub use data::{Contents, Data, Staging};
pub use id::{ClusterId, MemberId, NodeId, Token};
pub use intent::{Change, Claim, Intent, Revision};
pub use member::Member;
pub use moment::{Moment, WallTime};
pub use observation::{
    Cas, Discovery, Listing, Local, Observation, Policy, Proposal, Unresolved, Upkeep,
};
pub use pause::{KeptSeat, Pause};
pub use peer::{Cause, Database, EtcdView, Failure, Origin, Peer, Probe, RaftView, Rebuff};
pub use process::{Culprit, Launch, Placement, Process, Progress, Stop, Vitals};
pub use report::{Report, Signers, Trust};
pub use request::{Operation, Recovery, Request};
pub use roster::{Roster, majority};
pub use setup::{ExtraArgs, Setup, fnv, go_integer};
pub use slots::{Boot, Image, Slots};
pub use stored::{
    Attempt, Ballot, Charter, Discard, Fence, Founder, Membership, Role, Stage, Stored,
};
pub use trial::{Marks, Permit, Rollout, Trial};
pub use url::{CLIENT_PORT, PEER_PORT, Url};
pub use version::{Release, Version};

/// A size for a message.
pub fn readable_size(bytes: u64) -> String {
    const KIB: u64 = 1 << 10;
    const MIB: u64 = 1 << 20;

    if bytes < MIB {
        format!("{} KiB", bytes.div_ceil(KIB))
    } else {
        format!("{:.1} MiB", bytes as f64 / MIB as f64)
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
