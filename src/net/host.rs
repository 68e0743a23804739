//! Hosts as a config or a certificate names them, and this node's own name.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use super::is_unicast;
use crate::{model::NodeId, text::is_host_name};

/// An IP address or a checked DNS name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    /// Reads an address, with or without brackets, or a name. Either is given its canonical form.
    pub fn parse(text: &str) -> Option<Host> {
        let bare = text
            .strip_prefix('[')
            .and_then(|text| text.strip_suffix(']'))
            .unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Some(Host::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        is_host_name(name).then(|| Host::Name(name.to_ascii_lowercase()))
    }

    /// Reads a host that another node could be at.
    pub fn parse_node(text: &str) -> Option<Host> {
        match Host::parse(text)? {
            Host::Address(address) if !is_unicast(address) => None,
            host => Some(host),
        }
    }

    /// Reads a host for a certificate, where a name may start with a wildcard.
    pub fn parse_san(text: &str) -> Option<Host> {
        let Some(parent) = text.strip_prefix("*.") else {
            return Host::parse(text);
        };
        let parent = Host::parse(parent)?.into_name()?;
        Some(Host::Name(format!("*.{parent}")))
    }

    pub fn https_url(&self, port: u16) -> String {
        match self {
            Host::Address(address) => format!("https://{}", SocketAddr::new(*address, port)),
            Host::Name(name) => format!("https://{name}:{port}"),
        }
    }

    pub fn into_name(self) -> Option<String> {
        match self {
            Host::Name(name) => Some(name),
            Host::Address(_) => None,
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Address(address) => address.fmt(f),
            Host::Name(name) => name.fmt(f),
        }
    }
}

/// What this node is called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostNames {
    /// The first label of the full name. It is the member's name.
    pub short: String,
    pub full: String,
}

impl HostNames {
    pub fn of_this_host(configured: Option<&str>, node: NodeId) -> HostNames {
        HostNames::choose(configured, &kernel_name(), node)
    }

    /// The short form of the host's own name, if it has one.
    pub fn of_kernel() -> Option<String> {
        let name = real_name(&kernel_name())?;
        Some(first_label(&name).to_owned())
    }

    /// The config's name, else the kernel's, else one that is as stable as the node's ID.
    pub fn choose(configured: Option<&str>, kernel: &str, node: NodeId) -> HostNames {
        let full = match configured {
            Some(name) => name.to_owned(),
            None => real_name(kernel).unwrap_or_else(|| generated_name(node)),
        };
        HostNames {
            short: first_label(&full).to_owned(),
            full,
        }
    }
}

fn kernel_name() -> String {
    let uname = rustix::system::uname();
    uname.nodename().to_string_lossy().into_owned()
}

/// `None` for what a kernel is called that nobody has named.
fn real_name(kernel: &str) -> Option<String> {
    let name = Host::parse(kernel)?.into_name()?;
    (first_label(&name) != "localhost").then_some(name)
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// A name such as `talos-abc-def`, from the first six hex digits of the node's ID.
fn generated_name(node: NodeId) -> String {
    let first = node.0 >> 52;
    let second = (node.0 >> 40) & 0xfff;
    format!("talos-{first:03x}-{second:03x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_member_name_is_the_short_form_of_the_best_name() {
        let name = |configured, kernel| {
            HostNames::choose(configured, kernel, NodeId(0xabcd_ef01 << 32)).short
        };
        assert_eq!(name(Some("cp1.example.org"), "other"), "cp1");
        assert_eq!(name(None, "cp2.example.org"), "cp2");
        for nameless in ["", "(none)", "localhost", "localhost.localdomain", "a=b,c"] {
            assert_eq!(name(None, nameless), "talos-abc-def");
        }
    }
}
