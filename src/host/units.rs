//! A network as files for networkd, resolved and timesyncd. Pure.

use std::{collections::BTreeMap, fmt::Display};

use crate::net::{Bond, Device, Dhcp, Duid, Link, Merged, MergedLink, Route};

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

/// The files, by their paths below `/run/systemd`. Each link has one, which sorts before the image's
/// default and before what systemd makes of the kernel's command line.
pub fn render(network: &Merged) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for (name, link) in &network.links {
        let path = format!("network/10{MARK}-{name}");
        files.insert(format!("{path}.network"), link_file(name, link));
        if let Some(device) = &link.device {
            files.insert(format!("{path}.netdev"), device_file(name, device));
        }
    }

    if let Some(text) = resolver_file(network) {
        files.insert(RESOLVER.to_owned(), text);
    }
    if let Some(text) = time_file(network) {
        files.insert(TIME.to_owned(), text);
    }
    files
}

fn resolver_file(network: &Merged) -> Option<String> {
    if network.name_servers.is_empty() && network.search_domains.is_empty() {
        return None;
    }
    let mut file = File::default();
    file.section("Resolve")
        .set("DNS", &network.name_servers)
        .set("Domains", &network.search_domains);
    Some(file.0)
}

fn time_file(network: &Merged) -> Option<String> {
    if network.is_time_off {
        return Some("[Time]\nFallbackNTP=\n".to_owned());
    }
    if network.time_servers.is_empty() {
        return None;
    }
    let mut file = File::default();
    file.section("Time").set("NTP", &network.time_servers);
    Some(file.0)
}

fn link_file(name: &str, link: &MergedLink) -> String {
    let settings = &link.settings;
    // A bond's own file counts only when the bond is made, which may be before its members come.
    let bond_mac = match &link.device {
        Some(Device::Bond(bond)) => bond.mac.as_ref(),
        _ => None,
    };
    let mut file = File::default();
    file.section("Match").set("Name", [name]);
    file.section("Link")
        .set("MACAddress", bond_mac)
        .set("MTUBytes", settings.mtu)
        .set("Multicast", settings.multicast)
        .set("Unmanaged", settings.is_ignored.then_some("yes"))
        .set("ActivationPolicy", settings.is_down.then_some("down"));

    let dhcp = match (&settings.dhcp4, &settings.dhcp6) {
        (Some(_), Some(_)) => "yes",
        (Some(_), None) => "ipv4",
        (None, Some(_)) => "ipv6",
        (None, None) => "no",
    };
    file.section("Network")
        .set("DHCP", [dhcp])
        .set("IPv6AcceptRA", settings.accepts_advertisements)
        .set("VLAN", &link.vlans);
    if let Some(membership) = &link.bond {
        file.set("Bond", [&membership.bond])
            .set("PrimarySlave", membership.is_primary.then_some(true));
    }
    if let Some(dhcp) = &settings.dhcp4 {
        write_dhcp4(&mut file, dhcp, settings);
    }
    if settings.has_dhcp() {
        write_dhcp6(&mut file, settings.dhcp6.as_ref());
    }

    for (address, metric) in &settings.addresses {
        file.section("Address")
            .set("Address", [address])
            .set("RouteMetric", *metric);
    }
    for route in &settings.routes {
        write_route(&mut file, route);
    }
    file.0
}

/// As in the image's default, nothing depends on the machine ID, which is new at each boot.
fn write_dhcp4(file: &mut File, dhcp: &Dhcp, link: &Link) {
    file.section("DHCPv4");
    match &dhcp.duid {
        Some(duid) => write_duid(file.set("ClientIdentifier", ["duid"]), duid),
        None => file.set("ClientIdentifier", ["mac"]),
    };
    file.set("UseMTU", [link.mtu.is_none()])
        .set("UseHostname", [false])
        .set("UseDomains", [true])
        .set("UseRoutes", dhcp.ignores_routes.then_some(false))
        .set("UseGateway", dhcp.ignores_routes.then_some(false))
        .set("SendRelease", [false])
        .set("RouteMetric", dhcp.metric);
}

/// A router may start the client even where no entry asks for it.
fn write_dhcp6(file: &mut File, asked_for: Option<&Dhcp>) {
    file.section("DHCPv6");
    match asked_for.and_then(|dhcp| dhcp.duid.as_ref()) {
        Some(duid) => write_duid(file, duid),
        None => file.set("DUIDType", ["link-layer"]),
    };
    file.set("UseHostname", [false])
        .set("WithoutRA", asked_for.map(|_| "solicit"));

    // IPv6 routes come from the router, and not from DHCP.
    if let Some(metric) = asked_for.and_then(|dhcp| dhcp.metric) {
        file.section("IPv6AcceptRA").set("RouteMetric", [metric]);
    }
}

fn write_duid<'f>(file: &'f mut File, duid: &Duid) -> &'f mut File {
    let data = Vec::from_iter(duid.data.iter().map(|byte| format!("{byte:02x}")));
    file.set("DUIDType", [duid.kind])
        .set("DUIDRawData", [data.join(":")])
}

fn write_route(file: &mut File, route: &Route) {
    file.section("Route").set("Destination", route.destination);
    match route.gateway {
        // A host with a /32 has no subnet for its gateway to be in.
        Some(gateway) => file.set("Gateway", [gateway]).set("GatewayOnLink", [true]),
        None => file.set("Scope", ["link"]),
    };
    file.set("PreferredSource", route.source)
        .set("Metric", [route.metric.unwrap_or(Route::DEFAULT_METRIC)])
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
            let mac = bond.mac.as_deref().unwrap_or("none");
            file.set("Kind", ["bond"]).set("MACAddress", [mac]);
            write_bond(&mut file, bond);
        }
    }
    file.0
}

fn write_bond(file: &mut File, bond: &Bond) {
    file.section("Bond");
    for (key, value) in &bond.options {
        file.set(key, [value]);
    }
    // Without a monitor, a bond never notices that a link has failed.
    let has = |key| bond.options.contains_key(key);
    if !has("MIIMonitorSec") && !has("ARPIntervalSec") {
        file.set("MIIMonitorSec", ["100ms"]);
    }
}

#[cfg(test)]
#[path = "units_tests.rs"]
mod tests;
