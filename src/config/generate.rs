//! Writes a new cluster's config, with fresh CAs, and a `talosconfig` for its administrator.

use std::time::{Duration, SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::IpNet;
use serde_json::Value as Json;

use super::{Config, talosconfig::talosconfig};
use crate::{
    net::Host,
    pki::{self, Algorithm, Authority, Leaf, PemPair, PkiError},
    random,
};

pub const ADMIN_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// What the operator chooses for a new cluster.
#[derive(Default)]
pub struct Blueprint<'a> {
    pub name: &'a str,
    pub peers: &'a [Host],
    pub subnets: &'a [IpNet],
    /// By default, the largest odd number of the peers.
    pub size: Option<usize>,
    /// The sources beside `static`, each with its settings.
    pub lookups: Vec<(&'static str, Json)>,
    /// The URL of Kubernetes's API, if the nodes are to run it.
    pub kubernetes: Option<String>,
}

pub struct Generated {
    pub machine_config: String,
    pub talosconfig: String,
}

pub fn generate(blueprint: &Blueprint, now: SystemTime) -> Result<Generated, PkiError> {
    let machine_ca = pki::new_ca("talos", Algorithm::Ed25519, now)?;
    let etcd_ca = pki::new_ca("etcd", Algorithm::P256, now)?;
    let issuer = Authority::from_pem(machine_ca.certificate.as_bytes(), machine_ca.key.as_bytes())?;
    let admin = new_admin(&issuer, now)?;
    let kubernetes = match &blueprint.kubernetes {
        Some(endpoint) => kubernetes_keys(blueprint, endpoint, now)?,
        None => String::new(),
    };
    Ok(Generated {
        machine_config: machine_config(blueprint, &machine_ca, &etcd_ca, &kubernetes),
        talosconfig: talosconfig(
            blueprint.name,
            blueprint.peers,
            &machine_ca.certificate,
            &admin,
        ),
    })
}

fn machine_config(
    blueprint: &Blueprint,
    machine_ca: &PemPair,
    etcd_ca: &PemPair,
    kubernetes: &str,
) -> String {
    // JSON is YAML, and quotes whatever needs it.
    let name = Json::from(blueprint.name);
    let subnets = Json::from_iter(blueprint.subnets.iter().map(ToString::to_string));
    let discovery = discovery_keys(blueprint);
    let machine_ca = ca_keys(machine_ca, 4);
    let etcd_ca = ca_keys(etcd_ca, 6);

    // An even number of voters survives no more failures than one fewer, so the last node is a
    // spare.
    let largest_odd = blueprint.peers.len().saturating_sub(1) / 2 * 2 + 1;
    let size = blueprint.size.unwrap_or(largest_odd);
    let switch = match blueprint.kubernetes {
        Some(_) => "kubernetes:\n  enabled: true\n",
        None => "",
    };

    format!(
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
{kubernetes}---
apiVersion: v1alpha1
kind: QuorumConfig
size: {size}
bootstrap: auto
discovery:{discovery}
{switch}"
    )
}

/// The keys under `cluster`, with new secrets. As in Talos, pods are held to the baseline standard.
fn kubernetes_keys(
    blueprint: &Blueprint,
    endpoint: &str,
    now: SystemTime,
) -> Result<String, PkiError> {
    let endpoint = Json::from(endpoint);
    let ca = ca_keys(&pki::new_ca("kubernetes", Algorithm::P256, now)?, 4);
    let aggregator_ca = ca_keys(&pki::new_ca("front-proxy", Algorithm::P256, now)?, 4);
    let accounts_key = BASE64_STANDARD.encode(pki::new_key()?.serialize_pem());
    let secretbox_key = BASE64_STANDARD.encode(random::bytes::<32>());
    let token = format!("{}.{}", token_part::<6>(), token_part::<16>());
    let (pods, services) = kubernetes_subnets(blueprint);
    Ok(format!(
        "  controlPlane:
    endpoint: {endpoint}
  network:
    podSubnets: [\"{pods}\"]
    serviceSubnets: [\"{services}\"]
  ca:
{ca}
  aggregatorCA:
{aggregator_ca}
  serviceAccount:
    key: {accounts_key}
  token: {token}
  secretboxEncryptionSecret: {secretbox_key}
  apiServer:
    admissionControl:
      - name: PodSecurity
        configuration:
          apiVersion: pod-security.admission.config.k8s.io/v1
          kind: PodSecurityConfiguration
          defaults: {{enforce: baseline, warn: restricted, audit: restricted}}
          exemptions: {{namespaces: [kube-system]}}
"
    ))
}

/// Lower-case letters and digits. Base 32 has no bias, and gives a secret 80 bits.
fn token_part<const LENGTH: usize>() -> String {
    const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let bytes = random::bytes::<LENGTH>().into_iter();
    bytes
        .map(|byte| char::from(ALPHABET[usize::from(byte) % 32]))
        .collect()
}

/// The subnets of pods and of services: of the nodes' own family, and apart from their addresses.
fn kubernetes_subnets(blueprint: &Blueprint) -> (&'static str, &'static str) {
    const CHOICES: [(&str, &str); 3] = [
        ("10.244.0.0/16", "10.96.0.0/12"),
        ("172.28.0.0/16", "172.29.0.0/16"),
        ("fd00:10:244::/56", "fd00:10:96::/112"),
    ];
    let peers = blueprint.peers.iter().filter_map(|peer| match peer {
        Host::Address(address) => Some(IpNet::from(*address)),
        Host::Name(_) => None,
    });
    let taken: Vec<IpNet> = blueprint.subnets.iter().copied().chain(peers).collect();
    let is_ipv6 = taken.first().is_some_and(|subnet| subnet.addr().is_ipv6());
    let fits = |text: &str| {
        text.parse().is_ok_and(|subnet: IpNet| {
            let overlaps = |other: &IpNet| other.contains(&subnet) || subnet.contains(other);
            subnet.addr().is_ipv6() == is_ipv6 && !taken.iter().any(overlaps)
        })
    };
    let choice = CHOICES
        .into_iter()
        .find(|(pods, services)| fits(pods) && fits(services));
    choice.unwrap_or(if is_ipv6 { CHOICES[2] } else { CHOICES[0] })
}

fn discovery_keys(blueprint: &Blueprint) -> String {
    let mut keys = String::new();
    if !blueprint.peers.is_empty() {
        let peers = Json::from_iter(blueprint.peers.iter().map(ToString::to_string));
        keys += &format!("\n  static: {peers}");
    }
    for (source, settings) in &blueprint.lookups {
        keys += &format!("\n  {source}: {settings}");
    }
    keys
}

fn ca_keys(ca: &PemPair, indent: usize) -> String {
    let margin = " ".repeat(indent);
    let crt = BASE64_STANDARD.encode(&ca.certificate);
    let key = BASE64_STANDARD.encode(&ca.key);
    format!("{margin}crt: {crt}\n{margin}key: {key}")
}

/// A new `talosconfig` for an administrator. It trusts every CA that the config's nodes do, so it
/// goes on working while `machine.ca` is replaced.
pub fn renew_talosconfig(name: &str, config: &Config, now: SystemTime) -> Result<String, PkiError> {
    let trusted = pki::to_pem(&config.machine_cas());
    let admin = new_admin(&config.machine_ca, now)?;
    let hosts = &config.quorum.discovery.static_hosts;
    Ok(talosconfig(name, hosts, &trusted, &admin))
}

pub fn new_admin(ca: &Authority, now: SystemTime) -> Result<PemPair, PkiError> {
    ca.issue_with_new_key(&Leaf::client(&["os:admin"], ADMIN_LIFETIME), now)
}
