//! What the forms of a network config have in common: names, addresses, routes and VLANs.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    config::{
        field::Field,
        problem::Problem,
        syntax::{IP_ADDRESS, ip_address},
    },
    net::{Duid, Route},
};

// What a message says that a wrong value is not.
pub const LINK_NAME: &str = "a link's name";
pub const ADDRESS: &str = "an address such as 10.0.1.11/24";
pub const MAC_ADDRESS: &str = "a MAC address";

/// The kernel's limit for a link that is made. An existing one may answer to a longer name.
const MAX_NAME: usize = 15;

/// One word that means nothing more in a networkd file.
pub fn word(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-:+*".contains(&byte));
    (is_plain && (1..128).contains(&text.len())).then(|| text.to_owned())
}

/// One whole address, as opposed to a pattern.
pub fn mac_address(text: &str) -> Option<String> {
    let mac = text.to_ascii_lowercase().replace('-', ":");
    let is_octet =
        |part: &str| part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    (mac.len() == 17 && mac.split(':').all(is_octet)).then_some(mac)
}

pub const DEVICE_NAME: &str = "a link's name of at most 15 characters";

/// The name of a link that is made.
pub fn device_name(text: &str) -> Option<String> {
    let fits = text.len() <= MAX_NAME && !text.contains(['*', ':']) && !text.starts_with('.');
    if fits { word(text) } else { None }
}

/// A whole DUID in hex, with or without colons. Its first two bytes are its type.
pub fn duid(field: &Field) -> Result<Option<Duid>, Problem> {
    field.parse(
        "a DUID in hex, such as 00:03:00:01:02:00:00:00:00:01",
        |text| {
            let digits = text.replace(':', "");
            let (pairs, []) = digits.as_bytes().as_chunks::<2>() else {
                return None;
            };
            let byte = |pair: &[u8; 2]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
            let bytes: Vec<u8> = pairs.iter().map(byte).collect::<Option<_>>()?;
            let (kind, data) = bytes.split_first_chunk()?;
            (1..=128).contains(&data.len()).then(|| Duid {
                kind: u16::from_be_bytes(*kind),
                data: data.to_vec(),
            })
        },
    )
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

pub fn vlan_id(field: &Field) -> Result<u16, Problem> {
    field.parse_required("a VLAN's number from 1 to 4094", |text| {
        let id: u16 = text.parse().ok()?;
        (1..=4094).contains(&id).then_some(id)
    })
}
