//! What the forms of a network config have in common: names, addresses, routes, bonds and VLANs.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    config::{
        field::Field,
        problem::Problem,
        syntax::{IP_ADDRESS, ip_address},
    },
    net::{Bond, Device, Route},
};

// What a message says that a wrong value is not.
pub const LINK_NAME: &str = "a link's name";
pub const ADDRESS: &str = "an address such as 10.0.1.11/24";
pub const MAC_ADDRESS: &str = "a MAC address";

/// The kernel's limit for a link that is made. An existing one may answer to a longer name.
const MAX_NAME: usize = 15;

/// The prefixes of the bond options that Talos has and quorumd does not set.
const SKIPPED_BOND_OPTIONS: [&str; 6] = ["arp", "primary", "adActor", "adSelect", "adUser", "nsIp"];

/// One word that means nothing more in a networkd file.
pub fn word(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-:+*".contains(&byte));
    (is_plain && (1..128).contains(&text.len())).then(|| text.to_owned())
}

pub fn lowercase_word(text: &str) -> Option<String> {
    word(&text.to_ascii_lowercase())
}

/// Whether a link can be made with this name.
pub fn fits_device_name(name: &str) -> bool {
    name.len() <= MAX_NAME && !name.contains(['*', ':'])
}

/// The name of a link that is made.
pub fn device_name(field: &Field) -> Result<String, Problem> {
    field.parse_required("a link's name of at most 15 characters", |text| {
        word(text).filter(|name| fits_device_name(name) && !name.starts_with('.'))
    })
}

/// Talos writes zero for a number that is not set.
pub fn number(field: &Field) -> Result<Option<u32>, Problem> {
    let number = field.parse("a number", |text| text.parse::<u32>().ok())?;
    Ok(number.filter(|number| *number != 0))
}

/// An address with its prefix length. One with no length is a host's.
pub fn prefixed(text: &str) -> Option<IpNet> {
    text.parse()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

pub fn routes(field: &Field, destination_key: &str) -> Result<Vec<Route>, Problem> {
    let mut routes = Vec::new();
    for item in field.items()? {
        let route = route(&item, destination_key)?;
        if route.destination.is_none() && route.gateway.is_none() {
            item.warn("skipped: a route needs a destination or a gateway");
        } else {
            routes.push(route);
        }
    }
    Ok(routes)
}

fn route(field: &Field, destination_key: &str) -> Result<Route, Problem> {
    let [destination, gateway, source, metric, mtu, table] = field.pick([
        destination_key,
        "gateway",
        "source",
        "metric",
        "mtu",
        "table",
    ])?;
    Ok(Route {
        destination: destination
            .parse("a network such as 10.0.0.0/16", prefixed)?
            .map(|net| net.trunc()),
        gateway: gateway.parse(IP_ADDRESS, ip_address)?,
        source: source.parse(IP_ADDRESS, ip_address)?,
        metric: number(&metric)?,
        mtu: number(&mtu)?,
        table: table
            .parse("a routing table", word)?
            .filter(|table| table != "unspec"),
    })
}

pub fn bond(field: &Field, mode_key: &str) -> Result<Device, Problem> {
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
    for (key, option) in field.entries()? {
        if SKIPPED_BOND_OPTIONS
            .iter()
            .any(|prefix| key.starts_with(prefix))
        {
            option.warn("skipped: quorumd does not set this bond option");
        }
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

pub fn vlan_id(field: &Field) -> Result<u16, Problem> {
    field.parse_required("a VLAN's number from 1 to 4094", |text| {
        let id: u16 = text.parse().ok()?;
        (1..=4094).contains(&id).then_some(id)
    })
}
