//! What the two versions of `network-config` have in common.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use crate::{
    config::{
        field::Field,
        network::{
            bond::{drop_misfits, plain, set_option},
            parts::{LINK_NAME, word},
        },
        problem::Problem,
        syntax::{DNS_NAME, IP_ADDRESS, dns_name, ip_address},
    },
    net::{Bond, Link, Network, Selector, Vlan},
};

/// The physical links, by the names under which bonds and VLANs refer to them.
#[derive(Default)]
pub struct Physical(pub BTreeMap<String, Selector>);

impl Physical {
    fn selector(&self, name: String) -> Selector {
        self.0.get(&name).cloned().unwrap_or(Selector::Name(name))
    }

    pub fn bond(&self, members: &Field, options: &Field) -> Result<Bond, Problem> {
        let members = members.parse_each(LINK_NAME, word)?.into_iter();
        let mut bond = Bond {
            members: members.map(|name| self.selector(name)).collect(),
            ..Bond::default()
        };
        for (name, option) in options.entries()? {
            if plain(name) == "primary" {
                let primary = option.parse(LINK_NAME, word)?;
                bond.primary = primary.map(|name| self.selector(name));
            } else if plain(name) == "slaves" {
                // It repeats the list of members.
            } else if !set_option(&mut bond, name, &option) && option.is_set() {
                option.warn("skipped: quorumd does not set this bond option");
            }
        }
        drop_misfits(&mut bond, options);
        Ok(bond)
    }

    /// A link that carries VLANs is a trunk, and has only the addresses that it is given.
    pub fn add_vlan(
        &self,
        network: &mut Network,
        name: String,
        parent: &Field,
        id: u16,
    ) -> Result<(), Problem> {
        let parent = self.selector(parent.parse_required(LINK_NAME, word)?);
        let trunk = Link {
            refuses_dhcp: true,
            ..Link::default()
        };
        network.links.push((parent.clone(), trunk));
        let protocol = None;
        network.vlans.insert(
            name,
            Vlan {
                parent,
                id,
                protocol,
            },
        );
        Ok(())
    }
}

pub fn add_resolvers(network: &mut Network, servers: &Field, search: &Field) {
    let addresses = servers.parse_one_or_each(IP_ADDRESS, ip_address);
    network.name_servers.extend(servers.or_skip(addresses));
    let domains = search.parse_one_or_each(DNS_NAME, dns_name);
    network.search_domains.extend(search.or_skip(domains));
}

/// `None` for 0.0.0.0 and ::, with which a route says that it has no gateway.
pub fn gateway(field: &Field) -> Result<Option<IpAddr>, Problem> {
    let gateway = field.parse(IP_ADDRESS, ip_address)?;
    Ok(gateway.filter(|address| !address.is_unspecified()))
}

/// The mask is a prefix length, or is written like an address.
pub fn with_mask(address: IpAddr, mask: &str) -> Option<IpNet> {
    match mask.parse::<u8>() {
        Ok(length) => IpNet::new(address, length).ok(),
        Err(_) => IpNet::with_netmask(address, ip_address(mask)?).ok(),
    }
}
