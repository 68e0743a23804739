//! Links in Talos's newer form: a document for each link, VLAN, bond and DHCP client.

use super::{
    bond::{drop_misfits, set_option},
    expression,
    parts::{
        ADDRESS, DEVICE_NAME, LINK_NAME, MAC_ADDRESS, device_name, duid, mac_address, number,
        prefixed, routes, vlan_id, word,
    },
};
use crate::{
    config::{documents::Documents, field::Field, problem::Problem},
    net::{Bond, Dhcp, Duid, Link, Network, Selector, Vlan, is_named_by},
};

const UNREAD_EXPRESSION: &str = "quorumd reads only ==, !=, in, glob, startsWith, endsWith and \
    contains, on mac(link.permanent_addr), link.driver, link.bus_path and link.pciid";

/// The old form is read first, since it may use an alias too.
pub fn read(network: &mut Network, documents: &Documents) -> Result<(), Problem> {
    for kind in ["LinkConfig", "VLANConfig", "BondConfig"] {
        for document in documents.all(kind) {
            network
                .links
                .push((named_by(document)?, read_link(document)?));
        }
    }
    for document in documents.all("VLANConfig") {
        network
            .vlans
            .insert(made_by(document)?, read_vlan(document)?);
    }
    for document in documents.all("BondConfig") {
        network
            .bonds
            .insert(made_by(document)?, read_bond(document)?);
    }

    for document in documents.all("DHCPv4Config") {
        let link = Link {
            dhcp4: Some(read_dhcp4(document)?),
            ..Link::default()
        };
        network.links.push((named_by(document)?, link));
    }
    for document in documents.all("DHCPv6Config") {
        let link = Link {
            dhcp6: Some(read_dhcp(document)?),
            ..Link::default()
        };
        network.links.push((named_by(document)?, link));
    }

    for document in documents.all("LinkAliasConfig") {
        read_alias(network, document)?;
    }
    Ok(())
}

fn named_by(document: &Field) -> Result<Selector, Problem> {
    selector(&document.get("name")?)
}

fn made_by(document: &Field) -> Result<String, Problem> {
    document
        .get("name")?
        .parse_required(DEVICE_NAME, device_name)
}

fn selector(name: &Field) -> Result<Selector, Problem> {
    name.parse_required(LINK_NAME, word).map(Selector::Name)
}

/// What the documents of a link, a VLAN and a bond have in common.
fn read_link(document: &Field) -> Result<Link, Problem> {
    let [up, mtu, multicast, addresses, route_list] =
        document.pick(["up", "mtu", "multicast", "addresses", "routes"])?;
    let mut link = Link {
        is_down: up.flag()? == Some(false),
        mtu: number(&mtu)?,
        multicast: multicast.or_skip(multicast.flag()),
        routes: routes(&route_list, "destination")?,
        ..Link::default()
    };
    for item in addresses.items()? {
        let [address, metric] = item.pick(["address", "routePriority"])?;
        let address = address.parse_required(ADDRESS, prefixed)?;
        link.addresses.insert(address, number(&metric)?);
    }
    Ok(link)
}

fn read_vlan(document: &Field) -> Result<Vlan, Problem> {
    let [id, protocol, parent] = document.pick(["vlanID", "vlanMode", "parent"])?;
    let known_protocol = protocol.parse("802.1q or 802.1ad", |text| {
        let text = text.to_ascii_lowercase();
        ["802.1q", "802.1ad"].contains(&&*text).then_some(text)
    });
    Ok(Vlan {
        parent: selector(&parent)?,
        id: vlan_id(&id)?,
        protocol: protocol.or_refuse(known_protocol),
    })
}

fn read_bond(document: &Field) -> Result<Bond, Problem> {
    let [links, primary, mac] = document.pick(["links", "primary", "hardwareAddr"])?;
    let members = links.parse_each(LINK_NAME, word)?;
    let mut bond = Bond {
        members: members.into_iter().map(Selector::Name).collect(),
        primary: primary.parse_or_skip(LINK_NAME, word).map(Selector::Name),
        mac: mac.or_refuse(mac.parse(MAC_ADDRESS, mac_address)),
        ..Bond::default()
    };
    for (name, option) in document.entries()? {
        set_option(&mut bond, name, &option);
    }
    drop_misfits(&mut bond, document);
    Ok(bond)
}

/// What the documents for DHCPv4 and DHCPv6 have in common.
fn read_dhcp(document: &Field) -> Result<Dhcp, Problem> {
    Ok(Dhcp {
        metric: number(&document.get("routeMetric")?)?,
        ignores_routes: false,
        duid: document.or_refuse(read_identifier(document)),
    })
}

fn read_dhcp4(document: &Field) -> Result<Dhcp, Problem> {
    let [ignore_routes, raw] = document.pick(["ignoreRoutes", "duidRaw"])?;
    let mut client = read_dhcp(document)?;
    client.ignores_routes = document.or_refuse(ignore_routes.flag()) == Some(true);
    if client.duid.is_some() {
        raw.warn("is sent after an IAID, as RFC 4361 has it, while Talos sends it bare");
    }
    Ok(client)
}

/// `None` for the MAC address.
fn read_identifier(document: &Field) -> Result<Option<Duid>, Problem> {
    let [identifier, raw] = document.pick(["clientIdentifier", "duidRaw"])?;
    match (identifier.text()?, duid(&raw)?) {
        (Some("duid"), Some(duid)) => Ok(Some(duid)),
        (Some("duid"), None) => Err(raw.problem("is missing, and clientIdentifier is duid")),
        (_, Some(_)) => Err(raw.problem("needs clientIdentifier: duid")),
        (None | Some("mac"), None) => Ok(None),
        (Some("none" | "off"), None) => {
            identifier.warn("skipped: networkd always sends one, which is the MAC address here");
            Ok(None)
        }
        (Some(_), None) => Err(identifier.problem("must be mac, duid or none")),
    }
}

fn read_alias(network: &mut Network, document: &Field) -> Result<(), Problem> {
    let name = document.get("name")?;
    let expression = document.get("selector")?.get("match")?;
    let is_alias = |text: &str| word(text.strip_suffix("%d").unwrap_or(text)).is_some();
    let Some(alias) = name.text()?.filter(|text| is_alias(text)) else {
        name.warn("skipped: an alias is a link's name, which may end in %d");
        return Ok(());
    };
    if let Some(condition) = expression.text()?.and_then(expression::parse) {
        network.aliases.insert(alias.to_owned(), condition);
        return Ok(());
    }

    let is_used = network
        .selectors()
        .any(|selector| matches!(selector, Selector::Name(name) if is_named_by(name, alias)));
    if is_used {
        expression.refuse(format!(
            "the link {alias} cannot be found: {UNREAD_EXPRESSION}"
        ));
    } else {
        expression.warn(format!("skipped: {UNREAD_EXPRESSION}"));
    }
    Ok(())
}
