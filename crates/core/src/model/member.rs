use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::{ClusterId, Intent, MemberId};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;

/// How many of `voters` make a quorum.
pub fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

/// A member's URL exactly as etcd holds it, since etcd compares them as text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Url(pub String);

impl Url {
    pub fn new(address: IpAddr, port: u16) -> Url {
        Url(format!("https://{}", SocketAddr::new(address, port)))
    }

    pub fn peers(addresses: &[IpAddr]) -> Vec<Url> {
        let mut urls: Vec<Url> = addresses
            .iter()
            .map(|address| Url::new(*address, PEER_PORT))
            .collect();
        urls.sort();
        urls
    }

    /// The same socket under another spelling, with a zero before the port. etcd takes it for a different URL, so a
    /// member can be reached at an address that another member is still registered at.
    pub fn placeholder(&self) -> Url {
        Url(self.0.rsplit_once(':').map_or_else(
            || self.0.clone(),
            |(front, port)| format!("{front}:0{port}"),
        ))
    }

    /// `host:port`, as written.
    pub fn authority(&self) -> Option<&str> {
        self.0.split_once("://").map(|(_, authority)| authority)
    }

    pub fn host(&self) -> Option<&str> {
        Some(
            self.authority()?
                .rsplit_once(':')?
                .0
                .trim_start_matches('[')
                .trim_end_matches(']'),
        )
    }

    pub fn port(&self) -> Option<u16> {
        self.authority()?.rsplit_once(':')?.1.parse().ok()
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.host()?.parse().ok()
    }

    /// Whether it can stand in a comma-separated list, or after `name=`, and mean only itself.
    pub fn is_plain(&self) -> bool {
        self.port().is_some()
            && self
                .0
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b":/.-_[]".contains(&byte))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub id: MemberId,
    /// For people only: names may be empty, and may repeat.
    pub name: String,
    /// Sorted.
    pub peer_urls: Vec<Url>,
    pub client_urls: Vec<Url>,
    pub learner: bool,
}

impl Member {
    /// A member publishes its client URLs the first time that it reaches a quorum.
    pub fn has_started(&self) -> bool {
        !self.client_urls.is_empty()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.peer_urls.iter().filter_map(Url::address)
    }

    pub fn is_registered_at(&self, addresses: &[IpAddr]) -> bool {
        self.addresses().any(|address| addresses.contains(&address))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self
            .peer_urls
            .first()
            .and_then(Url::host)
            .unwrap_or("no address");
        match self.name.as_str() {
            "" => write!(f, "{} ({host})", self.id),
            name => write!(f, "{name} ({}, {host})", self.id),
        }
    }
}

/// What a linearizable read of a cluster shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Roster {
    pub cluster: ClusterId,
    /// Sorted by ID.
    pub members: Vec<Member>,
    pub intent: Option<Intent>,
    /// Members that an agent, and not an operator, removed.
    pub replaced: Vec<MemberId>,
    /// The NOSPACE alarm is raised, so no key can be written.
    pub no_space: bool,
    /// Members that etcd's CORRUPT alarm names. It forbids writes too.
    pub corrupt: Vec<MemberId>,
    /// The clusters that an operator's recovery made this one the successor of.
    pub supersedes: Vec<ClusterId>,
}

impl Roster {
    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.learner)
    }

    pub fn learners(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.learner)
    }
}
