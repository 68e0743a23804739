//! The config in force, with what follows from it on this host.

use std::sync::Arc;

use crate::{
    config::Config,
    etcd::Binary,
    hash,
    model::{Cas, ExtraArgs, NodeId, Token, listed},
    net::HostNames,
    platform::Facts,
};

#[derive(Clone)]
pub struct Settings {
    pub config: Arc<Config>,
    pub cas: Cas,
    pub names: HostNames,
    /// The config was given to a node that had it already.
    pub is_repeat: bool,
    /// The last change of the config left Kubernetes's settings as they were.
    pub inherits_kubernetes: bool,
}

impl Settings {
    pub fn new(config: Arc<Config>, facts: &Facts, node: NodeId) -> Settings {
        Settings {
            cas: config.cas(),
            names: host_names(&config, facts, node),
            config,
            is_repeat: false,
            inherits_kubernetes: false,
        }
    }

    /// The settings for a config that takes the place of this one.
    pub fn followed_by(&self, config: Arc<Config>, facts: &Facts, node: NodeId) -> Settings {
        let is_repeat = config.hash == self.config.hash;
        let inherits_kubernetes = if is_repeat {
            self.inherits_kubernetes
        } else {
            config.kubernetes == self.config.kubernetes
        };
        Settings {
            is_repeat,
            inherits_kubernetes,
            ..Settings::new(config, facts, node)
        }
    }

    pub fn identity(&self) -> Token {
        identity(&self.config, &self.names)
    }

    /// Hashes all that etcd is started with. It must come out the same in every release, or
    /// replacing the agent alone would restart etcd.
    pub fn launch_hash(&self, binary: &Binary, flags: &ExtraArgs, trusted_pem: &str) -> Token {
        let binary = (
            binary.path.to_string_lossy(),
            binary.version.to_string(),
            binary.user,
        );
        let listen = listed(&self.config.addresses.listen);
        hash::of_json(&(binary, &self.names.short, flags, listen, trusted_pem))
    }
}

/// The config's hostname comes first, then the platform's, then the host's own.
pub fn host_names(config: &Config, facts: &Facts, node: NodeId) -> HostNames {
    let given = config.hostname.as_deref().or(facts.hostname.as_deref());
    HostNames::of_this_host(given, node)
}

/// Hashes the settings that are this member's alone, so that a change to them is no trial.
pub fn identity(config: &Config, names: &HostNames) -> Token {
    hash::of_json(&(&names.short, listed(&config.addresses.listen)))
}
