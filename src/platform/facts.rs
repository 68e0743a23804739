//! What a platform says about the host. It is kept on disk, so that a boot does not depend on the
//! platform's answer.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::{
    config::{Problem, metadata},
    disk::{self, DiskError},
    net::{Host, Network},
    paths::Paths,
};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub hostname: Option<String>,
    /// cloud-init's `network-config`.
    pub network_config: Option<String>,
    /// A config drive describes a network, in a format that is not read.
    #[serde(default)]
    pub has_unread_network: bool,
    pub time_servers: Vec<String>,
}

/// The file on disk. Its facts stay untyped until the format is known to be one this release reads.
#[derive(Serialize, Deserialize)]
struct Cached {
    format: u32,
    #[serde(flatten)]
    facts: serde_json::Value,
}

impl Cached {
    fn read(paths: &Paths) -> Option<Cached> {
        let json = fs::read(paths.platform_facts()).ok()?;
        serde_json::from_slice(&json).ok()
    }
}

impl Facts {
    /// The file is only a cache, so one that cannot be read is as good as none.
    pub fn load(paths: &Paths) -> Facts {
        let mut facts: Facts = match Cached::read(paths) {
            Some(cached) if cached.format <= FORMAT => {
                serde_json::from_value(cached.facts).unwrap_or_default()
            }
            _ => Facts::default(),
        };
        facts.hostname = facts.hostname.as_deref().and_then(host_name);
        facts
    }

    /// A later release's file is left as it is.
    pub fn save(&self, paths: &Paths) -> Result<(), DiskError> {
        if Cached::read(paths).is_some_and(|cached| cached.format > FORMAT) {
            return Ok(());
        }
        let json = self.to_json().unwrap_or_default();
        disk::make_dir(&paths.state(), 0o700)?;
        disk::replace_durably(&paths.platform_facts(), &json)
    }

    fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec_pretty(&Cached {
            format: FORMAT,
            facts: serde_json::to_value(self)?,
        })
    }

    /// The network that the platform asks for, and a warning for each part that is skipped.
    pub fn network(&self) -> (Network, Vec<Problem>) {
        let text = self.network_config.as_deref().unwrap_or_default();
        let (mut network, mut problems) = metadata::network(text.as_bytes());
        if self.has_unread_network {
            let cause =
                "a config-2 drive's network is not read; use a cidata volume, or the config";
            problems.push(Problem::general(cause));
        }
        network.time_servers = self
            .time_servers
            .iter()
            .filter_map(|server| Host::parse(server))
            .collect();
        (network, problems)
    }
}

/// The text as a DNS name, if it is one.
pub(super) fn host_name(text: &str) -> Option<String> {
    Host::parse(text.trim())?.into_name()
}

pub(super) fn lossy_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
