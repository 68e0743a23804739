//! A network as files for networkd, resolved and timesyncd. Pure.

use std::{collections::BTreeMap, fmt::Display};

use crate::net::{Bond, Device, Link, Network, Route, Selector, Trait};

/// In the name of every file, so that those which are no longer wanted can be found.
pub const MARK: &str = "-quorumd";
pub const RESOLVER: &str = "resolved.conf.d/50-quorumd.conf";
pub const TIME: &str = "timesyncd.conf.d/50-quorumd.conf";

/// The text of a file in systemd's INI format.
#[derive(Default)]
struct File(String);

impl File {
    fn section(&mut self, name: &str) -> &mut File {
        self.0 += &format!("[{name}]\n");
        self
    }

    /// One line for each value, so none for `None`.
    fn set<T: Display>(&mut self, key: &str, values: impl IntoIterator<Item = T>) -> &mut File {
        self.0
            .extend(values.into_iter().map(|value| format!("{key}={value}\n")));
        self
    }
}

/// The files, by their paths below `/run/systemd`.
pub fn render(config: &Network, platform: &Network) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    // A link takes the first file that matches it, so the config's files come first.
    for (rank, network) in [(10, config), (20, platform)] {
        for (index, (selector, link)) in network.links.iter().enumerate() {
            let is_virtual =
                matches!(selector, Selector::Name(name) if network.devices.contains_key(name));
            let text = if is_virtual || decides_addressing(link) {
                link_file(selector, link)
            } else {
                link_file(selector, &with_default_addressing(selector, link, platform))
            };
            files.insert(format!("network/{rank}{MARK}-{index:03}.network"), text);
        }
        for (name, device) in &network.devices {
            let text = device_file(name, device);
            files.insert(format!("network/{rank}{MARK}-{name}.netdev"), text);
        }
    }

    if let Some(text) = resolver_file(config, platform) {
        files.insert(RESOLVER.to_owned(), text);
    }
    if let Some(text) = time_file(config, platform) {
        files.insert(TIME.to_owned(), text);
    }
    files
}

fn resolver_file(config: &Network, platform: &Network) -> Option<String> {
    let name_servers = if config.name_servers.is_empty() {
        &platform.name_servers
    } else {
        &config.name_servers
    };
    if name_servers.is_empty() && config.search_domains.is_empty() {
        return None;
    }

    let mut file = File::default();
    file.section("Resolve")
        .set("DNS", name_servers)
        .set("Domains", &config.search_domains);
    Some(file.0)
}

fn time_file(config: &Network, platform: &Network) -> Option<String> {
    if config.is_time_off {
        return Some("[Time]\nFallbackNTP=\n".to_owned());
    }
    let time_servers = if config.time_servers.is_empty() {
        &platform.time_servers
    } else {
        &config.time_servers
    };
    if time_servers.is_empty() {
        return None;
    }

    let mut file = File::default();
    file.section("Time").set("NTP", time_servers);
    Some(file.0)
}

/// Whether the entry says how its link gets addresses, or that it gets none.
fn decides_addressing(link: &Link) -> bool {
    link.dhcp4
        || link.dhcp6
        || link.refuses_dhcp
        || link.bond.is_some()
        || !link.addresses.is_empty()
}

/// Adds the platform's addressing for the same link, or else DHCP. An entry that only sets an MTU,
/// a VIP or a VLAN must not take a NIC's addresses away: nobody could log in to mend that.
fn with_default_addressing(selector: &Selector, link: &Link, platform: &Network) -> Link {
    match find_link(platform, selector) {
        Some(inherited) if decides_addressing(inherited) => Link {
            dhcp4: inherited.dhcp4,
            dhcp6: inherited.dhcp6,
            addresses: inherited.addresses.clone(),
            routes: [link.routes.as_slice(), inherited.routes.as_slice()].concat(),
            mtu: link.mtu.or(inherited.mtu),
            ..link.clone()
        },
        _ => Link {
            dhcp4: true,
            ..link.clone()
        },
    }
}

/// The platform's entry that has this selector, or whose link the platform calls by this name.
fn find_link<'a>(platform: &'a Network, wanted: &Selector) -> Option<&'a Link> {
    for (selector, link) in &platform.links {
        let has_wanted_name =
            matches!(wanted, Selector::Name(name) if link.platform_name.as_ref() == Some(name));
        if selector == wanted || has_wanted_name {
            return Some(link);
        }
    }
    None
}

fn link_file(selector: &Selector, link: &Link) -> String {
    let mut file = File::default();
    write_match(&mut file, selector);
    file.section("Link")
        .set("MTUBytes", link.mtu)
        .set("Unmanaged", link.is_ignored.then_some("yes"))
        .set("ActivationPolicy", link.is_down.then_some("down"));

    let dhcp = match (link.dhcp4, link.dhcp6) {
        (true, true) => "yes",
        (true, false) => "ipv4",
        (false, true) => "ipv6",
        (false, false) => "no",
    };
    file.section("Network")
        .set("DHCP", [dhcp])
        .set("Bond", &link.bond)
        .set("VLAN", &link.vlans);
    if link.dhcp4 || link.dhcp6 {
        write_dhcp(&mut file, link);
    }

    for (address, metric) in &link.addresses {
        file.section("Address")
            .set("Address", [address])
            .set("RouteMetric", *metric);
    }
    for route in &link.routes {
        write_route(&mut file, route);
    }
    file.0
}

fn write_match(file: &mut File, selector: &Selector) {
    file.section("Match");
    let traits = match selector {
        Selector::Name(name) => {
            file.set("Name", [name]);
            return;
        }
        Selector::Hardware(traits) => &traits[..],
        Selector::AnyHardware => &[],
    };

    // A VLAN or a bond shares its parent's address, so links of every virtual kind are left out.
    file.set("Type", ["ether"]).set("Kind", ["!*"]);
    for hardware_trait in traits {
        match hardware_trait {
            // networkd takes no pattern for an address, but does for the name udev makes from it.
            Trait::Mac(mac) if mac.contains('*') => file.set(
                "Property",
                [format!("ID_NET_NAME_MAC=enx{}", mac.replace(':', ""))],
            ),
            Trait::Mac(mac) => file.set("PermanentMACAddress", [mac]),
            Trait::BusPath(path) => file.set("Path", [format!("pci-*{path}")]),
            Trait::PciId { vendor, model } => file.set(
                "Property",
                [format!("ID_VENDOR_ID=0x{vendor} ID_MODEL_ID=0x{model}")],
            ),
            Trait::Driver(driver) => file.set("Driver", [driver]),
        };
    }
}

/// As in the image's default, nothing depends on the machine ID, which is new at each boot.
fn write_dhcp(file: &mut File, link: &Link) {
    file.section("DHCPv4")
        .set("ClientIdentifier", ["mac"])
        .set("UseMTU", [link.mtu.is_none()])
        .set("UseHostname", [false])
        .set("UseDomains", [true])
        .set("SendRelease", [false])
        .set("RouteMetric", link.dhcp_metric);
    file.section("DHCPv6")
        .set("DUIDType", ["link-layer"])
        .set("UseHostname", [false])
        .set("WithoutRA", link.dhcp6.then_some("solicit"));
}

fn write_route(file: &mut File, route: &Route) {
    file.section("Route").set("Destination", route.destination);
    match route.gateway {
        // A host with a /32 has no subnet for its gateway to be in.
        Some(gateway) => file.set("Gateway", [gateway]).set("GatewayOnLink", [true]),
        None => file.set("Scope", ["link"]),
    };
    file.set("PreferredSource", route.source)
        .set("Metric", [route.metric.unwrap_or(1024)])
        .set("MTUBytes", route.mtu)
        .set("Table", &route.table);
}

fn device_file(name: &str, device: &Device) -> String {
    let mut file = File::default();
    file.section("NetDev").set("Name", [name]);
    match device {
        Device::Vlan { id, protocol } => {
            file.set("Kind", ["vlan"]);
            file.section("VLAN")
                .set("Id", [id])
                .set("Protocol", protocol);
        }
        Device::Bond(bond) => {
            // Without `none`, networkd would make an address from the machine ID.
            file.set("Kind", ["bond"]).set("MACAddress", ["none"]);
            write_bond(&mut file, bond);
        }
    }
    file.0
}

fn write_bond(file: &mut File, bond: &Bond) {
    let with_unit = |millis: u32| format!("{millis}ms");
    // Without a monitor, a bond never notices that a link has failed.
    let monitor = bond.monitor.unwrap_or(100);
    file.section("Bond")
        .set("Mode", &bond.mode)
        .set("TransmitHashPolicy", &bond.hash_policy)
        .set("LACPTransmitRate", &bond.lacp_rate)
        .set("MinLinks", bond.min_links)
        .set("MIIMonitorSec", [with_unit(monitor)])
        .set("UpDelaySec", bond.up_delay.map(with_unit))
        .set("DownDelaySec", bond.down_delay.map(with_unit));
}

#[cfg(test)]
#[path = "units_tests.rs"]
mod tests;
