//! The firewall as a script for `nft`. Only numbers and addresses go into it, and no text from a
//! config.

use std::{fmt::Display, net::IpAddr};

use ipnet::IpNet;

use crate::{
    config::firewall::MEMBER_PORTS,
    model::listed,
    net::{Firewall, Protocol, Rule},
};

/// nft runs a script as one transaction. Only a table that exists can be deleted.
const DELETE_TABLE: &str = "table inet quorumd {}\ndelete table inet quorumd\n";
/// Talos's, which is after the mangle table and before any other filter.
const PRIORITY: i32 = -140;

/// Without these a node loses its addresses or its neighbours.
const ALWAYS: [&str; 4] = [
    "iifname \"lo\" accept",
    "icmpv6 type { nd-router-advert, nd-neighbor-solicit, nd-neighbor-advert, mld-listener-query } accept",
    "meta nfproto ipv4 udp sport 67 udp dport 68 accept",
    "ip6 daddr fe80::/10 udp dport 546 accept",
];
/// ICMP is protocol 1, and ICMPv6 is 58. Their names would need an `/etc/protocols`.
const WHEN_BLOCKING: [&str; 5] = [
    "ct state established,related accept",
    "ct state invalid drop",
    "icmp type { timestamp-request, timestamp-reply, address-mask-request, address-mask-reply } drop",
    "meta l4proto 1 limit rate 5/second accept",
    "meta l4proto 58 limit rate 5/second accept",
];

/// A script that replaces quorumd's table. The `members` reach each other's ports whatever the
/// rules say.
pub fn script(firewall: &Firewall, members: &[IpAddr]) -> String {
    if !firewall.is_wanted() {
        return DELETE_TABLE.to_owned();
    }
    let policy = if firewall.blocks_by_default {
        "drop"
    } else {
        "accept"
    };
    let mut ingress = vec![format!(
        "type filter hook input priority {PRIORITY}; policy {policy};"
    )];
    ingress.extend(ALWAYS.map(str::to_owned));

    let members = Vec::from_iter(members.iter().map(|address| IpNet::from(*address)));
    ingress.extend(from(
        &members,
        &format!("tcp dport {} accept", set(MEMBER_PORTS)),
    ));
    if firewall.blocks_by_default {
        ingress.extend(WHEN_BLOCKING.map(str::to_owned));
        for (family, subnets) in by_family(&firewall.kubernetes) {
            ingress.push(format!(
                "{family} saddr {subnets} {family} daddr {subnets} accept"
            ));
        }
    }

    let mut chains = String::new();
    for (number, rule) in (1..).zip(&firewall.rules) {
        let name = format!("rule_{number}");
        ingress.push(format!("{} jump {name}", selector(rule)));
        chains += &chain(&name, &verdicts(rule, firewall.blocks_by_default));
    }
    chains += &chain("ingress", &ingress);
    format!("{DELETE_TABLE}table inet quorumd {{\n{chains}}}\n")
}

fn selector(rule: &Rule) -> String {
    let ports = set(rule
        .ports
        .iter()
        .map(|range| match (range.start(), range.end()) {
            (low, high) if low == high => low.to_string(),
            (low, high) => format!("{low}-{high}"),
        }));
    match rule.protocol {
        Protocol::Tcp => format!("tcp dport {ports}"),
        Protocol::Udp => format!("udp dport {ports}"),
        Protocol::Icmp => "meta l4proto 1".to_owned(),
        Protocol::Icmpv6 => "meta l4proto 58".to_owned(),
    }
}

/// What becomes of a packet that the rule selects. `return` leaves it to the other rules.
fn verdicts(rule: &Rule, blocks_by_default: bool) -> Vec<String> {
    let (for_listed, for_others) = if blocks_by_default {
        ("accept", "return")
    } else {
        ("return", "drop")
    };
    let mut lines = from(&rule.exceptions, for_others);
    lines.extend(from(&rule.subnets, for_listed));
    lines.push(for_others.to_owned());
    lines
}

/// A line for each family that has any of these sources.
fn from(sources: &[IpNet], rest: &str) -> Vec<String> {
    let line = |(family, subnets)| format!("{family} saddr {subnets} {rest}");
    by_family(sources).into_iter().map(line).collect()
}

/// nft refuses a set that is empty, or whose subnets overlap.
fn by_family(subnets: &[IpNet]) -> Vec<(&'static str, String)> {
    let (v4, v6): (Vec<IpNet>, Vec<IpNet>) = IpNet::aggregate(&subnets.to_vec())
        .into_iter()
        .partition(|subnet| subnet.addr().is_ipv4());
    [("ip", v4), ("ip6", v6)]
        .into_iter()
        .filter(|(_, subnets)| !subnets.is_empty())
        .map(|(family, subnets)| (family, set(subnets)))
        .collect()
}

fn set(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("{{ {} }}", listed(items))
}

fn chain(name: &str, lines: &[String]) -> String {
    format!("  chain {name} {{\n    {}\n  }}\n", lines.join("\n    "))
}
