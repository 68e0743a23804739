//! `QuorumConfig`, quorumd's own document. Its reader, its JSON schema and what a bug report shows
//! of it all follow from these types.
//!
//! A key is one field. The function that `deserialize_with` names checks the value and supplies
//! the default. A value of type `Secret` is left out of bug reports. The doc comments of these
//! types are the schema's descriptions, so notes about the code are plain comments. After a change,
//! run `REWRITE_SCHEMA=1 cargo test --lib schema`.

mod discovery;
mod document;
mod nat;
#[cfg(test)]
mod schema;
mod snapshots;
#[cfg(test)]
mod tests;
mod upgrades;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

pub use discovery::{Aws, Discovery, Hcloud};
pub use document::{is_ours, read};
use serde::{Deserialize, Deserializer};
pub use snapshots::{Addressing, Credentials, Encryption, S3, Snapshots};
use upgrades::Upgrades;

use super::{syntax, values};
use crate::{
    model::{CLIENT_PORT, PEER_PORT},
    net::Host,
    rpc::AGENT_PORT,
};

/// quorumd's own document in a Talos machine config.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct QuorumConfig {
    #[serde(deserialize_with = "api_version")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("enum" = ["v1alpha1"])))]
    api_version: (),

    #[serde(deserialize_with = "kind")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("enum" = ["QuorumConfig"])))]
    kind: (),

    /// Voters wanted. By default there is no limit.
    #[serde(deserialize_with = "size")]
    #[cfg_attr(test, schemars(with = "Option<u8>", range(min = 1, max = 99)))]
    pub size: Option<usize>,

    /// `auto` founds without an operator, and needs `size` and `discovery`.
    #[serde(rename = "bootstrap", deserialize_with = "is_auto")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    #[cfg_attr(test, schemars(extend("enum" = ["manual", "auto"], "default" = "manual")))]
    pub auto_bootstrap: bool,

    /// How long a member must be dead before it can lose its place, or `never`.
    #[serde(deserialize_with = "replace_after")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "5m")))]
    pub replace_after: Option<Duration>,

    #[cfg_attr(test, schemars(with = "Option<Discovery>"))]
    pub discovery: Discovery,

    /// For 1:1 NAT: a node that selects the first address advertises the second.
    #[serde(deserialize_with = "nat::external_addresses")]
    #[cfg_attr(test, schemars(with = "Option<BTreeMap<String, String>>"))]
    pub external_addresses: BTreeMap<IpAddr, IpAddr>,

    #[cfg_attr(test, schemars(with = "Option<Certificates>"))]
    pub certificates: Certificates,

    #[cfg_attr(test, schemars(with = "Option<Snapshots>"))]
    pub snapshots: Snapshots,

    #[cfg_attr(test, schemars(with = "Option<Upkeep>"))]
    pub upkeep: Upkeep,

    #[cfg_attr(test, schemars(with = "Option<Rollout>"))]
    pub rollout: Rollout,

    #[cfg_attr(test, schemars(with = "Option<Upgrades>"))]
    pub upgrades: Upgrades,

    #[cfg_attr(test, schemars(with = "Option<Kubernetes>"))]
    pub kubernetes: Kubernetes,

    #[cfg_attr(test, schemars(with = "Option<Metrics>"))]
    pub metrics: Metrics,
}

fn api_version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    constant(input, "v1alpha1")
}

fn kind<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    constant(input, "QuorumConfig")
}

/// A key that may be left out, and has only one valid value.
fn constant<'de, D: Deserializer<'de>>(input: D, valid: &str) -> Result<(), D::Error> {
    values::parse(input, valid, |text| (text == valid).then_some(()))?;
    Ok(())
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    values::parse(input, "a number of voters from 1 to 99", |text| {
        let voters: usize = text.parse().ok()?;
        (1..=99).contains(&voters).then_some(voters)
    })
}

fn is_auto<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    let is_auto = values::parse(input, "auto or manual", |text| match text {
        "auto" => Some(true),
        "manual" => Some(false),
        _ => None,
    })?;
    Ok(is_auto.unwrap_or(false))
}

fn replace_after<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    const DEFAULT: Duration = Duration::from_secs(5 * 60);
    values::duration_or_never(input, DEFAULT)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Certificates {
    /// At least 10s.
    #[serde(deserialize_with = "lifetime")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "720h")))]
    pub lifetime: Duration,

    #[serde(rename = "extraSANs", deserialize_with = "extra_sans")]
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    pub extra_sans: Vec<Host>,

    /// A group that may read the client certificate's key.
    #[serde(deserialize_with = "client_group")]
    #[cfg_attr(test, schemars(extend("type" = ["string", "integer"])))]
    pub client_group: Option<String>,
}

fn lifetime<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const LEAST: Duration = Duration::from_secs(10);
    const DEFAULT: Duration = Duration::from_secs(720 * 3600);
    Ok(values::duration(input, LEAST)?.unwrap_or(DEFAULT))
}

fn extra_sans<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Host>, D::Error> {
    values::parse_each(input, syntax::HOST, Host::parse_san)
}

fn client_group<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    values::parse(input, "a group's name or number", syntax::identifier)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Upkeep {
    #[serde(deserialize_with = "on_by_default")]
    #[cfg_attr(test, schemars(with = "Option<bool>", extend("default" = true)))]
    pub defragment: bool,

    #[serde(deserialize_with = "on_by_default")]
    #[cfg_attr(test, schemars(with = "Option<bool>", extend("default" = true)))]
    pub disarm: bool,
}

fn on_by_default<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    Ok(values::parse(input, syntax::FLAG, syntax::flag)?.unwrap_or(true))
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Rollout {
    /// How long a new binary, flag or CA serves on one member before it goes to the next. At least 1s.
    #[serde(deserialize_with = "soak")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "10s")))]
    pub soak: Duration,
}

fn soak<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const LEAST: Duration = Duration::from_secs(1);
    const DEFAULT: Duration = Duration::from_secs(10);
    Ok(values::duration(input, LEAST)?.unwrap_or(DEFAULT))
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Kubernetes {
    /// Run kube-apiserver, kube-controller-manager and kube-scheduler on every member.
    #[serde(deserialize_with = "off_by_default")]
    #[cfg_attr(test, schemars(with = "Option<bool>", extend("default" = false)))]
    pub enabled: bool,
}

fn off_by_default<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    Ok(values::parse(input, syntax::FLAG, syntax::flag)?.unwrap_or(false))
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Metrics {
    /// An address and a port, such as 127.0.0.1:2384.
    #[serde(deserialize_with = "listen")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub listen: Option<SocketAddr>,
}

fn listen<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    let expected = "an address and a port of its own, such as 127.0.0.1:2384";
    values::parse(input, expected, |text| {
        let socket: SocketAddr = text.parse().ok()?;
        let is_free = ![0, CLIENT_PORT, PEER_PORT, AGENT_PORT].contains(&socket.port());
        is_free.then_some(socket)
    })
}
