//! The YAML that platforms give beside a config: cloud-init's `meta-data`, and version 1 of its `network-config`.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    field::Field,
    network::{number, prefixed, word},
    problem::Problem,
    yaml,
};
use crate::net::{Host, Network, Route, Selector, Trait};

fn read<T: Default>(
    bytes: &[u8],
    take: impl FnOnce(&Field) -> Result<T, Problem>,
) -> Result<T, Problem> {
    let (nodes, warnings) = (yaml::parse(super::as_text(bytes)?, 0)?, Default::default());
    nodes.first().map_or(Ok(T::default()), |node| {
        take(&Field::document(node, &warnings))
    })
}

pub fn hostname(meta_data: &[u8]) -> Result<Option<String>, Problem> {
    read(meta_data, |document| {
        let [hostname, local] = document.pick(["hostname", "local-hostname"])?;
        Ok(hostname
            .text()?
            .or(local.text()?)
            .and_then(Host::parse)
            .and_then(Host::into_name))
    })
}

/// Its physical links and name servers.
pub fn network(network_config: &[u8]) -> Result<Network, Problem> {
    read(network_config, |document| {
        let nested = document.get("network")?;
        let [version, items] = if nested.is_present() {
            &nested
        } else {
            document
        }
        .pick(["version", "config"])?;
        version.parse("1, the only version that quorumd reads", |text| {
            (text == "1").then_some(())
        })?;
        let mut network = Network::default();
        for item in items.items()? {
            match item.get("type")?.text()? {
                Some("physical") => physical(&mut network, &item)?,
                Some("nameserver") => network
                    .name_servers
                    .extend(addresses(&item.get("address")?)?),
                _ => {}
            }
        }
        Ok(network)
    })
}

fn addresses(field: &Field) -> Result<Vec<IpAddr>, Problem> {
    let parse = |text: &str| text.parse().ok();
    if field.is_list() {
        field.parse_each("an IP address", parse)
    } else {
        field.parse("an IP address", parse).map(Vec::from_iter)
    }
}

fn physical(network: &mut Network, item: &Field) -> Result<(), Problem> {
    let [name, mac, mtu, subnets] = item.pick(["name", "mac_address", "mtu", "subnets"])?;
    let selector = match mac.parse("a MAC address", |text| word(&text.to_ascii_lowercase()))? {
        Some(mac) => Selector::Hardware(vec![Trait::Mac(mac)]),
        None => Selector::Name(name.required(name.parse("a link's name", word)?)?),
    };
    let link = network.link(selector.clone());
    (link.mtu, link.platform_name) = (number(&mtu)?, name.text()?.map(str::to_owned));
    for subnet in subnets.items()? {
        let [kind, address, mask, gateway, servers] =
            subnet.pick(["type", "address", "netmask", "gateway", "dns_nameservers"])?;
        network.name_servers.extend(addresses(&servers)?);
        let link = network.link(selector.clone());
        match kind.text()?.or(address.is_present().then_some("static")) {
            Some("dhcp" | "dhcp4") => link.dhcp4 = true,
            Some("dhcp6" | "ipv6_dhcpv6-stateful") => link.dhcp6 = true,
            Some("static" | "static6") => {
                let given = address.required(address.parse("an address", prefixed)?)?;
                let masked = |text: &str| match text.parse::<u8>() {
                    Ok(length) => IpNet::new(given.addr(), length).ok(),
                    Err(_) => IpNet::with_netmask(given.addr(), text.parse().ok()?).ok(),
                };
                link.addresses
                    .push((mask.parse("a netmask", masked)?.unwrap_or(given), None));
                link.routes
                    .extend(addresses(&gateway)?.into_iter().map(|it| Route {
                        gateway: Some(it),
                        ..Route::default()
                    }));
            }
            _ => {}
        }
    }
    Ok(())
}
