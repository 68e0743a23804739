//! The planner's input: what the agent sees of its config, its own node and the others.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    Blocker, Cause, Contents, Culprit, Data, ExtraArgs, Moment, Origin, Peer, Placement, Process,
    Request, Setup, Signers, Slots, Staging, Stop, Token, Vitals, WallTime,
};

/// Everything that the planner is told, apart from the stored state.
#[derive(Clone, Debug)]
pub struct Observation {
    pub now: Moment,
    pub wall: WallTime,
    pub policy: Policy,
    pub local: Local,
    pub discovery: Discovery,
    /// Every host that is probed, this node included.
    pub peers: Vec<Peer>,
    pub request: Option<Request>,
    /// An operator has just given this node the config that it already had, which asks for another
    /// try of its setup.
    pub asks_again: bool,
    /// Fresh randomness, for a step that needs some.
    pub entropy: Token,
}

/// The settings of the config that the planner's rules depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// How many voters the cluster should have, if the config says.
    pub size: Option<usize>,
    /// The nodes may found a cluster without an operator's `bootstrap`.
    pub auto_bootstrap: bool,
    /// How long a member has to be dead before it may be replaced. `None` is never.
    pub replace_after: Option<Duration>,
    /// Subnets say which network etcd belongs on, so any address that is selected is on the right
    /// one.
    pub has_subnets: bool,
    pub upkeep: Upkeep,
    /// How long a new setup has to serve before it goes further.
    pub soak: Duration,
    /// How long an image on trial has from its kernel's start until its etcd runs.
    pub boot_timeout: Duration,
}

/// The maintenance of the database that the agent does unasked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Upkeep {
    /// Defragment this node's member when that is due.
    pub defragment: bool,
    /// Clear the NOSPACE alarm once there is room again.
    pub disarm: bool,
}

/// What the agent sees on its own node.
#[derive(Clone, Debug)]
pub struct Local {
    /// Drawn at each start of the agent. It tells apart two agents that run from copies of one
    /// disk.
    pub instance: Token,
    /// Where etcd should run now, or why no address will do.
    pub placement: Result<Placement, Blocker>,
    pub agent_version: &'static str,
    /// The hash of the config's content.
    pub config: Token,
    /// The config's `clusterName`.
    pub cluster_name: Option<String>,
    pub cas: Cas,
    /// A hash of what etcd reads when it starts and is this node's alone: its name and its
    /// listening subnets.
    pub identity: Token,
    /// The setup that the node is asked for: the installed binary with the config's settings. Or
    /// why that binary is of no use.
    pub wanted: Result<Setup, Blocker>,
    /// Why the installed binary refuses the config's flags, in its own words.
    pub flag_refusal: Option<String>,
    /// Why the binary of the kept setup cannot be run.
    pub kept_problem: Option<String>,
    /// What keeps any etcd from starting here, such as a full disk.
    pub fault: Option<Blocker>,
    /// Why the stored state could not be read, until a new one is stored.
    pub state_damage: Option<String>,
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
    /// What those words blame.
    pub culprit: Culprit,
    pub vitals: Vitals,
    /// Free bytes on etcd's disk.
    pub free_bytes: u64,
    /// The size of that disk.
    pub disk_bytes: u64,
    /// The cloud is about to take this machine away, so the node begins nothing new.
    pub is_terminating: bool,
    /// The running etcd has taken its data from the leader as a snapshot.
    pub applied_snapshot: bool,
    /// This node's member is being defragmented.
    pub defragmenting: bool,
    /// etcd is sending a snapshot through the agent.
    pub snapshotting: bool,
    /// The last log entry that the data shows to be committed. Only measured while no quorum
    /// answers.
    pub committed: Option<u64>,
    /// The data that a recovery has finished building, beside etcd's own. It survives a power cut.
    pub staged: Data,
    pub staging: Staging,
    /// `None` on a machine that is not upgraded in place.
    pub slots: Option<Slots>,
    /// What Kubernetes's programs have yet to do, before this boot is known to run them. Only the
    /// verdict on an image goes by it.
    pub kubernetes_awaited: Option<String>,
}

/// The fingerprints of a config's CAs. Each list has the issuing one first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cas {
    pub etcd: Vec<Token>,
    pub machine: Vec<Token>,
    pub signers: Signers,
}

impl Cas {
    /// Whether etcd, trusting these, has every certificate of the issuing CA. After a renewal the
    /// config may have several, of which only one is still valid.
    pub fn is_issuer_among(&self, trusted: &[Token]) -> bool {
        let issuer = self.etcd.first().map(|ca| self.signers.of(*ca));
        self.etcd
            .iter()
            .filter(|ca| Some(self.signers.of(**ca)) == issuer)
            .all(|ca| trusted.contains(ca))
    }
}

/// A config that this node has been given and has yet to take.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub received: Moment,
    pub cas: Cas,
    /// Its etcd CA has expired, or is not valid yet.
    pub is_ca_out_of_date: bool,
    pub flags: ExtraArgs,
    /// What [`Local::identity`] would be under this config.
    pub identity: Token,
    /// Where etcd would run under this config. `None` if no address would do.
    pub placement: Option<Placement>,
}

/// How the search for other nodes is going. The hosts that it found are [`Observation::peers`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Discovery {
    /// The config has a list of hosts, or a way to get one.
    pub has_sources: bool,
    /// The config has a control-plane endpoint.
    pub has_endpoint: bool,
    /// Some look-up has not finished yet.
    pub pending: bool,
    /// A source lists one of this node's own addresses.
    pub lists_this_node: bool,
    pub listings: Vec<Listing>,
    /// Of the listings with several addresses, the addresses that are certainly this node's.
    pub listed_at: Vec<IpAddr>,
    /// Sources that answered with an error, which may hide a cluster.
    pub failed_sources: Vec<String>,
    /// Hints that answered with an error. They block nothing.
    pub failed_hints: Vec<String>,
    /// The addresses of each name that has been looked up, this node's own among them.
    pub resolved: BTreeMap<String, Vec<IpAddr>>,
    pub unresolved: Vec<Unresolved>,
    /// Why the snapshot stores forbid automatic founding: one holds a snapshot, or cannot be read.
    pub snapshot_veto: Option<Blocker>,
}

/// One thing that a source lists: an address, a name or a server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub addresses: Vec<IpAddr>,
    /// This node holds one of the addresses.
    pub has_this_node: bool,
}

/// A host name or a listed server with no address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unresolved {
    pub name: String,
    pub origin: Origin,
    pub cause: Cause,
    pub detail: String,
}
