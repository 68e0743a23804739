//! The links that this node has, with what a config may select them by.

use std::{collections::HashMap, fs, path::Path};

use netlink_packet_route::link::{
    InfoBond, InfoBondPort, InfoData, InfoPortData, InfoVlan, LinkAttribute, LinkInfo,
    LinkLayerType, LinkMessage, Prop,
};

/// In the order of their numbers.
pub const BOND_MODES: &[&str] = &[
    "balance-rr",
    "active-backup",
    "balance-xor",
    "broadcast",
    "802.3ad",
    "balance-tlb",
    "balance-alb",
];

/// A link of any kind, physical or not.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nic {
    pub name: String,
    pub alternative_names: Vec<String>,
    pub kind: NicKind,
    /// Its permanent address, and then its current one. A bond overwrites the current address of
    /// its members, so there it is the one from before they joined.
    pub macs: Vec<String>,
    pub driver: Option<String>,
    pub pci: Option<Pci>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NicKind {
    #[default]
    Physical,
    /// It stands in for a physical link in a network namespace.
    Veth,
    Vlan {
        parent: String,
        id: u16,
    },
    Bond {
        mode: String,
    },
    Other,
}

/// The PCI device that a link is on. The IDs are in hex.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pci {
    /// Such as `0000:01:00.0`.
    pub address: String,
    pub vendor: String,
    pub model: String,
}

/// The links in a dump, sorted by name. One whose name could not be written in a unit file is left
/// out.
pub(super) fn read_all(messages: &[LinkMessage]) -> Vec<Nic> {
    let names: HashMap<u32, &str> = messages
        .iter()
        .filter_map(|message| Some((message.header.index, name_of(message)?)))
        .collect();
    let mut nics: Vec<Nic> = messages
        .iter()
        .filter_map(|message| read(message, &names))
        .collect();
    nics.sort();
    nics
}

pub(super) fn name_of(message: &LinkMessage) -> Option<&str> {
    message
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            LinkAttribute::IfName(name) => Some(name.as_str()),
            _ => None,
        })
}

fn is_plain(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"._-+".contains(&byte))
}

fn read(message: &LinkMessage, names: &HashMap<u32, &str>) -> Option<Nic> {
    let mut nic = Nic {
        name: name_of(message).filter(|name| is_plain(name))?.to_owned(),
        ..Nic::default()
    };
    let (mut permanent, mut current, mut parent) = (None, None, None);
    let mut details: &[LinkInfo] = &[];
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::PermAddress(address) => permanent = Some(address),
            LinkAttribute::Address(address) => current = Some(address),
            LinkAttribute::Link(index) => parent = names.get(index).copied(),
            LinkAttribute::LinkInfo(all) => details = all,
            LinkAttribute::PropList(properties) => {
                nic.alternative_names = properties.iter().filter_map(alternative_name).collect();
            }
            _ => {}
        }
    }

    let own = address_before_bond(details).or(current);
    nic.macs = permanent
        .into_iter()
        .chain(own)
        .filter_map(|bytes| mac_text(bytes))
        .collect();
    nic.kind = kind(message.header.link_layer_type, details, parent);
    match nic.kind {
        NicKind::Physical => read_device(&mut nic),
        NicKind::Veth => nic.driver = Some("veth".to_owned()),
        _ => {}
    }
    Some(nic)
}

fn alternative_name(property: &Prop) -> Option<String> {
    match property {
        Prop::AltIfName(name) => Some(name.clone()),
        _ => None,
    }
}

fn address_before_bond(details: &[LinkInfo]) -> Option<&Vec<u8>> {
    let settings = details.iter().find_map(|detail| match detail {
        LinkInfo::PortData(InfoPortData::BondPort(settings)) => Some(settings),
        _ => None,
    })?;
    settings.iter().find_map(|setting| match setting {
        InfoBondPort::PermHwaddr(address) => Some(address),
        _ => None,
    })
}

fn mac_text(bytes: &[u8]) -> Option<String> {
    let octets = <[u8; 6]>::try_from(bytes).ok()?;
    Some(octets.map(|octet| format!("{octet:02x}")).join(":"))
}

fn kind(layer: LinkLayerType, details: &[LinkInfo], parent: Option<&str>) -> NicKind {
    if let Some((parent, id)) = parent.zip(vlan_id(details)) {
        let parent = parent.to_owned();
        return NicKind::Vlan { parent, id };
    }
    if let Some(mode) = bond_mode(details) {
        return NicKind::Bond { mode };
    }
    let virtual_kind = details.iter().find_map(|detail| match detail {
        LinkInfo::Kind(kind) => Some(kind.to_string()),
        _ => None,
    });
    match virtual_kind.as_deref() {
        None if layer == LinkLayerType::Ether => NicKind::Physical,
        Some("veth") => NicKind::Veth,
        _ => NicKind::Other,
    }
}

fn vlan_id(details: &[LinkInfo]) -> Option<u16> {
    let settings = details.iter().find_map(|detail| match detail {
        LinkInfo::Data(InfoData::Vlan(settings)) => Some(settings),
        _ => None,
    })?;
    settings.iter().find_map(|setting| match setting {
        InfoVlan::Id(id) => Some(*id),
        _ => None,
    })
}

fn bond_mode(details: &[LinkInfo]) -> Option<String> {
    let settings = details.iter().find_map(|detail| match detail {
        LinkInfo::Data(InfoData::Bond(settings)) => Some(settings),
        _ => None,
    })?;
    settings.iter().find_map(|setting| match setting {
        InfoBond::Mode(mode) => Some(BOND_MODES.get(usize::from(u8::from(*mode)))?.to_string()),
        _ => None,
    })
}

/// Adds what only sysfs says.
fn read_device(nic: &mut Nic) {
    let link = Path::new("/sys/class/net").join(&nic.name);
    let Ok(device) = link.join("device").canonicalize() else {
        return;
    };
    nic.driver = link_target(&device.join("driver"));
    // A virtio or USB device is below its PCI device.
    nic.pci = device.ancestors().find_map(pci_device);
}

fn pci_device(folder: &Path) -> Option<Pci> {
    if link_target(&folder.join("subsystem"))? != "pci" {
        return None;
    }
    let id = |file: &str| {
        let text = fs::read_to_string(folder.join(file)).ok()?;
        Some(text.trim().trim_start_matches("0x").to_owned())
    };
    Some(Pci {
        address: folder.file_name()?.to_str()?.to_owned(),
        vendor: id("vendor")?,
        model: id("device")?,
    })
}

/// The last part of the path that a symbolic link holds.
fn link_target(link: &Path) -> Option<String> {
    Some(link.read_link().ok()?.file_name()?.to_str()?.to_owned())
}
