//! A network as files for networkd, resolved and timesyncd. Pure.

use std::{collections::BTreeMap, fmt::Display};

use crate::net::{Device, Link, Network, Selector, Trait};

/// In the name of every file, so that those which are no longer wanted can be found.
pub const MARK: &str = "-quorumd";
pub const RESOLVER: &str = "resolved.conf.d/50-quorumd.conf";
pub const TIME: &str = "timesyncd.conf.d/50-quorumd.conf";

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

/// By their paths below `/run/systemd`. A link takes the first file that matches it, so the config's come first.
pub fn render(config: &Network, platform: &Network) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for (rank, network) in [(10, config), (20, platform)] {
        for (index, (selector, link)) in network.links.iter().enumerate() {
            let is_made =
                matches!(selector, Selector::Name(name) if network.devices.contains_key(name));
            let link = if is_made {
                link.clone()
            } else {
                addressed(selector, link, platform)
            };
            files.insert(
                format!("network/{rank}{MARK}-{index:03}.network"),
                link_file(selector, &link),
            );
        }
        files.extend(network.devices.iter().map(|(name, it)| {
            (
                format!("network/{rank}{MARK}-{name}.netdev"),
                device_file(name, it),
            )
        }));
    }
    let name_servers = if config.name_servers.is_empty() {
        &platform.name_servers
    } else {
        &config.name_servers
    };
    if !name_servers.is_empty() || !config.search_domains.is_empty() {
        let mut file = File::default();
        file.section("Resolve")
            .set("DNS", name_servers)
            .set("Domains", &config.search_domains);
        files.insert(RESOLVER.to_owned(), file.0);
    }
    let time_servers = if config.time_servers.is_empty() {
        &platform.time_servers
    } else {
        &config.time_servers
    };
    if config.is_time_off {
        files.insert(TIME.to_owned(), "[Time]\nFallbackNTP=\n".to_owned());
    } else if !time_servers.is_empty() {
        let mut file = File::default();
        file.section("Time").set("NTP", time_servers);
        files.insert(TIME.to_owned(), file.0);
    }
    files
}

/// An entry that only sets an MTU, a VIP or a VLAN must not take a NIC's addresses away: nobody could log in to mend that.
fn addressed(selector: &Selector, link: &Link, platform: &Network) -> Link {
    let has_a_say = |link: &Link| {
        link.dhcp4
            || link.dhcp6
            || link.refuses_dhcp
            || link.bond.is_some()
            || !link.addresses.is_empty()
    };
    let is_same = |(theirs, it): &(&Selector, &Link)| {
        *theirs == selector
            || it.platform_name.clone().map(Selector::Name).as_ref() == Some(selector)
    };
    match platform
        .links
        .iter()
        .find(is_same)
        .map(|(_, it)| it)
        .filter(|it| has_a_say(it))
    {
        _ if has_a_say(link) => link.clone(),
        Some(Link {
            dhcp4,
            dhcp6,
            addresses,
            routes,
            mtu,
            ..
        }) => {
            let (routes, mtu) = ([&link.routes[..], routes].concat(), link.mtu.or(*mtu));
            Link {
                dhcp4: *dhcp4,
                dhcp6: *dhcp6,
                addresses: addresses.clone(),
                routes,
                mtu,
                ..link.clone()
            }
        }
        None => Link {
            dhcp4: true,
            ..link.clone()
        },
    }
}

fn matching(file: &mut File, selector: &Selector) {
    file.section("Match");
    let traits = match selector {
        Selector::Name(name) => {
            file.set("Name", [name]);
            return;
        }
        Selector::Hardware(traits) => &traits[..],
        Selector::AnyHardware => &[],
    };
    // A VLAN or a bond shares its parent's address.
    file.set("Type", ["ether"]).set("Kind", ["!*"]);
    for it in traits {
        match it {
            // networkd takes no pattern for an address. udev makes a name from it.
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

fn link_file(selector: &Selector, link: &Link) -> String {
    let mut file = File::default();
    matching(&mut file, selector);
    file.section("Link")
        .set("MTUBytes", link.mtu)
        .set("Unmanaged", link.is_ignored.then_some("yes"));
    file.set("ActivationPolicy", link.is_down.then_some("down"));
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
    if dhcp != "no" {
        // As in the image's default: nothing depends on the machine ID, which is new at each boot.
        file.section("DHCPv4")
            .set("ClientIdentifier", ["mac"])
            .set("UseMTU", [link.mtu.is_none()])
            .set("UseHostname", [false]);
        file.set("UseDomains", [true])
            .set("SendRelease", [false])
            .set("RouteMetric", link.dhcp_metric);
        file.section("DHCPv6")
            .set("DUIDType", ["link-layer"])
            .set("UseHostname", [false]);
        file.set("WithoutRA", link.dhcp6.then_some("solicit"));
    }
    for (address, metric) in &link.addresses {
        file.section("Address")
            .set("Address", [address])
            .set("RouteMetric", *metric);
    }
    for route in &link.routes {
        file.section("Route")
            .set("Destination", route.destination)
            .set("Gateway", route.gateway);
        // A host with a /32 has no subnet for its gateway to be in.
        file.set("GatewayOnLink", route.gateway.map(|_| true))
            .set("Scope", route.gateway.is_none().then_some("link"));
        file.set("PreferredSource", route.source)
            .set("Metric", [route.metric.unwrap_or(1024)]);
        file.set("MTUBytes", route.mtu).set("Table", &route.table);
    }
    file.0
}

fn device_file(name: &str, device: &Device) -> String {
    let (mut file, time) = (File::default(), |millis: Option<u32>| {
        millis.map(|millis| format!("{millis}ms"))
    });
    file.section("NetDev").set("Name", [name]);
    match device {
        Device::Vlan { id, protocol } => {
            _ = file
                .set("Kind", ["vlan"])
                .section("VLAN")
                .set("Id", [id])
                .set("Protocol", protocol)
        }
        Device::Bond(bond) => {
            // networkd would make an address from the machine ID.
            file.set("Kind", ["bond"])
                .set("MACAddress", ["none"])
                .section("Bond")
                .set("Mode", &bond.mode);
            file.set("TransmitHashPolicy", &bond.hash_policy)
                .set("LACPTransmitRate", &bond.lacp_rate)
                .set("MinLinks", bond.min_links);
            // Without a monitor, a bond never notices that a link has failed.
            file.set("MIIMonitorSec", time(bond.monitor.or(Some(100))));
            file.set("UpDelaySec", time(bond.up_delay))
                .set("DownDelaySec", time(bond.down_delay));
        }
    }
    file.0
}

#[cfg(test)]
#[path = "units_tests.rs"]
mod tests;
