//! The network that a config or a platform asks for. Every piece of text in it has been checked to
//! be one plain word.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::Host;

/// The settings of a node's links, name resolution and time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: BTreeMap<Selector, Link>,
    /// The links that have to be made, by name.
    pub devices: BTreeMap<String, Device>,
    pub name_servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
    pub time_servers: Vec<Host>,
    /// The clock is not to be set from the network.
    pub is_time_off: bool,
}

/// Which links some settings are for. The more exact selectors sort first, since a link takes the
/// first that matches it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    Name(String),
    /// A physical link with all of these traits.
    Hardware(Vec<Trait>),
    /// Any physical link.
    AnyHardware,
}

/// A property of a physical link. Each may have `*` in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trait {
    Mac(String),
    BusPath(String),
    PciId { vendor: String, model: String },
    Driver(String),
}

/// The settings of the links that one selector matches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// What the platform calls a link that it selects by its address.
    pub platform_name: Option<String>,
    /// DHCP is turned off in so many words, and not merely left out.
    pub refuses_dhcp: bool,
    /// The link is left unmanaged.
    pub is_ignored: bool,
    pub is_down: bool,
    pub dhcp4: bool,
    pub dhcp6: bool,
    pub dhcp_metric: Option<u32>,
    pub mtu: Option<u32>,
    /// Each with the metric of its subnet's route.
    pub addresses: Vec<(IpNet, Option<u32>)>,
    pub routes: Vec<Route>,
    /// The names of the VLANs on this link.
    pub vlans: Vec<String>,
    /// The name of the bond that this link is part of.
    pub bond: Option<String>,
}

/// A static route.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// `None` is the default route.
    pub destination: Option<IpNet>,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: Option<u32>,
    pub mtu: Option<u32>,
    pub table: Option<String>,
}

/// A virtual link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Vlan { id: u16, protocol: Option<String> },
    Bond(Bond),
}

/// A bond's options. Texts are in the kernel's words, and times in milliseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bond {
    pub mode: Option<String>,
    pub hash_policy: Option<String>,
    pub lacp_rate: Option<String>,
    pub monitor: Option<u32>,
    pub up_delay: Option<u32>,
    pub down_delay: Option<u32>,
    pub min_links: Option<u32>,
}

impl Selector {
    pub fn hardware(traits: Vec<Trait>) -> Selector {
        if traits.is_empty() {
            Selector::AnyHardware
        } else {
            Selector::Hardware(traits)
        }
    }
}

impl Network {
    /// The settings for this selector, which start out blank.
    pub fn link(&mut self, selector: Selector) -> &mut Link {
        self.links.entry(selector).or_default()
    }
}
