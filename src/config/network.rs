//! A machine config's network, in Talos's old form under `machine.network` and in its newer documents.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::{documents::Documents, field::Field, problem::Problem};
use crate::net::{Bond, Device, Host, Link, Network, Route, Selector, Trait};

const NAME: &str = "a link's name";
const ADDRESS: &str = "an address such as 10.0.1.11/24";
const IP: &str = "an IP address";
/// The kernel's limit for a link that is made. An existing one may answer to a longer name.
const MAX_NAME: usize = 15;

pub fn read(documents: &Documents, legacy: &Field, time: &Field) -> Result<Network, Problem> {
    let mut network = Network::default();
    let [interfaces, name_servers, search] =
        legacy.pick(["interfaces", "nameservers", "searchDomains"])?;
    for (index, interface) in interfaces.items()?.iter().enumerate() {
        legacy_interface(&mut network, index, interface)?;
    }
    link_documents(&mut network, documents)?;

    let domain = |text: &str| Host::parse(text)?.into_name();
    network.name_servers = name_servers.parse_each(IP, |text| text.parse().ok())?;
    network.search_domains = search.parse_each("a DNS name", domain)?;
    if let Some(resolver) = documents.single("ResolverConfig")? {
        let [servers, search] = resolver.pick(["nameservers", "searchDomains"])?;
        for server in servers.items()? {
            network.name_servers.extend(
                server
                    .get("address")?
                    .parse(IP, |text| text.parse::<IpAddr>().ok())?,
            );
        }
        network
            .search_domains
            .extend(search.get("domains")?.parse_each("a DNS name", domain)?);
    }

    let [disabled, servers] = time.pick(["disabled", "servers"])?;
    let (mut servers, mut is_off) = (servers.items()?, disabled.flag()? == Some(true));
    if let Some(document) = documents.single("TimeSyncConfig")? {
        servers.extend(document.get("ntp")?.get("servers")?.items()?);
        is_off |= document.get("enabled")?.flag()? == Some(false);
    }
    // Talos also takes a PTP device here.
    network.time_servers = servers
        .iter()
        .filter_map(|it| it.parse_or_skip("an NTP server", Host::parse))
        .collect();
    network.is_time_off = is_off;
    Ok(network)
}

/// One word that means nothing more in a networkd file.
pub(super) fn word(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-:+*".contains(&byte));
    (is_plain && (1..128).contains(&text.len())).then(|| text.to_owned())
}

fn device_name(field: &Field) -> Result<String, Problem> {
    let is_valid = |name: &String| {
        name.len() <= MAX_NAME && !name.contains(['*', ':']) && !name.starts_with('.')
    };
    field.required(
        field.parse("a link's name of at most 15 characters", |text| {
            word(text).filter(is_valid)
        })?,
    )
}

/// Talos writes zero for a number that is not set.
pub(super) fn number(field: &Field) -> Result<Option<u32>, Problem> {
    Ok(field
        .parse("a number", |text| text.parse().ok())?
        .filter(|number| *number != 0))
}

/// An address with no length is a host's.
pub(super) fn prefixed(text: &str) -> Option<IpNet> {
    text.parse()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn routes(field: &Field, destination_key: &str) -> Result<Vec<Route>, Problem> {
    let mut routes = Vec::new();
    for item in field.items()? {
        let [destination, gateway, source, metric, mtu, table] = item.pick([
            destination_key,
            "gateway",
            "source",
            "metric",
            "mtu",
            "table",
        ])?;
        let route = Route {
            destination: destination
                .parse("a network such as 10.0.0.0/16", prefixed)?
                .map(|net| net.trunc()),
            gateway: gateway.parse(IP, |text| text.parse().ok())?,
            source: source.parse(IP, |text| text.parse().ok())?,
            metric: number(&metric)?,
            mtu: number(&mtu)?,
            table: table
                .parse("a routing table", word)?
                .filter(|table| table != "unspec"),
        };
        match route {
            Route {
                destination: None,
                gateway: None,
                ..
            } => item.warn("skipped: a route needs a destination or a gateway"),
            route => routes.push(route),
        }
    }
    Ok(routes)
}

fn bond(field: &Field, mode_key: &str) -> Result<Device, Problem> {
    let [
        mode,
        hash_policy,
        lacp_rate,
        monitor,
        up_delay,
        down_delay,
        min_links,
    ] = field.pick([
        mode_key,
        "xmitHashPolicy",
        "lacpRate",
        "miimon",
        "updelay",
        "downdelay",
        "minLinks",
    ])?;
    for (_, option) in field.entries()?.iter().filter(|(key, _)| {
        ["arp", "primary", "adActor", "adSelect", "adUser", "nsIp"]
            .iter()
            .any(|it| key.starts_with(it))
    }) {
        option.warn("skipped: quorumd does not set this bond option");
    }
    Ok(Device::Bond(Bond {
        mode: mode.parse("a bond's mode", word)?,
        hash_policy: hash_policy.parse("a hash policy", word)?,
        lacp_rate: lacp_rate.parse("slow or fast", word)?,
        monitor: number(&monitor)?,
        up_delay: number(&up_delay)?,
        down_delay: number(&down_delay)?,
        min_links: number(&min_links)?,
    }))
}

fn vlan(id: &Field, protocol: Option<String>) -> Result<(u16, Device), Problem> {
    let id = id.required(id.parse("a VLAN's number from 1 to 4094", |text| {
        text.parse().ok().filter(|id| (1..4095).contains(id))
    })?)?;
    Ok((id, Device::Vlan { id, protocol }))
}

fn device_selector(field: &Field) -> Result<Selector, Problem> {
    let [bus, hardware, permanent, pci, driver] = field.pick([
        "busPath",
        "hardwareAddr",
        "permanentAddr",
        "pciID",
        "driver",
    ])?;
    let lower = |text: &str| word(&text.to_ascii_lowercase());
    let pci_id = |text: &str| {
        let (vendor, model) = text.split_once(':').unwrap_or((text, "*"));
        Some(Trait::PciId {
            vendor: lower(vendor)?,
            model: lower(model)?,
        })
    };
    let traits = [
        hardware
            .parse("a MAC address", lower)?
            .or(permanent.parse("a MAC address", lower)?)
            .map(Trait::Mac),
        bus.parse("a bus path", lower)?.map(Trait::BusPath),
        pci.parse("a PCI ID such as 1af4:1000", pci_id)?,
        driver.parse("a driver's name", word)?.map(Trait::Driver),
    ];
    Ok(Selector::hardware(traits.into_iter().flatten().collect()))
}

/// What an interface and one of its VLANs have in common.
fn legacy_link(link: &mut Link, field: &Field) -> Result<(), Problem> {
    let [addresses, cidr, route_list, dhcp, options, mtu] =
        field.pick(["addresses", "cidr", "routes", "dhcp", "dhcpOptions", "mtu"])?;
    let [metric, ipv4, ipv6] = options.pick(["routeMetric", "ipv4", "ipv6"])?;
    let given = addresses
        .parse_each(ADDRESS, prefixed)?
        .into_iter()
        .chain(cidr.parse(ADDRESS, prefixed)?);
    link.addresses.extend(given.map(|address| (address, None)));
    link.routes.extend(routes(&route_list, "network")?);
    link.refuses_dhcp = dhcp.flag()? == Some(false);
    if dhcp.flag()? == Some(true) {
        (link.dhcp4, link.dhcp6, link.dhcp_metric) = (
            ipv4.flag()? != Some(false),
            ipv6.flag()? == Some(true),
            number(&metric)?,
        );
    }
    link.mtu = number(&mtu)?.or(link.mtu);
    Ok(())
}

fn legacy_interface(network: &mut Network, index: usize, field: &Field) -> Result<(), Problem> {
    let [name, hardware, ignore, bonding, vlans] =
        field.pick(["interface", "deviceSelector", "ignore", "bond", "vlans"])?;
    if let Some((_, kind)) = field
        .entries()?
        .into_iter()
        .find(|(key, it)| ["bridge", "wireguard", "dummy"].contains(key) && it.is_present())
    {
        kind.warn("skipped with its interface: quorumd makes only VLANs and bonds");
        return Ok(());
    }
    let selector = match name.parse(NAME, word)? {
        Some(name) => Selector::Name(name),
        None if hardware.is_present() => device_selector(&hardware)?,
        None => return Err(field.problem("needs interface or deviceSelector")),
    };
    legacy_link(network.link(selector.clone()), field)?;
    network.link(selector.clone()).is_ignored = ignore.flag()? == Some(true);
    if bonding.is_present() {
        let (name, [names, selectors]) = (
            device_name(&name)?,
            bonding.pick(["interfaces", "deviceSelectors"])?,
        );
        let by_hardware = selectors
            .items()?
            .iter()
            .map(device_selector)
            .collect::<Result<Vec<_>, _>>()?;
        for member in names
            .parse_each(NAME, word)?
            .into_iter()
            .map(Selector::Name)
            .chain(by_hardware)
        {
            network.link(member).bond = Some(name.clone());
        }
        network.devices.insert(name, bond(&bonding, "mode")?);
    }
    for item in vlans.items()? {
        let (id, device) = vlan(&item.get("vlanId")?, None)?;
        let natural = name
            .text()?
            .map(|parent| format!("{parent}.{id}"))
            .filter(|it| it.len() <= MAX_NAME && !it.contains(['*', ':']));
        let name = natural.unwrap_or_else(|| format!("vlan{index}.{id}"));
        legacy_link(network.link(Selector::Name(name.clone())), &item)?;
        network.link(selector.clone()).vlans.push(name.clone());
        network.devices.insert(name, device);
    }
    Ok(())
}

/// The common forms of Talos's CEL expression, joined by `&&`.
fn alias(expression: &str) -> Option<Selector> {
    let term = |text: &str| {
        let (left, right) = text.split_once("==")?;
        let value = word(right.trim().trim_matches(['"', '\'']))?;
        Some(match left.trim() {
            "mac(link.permanent_addr)" | "mac(link.hardware_addr)" => {
                Trait::Mac(value.to_ascii_lowercase())
            }
            "link.driver" => Trait::Driver(value),
            "link.bus_path" => Trait::BusPath(value),
            _ => return None,
        })
    };
    expression
        .split("&&")
        .filter(|text| text.trim() != "true")
        .map(term)
        .collect::<Option<_>>()
        .map(Selector::hardware)
}

fn link_documents(network: &mut Network, documents: &Documents) -> Result<(), Problem> {
    let mut aliases = BTreeMap::new();
    for document in documents.all("LinkAliasConfig") {
        let (name, expression) = (
            document.get("name")?.text()?,
            document.get("selector")?.get("match")?,
        );
        match name.zip(expression.text()?.and_then(alias)) {
            Some((name, selector)) => _ = aliases.insert(name.to_owned(), selector),
            None => expression
                .warn("skipped: quorumd reads only == on mac(link.permanent_addr), link.driver and link.bus_path"),
        }
    }
    let resolve = |name: String| aliases.get(&name).cloned().unwrap_or(Selector::Name(name));
    let named = |field: &Field| field.required(field.parse(NAME, word)?).map(resolve);

    for kind in ["LinkConfig", "VLANConfig", "BondConfig"] {
        for document in documents.all(kind) {
            let [name, up, mtu, addresses, route_list] =
                document.pick(["name", "up", "mtu", "addresses", "routes"])?;
            let link = network.link(named(&name)?);
            (link.is_down, link.mtu) = (up.flag()? == Some(false), number(&mtu)?);
            link.routes.extend(routes(&route_list, "destination")?);
            for item in addresses.items()? {
                let [address, metric] = item.pick(["address", "routePriority"])?;
                link.addresses.push((
                    address.required(address.parse(ADDRESS, prefixed)?)?,
                    number(&metric)?,
                ));
            }
        }
    }
    for document in documents.all("VLANConfig") {
        let [name, id, protocol, parent] =
            document.pick(["name", "vlanID", "vlanMode", "parent"])?;
        network
            .link(named(&parent)?)
            .vlans
            .push(device_name(&name)?);
        network.devices.insert(
            device_name(&name)?,
            vlan(&id, protocol.parse("802.1q or 802.1ad", word)?)?.1,
        );
    }
    for document in documents.all("BondConfig") {
        let name = device_name(&document.get("name")?)?;
        for member in document.get("links")?.parse_each(NAME, word)? {
            network.link(resolve(member)).bond = Some(name.clone());
        }
        network.devices.insert(name, bond(document, "bondMode")?);
    }
    for (kind, is_v4) in [("DHCPv4Config", true), ("DHCPv6Config", false)] {
        for document in documents.all(kind) {
            let link = network.link(named(&document.get("name")?)?);
            *(if is_v4 {
                &mut link.dhcp4
            } else {
                &mut link.dhcp6
            }) = true;
            link.dhcp_metric = number(&document.get("routeMetric")?)?.or(link.dhcp_metric);
        }
    }
    for document in ["BridgeConfig", "WireguardConfig", "DummyLinkConfig"]
        .iter()
        .flat_map(|kind| documents.all(kind))
    {
        document.warn("skipped: quorumd makes only VLANs and bonds");
    }
    Ok(())
}
