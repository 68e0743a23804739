//! Version 1 of cloud-init's `network-config`: a list of items, each with a type.

use ipnet::IpNet;

use super::parts::{Physical, add_resolvers, gateway, with_mask};
use crate::{
    config::{
        field::Field,
        network::parts::{
            DEVICE_NAME, LINK_NAME, MAC_ADDRESS, device_name, mac_address, number, vlan_id, word,
        },
        problem::{MISSING, Problem},
        syntax::ip_address,
    },
    net::{Condition, Dhcp, Link, Network, Route, Selector},
};

const LINK_KEYS: &[&str] = &["type", "name", "mac_address", "mtu", "subnets", "accept-ra"];
const SUBNET_KEYS: &[&str] = &[
    "type",
    "address",
    "netmask",
    "prefix",
    "gateway",
    "metric",
    "routes",
    "dns_nameservers",
    "dns_search",
];
/// These follow from the others, or say only when to bring the link up.
const IDLE_SUBNET_KEYS: &[&str] = &["ipv4", "ipv6", "broadcast", "network", "control"];
const ROUTE_KEYS: &[&str] = &[
    "type",
    "destination",
    "network",
    "netmask",
    "prefix",
    "gateway",
    "metric",
];

#[derive(Default)]
struct Reader {
    network: Network,
    physical: Physical,
}

pub fn read(items: &Field) -> Result<Network, Problem> {
    let mut typed = Vec::new();
    for item in items.items()? {
        let kind = item.get("type").and_then(|kind| kind.required_text());
        typed.extend(item.or_skip(kind.map(Some)).map(|kind| (kind, item)));
    }
    // The other items name the physical links, and a route needs every link's addresses.
    typed.sort_by_key(|(kind, _)| (*kind != "physical", *kind == "route"));

    let mut reader = Reader::default();
    for (kind, item) in typed {
        item.or_skip(reader.read_item(kind, &item));
    }
    Ok(reader.network)
}

impl Reader {
    fn read_item(&mut self, kind: &str, item: &Field) -> Result<(), Problem> {
        match kind {
            "physical" => self.read_physical(item),
            "bond" => self.read_bond(item),
            "vlan" => self.read_vlan(item),
            "route" => self.read_lone_route(item),
            "nameserver" => {
                let [servers, search] = item.pick(["address", "search"])?;
                add_resolvers(&mut self.network, &servers, &search);
                Ok(())
            }
            "loopback" if !item.get("subnets")?.is_set() => Ok(()),
            _ => Err(item
                .get("type")?
                .problem("quorumd makes only VLANs and bonds")),
        }
    }

    fn read_physical(&mut self, item: &Field) -> Result<(), Problem> {
        item.warn_of_other_keys(&[LINK_KEYS])?;
        let [name, mac] = item.pick(["name", "mac_address"])?;
        let hardware = mac.parse(MAC_ADDRESS, mac_address)?.map(Condition::mac);
        let given_name = name.parse(LINK_NAME, word)?;
        let selector = match (hardware, given_name.clone()) {
            (Some(hardware), Some(name)) => Selector::Listed { hardware, name },
            (Some(hardware), None) => Selector::Hardware(hardware),
            (None, Some(name)) => Selector::Name(name),
            (None, None) => return Err(name.problem(MISSING)),
        };
        self.physical
            .0
            .extend(given_name.map(|name| (name, selector.clone())));
        self.read_link(selector, item)
    }

    fn read_bond(&mut self, item: &Field) -> Result<(), Problem> {
        item.warn_of_other_keys(&[LINK_KEYS, &["bond_interfaces", "params"]])?;
        let [name, mac, members, options] =
            item.pick(["name", "mac_address", "bond_interfaces", "params"])?;
        let name = name.parse_required(DEVICE_NAME, device_name)?;
        let mut bond = self.physical.bond(&members, &options)?;
        bond.mac = mac.parse(MAC_ADDRESS, mac_address)?;
        self.network.bonds.insert(name.clone(), bond);
        self.read_link(Selector::Name(name), item)
    }

    fn read_vlan(&mut self, item: &Field) -> Result<(), Problem> {
        item.warn_of_other_keys(&[LINK_KEYS, &["vlan_link", "vlan_id"]])?;
        let [name, mac, parent, id] = item.pick(["name", "mac_address", "vlan_link", "vlan_id"])?;
        let name = name.parse_required(DEVICE_NAME, device_name)?;
        if mac.is_set() {
            mac.warn("skipped: a VLAN takes its parent's address");
        }
        self.physical
            .add_vlan(&mut self.network, name.clone(), &parent, vlan_id(&id)?)?;
        self.read_link(Selector::Name(name), item)
    }

    fn read_link(&mut self, selector: Selector, item: &Field) -> Result<(), Problem> {
        let [mtu, advertisements, subnets] = item.pick(["mtu", "accept-ra", "subnets"])?;
        let mut link = Link {
            mtu: mtu.or_skip(number(&mtu)),
            accepts_advertisements: advertisements.or_skip(advertisements.flag()),
            ..Link::default()
        };
        for subnet in subnets.items()? {
            subnet.or_skip(self.read_subnet(&mut link, &subnet));
        }
        self.network.links.push((selector, link));
        Ok(())
    }

    fn read_subnet(&mut self, link: &mut Link, subnet: &Field) -> Result<(), Problem> {
        subnet.warn_of_other_keys(&[SUBNET_KEYS, IDLE_SUBNET_KEYS])?;
        let [kind, address, metric, routes] =
            subnet.pick(["type", "address", "metric", "routes"])?;
        let metric = number(&metric)?;
        let client = Some(Dhcp {
            metric,
            ..Dhcp::default()
        });
        match kind.text()?.unwrap_or("static") {
            "dhcp" | "dhcp4" => link.dhcp4 = client,
            "dhcp6" | "ipv6_dhcpv6-stateful" => link.dhcp6 = client,
            "ipv6_slaac" | "ipv6_dhcpv6-stateless" => link.accepts_advertisements = Some(true),
            "manual" => link.refuses_dhcp = true,
            "static" | "static6" => _ = link.addresses.insert(masked(&address, subnet)?, None),
            _ => return Err(kind.problem("quorumd does not know this type of subnet")),
        }

        let gateways = subnet.get("gateway")?;
        let gateways = gateways.parse_one_or_each("an IP address", ip_address)?;
        link.routes
            .extend(gateways.into_iter().map(|gateway| Route {
                metric,
                ..Route::default_through(gateway)
            }));
        for item in routes.items()? {
            link.routes
                .extend(item.or_skip(read_route(&item).map(Some)));
        }
        let [servers, search] = subnet.pick(["dns_nameservers", "dns_search"])?;
        add_resolvers(&mut self.network, &servers, &search);
        Ok(())
    }

    /// A route that names no link is for the one whose subnet has its gateway, or for the only one.
    fn read_lone_route(&mut self, item: &Field) -> Result<(), Problem> {
        let route = read_route(item)?;
        let links = &mut self.network.links;
        let reaches_gateway = |link: &Link| {
            let mut subnets = link.addresses.keys();
            subnets.any(|subnet| {
                route
                    .gateway
                    .is_some_and(|gateway| subnet.contains(&gateway))
            })
        };
        let index = match links.iter().position(|(_, link)| reaches_gateway(link)) {
            Some(index) => index,
            None if links.len() == 1 => 0,
            None => return Err(item.problem("no link has a subnet with this route's gateway")),
        };
        links[index].1.routes.push(route);
        Ok(())
    }
}

fn read_route(item: &Field) -> Result<Route, Problem> {
    item.warn_of_other_keys(&[ROUTE_KEYS])?;
    let [destination, network, through, metric] =
        item.pick(["destination", "network", "gateway", "metric"])?;
    let given = if destination.is_present() {
        destination
    } else {
        network
    };
    Ok(Route {
        destination: Some(masked(&given, item)?.trunc()),
        gateway: gateway(&through)?,
        metric: number(&metric)?,
        ..Route::default()
    })
}

/// An address with the mask that is in it, or else beside it. cloud-init takes one that has none
/// for a /24 or a /64.
fn masked(address: &Field, item: &Field) -> Result<IpNet, Problem> {
    let [prefix, netmask] = item.pick(["prefix", "netmask"])?;
    let beside = prefix.text()?.or(netmask.text()?);
    address.parse_required("an address with a valid netmask", |text| {
        let (address, inside) = match text.split_once('/') {
            Some((address, mask)) => (ip_address(address)?, Some(mask)),
            None => (ip_address(text)?, None),
        };
        let default = match address {
            _ if address.is_unspecified() => "0",
            _ if address.is_ipv4() => "24",
            _ => "64",
        };
        with_mask(address, inside.or(beside).unwrap_or(default))
    })
}
