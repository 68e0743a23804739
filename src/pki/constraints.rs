//! What a CA's certificate forbids: the names that it may not issue for, and the uses.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use x509_parser::{
    certificate::X509Certificate,
    extensions::{GeneralName, GeneralSubtree},
};

use crate::net::Host;

/// A CA's name constraints. One name outside them spoils a whole certificate.
#[derive(Clone, Debug, Default)]
pub struct Constraints {
    permitted: Subtrees,
    excluded: Subtrees,
}

#[derive(Clone, Debug, Default)]
struct Subtrees {
    domains: Vec<String>,
    subnets: Vec<IpNet>,
}

/// Why etcd would refuse the certificates that a CA issues to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("its key usage does not include signing certificates")]
    CannotSign,
    #[error("its extended key usage lacks serverAuth or clientAuth, and a node needs both")]
    OneSided,
    #[error("its name constraints leave out 127.0.0.1, where the agent reaches its own etcd")]
    NoLoopback,
}

impl Constraints {
    pub fn of(ca: &X509Certificate) -> Constraints {
        let Ok(Some(extension)) = ca.name_constraints() else {
            return Constraints::default();
        };
        Constraints {
            permitted: Subtrees::of(&extension.value.permitted_subtrees),
            excluded: Subtrees::of(&extension.value.excluded_subtrees),
        }
    }

    pub fn permit(&self, host: &Host) -> bool {
        // A kind of name of which none is listed is not limited.
        let is_limited = match host {
            Host::Address(_) => !self.permitted.subnets.is_empty(),
            Host::Name(_) => !self.permitted.domains.is_empty(),
        };
        (!is_limited || self.permitted.contain(host)) && !self.excluded.contain(host)
    }
}

impl Subtrees {
    fn of(list: &Option<Vec<GeneralSubtree>>) -> Subtrees {
        let mut subtrees = Subtrees::default();
        for subtree in list.iter().flatten() {
            match subtree.base {
                GeneralName::DNSName(domain) => subtrees.domains.push(domain.to_ascii_lowercase()),
                GeneralName::IPAddress(bytes) => subtrees.subnets.extend(subnet(bytes)),
                _ => {}
            }
        }
        subtrees
    }

    fn contain(&self, host: &Host) -> bool {
        match host {
            Host::Address(address) => self.subnets.iter().any(|net| net.contains(address)),
            Host::Name(name) => self.domains.iter().any(|domain| is_within(name, domain)),
        }
    }
}

/// An address followed by its mask.
fn subnet(bytes: &[u8]) -> Option<IpNet> {
    let address = |bytes: &[u8]| match <[u8; 4]>::try_from(bytes) {
        Ok(octets) => Some(IpAddr::from(octets)),
        Err(_) => <[u8; 16]>::try_from(bytes).ok().map(IpAddr::from),
    };
    let (network, mask) = bytes.split_at(bytes.len() / 2);
    IpNet::with_netmask(address(network)?, address(mask)?).ok()
}

/// A domain that starts with a dot holds only the names below it.
fn is_within(name: &str, domain: &str) -> bool {
    if domain.is_empty() || domain.starts_with('.') {
        return name.ends_with(domain);
    }
    name == domain || name.ends_with(&format!(".{domain}"))
}

/// Whether the CA limits its certificates' subjects, in an extension that may be ignored.
pub fn has_optional_subject_limit(ca: &X509Certificate) -> bool {
    let Ok(Some(extension)) = ca.name_constraints() else {
        return false;
    };
    let lists = [
        &extension.value.permitted_subtrees,
        &extension.value.excluded_subtrees,
    ];
    let mut subtrees = lists.into_iter().flatten().flatten();
    !extension.critical
        && subtrees.any(|subtree| matches!(subtree.base, GeneralName::DirectoryName(_)))
}

pub fn unfitness(ca: &X509Certificate) -> Option<Unfit> {
    if let Ok(Some(usage)) = ca.key_usage()
        && !usage.value.key_cert_sign()
    {
        return Some(Unfit::CannotSign);
    }
    if let Ok(Some(usage)) = ca.extended_key_usage()
        && !usage.value.any
        && !(usage.value.server_auth && usage.value.client_auth)
    {
        return Some(Unfit::OneSided);
    }
    let loopback = Host::Address(Ipv4Addr::LOCALHOST.into());
    (!Constraints::of(ca).permit(&loopback)).then_some(Unfit::NoLoopback)
}
