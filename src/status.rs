//! What `status --json` prints. Programs read it, so fields are added and never renamed.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::{
    model::{Blocker, Cause, ClusterId, Code, Member, MemberId, NodeId, Phase, Token, WallTime},
    plan::{LogPosition, Storage, Uptake},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    pub name: String,
    pub advertised: Vec<IpAddr>,
    pub cluster_id: Option<ClusterId>,
    pub member_id: Option<MemberId>,
    /// What the node waits for. `None` if it is healthy.
    pub blocker: Option<Blocker>,
    pub peers: Vec<Endpoint>,
    pub members: Vec<MemberHealth>,
    pub leader: Option<MemberId>,
    /// `None` once every voter serves with its current settings, and no change is under way.
    pub cluster_blocker: Option<Blocker>,
    pub warnings: Vec<String>,
    pub node_id: NodeId,
    pub version: String,
    pub etcd_version: Option<String>,
    pub etcd_running: bool,
    /// The version that runs. It differs from the installed binary's, `etcd_version`, until a trial
    /// has passed.
    #[serde(default)]
    pub running_etcd_version: Option<String>,
    #[serde(default)]
    pub config_hash: Option<Token>,
    /// How far etcd has taken up the config. `None` from an agent that does not say.
    #[serde(default)]
    pub config_uptake: Option<Uptake>,
    /// The config came from `apply-config --mode try`, and has yet to be applied for good.
    #[serde(default)]
    pub config_is_tentative: bool,
    /// The number of voters that the config asks for.
    #[serde(default)]
    pub size: Option<usize>,
    /// While the member is fenced: the node that is to make its cluster's successor.
    #[serde(default)]
    pub fenced_for: Option<NodeId>,
    #[serde(default)]
    pub alarms: Vec<String>,
    #[serde(default)]
    pub supersedes: Vec<ClusterId>,
    /// How far each reachable node's data goes. Empty while a quorum answers.
    #[serde(default)]
    pub holdings: Vec<LogPosition>,
    /// The stores that snapshots are scheduled for.
    #[serde(default)]
    pub snapshots: BTreeMap<SnapshotStore, StoreStatus>,
    /// The machine's operating system images. `None` unless it is upgraded in place.
    #[serde(default)]
    pub slots: Option<SlotsStatus>,
    /// Why it is not.
    #[serde(default)]
    pub no_slots: Option<String>,
    /// `None` while Kubernetes is off.
    #[serde(default)]
    pub kubernetes: Option<KubernetesStatus>,
    /// How long ago the agent saw all this, in whole seconds, as of the moment that it was asked.
    #[serde(default)]
    pub view_age_seconds: u64,
    /// For the metrics. It changes with every write, which `--watch` would print.
    #[serde(skip)]
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SnapshotStore {
    Local,
    S3,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreStatus {
    /// The name of this cluster's latest verified snapshot there.
    pub newest: Option<String>,
    /// When the newest snapshot was taken, in seconds since 1970.
    pub taken_at: Option<u64>,
    pub problem: Option<String>,
    /// The interval in which this agent last added a snapshot to the store.
    #[serde(skip)]
    pub last_interval: Option<u64>,
}

impl fmt::Display for SnapshotStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SlotsStatus {
    /// The name of the slot that runs.
    pub slot: String,
    pub running: ImageStatus,
    pub idle: Option<ImageStatus>,
    /// The next boot is the idle slot's trial.
    pub armed: bool,
    /// The running slot has yet to become the good one.
    pub on_trial: bool,
    /// Stands until the idle slot is written or tried again.
    pub fell_back: Option<FellBack>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageStatus {
    pub id: Token,
    pub version: String,
    pub etcd_version: String,
}

/// The idle slot's image has failed its trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FellBack {
    /// `None` if the slot is too damaged to say.
    pub image: Option<Token>,
    pub reason: String,
}

impl fmt::Display for FellBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.image {
            Some(image) => write!(f, "the node fell back from the image {image}")?,
            None => f.write_str("the node fell back from its other slot")?,
        }
        write!(f, ": {}", self.reason)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KubernetesStatus {
    /// `None` while every program that is to run is ready, and no change to them is pending.
    pub blocker: Option<Blocker>,
    /// Empty on a node that has no member.
    pub programs: Vec<ProgramStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgramStatus {
    pub name: String,
    /// Of the binary that runs. It is asked for once the program is ready.
    pub version: Option<String>,
    pub running: bool,
    pub ready: bool,
    /// What it says of why it is not ready, or of why it stopped.
    pub problem: Option<String>,
    /// How often it has ended unasked, under this agent.
    pub failures: u64,
    /// When it last started, stopped or became ready.
    pub changed_at: WallTime,
}

impl ProgramStatus {
    /// Its version, its state and what it says, for people.
    pub fn account(&self) -> String {
        let mut account = match (self.ready, self.running) {
            (true, _) => "ready",
            (false, true) => "not ready",
            (false, false) => "stopped",
        }
        .to_owned();
        if let Some(version) = &self.version {
            account = format!("{version}, {account}");
        }
        if let Some(problem) = &self.problem {
            account = format!("{account}: {problem}");
        }
        account
    }
}

/// An endpoint of a peer, and why it fails, if it does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub endpoint: String,
    pub cause: Option<Cause>,
    pub detail: String,
    /// A discovery source lists its host.
    #[serde(default)]
    pub listed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberHealth {
    #[serde(flatten)]
    pub member: Member,
    pub healthy: bool,
    #[serde(default)]
    pub paused_until: Option<WallTime>,
}

impl Status {
    // The names in `alarms`.
    pub const NO_SPACE: &str = "NOSPACE";
    pub const CORRUPT: &str = "CORRUPT";

    /// An idle agent looks every two seconds, so an older view means that something holds it up.
    const USUAL_AGE_SECONDS: u64 = 4;

    pub fn is_old(&self) -> bool {
        self.view_age_seconds > Status::USUAL_AGE_SECONDS
    }

    pub fn starting(node_id: NodeId) -> Status {
        Status::bare(
            Phase::Waiting,
            node_id,
            Blocker::passing(Code::Starting, "the agent is starting"),
        )
    }

    /// For an agent that has nothing to say yet but why it waits.
    pub fn bare(phase: Phase, node_id: NodeId, blocker: Blocker) -> Status {
        Status {
            phase,
            name: String::new(),
            advertised: Vec::new(),
            cluster_id: None,
            member_id: None,
            cluster_blocker: Some(Blocker::new(
                Code::NoQuorum,
                "no cluster is known",
                blocker.hint.clone(),
            )),
            blocker: Some(blocker),
            peers: Vec::new(),
            members: Vec::new(),
            leader: None,
            warnings: Vec::new(),
            node_id,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            etcd_version: None,
            etcd_running: false,
            running_etcd_version: None,
            config_hash: None,
            config_uptake: None,
            config_is_tentative: false,
            size: None,
            fenced_for: None,
            alarms: Vec::new(),
            supersedes: Vec::new(),
            holdings: Vec::new(),
            snapshots: BTreeMap::new(),
            slots: None,
            no_slots: None,
            kubernetes: None,
            view_age_seconds: 0,
            storage: Storage::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Phase;

    const BLOCKER_SOURCE: &str = include_str!("../crates/core/src/model/blocker.rs");
    const PEER_SOURCE: &str = include_str!("../crates/core/src/model/peer.rs");

    /// Reads an enum's variants from the source, since that is the only complete list of them.
    fn variants(source: &str, name: &str) -> Vec<String> {
        let (_, rest) = source.split_once(&format!("pub enum {name} {{")).unwrap();
        let (body, _) = rest.split_once('}').unwrap();

        let variants: Vec<String> = body
            .lines()
            .filter_map(|line| line.trim().strip_suffix(','))
            .filter(|variant| *variant != "Other")
            .map(kebab_case)
            .collect();
        assert!(variants.len() >= 8);
        variants
    }

    fn kebab_case(variant: &str) -> String {
        let mut word = String::new();
        for letter in variant.chars() {
            if letter.is_uppercase() && !word.is_empty() {
                word.push('-');
            }
            word.extend(letter.to_lowercase());
        }
        word
    }

    #[test]
    fn the_docs_explain_every_phase_and_cause() {
        let phases = variants(BLOCKER_SOURCE, "Phase");
        let causes = variants(PEER_SOURCE, "Cause");
        assert_eq!(phases, Phase::ALL.map(|phase| phase.to_string()));

        let docs = include_str!("../docs/status.md");
        for word in phases.iter().chain(&causes) {
            assert!(docs.contains(&format!("`{word}`")), "{word}");
        }
    }

    #[test]
    fn the_runbook_has_a_meaning_and_a_remedy_for_each_code_and_for_no_other() {
        let blockers = include_str!("../docs/runbook.md")
            .split("\n## ")
            .find(|section| section.starts_with("Blockers"))
            .unwrap();

        let mut listed = Vec::new();
        for row in blockers.lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<&str> = row
                .split('|')
                .map(str::trim)
                .filter(|cell| !cell.is_empty())
                .collect();
            assert_eq!(cells.len(), 3, "{row}");
            listed.push(cells[0].trim_matches('`').to_owned());
        }
        listed.sort();

        let mut codes = variants(BLOCKER_SOURCE, "Code");
        codes.sort();
        assert_eq!(listed, codes);
    }
}
