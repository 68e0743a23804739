//! The URLs at which members are registered.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;

/// A member's URL exactly as etcd holds it, since etcd compares them as text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Url(pub String);

impl Url {
    pub fn new(address: IpAddr, port: u16) -> Url {
        Url(format!("https://{}", SocketAddr::new(address, port)))
    }

    /// The sorted peer URLs of a member at these addresses.
    pub fn peers(addresses: &[IpAddr]) -> Vec<Url> {
        let mut urls: Vec<Url> = addresses
            .iter()
            .map(|address| Url::new(*address, PEER_PORT))
            .collect();
        urls.sort();
        urls
    }

    /// The same socket under another spelling, with a zero before the port. etcd takes it for a
    /// different URL, so a member can be reached at an address that another member is still
    /// registered at.
    pub fn placeholder(&self) -> Url {
        match self.0.rsplit_once(':') {
            Some((front, port)) => Url(format!("{front}:0{port}")),
            None => self.clone(),
        }
    }

    /// `host:port`, as written.
    pub fn authority(&self) -> Option<&str> {
        self.0.split_once("://").map(|(_, authority)| authority)
    }

    /// The name or the address, without the brackets of IPv6.
    pub fn host(&self) -> Option<&str> {
        let (host, _) = self.authority()?.rsplit_once(':')?;
        Some(host.trim_start_matches('[').trim_end_matches(']'))
    }

    pub fn port(&self) -> Option<u16> {
        let (_, port) = self.authority()?.rsplit_once(':')?;
        port.parse().ok()
    }

    /// `None` if the host is a name.
    pub fn address(&self) -> Option<IpAddr> {
        self.host()?.parse().ok()
    }

    /// The host in lower case and with no final dot. `None` if it is an address.
    pub fn host_name(&self) -> Option<String> {
        if self.address().is_some() {
            return None;
        }
        Some(self.host()?.trim_end_matches('.').to_ascii_lowercase())
    }

    /// Whether the URL can stand in a comma-separated list, or after `name=`, and mean only itself.
    pub fn is_plain(&self) -> bool {
        let is_plain_byte = |byte: u8| byte.is_ascii_alphanumeric() || b":/.-_[]".contains(&byte);
        self.port().is_some() && self.0.bytes().all(is_plain_byte)
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
