//! What a platform says about the host. It is kept on disk, so that a boot does not depend on the platform's answer.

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
    pub time_servers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Cached {
    format: u32,
    #[serde(flatten)]
    facts: serde_json::Value,
}

fn cached(paths: &Paths) -> Option<Cached> {
    serde_json::from_slice(&fs::read(paths.platform_facts()).ok()?).ok()
}

impl Facts {
    /// It is only a cache, so one that cannot be read is as good as none.
    pub fn load(paths: &Paths) -> Facts {
        let facts = cached(paths)
            .filter(|it| it.format <= FORMAT)
            .and_then(|it| serde_json::from_value::<Facts>(it.facts).ok());
        facts
            .map(|facts| Facts {
                hostname: facts.hostname.as_deref().and_then(super::host_name),
                ..facts
            })
            .unwrap_or_default()
    }

    /// A later release's file is left as it is.
    pub fn save(&self, paths: &Paths) -> Result<(), DiskError> {
        if cached(paths).is_some_and(|it| it.format > FORMAT) {
            return Ok(());
        }
        let json = serde_json::to_value(self).and_then(|facts| {
            serde_json::to_vec_pretty(&Cached {
                format: FORMAT,
                facts,
            })
        });
        disk::make_dir(&paths.state(), 0o700)?;
        disk::replace_durably(&paths.platform_facts(), &json.unwrap_or_default())
    }

    pub fn network(&self) -> Result<Network, Problem> {
        let network = metadata::network(
            self.network_config
                .as_deref()
                .unwrap_or_default()
                .as_bytes(),
        )?;
        Ok(Network {
            time_servers: self
                .time_servers
                .iter()
                .filter_map(|it| Host::parse(it))
                .collect(),
            ..network
        })
    }
}
