use std::{fmt, net::IpAddr};

use crate::{model::NodeId, text::is_host_name};

/// An IP address or a checked DNS name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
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

    /// A host that another node could be at.
    pub fn parse_node(text: &str) -> Option<Host> {
        Host::parse(text).filter(|host| match host {
            Host::Address(address) => super::select::is_unicast(*address),
            Host::Name(_) => true,
        })
    }

    /// A name in a certificate may start with a wildcard.
    pub fn parse_san(text: &str) -> Option<Host> {
        match text.strip_prefix("*.") {
            Some(parent) => Some(Host::Name(format!(
                "*.{}",
                Host::parse(parent)?.into_name()?
            ))),
            None => Host::parse(text),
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
    /// The member's name.
    pub short: String,
    pub full: String,
}

impl HostNames {
    pub fn of_this_host(configured: Option<&str>, node: NodeId) -> HostNames {
        HostNames::choose(
            configured,
            &rustix::system::uname().nodename().to_string_lossy(),
            node,
        )
    }

    /// The config's name, else the kernel's, else one that is as stable as the node's ID.
    pub fn choose(configured: Option<&str>, kernel: &str, node: NodeId) -> HostNames {
        let short = |name: &str| name.split('.').next().unwrap_or(name).to_owned();
        let from_kernel = Host::parse(kernel)
            .and_then(Host::into_name)
            .filter(|name| short(name) != "localhost");
        let full = configured.map(str::to_owned).or(from_kernel);
        let full = full
            .unwrap_or_else(|| format!("talos-{:03x}-{:03x}", node.0 >> 52, node.0 >> 40 & 0xfff));
        HostNames {
            short: short(&full),
            full,
        }
    }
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
