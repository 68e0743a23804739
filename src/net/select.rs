//! Chooses the addresses that etcd advertises and listens on. Pure.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;

use crate::model::{Blocker, Code, Placement, listed};

/// How many addresses a `no-address` message accounts for.
const MAX_EXPLAINED: usize = 16;

/// An address that this node holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub ip: IpAddr,
    /// The name of the link that it is on.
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

/// One entry of a list of subnets in the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubnetRule {
    pub subnet: IpNet,
    /// Written with `!`: it takes its matches out of what earlier entries put in.
    pub excludes: bool,
}

/// What the config says about the addresses that etcd may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressRules {
    pub advertised: Vec<SubnetRule>,
    /// Empty means every address.
    pub listen: Vec<SubnetRule>,
    /// Virtual IPs, which move between nodes.
    pub vips: Vec<IpAddr>,
    /// The pod and service subnets.
    pub kubernetes: Vec<IpNet>,
    /// For an address behind 1:1 NAT, the one at which the others reach it.
    pub external: BTreeMap<IpAddr, IpAddr>,
}

impl Flaw {
    fn objection(self) -> &'static str {
        match self {
            Flaw::LinkDown => "is on a link that is down",
            Flaw::Tentative => "is still tentative",
            Flaw::Duplicate => "is also held by another host",
            Flaw::Temporary => "is temporary",
            Flaw::Deprecated => "is deprecated",
            Flaw::LocalScope => "has link or host scope",
        }
    }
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
            excludes: text.starts_with('!'),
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
        !group(self.advertising_rules(), &[address]).is_empty()
    }

    /// The address at which the other nodes reach this one.
    pub fn outside(&self, address: IpAddr) -> IpAddr {
        self.external.get(&address).copied().unwrap_or(address)
    }

    /// Chooses where etcd runs, from the addresses that the node holds.
    ///
    /// An address in `preferred` wins over the others of its entry, so that a member stays where it
    /// is. `listening` is where a running etcd listens.
    pub fn select(
        &self,
        held: &[Address],
        preferred: &[IpAddr],
        listening: &[IpAddr],
    ) -> Result<Placement, Blocker> {
        let usable: Vec<IpAddr> = held
            .iter()
            .filter(|address| self.objection(address).is_none())
            .map(|address| address.ip)
            .collect();

        let chosen = self.choose_advertised(&usable, preferred);
        if chosen.is_empty() {
            return Err(self.explain(self.advertising_rules(), held));
        }
        let advertised = chosen.iter().map(|ip| self.outside(*ip)).collect();
        if self.listen.is_empty() {
            return Ok(Placement {
                advertised,
                listen: Vec::new(),
            });
        }

        let mut listen = self.choose_listen(&usable, listening);
        if listen.is_empty() {
            return Err(self.explain(&self.listen, held));
        }
        listen.extend(&chosen);
        listen.sort();
        listen.dedup();
        Ok(Placement { advertised, listen })
    }

    /// The listening subnets stand in for the advertised ones when those are not given.
    fn advertising_rules(&self) -> &[SubnetRule] {
        if self.advertised.is_empty() {
            &self.listen
        } else {
            &self.advertised
        }
    }

    /// One address for each entry of the advertised subnets, or a single one if there are no
    /// entries.
    fn choose_advertised(&self, usable: &[IpAddr], preferred: &[IpAddr]) -> Vec<IpAddr> {
        let groups = if !self.advertised.is_empty() {
            group(&self.advertised, usable)
        } else if !self.listen.is_empty() {
            vec![group(&self.listen, usable).concat()]
        } else {
            vec![usable.to_vec()]
        };
        groups
            .iter()
            .filter_map(|group| self.best_of(group, preferred))
            .collect()
    }

    /// The first preferred address that is in the group, or else the group's lowest. It may be
    /// preferred by either side of its NAT.
    fn best_of(&self, group: &[IpAddr], preferred: &[IpAddr]) -> Option<IpAddr> {
        let kept = preferred.iter().find_map(|wanted| {
            let is_wanted = |ip: &&IpAddr| [**ip, self.outside(**ip)].contains(wanted);
            group.iter().find(is_wanted)
        });
        kept.or(group.iter().min()).copied()
    }

    /// Every address in the listening subnets. While a running etcd serves every entry, only the
    /// addresses that it has count, since one more is no reason for a restart.
    fn choose_listen(&self, usable: &[IpAddr], listening: &[IpAddr]) -> Vec<IpAddr> {
        let groups = group(&self.listen, usable);
        let serves_every_entry = groups
            .iter()
            .all(|group| group.iter().any(|ip| listening.contains(ip)));

        let mut listen = groups.concat();
        if serves_every_entry {
            listen.retain(|ip| listening.contains(ip));
        }
        listen
    }

    /// Why etcd cannot use an address, whatever the subnets say.
    fn objection(&self, address: &Address) -> Option<&'static str> {
        let ip = address.ip;
        if ip.is_loopback() || !is_unicast(ip) {
            return Some("is not routable");
        }
        if let Some(flaw) = address.flaw {
            return Some(flaw.objection());
        }
        if self.vips.contains(&ip) {
            return Some("is a VIP");
        }
        if self.kubernetes.iter().any(|subnet| subnet.contains(&ip)) {
            return Some("is in the pod or service subnet");
        }
        None
    }

    /// The blocker for rules that no address satisfies.
    fn explain(&self, rules: &[SubnetRule], held: &[Address]) -> Blocker {
        let wanted = if rules.is_empty() {
            "usable address".to_owned()
        } else {
            format!("address in {}", listed(rules))
        };
        let passed_over = self.list_passed_over(rules, held);
        Blocker::new(
            Code::NoAddress,
            format!("this node has no {wanted}: {passed_over}"),
            "It goes on as soon as one appears. If none should, correct the subnets under cluster.etcd.",
        )
    }

    /// Says why each address was passed over, the nearest misses first.
    fn list_passed_over(&self, rules: &[SubnetRule], held: &[Address]) -> String {
        let mut addresses: Vec<&Address> = held
            .iter()
            .filter(|address| !address.ip.is_loopback())
            .collect();
        if addresses.is_empty() {
            return "it has none yet".to_owned();
        }
        addresses
            .sort_by_key(|address| (!is_in_subnets(rules, address.ip), is_link_local(address.ip)));

        let mut items = Vec::new();
        for address in addresses.iter().take(MAX_EXPLAINED) {
            let reason = self.why_passed_over(rules, address);
            items.push(format!("{} on {} {reason}", address.ip, address.link));
        }
        if addresses.len() > MAX_EXPLAINED {
            items.push(format!("and {} more", addresses.len() - MAX_EXPLAINED));
        }
        listed(items)
    }

    fn why_passed_over(&self, rules: &[SubnetRule], address: &Address) -> &'static str {
        if is_link_local(address.ip) {
            return "is link-local";
        }
        if !rules.is_empty() && !is_in_subnets(rules, address.ip) {
            return "is outside the subnets";
        }
        self.objection(address)
            .unwrap_or("is excluded by a ! entry")
    }
}

/// Whether any entry matches the address, be it one that includes or one that excludes.
fn is_in_subnets(rules: &[SubnetRule], address: IpAddr) -> bool {
    rules.iter().any(|rule| rule.subnet.contains(&address))
}

/// Applies the list in order, as Talos does, and returns what each entry contributed. No group is
/// empty.
fn group(rules: &[SubnetRule], addresses: &[IpAddr]) -> Vec<Vec<IpAddr>> {
    let mut groups = BTreeMap::<usize, Vec<IpAddr>>::new();
    for address in addresses {
        if let Some(entry) = contributing_entry(rules, *address) {
            groups.entry(entry).or_default().push(*address);
        }
    }
    groups.into_values().collect()
}

/// The index of the first entry that puts the address in, after the last one that takes it out.
fn contributing_entry(rules: &[SubnetRule], address: IpAddr) -> Option<usize> {
    let mut entry = None;
    for (index, rule) in rules.iter().enumerate() {
        if !rule.subnet.contains(&address) {
            continue;
        }
        if rule.excludes {
            entry = None;
        } else if entry.is_none() {
            entry = Some(index);
        }
    }
    entry
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Whether one host could be at the address. Cloud metadata services are link-local, so this also
/// keeps them unprobed.
pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && !is_link_local(address)
}

#[cfg(test)]
#[path = "select_tests.rs"]
mod tests;
