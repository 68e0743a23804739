use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Maintenance,
    Waiting,
    Founding,
    Joining,
    Learner,
    Voter,
    Standby,
    Retired,
}

/// The kinds of thing that a node waits for. `docs/runbook.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    NoConfig,
    ConfigSource,
    NoAddress,
    Certificates,
    Disk,
    DataUnreadable,
    EtcdBinary,
    EtcdVersion,
    EtcdFailed,
    Starting,
    Discovering,
    DiscoveryFailed,
    PeersUnreachable,
    TooFewNodes,
    ConfigDiffers,
    NeedsBootstrap,
    Agreeing,
    ClusterExists,
    NoQuorum,
    Denied,
    WrongCa,
    UnreadableReport,
    SplitCluster,
    Clone,
    AddressTaken,
    Queued,
    CatchingUp,
    ClusterFull,
    QuorumAtRisk,
    NoSpace,
    Corrupt,
    SnapshotExists,
    Recovering,
    Changing,
    Degraded,
    OnTrial,
    TrialFailed,
    HeldBack,
    Downgrading,
    Retired,
    /// A code from a later release.
    #[serde(other)]
    Other,
}

/// What a node waits for, why, and what an operator can do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocker {
    pub code: Code,
    pub message: String,
    pub hint: String,
}

impl Blocker {
    pub fn new(code: Code, message: impl Into<String>, hint: impl Into<String>) -> Blocker {
        Blocker {
            code,
            message: message.into(),
            hint: hint.into(),
        }
    }

    /// For a wait that ends by itself.
    pub fn passing(code: Code, message: impl Into<String>) -> Blocker {
        Blocker::new(code, message, "Nothing to do: this ends by itself.")
    }

    /// The message and the hint as one text.
    pub fn explained(&self) -> String {
        format!("{}. {}", self.message, self.hint)
    }
}

impl Phase {
    pub const ALL: [Phase; 8] = {
        use Phase::*;
        [
            Maintenance,
            Waiting,
            Founding,
            Joining,
            Learner,
            Voter,
            Standby,
            Retired,
        ]
    };
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
