//! A machine config's network, in Talos's old form under `machine.network` and in its newer
//! documents.

pub mod bond;
pub mod expression;
mod legacy;
mod link_documents;
pub mod parts;

use super::{
    documents::Documents,
    field::Field,
    problem::Problem,
    syntax::{DNS_NAME, IP_ADDRESS, dns_name, ip_address},
};
use crate::net::{Host, Network};

/// The kinds of document that are read here.
pub const KINDS: [&str; 8] = [
    "LinkConfig",
    "LinkAliasConfig",
    "VLANConfig",
    "BondConfig",
    "DHCPv4Config",
    "DHCPv6Config",
    "ResolverConfig",
    "TimeSyncConfig",
];

/// `legacy` is `machine.network`, and `time` is `machine.time`.
pub fn read(documents: &Documents, legacy: &Field, time: &Field) -> Result<Network, Problem> {
    let mut network = Network::default();
    let [interfaces, name_servers, search_domains] =
        legacy.pick(["interfaces", "nameservers", "searchDomains"])?;

    legacy::read(&mut network, &interfaces)?;
    link_documents::read(&mut network, documents)?;

    network.name_servers = name_servers.parse_each(IP_ADDRESS, ip_address)?;
    network.search_domains = search_domains.parse_each(DNS_NAME, dns_name)?;
    if let Some(resolver) = documents.single("ResolverConfig")? {
        read_resolver(&mut network, resolver)?;
    }

    read_time(&mut network, documents, time)?;
    Ok(network)
}

fn read_resolver(network: &mut Network, resolver: &Field) -> Result<(), Problem> {
    let [servers, search] = resolver.pick(["nameservers", "searchDomains"])?;
    for server in servers.items()? {
        let address = server.get("address")?.parse(IP_ADDRESS, ip_address)?;
        network.name_servers.extend(address);
    }

    let domains = search.get("domains")?.parse_each(DNS_NAME, dns_name)?;
    network.search_domains.extend(domains);
    Ok(())
}

fn read_time(network: &mut Network, documents: &Documents, legacy: &Field) -> Result<(), Problem> {
    let [disabled, servers] = legacy.pick(["disabled", "servers"])?;
    let mut servers = servers.items()?;
    network.is_time_off = disabled.flag()? == Some(true);

    if let Some(document) = documents.single("TimeSyncConfig")? {
        servers.extend(document.get("ntp")?.get("servers")?.items()?);
        network.is_time_off |= document.get("enabled")?.flag()? == Some(false);
    }

    // A server that does not parse is skipped, since Talos also takes a PTP device here.
    network.time_servers = servers
        .iter()
        .filter_map(|server| server.parse_or_skip("an NTP server", Host::parse))
        .collect();
    Ok(())
}
