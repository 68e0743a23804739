//! etcd's command line, for the release that will run. Pure.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

use crate::{
    model::{CLIENT_PORT, ExtraArgs, NodeId, PEER_PORT, Placement, Release, Url},
    plan::Start,
};

pub struct Invocation<'a> {
    pub release: Release,
    pub node: NodeId,
    pub name: &'a str,
    pub data: &'a Path,
    pub pki: &'a Path,
    /// The name of the file in `pki` with the CAs that etcd trusts.
    pub ca_file: &'a str,
    pub extra_args: &'a ExtraArgs,
    pub placement: &'a Placement,
    pub start: &'a Start,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlagError {
    #[error("a member's peer URL, {0:?}, cannot be passed to etcd safely")]
    UnsafeUrl(String),
    #[error("this node's member is not in the list that it would start with")]
    NotListed,
}

/// One member's part of `--initial-cluster`.
struct ClusterEntry {
    /// `None` for this member, which goes by its real name.
    alias: Option<String>,
    peer_urls: Vec<Url>,
}

impl Invocation<'_> {
    /// One argument for each value, as `--flag=value`, so that no value can be taken for a flag.
    pub fn arguments(&self) -> Result<Vec<String>, FlagError> {
        let mut flags = ExtraArgs::new();
        set(&mut flags, "name", self.name);
        set(&mut flags, "data-dir", self.data.display());
        self.set_tls(&mut flags);
        self.set_addresses(&mut flags);
        self.set_initial_cluster(&mut flags)?;
        flags.extend(shared_flags(self.release, self.extra_args));
        Ok(as_arguments(&flags))
    }

    fn set_tls(&self, flags: &mut ExtraArgs) {
        let file = |name: &str| self.pki.join(name).display().to_string();
        set(flags, "cert-file", file("server.crt"));
        set(flags, "key-file", file("server.key"));
        set(flags, "trusted-ca-file", file(self.ca_file));
        set(flags, "client-cert-auth", "true");

        set(flags, "peer-cert-file", file("peer.crt"));
        set(flags, "peer-key-file", file("peer.key"));
        set(flags, "peer-trusted-ca-file", file(self.ca_file));
        set(flags, "peer-client-cert-auth", "true");
    }

    fn set_addresses(&self, flags: &mut ExtraArgs) {
        let mut listen = self.placement.listen.clone();
        if listen.is_empty() {
            listen.push(Ipv4Addr::UNSPECIFIED.into());
        } else {
            // The agent reaches its own etcd through loopback, which no address change takes away.
            listen.push(Ipv4Addr::LOCALHOST.into());
        }
        set(flags, "listen-peer-urls", at_port(&listen, PEER_PORT));
        set(flags, "listen-client-urls", at_port(&listen, CLIENT_PORT));

        let advertised = at_port(&self.placement.advertised, CLIENT_PORT);
        set(flags, "advertise-client-urls", advertised);
    }

    fn set_initial_cluster(&self, flags: &mut ExtraArgs) -> Result<(), FlagError> {
        let entries = self.cluster_entries();
        let mut named_urls = Vec::new();
        for entry in &entries {
            let name = entry.alias.as_deref().unwrap_or(self.name);
            for url in &entry.peer_urls {
                if !url.is_plain() {
                    return Err(FlagError::UnsafeUrl(url.to_string()));
                }
                named_urls.push(format!("{name}={url}"));
            }
        }
        let own = entries
            .iter()
            .find(|entry| entry.alias.is_none())
            .ok_or(FlagError::NotListed)?;
        set(flags, "initial-advertise-peer-urls", joined(&own.peer_urls));
        set(flags, "initial-cluster", joined(named_urls));

        if let Start::Found(charter) = self.start {
            set(flags, "initial-cluster-state", "new");
            set(flags, "initial-cluster-token", charter.token);
        } else {
            // A restart says "existing" too: should the data vanish just then, etcd must fail
            // rather than found a cluster.
            set(flags, "initial-cluster-state", "existing");
        }
        Ok(())
    }

    /// This member's entry is found by its ID. The others are named after their IDs, since real
    /// names may be empty or repeat; the dot keeps those aliases apart from any short host name.
    fn cluster_entries(&self) -> Vec<ClusterEntry> {
        match self.start {
            Start::Found(charter) => charter
                .founders
                .iter()
                .map(|founder| ClusterEntry {
                    alias: (founder.node != self.node).then(|| format!("node.{}", founder.node)),
                    peer_urls: founder.peer_urls.clone(),
                })
                .collect(),
            Start::Join { member, members } => members
                .iter()
                .map(|listed| ClusterEntry {
                    alias: (listed.id != *member).then(|| format!("id.{}", listed.id)),
                    peer_urls: listed.peer_urls.clone(),
                })
                .collect(),
            Start::Resume => vec![ClusterEntry {
                alias: None,
                peer_urls: Url::peers(&self.placement.advertised),
            }],
        }
    }
}

/// The arguments that every member has, whatever its address and its place in the cluster.
pub fn shared_arguments(release: Release, extra_args: &ExtraArgs) -> Vec<String> {
    as_arguments(&shared_flags(release, extra_args))
}

fn shared_flags(release: Release, extra_args: &ExtraArgs) -> ExtraArgs {
    let mut flags = ExtraArgs::new();
    for (flag, value) in tuning(release) {
        set(&mut flags, flag, value);
    }

    for (flag, values) in extra_args {
        let merged = match flags.get(flag) {
            // etcd takes the last value of a gate, so the user's come after ours.
            Some(ours) if flag == "feature-gates" => vec![[&ours[..], values].concat().join(",")],
            _ => values.clone(),
        };
        flags.insert(flag.clone(), merged);
    }
    flags
}

fn as_arguments(flags: &ExtraArgs) -> Vec<String> {
    flags
        .iter()
        .flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag}={value}")))
        .collect()
}

fn set(flags: &mut ExtraArgs, flag: &str, value: impl ToString) {
    flags.insert(flag.to_owned(), vec![value.to_string()]);
}

fn at_port(addresses: &[IpAddr], port: u16) -> String {
    joined(addresses.iter().map(|address| Url::new(*address, port).0))
}

/// A list as etcd's flags take it.
pub fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let texts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(",")
}

/// The same behaviour on every release, in each one's own words.
fn tuning(release: Release) -> &'static [(&'static str, &'static str)] {
    const CORRUPT_CHECK: (&str, &str) = ("experimental-initial-corrupt-check", "true");
    const PROGRESS: (&str, &str) = ("experimental-watch-progress-notify-interval", "5s");
    match release.minor {
        ..=4 => &[
            CORRUPT_CHECK,
            PROGRESS,
            ("logger", "zap"),
            ("log-outputs", "stderr"),
            ("pre-vote", "true"),
        ],
        5 => &[
            CORRUPT_CHECK,
            PROGRESS,
            ("experimental-compact-hash-check-enabled", "true"),
        ],
        6.. => &[
            (
                "feature-gates",
                "InitialCorruptCheck=true,CompactHashCheck=true",
            ),
            ("watch-progress-notify-interval", "5s"),
        ],
    }
}

#[cfg(test)]
#[path = "flags_tests.rs"]
mod tests;
