//! Which sources may reach which of this node's ports, with the meaning that Talos gives its rules.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Firewall {
    /// With this, the rules add up, and nothing else gets in. Without it, each rule shuts all other
    /// sources out of its ports.
    pub blocks_by_default: bool,
    pub rules: Vec<Rule>,
    /// The subnets of pods and services, among which all traffic passes.
    pub kubernetes: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub protocol: Protocol,
    /// Sorted. ICMP has none.
    pub ports: Vec<RangeInclusive<u16>>,
    pub subnets: Vec<IpNet>,
    /// Each counts against all the subnets.
    pub exceptions: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
    Icmpv6,
}

impl Rule {
    fn covers(&self, tcp_port: u16) -> bool {
        self.protocol == Protocol::Tcp && self.ports.iter().any(|range| range.contains(&tcp_port))
    }

    fn lists(&self, source: IpAddr) -> bool {
        let is_in = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&source));
        is_in(&self.subnets) && !is_in(&self.exceptions)
    }
}

impl Firewall {
    pub fn is_wanted(&self) -> bool {
        self.blocks_by_default || !self.rules.is_empty()
    }

    /// Whether another host can open a connection to this port.
    pub fn admits(&self, source: IpAddr, tcp_port: u16) -> bool {
        let mut rules = self.rules.iter().filter(|rule| rule.covers(tcp_port));
        if self.blocks_by_default {
            rules.any(|rule| rule.lists(source))
        } else {
            rules.all(|rule| rule.lists(source))
        }
    }

    pub fn has_no_rule_to_open(&self, tcp_port: u16) -> bool {
        self.blocks_by_default && !self.rules.iter().any(|rule| rule.covers(tcp_port))
    }

    /// Those of the ports that this host cannot connect to.
    pub fn closed_to(&self, source: IpAddr, tcp_ports: &[u16]) -> Vec<u16> {
        let ports = tcp_ports.iter().copied();
        ports.filter(|port| !self.admits(source, *port)).collect()
    }
}
