use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Blocker, Cause, ClusterId, ExtraArgs, MemberId, Moment, Origin, Peer, Permit, Release, Setup,
    Token, Trial,
};

/// Everything that the planner is told, apart from the stored state.
#[derive(Clone, Debug)]
pub struct Observation {
    pub now: Moment,
    pub policy: Policy,
    pub local: Local,
    pub discovery: Discovery,
    pub peers: Vec<Peer>,
    pub request: Option<Request>,
    /// An operator has just given this node the config that it already had, which asks for another try of its setup.
    pub asks_again: bool,
    /// Fresh randomness, for a step that needs some.
    pub entropy: Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub size: Option<usize>,
    pub auto_bootstrap: bool,
    /// `None` is never.
    pub replace_after: Option<Duration>,
    /// Subnets say which network etcd belongs on, so any address that is selected is on the right one.
    pub has_subnets: bool,
    pub upkeep: Upkeep,
    /// How long a new setup has to serve before it goes further.
    pub soak: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Upkeep {
    pub defragment: bool,
    pub disarm: bool,
}

#[derive(Clone, Debug)]
pub struct Local {
    pub instance: Token,
    /// Where etcd should run now, or why no address will do.
    pub placement: Result<Placement, Blocker>,
    pub agent_version: &'static str,
    /// The hash of the config's content.
    pub config: Token,
    pub cas: Cas,
    /// Stands for what etcd reads when it starts and is this node's alone: its name and its listening subnets.
    pub identity: Token,
    /// The installed binary with the config's settings, or why that binary is of no use.
    pub wanted: Result<Setup, Blocker>,
    /// The installed binary's own words against the config's flags.
    pub flag_refusal: Option<String>,
    /// Why the binary of the kept setup cannot be run.
    pub kept_problem: Option<String>,
    /// What keeps any etcd from starting here, such as a full disk.
    pub fault: Option<Blocker>,
    pub data: Data,
    pub contents: Contents,
    pub process: Process,
    /// How the last etcd ended, until the next one starts.
    pub last_stop: Option<Stop>,
    /// The CA that was the issuer when the running etcd started has expired.
    pub runs_on_expired_ca: bool,
    /// The config's etcd CA has expired.
    pub has_ca_expired: bool,
    /// etcd's own words for why it last stopped, until it answers again.
    pub last_failure: Option<String>,
    /// Free bytes on etcd's disk.
    pub free_bytes: u64,
    /// The cloud is about to take this machine away, so it begins nothing new.
    pub is_terminating: bool,
    /// The running etcd has taken its data from the leader as a snapshot.
    pub applied_snapshot: bool,
    pub defragmenting: bool,
    /// etcd is sending a snapshot through the agent.
    pub snapshotting: bool,
    /// The last log entry that the data shows to be committed. Only measured while no quorum answers.
    pub committed: Option<u64>,
    /// The data that a recovery has finished building, beside etcd's own. It survives a power cut.
    pub staged: Data,
    pub staging: Staging,
}

/// The fingerprints of a config's CAs. Each list has the issuing one first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cas {
    pub etcd: Vec<Token>,
    pub machine: Vec<Token>,
}

/// A config that this node has been given and has yet to take.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub received: Moment,
    pub cas: Cas,
    pub flags: ExtraArgs,
    pub identity: Token,
    pub placement: Option<Placement>,
}

/// What a member's files say about which etcd can open them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// The cluster's version or the storage's, whichever is higher, as read while etcd was stopped.
    pub release: Option<Release>,
    /// The members that the database lists as learners. Only read while an upgrade to 3.6 is asked for.
    pub learners: Vec<MemberId>,
    /// The next start replays log entries that etcd 3.7 cannot read. Only measured on 3.6, like the next.
    pub replays_v2_entries: bool,
    /// etcd may still hold such entries for a member that is behind.
    pub keeps_v2_entries: bool,
    pub database_bytes: u64,
}

/// The work of building a new cluster's data for the current request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Staging {
    #[default]
    Idle,
    /// With what it is doing.
    Working(String),
    Failed(String),
    Done {
        cluster: ClusterId,
        member: MemberId,
        supersedes: Vec<ClusterId>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub advertised: Vec<IpAddr>,
    /// Empty means every address.
    pub listen: Vec<IpAddr>,
}

impl Placement {
    /// Whether an etcd that was started here can stand in for one started at `wanted`.
    pub fn covers(&self, wanted: &Placement) -> bool {
        let listens = wanted
            .listen
            .iter()
            .all(|address| self.listen.contains(address));
        self.advertised == wanted.advertised
            && listens
            && self.listen.is_empty() == wanted.listen.is_empty()
    }
}

/// What an etcd process was started with.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Launch {
    pub placement: Placement,
    /// Its peer traffic goes through the agent's relay, because members are not where they are registered.
    pub relayed: bool,
    #[serde(default)]
    pub identity: Token,
    /// Blank for an adopted etcd whose agent did not record it.
    #[serde(default)]
    pub setup: Setup,
    /// The trial is over once the setup is the kept one.
    #[serde(default)]
    pub trial: Option<Trial>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stop {
    /// The agent stopped it, with the permit that its step carried.
    Planned(Option<Permit>),
    /// It ended by itself, or its binary could not be run.
    Exited(Launch),
    /// It ended on hearing that its member was removed.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Process {
    Stopped { retry_at: Moment },
    Running { launch: Launch, since: Moment },
}

/// The state of etcd's data directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Data {
    Empty,
    /// Files, but no WAL that has recorded a term. A first start that was cut short leaves this.
    Partial,
    Member {
        cluster: ClusterId,
        member: MemberId,
    },
    /// It may hold anything, so it is never taken for empty.
    Unreadable(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Discovery {
    /// Some look-up has not finished yet.
    pub pending: bool,
    /// A source lists one of this node's own addresses.
    pub lists_this_node: bool,
    pub failed_sources: Vec<String>,
    /// Hints that answered with an error. They block nothing.
    pub failed_hints: Vec<String>,
    pub unresolved: Vec<Unresolved>,
    /// What the snapshot stores have against automatic founding.
    pub snapshot_veto: Option<Blocker>,
}

/// A host name or a listed server with no address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unresolved {
    pub name: String,
    pub origin: Origin,
    pub cause: Cause,
    pub detail: String,
}

/// An operator's command that is waiting for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub operation: Operation,
    pub token: Token,
    pub received: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Bootstrap,
    Leave,
    /// Leave before a reset, if this node has a member of its own.
    Vacate,
    Remove(MemberId),
    /// Hand leadership to another voter.
    Forfeit,
    Restart,
    Defragment,
    /// Reboot the machine once the cluster can spare its member.
    Reboot,
    Recover(Recovery),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// Otherwise from this node's own data.
    pub from_snapshot: bool,
    /// Only checks, and says what would happen.
    pub is_dry_run: bool,
    /// Goes past nodes that cannot say whether a quorum answers.
    pub is_forced: bool,
}
