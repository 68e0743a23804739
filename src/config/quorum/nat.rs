//! The `externalAddresses` section: where the nodes behind 1:1 NAT are reached.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};

use crate::{
    config::{problem::is_not, values},
    net::Host,
};

const EXPECTED: &str = "a node's IP address, without a prefix length or a port";

pub fn external_addresses<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<IpAddr, IpAddr>, D::Error> {
    input.deserialize_map(Pairs)
}

struct Pairs;

impl<'de> Visitor<'de> for Pairs {
    type Value = BTreeMap<IpAddr, IpAddr>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping of addresses to addresses")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut external = BTreeMap::new();
        let mut seen = BTreeSet::new();
        while let Some((inside, outside)) = entries.next_entry::<String, NodeAddress>()? {
            let Some(inside) = node_address(&inside) else {
                return Err(A::Error::custom(is_not(&inside, EXPECTED)));
            };
            let NodeAddress(outside) = outside;
            // Two nodes would otherwise claim one address.
            for address in BTreeSet::from([inside, outside]) {
                if !seen.insert(address) {
                    return Err(A::Error::custom(format!("{address} is given twice")));
                }
            }
            external.insert(inside, outside);
        }
        Ok(external)
    }
}

struct NodeAddress(IpAddr);

impl<'de> Deserialize<'de> for NodeAddress {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<NodeAddress, D::Error> {
        values::required(values::parse(input, EXPECTED, node_address)?.map(NodeAddress))
    }
}

fn node_address(text: &str) -> Option<IpAddr> {
    match Host::parse_node(text)? {
        Host::Address(address) if !address.is_loopback() => Some(address),
        _ => None,
    }
}
