//! Talos's `NetworkDefaultActionConfig` and `NetworkRuleConfig`, and whom they would shut out.

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use super::{
    documents::Documents,
    field::Field,
    problem::{MISSING, Problem},
};
use crate::{
    model::{CLIENT_PORT, Member, PEER_PORT, listed},
    net::{Firewall, Host, Protocol, Rule},
    rpc::AGENT_PORT,
};

/// The ports on which members call each other.
pub const MEMBER_PORTS: [u16; 3] = [CLIENT_PORT, PEER_PORT, AGENT_PORT];

const SUBNET: &str = "a subnet such as 10.0.1.0/24, or 10.0.1.5/32 for one address";

/// Why a config's firewall is refused on this node.
#[derive(Debug, thiserror::Error)]
#[error(
    "its firewall would shut {who}, at {address}, out of TCP {}",
    listed(ports)
)]
pub struct ShutOut {
    who: String,
    address: IpAddr,
    ports: Vec<u16>,
}

/// With one bad document there is no firewall, since the others alone might shut everyone out.
pub fn read(documents: &Documents, kubernetes: &[IpNet]) -> Firewall {
    let mut firewall = documents.main.or_refuse(read_documents(documents));
    if firewall.blocks_by_default {
        firewall.kubernetes = kubernetes.to_vec();
    }
    firewall
}

fn read_documents(documents: &Documents) -> Result<Firewall, Problem> {
    let mut firewall = Firewall::default();
    if let Some(document) = documents.single("NetworkDefaultActionConfig")? {
        let blocks = document
            .get("ingress")?
            .parse("accept or block", |text| match text {
                "accept" => Some(false),
                "block" => Some(true),
                _ => None,
            })?;
        firewall.blocks_by_default = blocks.unwrap_or(false);
    }

    let mut names = BTreeSet::new();
    for document in documents.all("NetworkRuleConfig") {
        let name = document.get("name")?;
        let Some(text) = name.text()? else {
            return Err(name.problem("a firewall rule needs a name"));
        };
        if !names.insert(text) {
            return Err(name.problem("another firewall rule has this name"));
        }
        firewall.rules.push(read_rule(document)?);
    }
    Ok(firewall)
}

fn read_rule(document: &Field) -> Result<Rule, Problem> {
    let [selector, ingress] = document.pick(["portSelector", "ingress"])?;
    let [ports, protocol] = selector.pick(["ports", "protocol"])?;
    let protocol = protocol.parse_required("tcp, udp, icmp or icmpv6", |text| {
        match text.to_lowercase().as_str() {
            "tcp" => Some(Protocol::Tcp),
            "udp" => Some(Protocol::Udp),
            "icmp" => Some(Protocol::Icmp),
            "icmpv6" => Some(Protocol::Icmpv6),
            _ => None,
        }
    })?;
    let mut rule = Rule {
        protocol,
        ports: Vec::new(),
        subnets: Vec::new(),
        exceptions: Vec::new(),
    };
    if matches!(protocol, Protocol::Tcp | Protocol::Udp) {
        rule.ports = read_ports(&ports)?;
    } else if ports.is_set() {
        ports.warn("skipped: ICMP has no ports, so the rule covers all of it");
    }

    let parse_subnet = |text: &str| text.parse().ok().as_ref().map(IpNet::trunc);
    for source in ingress.items()? {
        let [subnet, except] = source.pick(["subnet", "except"])?;
        rule.subnets
            .push(subnet.parse_required(SUBNET, parse_subnet)?);
        rule.exceptions.extend(except.parse(SUBNET, parse_subnet)?);
    }
    Ok(rule)
}

fn read_ports(list: &Field) -> Result<Vec<RangeInclusive<u16>>, Problem> {
    let mut ranges = list.parse_each("a port, or a range such as 2379-2380", |text| {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let range = low.trim().parse().ok()?..=high.trim().parse().ok()?;
        (!range.is_empty()).then_some(range)
    })?;
    if ranges.is_empty() {
        return Err(list.problem(MISSING));
    }
    ranges.sort_by_key(|range| *range.start());
    match ranges
        .array_windows()
        .find(|[low, high]| high.start() <= low.end())
    {
        Some([_, high]) => Err(list.problem(format!("has port {} twice", high.start()))),
        None => Ok(ranges),
    }
}

/// What can be seen to be amiss without knowing the cluster.
pub fn warnings(firewall: &Firewall, peers: &[Host]) -> Vec<Problem> {
    if firewall.has_no_rule_to_open(AGENT_PORT) {
        return vec![Problem::general(format!(
            "the firewall blocks by default, and no rule opens TCP {AGENT_PORT}, \
             so no operator and no other node can reach the agent"
        ))];
    }
    // A lone node calls only itself, which always passes.
    if peers.len() < 2 {
        return Vec::new();
    }
    let shut_out = peers.iter().find_map(|peer| match peer {
        Host::Address(address) => {
            let ports = firewall.closed_to(*address, &MEMBER_PORTS);
            (!ports.is_empty()).then_some((address, ports))
        }
        Host::Name(_) => None,
    });
    Vec::from_iter(shut_out.map(|(address, ports)| {
        Problem::general(format!(
            "the firewall shuts {address}, of discovery.static, out of TCP {}",
            listed(ports)
        ))
    }))
}

/// Refuses a firewall that closes to one of the other members, or to the caller, a port that the
/// present one leaves open.
pub fn check_change(
    present: &Firewall,
    next: &Firewall,
    fellows: &[Member],
    caller: Option<IpAddr>,
) -> Result<(), ShutOut> {
    let check = |who: String, address: IpAddr, needed: &[u16]| {
        let mut ports = next.closed_to(address, needed);
        ports.retain(|port| present.admits(address, *port));
        if ports.is_empty() {
            return Ok(());
        }
        Err(ShutOut {
            who,
            address,
            ports,
        })
    };
    for member in fellows {
        for address in member.addresses() {
            check(format!("the member {member}"), address, &MEMBER_PORTS)?;
        }
    }
    match caller {
        Some(address) => check("this caller".to_owned(), address, &[AGENT_PORT]),
        None => Ok(()),
    }
}
