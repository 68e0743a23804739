//! The config for a bug report. A value is removed unless its key is known to hold no secret, so that keys which
//! quorumd has never heard of are safe too.

use serde_json::Value as Json;

use super::{
    extra_args,
    problem::shown,
    yaml::{self, Node, Value},
};
use crate::model::ExtraArgs;

const REMOVED: &str = "(removed)";

/// Paths of keys, without list indices. `*` stands for any one key.
const HARMLESS: &str = "apiVersion kind version name hostname auto endpoint podSubnets serviceSubnets \
    machine.type machine.certSANs machine.install.disk machine.install.wipe machine.time.servers \
    machine.network.hostname machine.network.nameservers machine.network.interfaces.* \
    machine.network.interfaces.routes.* machine.network.interfaces.vlans.* machine.network.interfaces.vip.ip \
    cluster.clusterName cluster.controlPlane.endpoint cluster.network.podSubnets cluster.network.serviceSubnets \
    cluster.etcd.subnet cluster.etcd.advertisedSubnets cluster.etcd.listenSubnets cluster.etcd.extraArgs.* \
    addresses.address routes.* mtu vlanID parent links nameservers.address \
    size bootstrap replaceAfter discovery.static discovery.srv.domain discovery.hcloud.labelSelector discovery.hcloud.network \
    discovery.aws.* discovery.aws.tags.* certificates.* metrics.listen upkeep.* rollout.soak \
    snapshots.every snapshots.keep snapshots.s3.bucket snapshots.s3.prefix snapshots.s3.region snapshots.s3.endpoint \
    snapshots.s3.encryption.mode";

/// The documents as JSON, which is YAML too. Comments are gone.
pub fn redacted(documents: &[Node]) -> String {
    let documents = documents
        .iter()
        .map(|document| format!("{:#}\n", redact(document, &mut Vec::new())));
    documents.collect::<Vec<_>>().join("---\n")
}

/// Takes out of a text, such as etcd's reason for stopping, the value of each flag that may be a secret.
pub fn without_flag_secrets(text: &str, flags: &ExtraArgs) -> String {
    // Shorter ones are no secrets, and would match parts of other words.
    const SHORTEST: usize = 6;
    let mut text = text.to_owned();
    // What no config may set is quorumd's own, and no secret.
    for (flag, values) in flags
        .iter()
        .filter(|(flag, _)| extra_args::denial(flag, &[]).is_none())
    {
        let is_secret = |value: &&String| {
            value.len() >= SHORTEST && !is_harmless(&["cluster", "etcd", "extraArgs", flag], value)
        };
        for value in values.iter().filter(is_secret) {
            let quoted = Json::from(value.as_str()).to_string();
            let as_in_json = &quoted[1..quoted.len() - 1];
            text = text.replace(as_in_json, REMOVED).replace(value, REMOVED);
        }
    }
    text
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
        // Our own settings, inside an ExtensionServiceConfig. Another service's file has keys that may mean anything.
        Value::Scalar(text) if *path == ["configFiles", "content"] => {
            match yaml::parse(text, 0).as_deref() {
                Ok([inner]) if super::quorum::is_ours(inner) => redact(inner, &mut Vec::new()),
                _ => REMOVED.into(),
            }
        }
        Value::Scalar(text) if is_harmless(path, text) => (**text).into(),
        Value::Scalar(_) => REMOVED.into(),
    }
}

fn is_harmless(path: &[&str], text: &str) -> bool {
    let matches = |pattern: &str| {
        pattern.split('.').count() == path.len()
            && pattern
                .split('.')
                .zip(path)
                .all(|(it, key)| it == "*" || it == *key)
    };
    let is_named_secret = |key: &&str| {
        ["token", "secret", "password", "key"]
            .iter()
            .any(|it| key.to_lowercase().contains(it))
    };
    // A URL may carry a password or a token, and a key in the wrong place looks like no name or address.
    let looks_plain = !text.contains(['@', '?'])
        && text.split('/').all(|part| shown(part) == part)
        && text.len() <= 128;
    HARMLESS.split_whitespace().any(matches) && !path.iter().any(is_named_secret) && looks_plain
}
