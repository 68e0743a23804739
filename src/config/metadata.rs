//! The YAML that platforms give beside a config: cloud-init's `meta-data`, and version 1 of its
//! `network-config`.

use std::{cell::RefCell, net::IpAddr};

use ipnet::IpNet;

use super::{
    field::Field,
    network::parts::{LINK_NAME, MAC_ADDRESS, lowercase_word, number, prefixed, word},
    problem::Problem,
    syntax::{IP_ADDRESS, dns_name, ip_address},
    yaml,
};
use crate::net::{Link, Network, Route, Selector, Trait};

pub fn hostname(meta_data: &[u8]) -> Result<Option<String>, Problem> {
    read_first_document(meta_data, |document| {
        let [hostname, local] = document.pick(["hostname", "local-hostname"])?;
        let name = hostname.text()?.or(local.text()?);
        Ok(name.and_then(dns_name))
    })
}

/// The physical links and the name servers of a `network-config`.
pub fn network(network_config: &[u8]) -> Result<Network, Problem> {
    read_first_document(network_config, read_network)
}

/// Warnings are dropped, and a file with no document gives the default.
fn read_first_document<T: Default>(
    bytes: &[u8],
    read: impl FnOnce(&Field) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let nodes = yaml::parse(super::as_text(bytes)?, 0)?;
    let warnings = RefCell::default();
    match nodes.first() {
        Some(node) => read(&Field::document(node, &warnings)),
        None => Ok(T::default()),
    }
}

fn read_network(document: &Field) -> Result<Network, Problem> {
    let nested = document.get("network")?;
    let root = if nested.is_present() {
        &nested
    } else {
        document
    };
    let [version, items] = root.pick(["version", "config"])?;
    version.parse("1, the only version that quorumd reads", |text| {
        (text == "1").then_some(())
    })?;

    let mut network = Network::default();
    for item in items.items()? {
        match item.get("type")?.text()? {
            Some("physical") => read_physical(&mut network, &item)?,
            Some("nameserver") => {
                let servers = addresses(&item.get("address")?)?;
                network.name_servers.extend(servers);
            }
            _ => {}
        }
    }
    Ok(network)
}

/// One address, or a list of them.
fn addresses(field: &Field) -> Result<Vec<IpAddr>, Problem> {
    if field.is_list() {
        field.parse_each(IP_ADDRESS, ip_address)
    } else {
        field.parse(IP_ADDRESS, ip_address).map(Vec::from_iter)
    }
}

fn read_physical(network: &mut Network, item: &Field) -> Result<(), Problem> {
    let [name, mac, mtu, subnets] = item.pick(["name", "mac_address", "mtu", "subnets"])?;
    let selector = match mac.parse(MAC_ADDRESS, lowercase_word)? {
        Some(mac) => Selector::Hardware(vec![Trait::Mac(mac)]),
        None => Selector::Name(name.parse_required(LINK_NAME, word)?),
    };

    let link = network.link(selector.clone());
    link.mtu = number(&mtu)?;
    link.platform_name = name.text()?.map(str::to_owned);

    for subnet in subnets.items()? {
        let servers = addresses(&subnet.get("dns_nameservers")?)?;
        network.name_servers.extend(servers);
        read_subnet(network.link(selector.clone()), &subnet)?;
    }
    Ok(())
}

fn read_subnet(link: &mut Link, subnet: &Field) -> Result<(), Problem> {
    let [kind, address, mask, gateways] = subnet.pick(["type", "address", "netmask", "gateway"])?;
    let kind = match kind.text()? {
        Some(kind) => kind,
        None if address.is_present() => "static",
        None => return Ok(()),
    };

    match kind {
        "dhcp" | "dhcp4" => link.dhcp4 = true,
        "dhcp6" | "ipv6_dhcpv6-stateful" => link.dhcp6 = true,
        "static" | "static6" => {
            let given = address.parse_required("an address", prefixed)?;
            let masked = mask.parse("a netmask", |text| with_mask(given.addr(), text))?;
            link.addresses.push((masked.unwrap_or(given), None));
            for gateway in addresses(&gateways)? {
                link.routes.push(Route {
                    gateway: Some(gateway),
                    ..Route::default()
                });
            }
        }
        _ => {}
    }
    Ok(())
}

/// The mask is a prefix length, or is written like an address.
fn with_mask(address: IpAddr, mask: &str) -> Option<IpNet> {
    match mask.parse::<u8>() {
        Ok(length) => IpNet::new(address, length).ok(),
        Err(_) => IpNet::with_netmask(address, ip_address(mask)?).ok(),
    }
}
