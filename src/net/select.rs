//! Chooses the addresses that etcd advertises and listens on. Pure.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;

use crate::model::{Blocker, Code, Placement, listed};

/// How many addresses a `no-address` message accounts for.
const MAX_EXPLAINED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub ip: IpAddr,
    pub link: String,
    pub flaw: Option<Flaw>,
}

/// Why the kernel's own account of an address rules it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    LinkDown,
    Tentative,
    Duplicate,
    Temporary,
    Deprecated,
    LocalScope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubnetRule {
    pub subnet: IpNet,
    /// Written with `!`: it takes its matches out of what earlier entries put in.
    pub excludes: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressRules {
    pub advertised: Vec<SubnetRule>,
    /// Empty means every address.
    pub listen: Vec<SubnetRule>,
    pub vips: Vec<IpAddr>,
    /// The pod and service subnets.
    pub kubernetes: Vec<IpNet>,
}

impl SubnetRule {
    pub fn parse(text: &str) -> Option<SubnetRule> {
        let bare = text.strip_prefix('!').unwrap_or(text);
        let subnet = bare
            .parse::<IpNet>()
            .or_else(|_| bare.parse::<IpAddr>().map(IpNet::from))
            .ok()?;
        Some(SubnetRule {
            subnet,
            excludes: bare.len() < text.len(),
        })
    }
}

impl fmt::Display for SubnetRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.excludes { "!" } else { "" }, self.subnet)
    }
}

impl AddressRules {
    pub fn has_subnets(&self) -> bool {
        !self.advertised.is_empty() || !self.listen.is_empty()
    }

    /// Whether a node that held this address could advertise it.
    pub fn would_advertise(&self, address: IpAddr) -> bool {
        !group(
            if self.advertised.is_empty() {
                &self.listen
            } else {
                &self.advertised
            },
            &[address],
        )
        .concat()
        .is_empty()
    }

    /// An address in `preferred` wins over the others of its entry, so that a member stays where it is. `listening` is
    /// where a running etcd listens; while that serves every entry, one more address is no reason for a restart.
    pub fn select(
        &self,
        held: &[Address],
        preferred: &[IpAddr],
        listening: &[IpAddr],
    ) -> Result<Placement, Blocker> {
        let usable: Vec<IpAddr> = held
            .iter()
            .filter(|it| self.objection(it).is_none())
            .map(|it| it.ip)
            .collect();
        let listen_groups = group(&self.listen, &usable);
        let groups = match (self.advertised.is_empty(), self.listen.is_empty()) {
            (false, _) => group(&self.advertised, &usable),
            (true, false) => vec![listen_groups.concat()],
            (true, true) => vec![usable],
        };
        let best = |group: &Vec<IpAddr>| {
            preferred
                .iter()
                .find(|ip| group.contains(ip))
                .or(group.iter().min())
                .copied()
        };
        let advertised: Vec<IpAddr> = groups.iter().filter_map(best).collect();
        if advertised.is_empty() {
            return Err(self.explain(
                if self.advertised.is_empty() {
                    &self.listen
                } else {
                    &self.advertised
                },
                held,
            ));
        }
        if self.listen.is_empty() {
            return Ok(Placement {
                advertised,
                listen: Vec::new(),
            });
        }
        if listen_groups.is_empty() {
            return Err(self.explain(&self.listen, held));
        }

        let mut listen = listen_groups.concat();
        if listen_groups
            .iter()
            .all(|group| group.iter().any(|ip| listening.contains(ip)))
        {
            listen.retain(|ip| listening.contains(ip));
        }
        listen.extend(&advertised);
        listen.sort();
        listen.dedup();
        Ok(Placement { advertised, listen })
    }

    fn objection(&self, address: &Address) -> Option<&'static str> {
        Some(match address.flaw {
            _ if address.ip.is_loopback() || !is_unicast(address.ip) => "is not routable",
            Some(Flaw::LinkDown) => "is on a link that is down",
            Some(Flaw::Tentative) => "is still tentative",
            Some(Flaw::Duplicate) => "is also held by another host",
            Some(Flaw::Temporary) => "is temporary",
            Some(Flaw::Deprecated) => "is deprecated",
            Some(Flaw::LocalScope) => "has link or host scope",
            None if self.vips.contains(&address.ip) => "is a VIP",
            None if self.kubernetes.iter().any(|it| it.contains(&address.ip)) => {
                "is in the pod or service subnet"
            }
            None => return None,
        })
    }

    fn explain(&self, rules: &[SubnetRule], held: &[Address]) -> Blocker {
        let in_subnets =
            |address: &Address| rules.iter().any(|rule| rule.subnet.contains(&address.ip));
        let mut others: Vec<&Address> = held
            .iter()
            .filter(|address| !address.ip.is_loopback())
            .collect();
        others.sort_by_key(|address| (!in_subnets(address), is_link_local(address.ip)));
        let reason = |address: &Address| match self.objection(address) {
            _ if is_link_local(address.ip) => "is link-local",
            _ if !rules.is_empty() && !in_subnets(address) => "is outside the subnets",
            Some(objection) => objection,
            None => "is excluded by a ! entry",
        };
        let explained = others
            .iter()
            .take(MAX_EXPLAINED)
            .map(|it| format!("{} on {} {}", it.ip, it.link, reason(it)));
        let more = others
            .len()
            .checked_sub(MAX_EXPLAINED + 1)
            .map(|more| format!("and {} more", more + 1));
        let passed_over = if others.is_empty() {
            "it has none yet".to_owned()
        } else {
            listed(explained.chain(more))
        };
        let wanted = if rules.is_empty() {
            "usable address".to_owned()
        } else {
            format!("address in {}", listed(rules))
        };
        Blocker::new(
            Code::NoAddress,
            format!("this node has no {wanted}: {passed_over}"),
            "It goes on as soon as one appears. If none should, correct the subnets under cluster.etcd.",
        )
    }
}

/// Applies the list in order, as Talos does, and returns what each entry contributed. No group is empty.
fn group(rules: &[SubnetRule], addresses: &[IpAddr]) -> Vec<Vec<IpAddr>> {
    let mut groups = BTreeMap::<usize, Vec<IpAddr>>::new();
    for address in addresses {
        let matching = rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| rule.subnet.contains(address));
        let entry = matching.fold(None, |entry, (index, rule)| {
            if rule.excludes {
                None
            } else {
                entry.or(Some(index))
            }
        });
        if let Some(entry) = entry {
            groups.entry(entry).or_default().push(*address);
        }
    }
    groups.into_values().collect()
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Whether one host could be at the address. Cloud metadata services are link-local, so this also keeps them unprobed.
pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && !is_link_local(address)
}

#[cfg(test)]
#[path = "select_tests.rs"]
mod tests;
