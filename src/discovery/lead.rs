//! Hosts that something points to, before and after their names are resolved.

use std::net::{IpAddr, SocketAddr};

use crate::{
    model::{CLIENT_PORT, Member, Origin, PEER_PORT, Url},
    net::Host,
    rpc::Target,
};

/// A host that something points to, before its name is resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lead {
    pub(super) host: Host,
    /// The other addresses of a cloud's server.
    pub(super) further: Vec<IpAddr>,
    pub(super) origin: Origin,
    pub(super) client_port: Option<u16>,
    pub(super) peer_port: Option<u16>,
}

/// One address to probe, with all that its leads say about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub address: IpAddr,
    pub names: Vec<String>,
    pub origin: Origin,
    client_port: Option<u16>,
    peer_port: Option<u16>,
}

impl Lead {
    pub fn new(host: Host, origin: Origin) -> Lead {
        Lead {
            host,
            further: Vec::new(),
            origin,
            client_port: None,
            peer_port: None,
        }
    }

    /// Every host in a member's URLs.
    pub fn to_member(member: &Member, origin: Origin) -> impl Iterator<Item = Lead> + '_ {
        let client_port = member.client_urls.first().and_then(Url::port);
        let peer_port = member.peer_urls.first().and_then(Url::port);
        let hosts = member
            .peer_urls
            .iter()
            .chain(&member.client_urls)
            .filter_map(|url| Host::parse_node(url.host()?));
        hosts.map(move |host| Lead {
            host,
            further: Vec::new(),
            origin,
            client_port,
            peer_port,
        })
    }
}

impl Candidate {
    pub fn new(address: IpAddr, origin: Origin) -> Candidate {
        Candidate {
            address,
            names: Vec::new(),
            origin,
            client_port: None,
            peer_port: None,
        }
    }

    pub fn at(&self, port: u16) -> Target {
        Target {
            socket: SocketAddr::new(self.address, port),
            names: self.names.clone(),
        }
    }

    pub fn client_port(&self) -> Target {
        self.at(self.client_port.unwrap_or(CLIENT_PORT))
    }

    pub fn peer_port(&self) -> Target {
        self.at(self.peer_port.unwrap_or(PEER_PORT))
    }

    /// Adds what another lead to the same address says.
    pub(super) fn merge(&mut self, lead: &Lead) {
        self.origin = self.origin.max(lead.origin);
        self.client_port = self.client_port.or(lead.client_port);
        self.peer_port = self.peer_port.or(lead.peer_port);
        if let Host::Name(name) = &lead.host
            && !self.names.contains(name)
        {
            self.names.push(name.clone());
        }
    }
}
