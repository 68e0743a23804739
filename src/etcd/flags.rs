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

impl Invocation<'_> {
    /// One argument for each value, as `--flag=value`, so that no value can be taken for a flag.
    pub fn arguments(&self) -> Result<Vec<String>, FlagError> {
        let mut flags = ExtraArgs::new();
        let mut set =
            |flag: &str, value: &str| drop(flags.insert(flag.to_owned(), vec![value.to_owned()]));
        let file = |name: &str| self.pki.join(name).display().to_string();

        set("name", self.name);
        set("data-dir", &self.data.display().to_string());
        for (prefix, pair) in [("", "server"), ("peer-", "peer")] {
            set(&format!("{prefix}cert-file"), &file(&format!("{pair}.crt")));
            set(&format!("{prefix}key-file"), &file(&format!("{pair}.key")));
            set(&format!("{prefix}trusted-ca-file"), &file(self.ca_file));
            set(&format!("{prefix}client-cert-auth"), "true");
        }
        let listen = match &self.placement.listen[..] {
            [] => vec![Ipv4Addr::UNSPECIFIED.into()],
            // The agent reaches its own etcd through loopback, which no address change takes away.
            listen => [listen, &[IpAddr::from(Ipv4Addr::LOCALHOST)]].concat(),
        };
        set("listen-peer-urls", &at_port(&listen, PEER_PORT));
        set("listen-client-urls", &at_port(&listen, CLIENT_PORT));
        set(
            "advertise-client-urls",
            &at_port(&self.placement.advertised, CLIENT_PORT),
        );

        let (own_urls, initial_cluster) = self.initial_cluster()?;
        set("initial-advertise-peer-urls", &own_urls);
        set("initial-cluster", &initial_cluster);
        if let Start::Found(charter) = self.start {
            set("initial-cluster-state", "new");
            set("initial-cluster-token", &charter.token.to_string());
        } else {
            // On a restart too: should the data vanish just then, etcd must fail rather than found a cluster.
            set("initial-cluster-state", "existing");
        }
        flags.extend(shared_flags(self.release, self.extra_args));
        Ok(as_arguments(&flags))
    }

    /// This member's peer URLs, and every member's. The own entry is found by ID. The others are named by theirs,
    /// since real names may be empty or repeat; the dot keeps those apart from any short host name.
    fn initial_cluster(&self) -> Result<(String, String), FlagError> {
        let advertised = Url::peers(&self.placement.advertised);
        let entries: Vec<(Option<String>, &[Url])> = match self.start {
            Start::Found(charter) => {
                let other = |node: NodeId| (node != self.node).then(|| format!("node.{node}"));
                charter
                    .founders
                    .iter()
                    .map(|founder| (other(founder.node), &founder.peer_urls[..]))
                    .collect()
            }
            Start::Join { member, members } => members
                .iter()
                .map(|it| {
                    (
                        (it.id != *member).then(|| format!("id.{}", it.id)),
                        &it.peer_urls[..],
                    )
                })
                .collect(),
            Start::Resume => vec![(None, &advertised)],
        };
        if let Some(url) = entries
            .iter()
            .flat_map(|(_, urls)| *urls)
            .find(|url| !url.is_plain())
        {
            return Err(FlagError::UnsafeUrl(url.to_string()));
        }
        let (_, own) = entries
            .iter()
            .find(|(other, _)| other.is_none())
            .ok_or(FlagError::NotListed)?;
        let pairs = entries.iter().flat_map(|(other, urls)| {
            urls.iter()
                .map(move |url| format!("{}={url}", other.as_deref().unwrap_or(self.name)))
        });
        Ok((
            own.iter().map(Url::to_string).collect::<Vec<_>>().join(","),
            pairs.collect::<Vec<_>>().join(","),
        ))
    }
}

/// The arguments that every member has, whatever its address and its place in the cluster.
pub fn shared_arguments(release: Release, extra_args: &ExtraArgs) -> Vec<String> {
    as_arguments(&shared_flags(release, extra_args))
}

fn shared_flags(release: Release, extra_args: &ExtraArgs) -> ExtraArgs {
    let mut flags: ExtraArgs = tuning(release)
        .iter()
        .map(|(flag, value)| (flag.to_string(), vec![value.to_string()]))
        .collect();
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

fn at_port(addresses: &[IpAddr], port: u16) -> String {
    addresses
        .iter()
        .map(|address| Url::new(*address, port).0)
        .collect::<Vec<_>>()
        .join(",")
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
