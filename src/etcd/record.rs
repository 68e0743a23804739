//! What an agent writes down about the etcd that it starts, so that the next agent can adopt it.

use std::{io, path::Path, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    disk::{self, At, DiskError, Owner},
    model::{Launch, Token},
};

/// Written before etcd starts, for the agent that adopts it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub boot: String,
    #[serde(rename = "launch")]
    pub particulars: Particulars,
    pub log_offset: u64,
    pub relay_port: Option<u16>,
}

impl Record {
    pub fn save(&self, path: &Path) -> Result<(), DiskError> {
        let json = serde_json::to_vec(self)
            .map_err(io::Error::other)
            .at("write", path)?;
        disk::replace(path, &json, 0o600, Owner::default())
    }
}

/// A launch, with what the agent needs to know of it and the planner does not.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Particulars {
    #[serde(flatten)]
    pub launch: Launch,
    /// Hashes the binary's path and every setting. Agents that know no setups go by this alone.
    pub settings: Token,
    /// When the CA that was the issuer at the start ends.
    #[serde(default)]
    pub ca_expires: Option<SystemTime>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_release_29c26e9_opens_and_keeps_all_that_its_agent_reads() {
        let json = include_str!("../../tests/state/29c26e9/run/quorumd/etcd.json");
        let released: serde_json::Value = serde_json::from_str(json).unwrap();
        let record: Record = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(record.particulars.launch.trial, None);

        let mut written = serde_json::to_value(&record).unwrap();
        written["launch"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| released["launch"].get(key).is_some());
        assert_eq!(written, released);
    }
}
