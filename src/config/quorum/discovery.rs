//! The `discovery` section: a list of hosts, DNS, and the clouds' APIs.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};

use crate::{
    config::{problem::MISSING, secret::Secret, syntax, values},
    net::Host,
};

/// Where the other nodes are. The sources combine.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Discovery {
    /// Addresses or DNS names, without ports.
    #[serde(rename = "static", deserialize_with = "static_hosts")]
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    pub static_hosts: Vec<Host>,

    pub srv: Option<Srv>,
    pub hcloud: Option<Hcloud>,
    pub aws: Option<Aws>,
}

impl Discovery {
    pub fn srv_domain(&self) -> Option<&str> {
        self.srv.as_ref().map(|srv| srv.domain.as_str())
    }

    pub fn has_sources(&self) -> bool {
        !self.static_hosts.is_empty() || self.has_lookups()
    }

    /// Whether there is a source beside `static`.
    pub fn has_lookups(&self) -> bool {
        self.srv.is_some() || self.hcloud.is_some() || self.aws.is_some()
    }
}

fn static_hosts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Host>, D::Error> {
    let expected = "a node's IP address or DNS name, without a port";
    values::parse_each(input, expected, Host::parse_node)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Srv {
    #[serde(deserialize_with = "domain")]
    pub domain: String,
}

fn domain<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    values::required(values::parse(input, syntax::DNS_NAME, syntax::dns_name)?)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hcloud {
    #[serde(deserialize_with = "label_selector")]
    pub label_selector: String,

    /// A read-only API token.
    pub token: Secret,

    /// The private network's name or ID.
    #[serde(deserialize_with = "network")]
    #[cfg_attr(test, schemars(extend("type" = ["string", "integer"])))]
    pub network: Option<String>,

    #[serde(deserialize_with = "values::hidden_base_url")]
    pub endpoint: Option<String>,
}

/// A selector is required, or every server of the project would be a candidate.
fn label_selector<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let selector = values::parse(input, "a label selector such as cluster=prod", line)?;
    values::required(selector)
}

fn network<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    values::parse(input, "a network's name or ID", line)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Aws {
    #[serde(deserialize_with = "tags")]
    #[cfg_attr(test, schemars(with = "std::collections::BTreeMap<String, String>"))]
    pub tags: Vec<(String, String)>,

    #[serde(deserialize_with = "values::region")]
    pub region: Option<String>,

    /// Replaces the URL of EC2's API.
    #[serde(deserialize_with = "values::base_url")]
    pub endpoint: Option<String>,

    /// Replaces the URL of Auto Scaling's API.
    #[serde(deserialize_with = "values::base_url")]
    pub auto_scaling_endpoint: Option<String>,

    #[serde(deserialize_with = "lifecycle_hook")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "quorumd")))]
    pub lifecycle_hook: String,
}

impl Aws {
    /// The lifecycle hook's name by default.
    pub const HOOK: &str = "quorumd";
}

fn lifecycle_hook<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let hook = values::parse(input, "a hook's name", line)?;
    Ok(hook.unwrap_or_else(|| Aws::HOOK.to_owned()))
}

/// At least one tag. They stay in the order of the document.
fn tags<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<(String, String)>, D::Error> {
    let tags = input.deserialize_map(TagsVisitor)?;
    if tags.is_empty() {
        return Err(D::Error::custom(MISSING));
    }
    Ok(tags)
}

struct TagsVisitor;

impl<'de> Visitor<'de> for TagsVisitor {
    type Value = Vec<(String, String)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping of keys to values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut tags = Vec::new();
        while let Some((key, value)) = entries.next_entry::<TagKey, TagValue>()? {
            tags.push((key.0, value.0));
        }
        Ok(tags)
    }
}

struct TagKey(String);

impl<'de> Deserialize<'de> for TagKey {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<TagKey, D::Error> {
        let key = line(&String::deserialize(input)?);
        key.map(TagKey)
            .ok_or_else(|| D::Error::custom("is not a tag's key"))
    }
}

struct TagValue(String);

impl<'de> Deserialize<'de> for TagValue {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<TagValue, D::Error> {
        let value = values::parse(input, "a tag's value", line)?;
        values::required(value.map(TagValue))
    }
}

/// One line of text that is not blank.
fn line(text: &str) -> Option<String> {
    let is_line = text.len() <= 1024 && !text.trim().is_empty() && !text.contains(char::is_control);
    is_line.then(|| text.to_owned())
}
