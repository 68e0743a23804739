//! Links in Talos's old form: the list `machine.network.interfaces`.

use super::{
    bond::{drop_misfits, set_option},
    parts::{
        ADDRESS, DEVICE_NAME, LINK_NAME, MAC_ADDRESS, device_name, duid, number, prefixed, routes,
        vlan_id, word,
    },
};
use crate::{
    config::{field::Field, problem::Problem},
    net::{Bond, Condition, Dhcp, Link, Network, Property, Selector},
};

pub fn read(network: &mut Network, interfaces: &Field) -> Result<(), Problem> {
    for interface in interfaces.items()? {
        // The table of keys warns of these, unless they are empty.
        let others = interface.pick(["bridge", "wireguard", "dummy"])?;
        if others.iter().any(Field::is_set) {
            continue;
        }
        match others.iter().find(|other| other.is_mapping()) {
            Some(empty) => {
                empty.warn("skipped with its interface: quorumd makes only VLANs and bonds")
            }
            None => read_interface(network, &interface)?,
        }
    }
    Ok(())
}

fn read_interface(network: &mut Network, field: &Field) -> Result<(), Problem> {
    let [name, hardware, ignore, bonding, vlans] =
        field.pick(["interface", "deviceSelector", "ignore", "bond", "vlans"])?;
    let selector = match name.parse(LINK_NAME, word)? {
        Some(name) => {
            if hardware.is_set() {
                hardware.warn("skipped: interface already names the link");
            }
            Selector::Name(name)
        }
        None if hardware.is_present() => device_selector(&hardware)?,
        None => return Err(field.problem("needs interface or deviceSelector")),
    };

    let mut link = read_link(field)?;
    link.is_ignored = ignore.flag()? == Some(true);
    for vlan in vlans.items()? {
        let id = vlan_id(&vlan.get("vlanId")?)?;
        link.unnamed_vlans.push((id, read_link(&vlan)?));
    }
    if bonding.is_present() && !link.is_ignored {
        let name = name.parse_required(DEVICE_NAME, device_name)?;
        network.bonds.insert(name, read_bond(&bonding)?);
    }
    network.links.push((selector, link));
    Ok(())
}

/// What an interface and one of its VLANs have in common.
fn read_link(field: &Field) -> Result<Link, Problem> {
    let [addresses, cidr, route_list, dhcp, options, mtu] =
        field.pick(["addresses", "cidr", "routes", "dhcp", "dhcpOptions", "mtu"])?;
    let mut given = addresses.parse_each(ADDRESS, prefixed)?;
    given.extend(cidr.parse(ADDRESS, prefixed)?);
    let dhcp = dhcp.flag()?;

    let mut link = Link {
        addresses: given.into_iter().map(|address| (address, None)).collect(),
        routes: routes(&route_list, "network")?,
        refuses_dhcp: dhcp == Some(false),
        mtu: number(&mtu)?,
        ..Link::default()
    };
    if dhcp == Some(true) {
        read_dhcp(&mut link, &options)?;
    } else if options.is_set() {
        options.warn("skipped: it counts only beside dhcp: true");
    }
    Ok(link)
}

fn read_dhcp(link: &mut Link, options: &Field) -> Result<(), Problem> {
    let [metric, ipv4, ipv6, duid6] = options.pick(["routeMetric", "ipv4", "ipv6", "duidv6"])?;
    let client = Dhcp {
        metric: number(&metric)?,
        ..Dhcp::default()
    };
    if ipv4.flag()? != Some(false) {
        link.dhcp4 = Some(client.clone());
    }
    if ipv6.flag()? == Some(true) {
        let duid = duid6.or_refuse(duid(&duid6));
        link.dhcp6 = Some(Dhcp { duid, ..client });
    } else if duid6.is_set() {
        duid6.warn("skipped: it counts only beside ipv6: true");
    }
    Ok(())
}

fn read_bond(field: &Field) -> Result<Bond, Problem> {
    let [names, selectors, primary] = field.pick(["interfaces", "deviceSelectors", "primary"])?;
    let mut bond = Bond {
        primary: primary.parse_or_skip(LINK_NAME, word).map(Selector::Name),
        ..Bond::default()
    };
    let names = names.parse_each(LINK_NAME, word)?;
    bond.members.extend(names.into_iter().map(Selector::Name));
    for selector in selectors.items()? {
        bond.members.push(device_selector(&selector)?);
    }
    for (name, option) in field.entries()? {
        set_option(&mut bond, name, &option);
    }
    drop_misfits(&mut bond, field);
    Ok(bond)
}

fn device_selector(field: &Field) -> Result<Selector, Problem> {
    let mut parts = Vec::new();
    for (key, property, expected) in [
        ("hardwareAddr", Property::Mac, MAC_ADDRESS),
        ("permanentAddr", Property::Mac, MAC_ADDRESS),
        ("busPath", Property::BusPath, "a bus path"),
        ("pciID", Property::PciId, "a PCI ID such as 1af4:1000"),
        ("driver", Property::Driver, "a driver's name"),
    ] {
        if let Some(mut pattern) = field.get(key)?.parse(expected, word)? {
            // A vendor's ID alone stands for all its models.
            if property == Property::PciId && !pattern.contains([':', '*']) {
                pattern += ":*";
            }
            parts.push(Condition::Like(property, pattern));
        }
    }

    let physical = field.get("physical")?;
    if physical.or_skip(physical.flag()) == Some(false) {
        physical.warn("selects nothing: only physical links can be selected, so name this one");
        parts.push(Condition::Not(Box::new(Condition::All(Vec::new()))));
    }
    Ok(Selector::Hardware(Condition::All(parts)))
}
