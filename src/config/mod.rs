//! Turns a Talos machine config, with one optional document of ours, into validated settings.

mod clouds;
mod documents;
mod extra_args;
mod field;
mod generate;
pub mod metadata;
mod network;
mod problem;
mod quorum;
mod redact;
#[cfg(test)]
mod schema;
mod snapshots;
mod talos;
mod talosconfig;
#[cfg(test)]
mod tests;
mod yaml;

use std::{cell::RefCell, fs::File, io::Read, net::SocketAddr, path::Path, time::Duration};

pub use clouds::{Aws, Hcloud};
use documents::Documents;
pub use generate::{Blueprint, generate, renew_talosconfig};
pub use problem::Problem;
pub use redact::without_flag_secrets;
use rustls::pki_types::CertificateDer;
pub use snapshots::{Credentials, Encryption, S3, Secret, Snapshots, parse_base_url, region};
pub use talosconfig::{Talosconfig, talosconfig};

use crate::{
    model::{Cas, ExtraArgs, Policy, Token, Upkeep},
    net::{Address, AddressRules, Host, Network},
    pki::{Authority, fingerprint},
};

pub const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub hostname: Option<String>,
    pub machine_ca: Authority,
    /// More CAs that the API trusts, during a rotation.
    pub accepted_cas: Vec<CertificateDer<'static>>,
    /// Extra names for the API's certificate. They never reach etcd's.
    pub api_sans: Vec<Host>,
    pub etcd_ca: Authority,
    pub control_plane: Option<Endpoint>,
    /// Serves only to ask the Kubernetes API where its servers are.
    pub kubernetes_ca: Option<Authority>,
    pub addresses: AddressRules,
    pub extra_args: ExtraArgs,
    pub network: Network,
    pub install: Install,
    pub quorum: Quorum,
    pub warnings: Vec<Problem>,
    /// The whole config without its secrets.
    pub redacted: String,
    /// The same for two configs that differ only in comments, layout or the order of keys.
    pub hash: Token,
}

/// Where a node that booted over the network keeps its state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Install {
    pub disk: Option<String>,
    pub wipe: bool,
    /// In Talos it outranks `disk`, which may then be a default that names the wrong one.
    pub has_selector: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

/// The settings of our own document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quorum {
    pub size: Option<usize>,
    pub auto_bootstrap: bool,
    pub replace_after: Option<Duration>,
    pub static_hosts: Vec<Host>,
    pub srv_domain: Option<String>,
    pub hcloud: Option<Hcloud>,
    pub aws: Option<Aws>,
    pub certificate_lifetime: Duration,
    pub extra_sans: Vec<Host>,
    /// Its members may read the client certificate's key.
    pub client_group: Option<String>,
    pub snapshots: Snapshots,
    pub defragment: bool,
    pub disarm: bool,
    pub soak: Duration,
    pub metrics: Option<SocketAddr>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Config, Problem> {
        Config::parse(&read_bytes(path)?)
    }

    pub fn superseding(mut self, file: &Path) -> Config {
        let cause = format!(
            "this config came from apply-config, and holds until {} changes",
            file.display()
        );
        self.warnings.push(Problem::general(cause));
        self
    }

    pub fn parse(bytes: &[u8]) -> Result<Config, Problem> {
        let nodes = yaml::parse(as_text(bytes)?, 0)?;
        let warnings = RefCell::default();
        let documents = Documents::sort(&nodes, &warnings)?;
        let mut config = talos::read(&documents, quorum::read(&documents)?)?;

        config.warnings = warnings.take();
        config.redacted = redact::redacted(&nodes);
        config.hash =
            crate::hash::of_json(&nodes.iter().map(yaml::Node::content).collect::<Vec<_>>());
        config.warnings.sort_by_key(|warning| warning.line);
        if !config.quorum.has_discovery() {
            let leads = if config.control_plane.is_some() {
                "only through the control-plane endpoint"
            } else {
                "nowhere"
            };
            let cause =
                format!("no discovery is configured, so a new node looks for its cluster {leads}");
            config.warnings.push(Problem::general(cause));
        }
        Ok(config)
    }

    /// Refuses subnets that would leave a member without an address.
    pub fn check_subnets(&self, next: &Config, held: &[Address]) -> Result<(), String> {
        match (
            self.addresses.select(held, &[], &[]),
            next.addresses.select(held, &[], &[]),
        ) {
            (Ok(_), Err(blocker)) => Err(format!("with the new subnets {}", blocker.message)),
            _ => Ok(()),
        }
    }

    pub fn policy(&self) -> Policy {
        let Quorum {
            size,
            auto_bootstrap,
            replace_after,
            defragment,
            disarm,
            soak,
            ..
        } = self.quorum;
        let upkeep = Upkeep { defragment, disarm };
        Policy {
            size,
            auto_bootstrap,
            replace_after,
            has_subnets: self.addresses.has_subnets(),
            upkeep,
            soak,
        }
    }

    pub fn cas(&self) -> Cas {
        let etcd = self.etcd_ca.trusted.iter().map(fingerprint).collect();
        let machine = self
            .machine_ca
            .trusted
            .iter()
            .chain(&self.accepted_cas)
            .map(fingerprint)
            .collect();
        Cas { etcd, machine }
    }

    /// Every CA that the API trusts, the issuing one first.
    pub fn machine_cas(&self) -> Vec<CertificateDer<'static>> {
        [&self.machine_ca.trusted[..], &self.accepted_cas].concat()
    }
}

impl Quorum {
    fn has_discovery(&self) -> bool {
        !self.static_hosts.is_empty() || self.has_lookups()
    }

    fn has_lookups(&self) -> bool {
        self.srv_domain.is_some() || self.hcloud.is_some() || self.aws.is_some()
    }
}

/// Reads one byte more than a config may have, so that an endless file is refused at once.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes)
        .map_err(|error| Problem::general(format!("cannot be read: {error}")))
}

fn as_text(bytes: &[u8]) -> Result<&str, Problem> {
    if bytes.len() > MAX_BYTES {
        return Err(Problem::general(format!(
            "a config may be at most {} MiB",
            MAX_BYTES >> 20
        )));
    }
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
        return Err(Problem::general("this is UTF-16 text; save it as UTF-8"));
    }
    let line_at = |offset: usize| {
        1 + bytes[..offset]
            .iter()
            .filter(|byte| **byte == b'\n')
            .count()
    };
    // The YAML parser would take a NUL for the end of the file, and skip the documents after it.
    if let Some(offset) = bytes.iter().position(|byte| *byte == 0) {
        return Err(Problem::at_line(
            line_at(offset),
            "has a NUL byte, so it is not YAML text",
        ));
    }
    str::from_utf8(bytes)
        .map_err(|error| Problem::at_line(line_at(error.valid_up_to()), "is not UTF-8 text"))
}
