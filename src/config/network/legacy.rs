//! Links in Talos's old form: the list `machine.network.interfaces`.

use super::parts::{
    ADDRESS, LINK_NAME, MAC_ADDRESS, bond, device_name, fits_device_name, lowercase_word, number,
    prefixed, routes, vlan_id, word,
};
use crate::{
    config::{field::Field, problem::Problem},
    net::{Device, Link, Network, Selector, Trait},
};

const SKIPPED_KINDS: [&str; 3] = ["bridge", "wireguard", "dummy"];

pub fn read(network: &mut Network, interfaces: &Field) -> Result<(), Problem> {
    for (index, interface) in interfaces.items()?.iter().enumerate() {
        read_interface(network, index, interface)?;
    }
    Ok(())
}

fn read_interface(network: &mut Network, index: usize, field: &Field) -> Result<(), Problem> {
    let [name, hardware, ignore, bonding, vlans] =
        field.pick(["interface", "deviceSelector", "ignore", "bond", "vlans"])?;
    for (key, value) in field.entries()? {
        if SKIPPED_KINDS.contains(&key) && value.is_present() {
            value.warn("skipped with its interface: quorumd makes only VLANs and bonds");
            return Ok(());
        }
    }

    let selector = match name.parse(LINK_NAME, word)? {
        Some(name) => Selector::Name(name),
        None if hardware.is_present() => device_selector(&hardware)?,
        None => return Err(field.problem("needs interface or deviceSelector")),
    };
    let link = network.link(selector.clone());
    read_link(link, field)?;
    link.is_ignored = ignore.flag()? == Some(true);

    if bonding.is_present() {
        read_bond(network, device_name(&name)?, &bonding)?;
    }

    for vlan in vlans.items()? {
        let id = vlan_id(&vlan.get("vlanId")?)?;
        let vlan_name = vlan_name(name.text()?, index, id);
        read_link(network.link(Selector::Name(vlan_name.clone())), &vlan)?;
        network.link(selector.clone()).vlans.push(vlan_name.clone());
        let device = Device::Vlan { id, protocol: None };
        network.devices.insert(vlan_name, device);
    }
    Ok(())
}

/// A VLAN is named after its parent if that fits, and else after the parent's place in the list.
fn vlan_name(parent: Option<&str>, parent_index: usize, id: u16) -> String {
    if let Some(parent) = parent {
        let name = format!("{parent}.{id}");
        if fits_device_name(&name) {
            return name;
        }
    }
    format!("vlan{parent_index}.{id}")
}

/// What an interface and one of its VLANs have in common.
fn read_link(link: &mut Link, field: &Field) -> Result<(), Problem> {
    let [addresses, cidr, route_list, dhcp, options, mtu] =
        field.pick(["addresses", "cidr", "routes", "dhcp", "dhcpOptions", "mtu"])?;
    let [metric, ipv4, ipv6] = options.pick(["routeMetric", "ipv4", "ipv6"])?;

    let mut given = addresses.parse_each(ADDRESS, prefixed)?;
    given.extend(cidr.parse(ADDRESS, prefixed)?);
    for address in given {
        link.addresses.push((address, None));
    }
    link.routes.extend(routes(&route_list, "network")?);

    let dhcp = dhcp.flag()?;
    link.refuses_dhcp = dhcp == Some(false);
    if dhcp == Some(true) {
        link.dhcp4 = ipv4.flag()?.unwrap_or(true);
        link.dhcp6 = ipv6.flag()?.unwrap_or(false);
        link.dhcp_metric = number(&metric)?;
    }

    link.mtu = number(&mtu)?.or(link.mtu);
    Ok(())
}

fn read_bond(network: &mut Network, name: String, field: &Field) -> Result<(), Problem> {
    let [names, selectors] = field.pick(["interfaces", "deviceSelectors"])?;
    for selector in selectors.items()? {
        network.link(device_selector(&selector)?).bond = Some(name.clone());
    }
    for member in names.parse_each(LINK_NAME, word)? {
        network.link(Selector::Name(member)).bond = Some(name.clone());
    }
    network.devices.insert(name, bond(field, "mode")?);
    Ok(())
}

fn device_selector(field: &Field) -> Result<Selector, Problem> {
    let [bus, hardware, permanent, pci, driver] = field.pick([
        "busPath",
        "hardwareAddr",
        "permanentAddr",
        "pciID",
        "driver",
    ])?;
    let hardware = hardware.parse(MAC_ADDRESS, lowercase_word)?;
    let permanent = permanent.parse(MAC_ADDRESS, lowercase_word)?;

    let traits = [
        hardware.or(permanent).map(Trait::Mac),
        bus.parse("a bus path", lowercase_word)?.map(Trait::BusPath),
        pci.parse("a PCI ID such as 1af4:1000", pci_id)?,
        driver.parse("a driver's name", word)?.map(Trait::Driver),
    ];
    Ok(Selector::hardware(traits.into_iter().flatten().collect()))
}

fn pci_id(text: &str) -> Option<Trait> {
    let (vendor, model) = text.split_once(':').unwrap_or((text, "*"));
    Some(Trait::PciId {
        vendor: lowercase_word(vendor)?,
        model: lowercase_word(model)?,
    })
}
