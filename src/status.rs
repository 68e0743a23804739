//! What `status --json` prints. Programs read it, so fields are added and never renamed.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::{Blocker, Cause, ClusterId, Code, Member, MemberId, NodeId, Phase};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    pub name: String,
    pub advertised: Vec<IpAddr>,
    pub cluster_id: Option<ClusterId>,
    pub member_id: Option<MemberId>,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub endpoint: String,
    pub cause: Option<Cause>,
    pub detail: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberHealth {
    #[serde(flatten)]
    pub member: Member,
    pub healthy: bool,
}

impl Status {
    pub fn starting(node_id: NodeId) -> Status {
        Status::bare(Phase::Waiting, node_id, Blocker::passing(Code::Starting, "the agent is starting"))
    }

    /// For an agent that has nothing to say yet but why it waits.
    pub fn bare(phase: Phase, node_id: NodeId, blocker: Blocker) -> Status {
        Status {
            phase,
            name: String::new(),
            advertised: Vec::new(),
            cluster_id: None,
            member_id: None,
            cluster_blocker: Some(Blocker::new(Code::NoQuorum, "no cluster is known", blocker.hint.clone())),
            blocker: Some(blocker),
            peers: Vec::new(),
            members: Vec::new(),
            leader: None,
            warnings: Vec::new(),
            node_id,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            etcd_version: None,
            etcd_running: false,
        }
    }
}

#[cfg(test)]
mod tests {
    /// Reads the variants from the source, since that is the only complete list of them.
    #[test]
    fn the_docs_explain_every_phase_code_and_cause() {
        let (blocker, probe) = (include_str!("model/blocker.rs"), include_str!("model/probe.rs"));
        for (source, name) in [(blocker, "Phase"), (blocker, "Code"), (probe, "Cause")] {
            let body = source.split_once(&format!("pub enum {name} {{")).unwrap().1.split_once('}').unwrap().0;
            let variants: Vec<&str> = body.lines().filter_map(|line| line.trim().strip_suffix(',')).collect();
            assert!(variants.len() >= 8);
            for variant in variants.into_iter().filter(|variant| *variant != "Other") {
                let dash = |letter: char| {
                    if letter.is_uppercase() { format!("-{}", letter.to_lowercase()) } else { letter.into() }
                };
                let written: String = variant.chars().map(dash).collect();
                assert!(include_str!("../docs/status.md").contains(&format!("`{}`", &written[1..])), "{variant}");
            }
        }
    }
}
