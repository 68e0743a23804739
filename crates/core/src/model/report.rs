//! The one message that agents exchange.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{ClusterId, Code, Marks, Member, MemberId, NodeId, Rebuff, Revision, Role, Token};

/// What an agent tells every other agent about itself. It is the only message between agents:
/// nobody gives orders. In the comments on the fields, "it" is the agent that reports.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: NodeId,
    /// Differs between two agents that run from copies of one disk.
    pub instance: Token,
    pub role: Role,
    /// The addresses that it has chosen for its etcd.
    pub advertised: Vec<IpAddr>,
    /// The number of voters that its config asks for.
    pub size: Option<usize>,
    pub etcd_runs: bool,
    /// Its etcd answers on either port, with or without a quorum.
    pub etcd_answers: bool,
    /// Its etcd answered its latest linearizable read.
    pub serving: bool,
    /// The intent that its latest linearizable read showed.
    pub intent_read: Option<Revision>,
    /// The leader at the time of its latest linearizable read.
    pub leader: Option<MemberId>,
    /// Its etcd has yet to be restarted with new settings, which nothing holds back.
    pub restart_pending: bool,
    /// Members that it has seen neither serve nor advance for `replaceAfter`.
    pub dead: Vec<MemberId>,
    /// An intent that it has seen stand for longer than its holder may use it.
    pub abandoned_intent: Option<Revision>,
    /// It claims the turn. This stands in for the intent key while that cannot be written. A member
    /// on trial sets it too, since that holds off agents that know nothing of trials.
    pub wants_turn: bool,
    /// Its database is due to be defragmented, or is being.
    #[serde(default)]
    pub fragmented: bool,
    /// It is carrying out an operator's recovery.
    #[serde(default)]
    pub recovering: bool,
    /// The last log entry that its member knows to be committed. Only measured while its cluster
    /// has no quorum.
    #[serde(default)]
    pub committed: Option<u64>,
    /// The agent's own version.
    #[serde(default)]
    pub version: Option<String>,
    /// The hash of its config's content.
    #[serde(default)]
    pub config: Option<Token>,
    /// The CAs that it uses. `None` from an agent that does not say.
    #[serde(default)]
    pub trust: Option<Trust>,
    /// Its own etcd turns it away, so it cannot tell whether that serves.
    #[serde(default)]
    pub rebuff: Option<Rebuff>,
    /// The ID of the image or the setup that it has on trial.
    #[serde(default)]
    pub trial: Option<Token>,
    /// `wants_turn` is set for the trial alone.
    #[serde(default)]
    pub only_holds: bool,
    /// The failed trials that it knows of, its own and those of others.
    #[serde(default)]
    pub marks: Marks,
    /// Why it will not start on the setup that it is asked for.
    #[serde(default)]
    pub held_back: Option<Code>,
    /// It has the intent key, or is about to ask for it. This is for agents that cannot read the
    /// key.
    #[serde(default)]
    pub holds_key: bool,
    /// Its member is starting or being defragmented, and is expected back.
    #[serde(default)]
    pub paused: bool,
    /// A revision above every one that it has seen.
    #[serde(default)]
    pub revision_ceiling: Option<Revision>,
    /// As the leader, it could send a new member log entries that etcd 3.7 cannot read.
    #[serde(default)]
    pub keeps_v2_entries: bool,
    /// Its etcd serves, or is getting closer to that. `None` from an agent that does not say.
    #[serde(default)]
    pub advances: Option<bool>,
    /// Its member is to leave the cluster.
    #[serde(default)]
    pub leaving: bool,
    /// Its `clusterName`, and those that it had before. Empty while its config has none.
    #[serde(default)]
    pub cluster_names: Vec<String>,
    /// The members that its etcd reaches only through the relay, at the URLs that it dials.
    #[serde(default)]
    pub relayed_to: Vec<Member>,
    /// Of the names and servers with several addresses, the addresses that are certainly its own.
    #[serde(default)]
    pub listed_at: Vec<IpAddr>,
    /// Its release knows of pauses and fences.
    #[serde(default)]
    pub heeds_pauses: bool,
    /// It has been asked to lift the fence in its role, so nobody may rely on that.
    #[serde(default)]
    pub lifts_fence: bool,
}

/// The CAs that a node uses now, by their fingerprints.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trust {
    /// The CA that signs the certificates that this node's etcd shows.
    pub etcd_issuer: Option<Token>,
    /// The CAs that the running etcd read at its start, which may be older than the config's. Empty
    /// while none runs.
    pub running_etcd: Vec<Token>,
    /// The machine CAs, the issuing one first.
    pub machine: Vec<Token>,
    #[serde(default)]
    pub signers: Signers,
}

/// For each CA's fingerprint, the hash of its subject and key. A renewed CA has a new fingerprint,
/// and is the same signer: whoever trusts either certificate accepts what the other issues.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signers(pub BTreeMap<Token, Token>);

impl Signers {
    /// A CA of which nothing is known is a signer of its own.
    pub fn of(&self, ca: Token) -> Token {
        self.0.get(&ca).copied().unwrap_or(ca)
    }

    pub fn of_each(&self, cas: &[Token]) -> Vec<Token> {
        cas.iter().map(|ca| self.of(*ca)).collect()
    }
}

impl Report {
    /// Whether the agent wants the turn for a change, and not only to hold off others during a
    /// trial.
    pub fn claims_turn(&self) -> bool {
        self.wants_turn && !self.only_holds
    }

    /// The node's member in this cluster, if it has one.
    pub fn member_of(&self, cluster: ClusterId) -> Option<MemberId> {
        match self.role.membership() {
            Some(membership) if membership.cluster == cluster => Some(membership.member),
            _ => None,
        }
    }
}
