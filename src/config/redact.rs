//! The config for a bug report. A value is removed unless its key is known to hold no secret, so
//! that keys which quorumd has never heard of are safe too.

use serde_json::Value as Json;

use super::{
    extra_args,
    problem::shown,
    quorum::{self, QuorumConfig},
    visibility::is_visible,
    yaml::{self, Node, Value},
};
use crate::model::ExtraArgs;

const REMOVED: &str = "(removed)";

/// The keys of Talos's documents that hold no secret, as paths without list indices. `*` stands for
/// any one key. For our own document, the types of [`QuorumConfig`] say which keys those are.
const HARMLESS_IN_TALOS: &[&str] = &[
    "apiVersion",
    "kind",
    "version",
    "name",
    "hostname",
    "auto",
    "endpoint",
    "podSubnets",
    "serviceSubnets",
    "machine.type",
    "machine.certSANs",
    "machine.install.disk",
    "machine.install.wipe",
    "machine.time.servers",
    "machine.network.hostname",
    "machine.network.nameservers",
    "machine.network.interfaces.*",
    "machine.network.interfaces.routes.*",
    "machine.network.interfaces.vlans.*",
    "machine.network.interfaces.vip.ip",
    "cluster.clusterName",
    "cluster.controlPlane.endpoint",
    "cluster.network.podSubnets",
    "cluster.network.serviceSubnets",
    "cluster.apiServer.certSANs",
    "cluster.*.image",
    "cluster.*.extraArgs.*",
    "image",
    "extraArgs.*",
    "cluster.etcd.subnet",
    "cluster.etcd.advertisedSubnets",
    "cluster.etcd.listenSubnets",
    "addresses.address",
    "routes.*",
    "mtu",
    "vlanID",
    "parent",
    "links",
    "nameservers.address",
    "ingress",
    "ingress.*",
    "portSelector.*",
];

/// The documents as JSON, which is YAML too. Comments are gone.
pub fn redacted(documents: &[Node]) -> String {
    let documents = documents
        .iter()
        .map(|document| format!("{:#}\n", redact(document, &mut Vec::new())));
    documents.collect::<Vec<_>>().join("---\n")
}

/// Takes out of a text, such as etcd's reason for stopping, the value of each flag that may be a
/// secret.
pub fn without_flag_secrets(text: &str, flags: &ExtraArgs) -> String {
    let mut text = text.to_owned();
    for (flag, values) in flags {
        for value in values.iter().filter(|value| may_be_secret(flag, value)) {
            let quoted = Json::from(value.as_str()).to_string();
            let as_in_json = &quoted[1..quoted.len() - 1];
            text = text.replace(as_in_json, REMOVED).replace(value, REMOVED);
        }
    }
    text
}

fn may_be_secret(flag: &str, value: &str) -> bool {
    // A shorter value is no secret, and would match parts of other words.
    const SHORTEST: usize = 6;
    // A flag that no config may set is quorumd's own, and no secret.
    let is_from_config = extra_args::denial(flag, &[]).is_none();

    is_from_config
        && value.len() >= SHORTEST
        && !is_harmless(&["cluster", "etcd", "extraArgs", flag], value)
}

fn redact<'a>(node: &'a Node, path: &mut Vec<&'a str>) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::List(items) => items.iter().map(|item| redact(item, path)).collect(),
        Value::Map(entries) => {
            let mut map = serde_json::Map::new();
            for entry in entries.iter() {
                path.push(&entry.key);
                map.insert(shown(&entry.key), redact(&entry.node, path));
                path.pop();
            }
            map.into()
        }
        Value::Scalar(text) if *path == ["configFiles", "content"] => redact_extension_file(text),
        Value::Scalar(text) if is_harmless(path, text) => (**text).into(),
        Value::Scalar(_) => REMOVED.into(),
    }
}

/// The file of an `ExtensionServiceConfig` is shown only if it holds our own settings. Another
/// service's file has keys that may mean anything.
fn redact_extension_file(text: &str) -> Json {
    match yaml::parse(text, 0).as_deref() {
        Ok([document]) if quorum::is_ours(document) => redact(document, &mut Vec::new()),
        _ => REMOVED.into(),
    }
}

pub(super) fn is_harmless(path: &[&str], text: &str) -> bool {
    let is_talos_key = HARMLESS_IN_TALOS
        .iter()
        .any(|pattern| matches_pattern(path, pattern));
    let is_known = is_talos_key || is_visible::<QuorumConfig>(path);

    is_known && !path.iter().copied().any(is_named_like_a_secret) && looks_plain(text)
}

fn matches_pattern(path: &[&str], pattern: &str) -> bool {
    pattern.split('.').count() == path.len()
        && pattern
            .split('.')
            .zip(path)
            .all(|(wanted, key)| wanted == "*" || wanted == *key)
}

fn is_named_like_a_secret(key: &str) -> bool {
    let key = key.to_lowercase();
    ["token", "secret", "password", "key"]
        .iter()
        .any(|word| key.contains(word))
}

/// A URL may carry a password or a token, and a key in the wrong place looks like no name or
/// address.
fn looks_plain(text: &str) -> bool {
    !text.contains(['@', '?'])
        && text.split('/').all(|part| shown(part) == part)
        && text.len() <= 128
}
