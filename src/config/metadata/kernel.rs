//! The network on the kernel's command line: `ip=`, `bond=`, `vlan=` and `nameserver=`, as Talos and
//! dracut write them. systemd acts on these before the agent runs. They are read here too, because
//! the agent's file for a link hides systemd's.

use std::cell::RefCell;

use super::parts::with_mask;
use crate::{
    config::{
        field::Field,
        network::{
            bond::{drop_misfits, set_option},
            parts::{device_name, word},
        },
        problem::{Problem, Remarks, shown},
        syntax::ip_address,
        yaml::{Node, Value},
    },
    net::{Bond, Dhcp, Host, Link, Network, Route, Selector, Vlan},
};

type ReadArgument = fn(&mut Network, &[&str]) -> Option<()>;

const ARGUMENTS: [(&str, ReadArgument); 4] = [
    ("ip", read_ip),
    ("bond", read_bond),
    ("vlan", read_vlan),
    ("nameserver", read_name_server),
];

/// Also gives a warning for each argument that is not understood.
pub fn network<'a>(values_of: impl Fn(&str) -> Vec<&'a str>) -> (Network, Vec<Problem>) {
    let mut network = Network::default();
    let mut warnings = Vec::new();
    for (key, read) in ARGUMENTS {
        for value in values_of(key) {
            if read(&mut network, &fields(value)).is_none() {
                let cause = format!("{key}={} is not understood in full", shown(value));
                warnings.push(Problem::general(cause));
            }
        }
    }
    (network, warnings)
}

/// Splits at colons, except those of an IPv6 address in brackets.
fn fields(value: &str) -> Vec<&str> {
    let mut is_in_brackets = false;
    let fields = value.split(|character| {
        is_in_brackets ^= character == '[' || character == ']';
        character == ':' && !is_in_brackets
    });
    fields.map(|field| field.trim_matches(['[', ']'])).collect()
}

fn read_ip(network: &mut Network, fields: &[&str]) -> Option<()> {
    match *fields {
        // It names no link, and so leaves each to the default.
        [method] => by_method(method).map(drop),
        [device, method] => add_link(network, device, by_method(method)?),
        [device, method, mtu] if ip_address(device).is_none() => {
            let mtu = Some(mtu.parse().ok()?);
            add_link(
                network,
                device,
                Link {
                    mtu,
                    ..by_method(method)?
                },
            )
        }
        _ => read_long_ip(network, fields),
    }
}

/// `ADDRESS:SERVER:GATEWAY:NETMASK:HOSTNAME:DEVICE:METHOD:DNS:DNS:NTP`, of which any may be empty.
fn read_long_ip(network: &mut Network, fields: &[&str]) -> Option<()> {
    let field = |index: usize| fields.get(index).copied().filter(|text| !text.is_empty());
    let mut link = by_method(field(6).unwrap_or_default())?;
    if let Some(text) = field(0) {
        let address = ip_address(text)?;
        let whole = if address.is_ipv4() { "32" } else { "128" };
        link.addresses
            .insert(with_mask(address, field(3).unwrap_or(whole))?, None);
    }
    if let Some(gateway) = field(2) {
        link.routes
            .push(Route::default_through(ip_address(gateway)?));
    }
    add_link(network, field(5).unwrap_or("eth0"), link)?;

    for server in [field(7), field(8)].into_iter().flatten() {
        network.name_servers.push(ip_address(server)?);
    }
    if let Some(server) = field(9) {
        network.time_servers.push(Host::parse(server)?);
    }
    Some(())
}

fn by_method(method: &str) -> Option<Link> {
    let mut link = Link::default();
    match method {
        "" | "auto6" => {}
        "off" | "none" | "static" => link.refuses_dhcp = true,
        "dhcp" | "on" | "any" => link.dhcp4 = Some(Dhcp::default()),
        "dhcp6" => link.dhcp6 = Some(Dhcp::default()),
        _ => return None,
    }
    Some(link)
}

fn add_link(network: &mut Network, name: &str, link: Link) -> Option<()> {
    network.links.push((Selector::Name(word(name)?), link));
    Some(())
}

/// `NAME:MEMBER,MEMBER:OPTION=VALUE,OPTION=VALUE:MTU`
fn read_bond(network: &mut Network, fields: &[&str]) -> Option<()> {
    let field = |index: usize| fields.get(index).copied().unwrap_or_default();
    let name = device_name(field(0))?;
    let members = field(1)
        .split(',')
        .map(|member| word(member).map(Selector::Name));
    let bond = Bond {
        members: members.collect::<Option<_>>()?,
        ..Bond::default()
    };
    let mtu = field(3).parse().ok();
    add_link(
        network,
        &name,
        Link {
            mtu,
            ..Link::default()
        },
    )?;

    let bond = network.bonds.entry(name).or_insert(bond);
    let remarks = RefCell::<Remarks>::default();
    let mut are_all_known = true;
    for (option, value) in field(2).split(',').filter_map(|pair| pair.split_once('=')) {
        let value = Node {
            is_bare: false,
            line: 1,
            span: 0..0,
            value: Value::Scalar(value.into()),
        };
        are_all_known &= set_option(bond, option, &Field::document(&value, &remarks));
    }
    drop_misfits(bond, &Field::absent(&remarks));
    (are_all_known && remarks.take().into_warnings().is_empty()).then_some(())
}

/// `NAME:PARENT`, where the name ends in the VLAN's number.
fn read_vlan(network: &mut Network, fields: &[&str]) -> Option<()> {
    let [name, parent] = *fields else {
        return None;
    };
    let digits = name
        .rsplit(|character: char| !character.is_ascii_digit())
        .next()?;
    let vlan = Vlan {
        parent: Selector::Name(word(parent)?),
        id: digits.parse().ok().filter(|id| (1..=4094).contains(id))?,
        protocol: None,
    };
    network.vlans.insert(device_name(name)?, vlan);
    Some(())
}

fn read_name_server(network: &mut Network, fields: &[&str]) -> Option<()> {
    network.name_servers.push(ip_address(&fields.join(":"))?);
    Some(())
}
