//! Turns a Talos machine config, with one optional document of ours, into validated settings.

mod deserializer;
mod difference;
mod documents;
mod edit;
#[cfg(test)]
mod edit_tests;
mod encryption;
mod extra_args;
mod field;
pub mod firewall;
mod generate;
mod install;
mod keys;
pub mod kubernetes;
pub mod metadata;
mod network;
mod outbound;
mod partial;
mod problem;
#[cfg(test)]
mod protection_tests;
mod quorum;
mod redact;
mod secret;
mod syntax;
mod talos;
mod talosconfig;
#[cfg(test)]
mod tests;
mod text;
mod typed;
mod values;
mod visibility;
mod yaml;

use std::{cell::RefCell, fs::File, io::Read, path::Path, sync::Arc};

pub use difference::difference;
use documents::Documents;
pub use edit::{for_talosctl, replace_values};
pub use encryption::{DiskEncryption, Luks};
pub use generate::{ADMIN_LIFETIME, Blueprint, generate, new_admin, renew_talosconfig};
pub use install::Install;
pub use outbound::Outbound;
pub use partial::PartialConfig;
pub use problem::Problem;
use problem::Remarks;
pub use quorum::{Addressing, Aws, Credentials, Encryption, Hcloud, QuorumConfig, S3, Snapshots};
pub use redact::without_flag_secrets;
use rustls::pki_types::CertificateDer;
pub use secret::Secret;
pub use syntax::{parse_base_url, region};
pub use talosconfig::{Talosconfig, talosconfig};
pub use text::ConfigText;

use crate::{
    model::{Blocker, Cas, ExtraArgs, Policy, Signers, Token, Upkeep},
    net::{Address, AddressRules, Firewall, Host, Network},
    pki::{Authority, fingerprint, signer_id},
};

pub const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub hostname: Option<String>,
    /// Guards a join against another cluster with the same CAs.
    pub cluster_name: Option<String>,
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
    pub firewall: Firewall,
    pub outbound: Outbound,
    pub install: Install,
    pub disk_encryption: DiskEncryption,
    /// `None` unless it is enabled.
    pub kubernetes: Option<Arc<kubernetes::Settings>>,
    pub quorum: QuorumConfig,
    pub warnings: Vec<Problem>,
    pub text: ConfigText,
    /// The whole config without its secrets.
    pub redacted: String,
    /// The same for two configs that differ only in comments, layout or the order of keys.
    pub hash: Token,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

/// What becomes of the [`Remarks::refusals`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Strictness {
    Refuse,
    Warn,
}

/// Why a config's subnets are refused on this node.
#[derive(Debug, thiserror::Error)]
pub enum SubnetError {
    /// The node has an address under the old subnets, and would wait for one under the new.
    #[error("with the new subnets {}", blocker.message)]
    NoAddress { blocker: Blocker },
}

impl Config {
    /// Reads the config that a cluster already has.
    pub fn read(path: &Path) -> Result<Config, Problem> {
        Config::parse_kept(&read_bytes(path)?)
    }

    /// Adds the warning that this config is in force in place of the one in `file`.
    pub fn superseding(mut self, file: &Path) -> Config {
        let cause = format!(
            "this config came from apply-config, and holds until {} changes",
            file.display()
        );
        self.warnings.push(Problem::general(cause));
        self
    }

    /// Reads a config that is new to this node.
    pub fn parse(bytes: &[u8]) -> Result<Config, Problem> {
        Config::parse_with(bytes, Strictness::Refuse)
    }

    /// Reads a config that an earlier release may have been running on.
    pub fn parse_kept(bytes: &[u8]) -> Result<Config, Problem> {
        Config::parse_with(bytes, Strictness::Warn)
    }

    fn parse_with(bytes: &[u8], strictness: Strictness) -> Result<Config, Problem> {
        let nodes = yaml::parse(as_text(bytes)?, 0)?;
        let remarks = RefCell::<Remarks>::default();
        let documents = Documents::sort(&nodes, &remarks)?;
        if !documents.main.is_present() {
            return Err(Problem::general(
                "no document has the machine and cluster sections of a Talos machine config",
            ));
        }
        let quorum = quorum::read(&documents);
        let with_kubernetes = quorum
            .as_ref()
            .is_ok_and(|quorum| quorum.kubernetes.enabled);
        keys::check(&documents, with_kubernetes);
        let read = quorum.and_then(|quorum| talos::read(&documents, quorum));

        // A refusal may be why the rest could not be read.
        if strictness == Strictness::Refuse
            && let Some(refusal) = remarks.borrow().refusals.first()
        {
            return Err(refusal.clone());
        }
        let mut config = read?;
        config.warnings = remarks.take().into_warnings();
        if !config.quorum.discovery.has_sources() {
            config.warn_of_no_discovery();
        }
        config.warn_of_forbidden_names();
        let peers = &config.quorum.discovery.static_hosts;
        config
            .warnings
            .extend(firewall::warnings(&config.firewall, peers));

        let content: Vec<_> = nodes.iter().map(meaning).collect();
        config.hash = crate::hash::of_json(&content);
        config.text = bytes.into();
        config.redacted = redact::redacted(&nodes);
        Ok(config)
    }

    /// The warnings, with those that hold only on some machines. A running node knows better, and
    /// says these only where they hold.
    pub fn warnings_for_any_machine(&self) -> Vec<Problem> {
        let mut warnings = self.warnings.clone();
        let network = &self.network;
        let is_static = network.addresses().next().is_some() && !network.asks_for_dhcp();
        if is_static && network.name_servers.is_empty() {
            warnings.push(Problem::general(
                "there are static addresses and no nameservers, and quorumd has no public resolver \
                 to fall back on; names resolve only if the platform or DHCP gives a name server",
            ));
        }
        warnings
    }

    fn warn_of_no_discovery(&mut self) {
        let leads = if self.control_plane.is_some() {
            "only through the control-plane endpoint"
        } else {
            "nowhere"
        };
        let cause =
            format!("no discovery is configured, so a new node looks for its cluster {leads}");
        self.warnings.push(Problem::general(cause));
    }

    fn warn_of_forbidden_names(&mut self) {
        let asked_for = [
            (&self.etcd_ca, &self.quorum.certificates.extra_sans),
            (&self.machine_ca, &self.api_sans),
        ];
        for (ca, hosts) in asked_for {
            for host in hosts.iter().filter(|host| !ca.may_issue_for(host)) {
                self.warnings.push(Problem::general(format!(
                    "{host} is left out of the certificates, since the CA's name constraints forbid it"
                )));
            }
        }
    }

    /// Refuses subnets that would leave a member without an address.
    pub fn check_subnets(&self, next: &Config, held: &[Address]) -> Result<(), SubnetError> {
        let has_address = self.addresses.select(held, &[], &[]).is_ok();
        if has_address && let Err(blocker) = next.addresses.select(held, &[], &[]) {
            return Err(SubnetError::NoAddress { blocker });
        }
        Ok(())
    }

    /// What the planner needs to know of the config.
    pub fn policy(&self) -> Policy {
        let quorum = &self.quorum;
        Policy {
            size: quorum.size,
            auto_bootstrap: quorum.auto_bootstrap,
            replace_after: quorum.replace_after,
            has_subnets: self.addresses.has_subnets(),
            upkeep: Upkeep {
                defragment: quorum.upkeep.defragment,
                disarm: quorum.upkeep.disarm,
            },
            soak: quorum.rollout.soak,
            boot_timeout: quorum.upgrades.boot_timeout,
        }
    }

    /// The fingerprints of the CAs that the config trusts.
    pub fn cas(&self) -> Cas {
        let machine_cas = self.machine_cas();
        let all = self.etcd_ca.trusted.iter().chain(&machine_cas);
        Cas {
            etcd: self.etcd_ca.trusted.iter().map(fingerprint).collect(),
            machine: machine_cas.iter().map(fingerprint).collect(),
            signers: Signers(all.map(|ca| (fingerprint(ca), signer_id(ca))).collect()),
        }
    }

    /// The CAs that the node issues from, with their names.
    pub fn authorities(&self) -> Vec<(&'static str, &Authority)> {
        let mut authorities = vec![("etcd", &self.etcd_ca), ("machine", &self.machine_ca)];
        if let (Some(ca), Some(_)) = (&self.kubernetes_ca, &self.kubernetes) {
            authorities.push(("kubernetes", ca));
        }
        authorities
    }

    /// Every CA that the API trusts, the issuing one first.
    pub fn machine_cas(&self) -> Vec<CertificateDer<'static>> {
        [&self.machine_ca.trusted[..], &self.accepted_cas].concat()
    }
}

/// Reads one byte more than a config may have, so that an endless file is refused at once.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Problem::general(format!("cannot be read: {error}")))?;
    Ok(bytes)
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
    // The YAML parser would take a NUL for the end of the file, and skip the documents after it.
    if let Some(offset) = bytes.iter().position(|byte| *byte == 0) {
        return Err(Problem::at_line(
            line_at(bytes, offset),
            "has a NUL byte, so it is not YAML text",
        ));
    }
    str::from_utf8(bytes)
        .map_err(|error| Problem::at_line(line_at(bytes, error.valid_up_to()), "is not UTF-8 text"))
}

/// What a document says. For quorumd's own settings, that is the same in either of their forms.
fn meaning(document: &yaml::Node) -> serde_json::Value {
    let embedded = difference::embedded_settings(document);
    let is_ours = embedded.is_some() || document.text_at("kind") == Some("QuorumConfig");
    let mut content = embedded.as_ref().unwrap_or(document).content();
    if is_ours && let Some(keys) = content.as_object_mut() {
        keys.retain(|key, _| key != "apiVersion" && key != "kind");
    }
    content
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    let line_ends = bytes[..offset].iter().filter(|byte| **byte == b'\n');
    1 + line_ends.count()
}
