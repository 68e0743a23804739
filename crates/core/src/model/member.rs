//! A member of an etcd cluster.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{MemberId, Url};

/// One entry of etcd's member list.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub id: MemberId,
    /// For people only: names may be empty, and may repeat.
    pub name: String,
    /// Where the member is registered, which is where the other members dial it. Sorted.
    pub peer_urls: Vec<Url>,
    /// Empty until the member has started.
    pub client_urls: Vec<Url>,
    /// The member receives the log, and has no vote.
    pub learner: bool,
}

impl Member {
    /// Whether the member has ever reached a quorum, which is when it publishes its client URLs.
    pub fn has_started(&self) -> bool {
        !self.client_urls.is_empty()
    }

    /// The IP addresses in the member's peer URLs.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.peer_urls.iter().filter_map(Url::address)
    }

    /// The DNS names in the member's peer URLs. Only other tools register a member by name.
    pub fn host_names(&self) -> impl Iterator<Item = String> + '_ {
        self.peer_urls.iter().filter_map(Url::host_name)
    }

    /// Whether any peer URL has one of these addresses.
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
