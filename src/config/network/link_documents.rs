//! Links in Talos's newer form: a document for each link, VLAN, bond and DHCP client.

use std::collections::BTreeMap;

use super::parts::{
    ADDRESS, LINK_NAME, bond, device_name, number, prefixed, routes, vlan_id, word,
};
use crate::{
    config::{documents::Documents, field::Field, problem::Problem},
    net::{Device, Link, Network, Selector, Trait},
};

pub fn read(network: &mut Network, documents: &Documents) -> Result<(), Problem> {
    let aliases = Aliases::read(documents)?;

    for kind in ["LinkConfig", "VLANConfig", "BondConfig"] {
        for document in documents.all(kind) {
            read_link(network, &aliases, document)?;
        }
    }
    for document in documents.all("VLANConfig") {
        read_vlan(network, &aliases, document)?;
    }
    for document in documents.all("BondConfig") {
        read_bond(network, &aliases, document)?;
    }
    for document in documents.all("DHCPv4Config") {
        let link = read_dhcp(network, &aliases, document)?;
        link.dhcp4 = true;
    }
    for document in documents.all("DHCPv6Config") {
        let link = read_dhcp(network, &aliases, document)?;
        link.dhcp6 = true;
    }

    for kind in ["BridgeConfig", "WireguardConfig", "DummyLinkConfig"] {
        for document in documents.all(kind) {
            document.warn("skipped: quorumd makes only VLANs and bonds");
        }
    }
    Ok(())
}

/// What the documents of a link, a VLAN and a bond have in common.
fn read_link(network: &mut Network, aliases: &Aliases, document: &Field) -> Result<(), Problem> {
    let [name, up, mtu, addresses, route_list] =
        document.pick(["name", "up", "mtu", "addresses", "routes"])?;
    let link = network.link(aliases.selector(&name)?);
    link.is_down = up.flag()? == Some(false);
    link.mtu = number(&mtu)?;
    link.routes.extend(routes(&route_list, "destination")?);

    for item in addresses.items()? {
        let [address, metric] = item.pick(["address", "routePriority"])?;
        let address = address.parse_required(ADDRESS, prefixed)?;
        link.addresses.push((address, number(&metric)?));
    }
    Ok(())
}

fn read_vlan(network: &mut Network, aliases: &Aliases, document: &Field) -> Result<(), Problem> {
    let [name, id, protocol, parent] = document.pick(["name", "vlanID", "vlanMode", "parent"])?;
    let parent = aliases.selector(&parent)?;
    let name = device_name(&name)?;
    let protocol = protocol.parse("802.1q or 802.1ad", word)?;
    let id = vlan_id(&id)?;

    network.link(parent).vlans.push(name.clone());
    network.devices.insert(name, Device::Vlan { id, protocol });
    Ok(())
}

fn read_bond(network: &mut Network, aliases: &Aliases, document: &Field) -> Result<(), Problem> {
    let name = device_name(&document.get("name")?)?;
    for member in document.get("links")?.parse_each(LINK_NAME, word)? {
        network.link(aliases.resolve(member)).bond = Some(name.clone());
    }
    network.devices.insert(name, bond(document, "bondMode")?);
    Ok(())
}

/// Reads what the documents for DHCPv4 and DHCPv6 have in common, and gives the link that they
/// name.
fn read_dhcp<'n>(
    network: &'n mut Network,
    aliases: &Aliases,
    document: &Field,
) -> Result<&'n mut Link, Problem> {
    let link = network.link(aliases.selector(&document.get("name")?)?);
    link.dhcp_metric = number(&document.get("routeMetric")?)?.or(link.dhcp_metric);
    Ok(link)
}

/// The names that `LinkAliasConfig` documents give to hardware.
struct Aliases(BTreeMap<String, Selector>);

impl Aliases {
    fn read(documents: &Documents) -> Result<Aliases, Problem> {
        const SKIPPED: &str = "skipped: quorumd reads only == on mac(link.permanent_addr), link.driver and link.bus_path";

        let mut aliases = BTreeMap::new();
        for document in documents.all("LinkAliasConfig") {
            let name = document.get("name")?.text()?;
            let expression = document.get("selector")?.get("match")?;
            let selector = expression.text()?.and_then(parse_expression);
            if let Some(name) = name
                && let Some(selector) = selector
            {
                aliases.insert(name.to_owned(), selector);
            } else {
                expression.warn(SKIPPED);
            }
        }
        Ok(Aliases(aliases))
    }

    fn resolve(&self, name: String) -> Selector {
        match self.0.get(&name) {
            Some(selector) => selector.clone(),
            None => Selector::Name(name),
        }
    }

    /// The link that a field names.
    fn selector(&self, field: &Field) -> Result<Selector, Problem> {
        Ok(self.resolve(field.parse_required(LINK_NAME, word)?))
    }
}

/// The common forms of Talos's CEL expression, joined by `&&`.
fn parse_expression(expression: &str) -> Option<Selector> {
    expression
        .split("&&")
        .filter(|term| term.trim() != "true")
        .map(parse_comparison)
        .collect::<Option<_>>()
        .map(Selector::hardware)
}

fn parse_comparison(term: &str) -> Option<Trait> {
    let (left, right) = term.split_once("==")?;
    let value = word(right.trim().trim_matches(['"', '\'']))?;
    match left.trim() {
        "mac(link.permanent_addr)" | "mac(link.hardware_addr)" => {
            Some(Trait::Mac(value.to_ascii_lowercase()))
        }
        "link.driver" => Some(Trait::Driver(value)),
        "link.bus_path" => Some(Trait::BusPath(value)),
        _ => None,
    }
}
