//! Writes a new cluster's config, with fresh CAs, and a `talosconfig` for its administrator.

use std::time::{Duration, SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;

use super::Config;
use crate::{
    net::Host,
    pki::{self, Algorithm, Authority, Leaf, PemPair, PkiError},
};

const ADMIN_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Default)]
pub struct Blueprint<'a> {
    pub name: &'a str,
    pub peers: &'a [Host],
    pub subnets: &'a [IpNet],
    /// By default, the largest odd number of the peers.
    pub size: Option<usize>,
    /// The sources beside `static`, each with its settings.
    pub lookups: Vec<(&'static str, serde_json::Value)>,
}

pub struct Generated {
    pub machine_config: String,
    pub talosconfig: String,
}

pub fn generate(blueprint: &Blueprint, now: SystemTime) -> Result<Generated, PkiError> {
    let machine_ca = pki::new_ca("talos", Algorithm::Ed25519, now)?;
    let etcd_ca = pki::new_ca("etcd", Algorithm::P256, now)?;
    let admin = new_admin(
        &Authority::from_pem(machine_ca.certificate.as_bytes(), machine_ca.key.as_bytes())?,
        now,
    )?;

    // JSON is YAML, and quotes whatever needs it.
    let name = serde_json::Value::from(blueprint.name);
    let peers = serde_json::Value::from_iter(blueprint.peers.iter().map(ToString::to_string));
    let subnets = serde_json::Value::from_iter(blueprint.subnets.iter().map(ToString::to_string));
    // An even number of voters survives no more failures than one fewer, so the last node is a spare.
    let size = blueprint
        .size
        .unwrap_or(blueprint.peers.len().saturating_sub(1) / 2 * 2 + 1);
    let listed = (!blueprint.peers.is_empty()).then_some(("static", peers));
    let discovery: String = listed
        .iter()
        .chain(&blueprint.lookups)
        .map(|(key, value)| format!("\n  {key}: {value}"))
        .collect();
    let pair = |pair: &PemPair, indent: usize| {
        let (crt, key) = (
            BASE64_STANDARD.encode(&pair.certificate),
            BASE64_STANDARD.encode(&pair.key),
        );
        format!("{:indent$}crt: {crt}\n{:indent$}key: {key}", "", "")
    };

    let machine_config = format!(
        "# Give this same file to every node. It holds the cluster's CA keys: keep it secret.
version: v1alpha1
machine:
  type: controlplane
  ca:
{machine_ca}
cluster:
  clusterName: {name}
  etcd:
    ca:
{etcd_ca}
    advertisedSubnets: {subnets}
---
apiVersion: v1alpha1
kind: QuorumConfig
size: {size}
bootstrap: auto
discovery:{discovery}
",
        machine_ca = pair(&machine_ca, 4),
        etcd_ca = pair(&etcd_ca, 6),
    );
    let talosconfig = super::talosconfig(
        blueprint.name,
        blueprint.peers,
        &machine_ca.certificate,
        &admin,
    );
    Ok(Generated {
        machine_config,
        talosconfig,
    })
}

/// It trusts every CA that the config's nodes do, so it goes on working while `machine.ca` is replaced.
pub fn renew_talosconfig(name: &str, config: &Config, now: SystemTime) -> Result<String, PkiError> {
    let (trusted, admin) = (
        pki::to_pem(&config.machine_cas()),
        new_admin(&config.machine_ca, now)?,
    );
    Ok(super::talosconfig(
        name,
        &config.quorum.static_hosts,
        &trusted,
        &admin,
    ))
}

fn new_admin(ca: &Authority, now: SystemTime) -> Result<PemPair, PkiError> {
    ca.issue_with_new_key(&Leaf::client(&["os:admin"], ADMIN_LIFETIME), now)
}
