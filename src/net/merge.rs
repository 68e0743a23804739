//! Adds up what the kernel's command line, the platform and the config say of each real link, as
//! Talos does. networkd applies only one file to a link, so all of it has to be in one place. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{
    Host,
    naming::{Names, vlan_name},
    nic::{Nic, NicKind},
    settings::{Bond, Dhcp, Link, Network, Route, Selector},
};
use crate::{model::listed, text::shortened};

/// The network as it is to be, with every link under its real name.
#[derive(Debug, Default)]
pub struct Merged {
    pub links: BTreeMap<String, MergedLink>,
    pub name_servers: Vec<IpAddr>,
    pub search_domains: Vec<String>,
    pub time_servers: Vec<Host>,
    pub is_time_off: bool,
    /// The settings that come to nothing on this machine.
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub struct MergedLink {
    pub settings: Link,
    /// How to make the link, if it is a virtual one.
    pub device: Option<Device>,
    /// The VLANs on this link.
    pub vlans: BTreeSet<String>,
    pub bond: Option<Membership>,
}

#[derive(Debug)]
pub enum Device {
    Vlan {
        id: u16,
        protocol: Option<String>,
    },
    /// `mac` is filled in, if any member is there.
    Bond(Bond),
}

#[derive(Debug)]
pub struct Membership {
    pub bond: String,
    pub is_primary: bool,
}

/// `layers` has the weakest first.
pub fn merge(layers: &[&Network], nics: &[Nic]) -> Merged {
    let mut merger = Merger {
        names: Names::new(layers, nics),
        links: BTreeMap::new(),
        ignored: BTreeSet::new(),
    };
    for layer in layers.iter().rev() {
        merger.add_devices(layer, layers);
    }
    for layer in layers {
        merger.add_entries(layer);
    }
    let (links, warnings) = merger.finish();

    let strongest_first = || layers.iter().rev();
    let domains = strongest_first().flat_map(|layer| &layer.search_domains);
    Merged {
        links,
        warnings,
        name_servers: first_list(strongest_first().map(|layer| &layer.name_servers)),
        search_domains: without_repeats(domains),
        time_servers: first_list(strongest_first().map(|layer| &layer.time_servers)),
        is_time_off: layers.iter().any(|layer| layer.is_time_off),
    }
}

fn first_list<'a, T: Clone + Ord + 'a>(mut lists: impl Iterator<Item = &'a Vec<T>>) -> Vec<T> {
    without_repeats(lists.find(|list| !list.is_empty()).into_iter().flatten())
}

fn without_repeats<'a, T: Clone + Ord + 'a>(items: impl Iterator<Item = &'a T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.filter(|item| seen.insert(*item)).cloned().collect()
}

struct Merger<'a> {
    names: Names<'a>,
    links: BTreeMap<String, MergedLink>,
    ignored: BTreeSet<String>,
}

impl Merger<'_> {
    fn link(&mut self, name: &str) -> &mut MergedLink {
        self.links.entry(name.to_owned()).or_default()
    }

    /// A device, and a link's place in a bond, come whole from the first layer that has them.
    fn add_devices(&mut self, layer: &Network, layers: &[&Network]) {
        for (name, bond) in &layer.bonds {
            if self.link(name).device.is_none() {
                self.add_bond(name, bond, layers);
            }
        }
        for (name, vlan) in &layer.vlans {
            let is_made = self
                .links
                .get(name)
                .is_some_and(|link| link.device.is_some());
            if !is_made && let Some(parent) = self.names.links(&vlan.parent).first() {
                self.add_vlan(parent, vlan.id, name.clone(), vlan.protocol.clone());
            }
        }
    }

    fn add_bond(&mut self, name: &str, bond: &Bond, layers: &[&Network]) {
        // A config may change only the options of a platform's bond.
        let namesakes = layers
            .iter()
            .rev()
            .filter_map(|layer| layer.bonds.get(name));
        let listed = namesakes
            .map(|bond| &bond.members)
            .find(|list| !list.is_empty());
        let mut members = Vec::new();
        for selector in listed.into_iter().flatten() {
            members.extend(self.names.members(selector));
        }
        members.retain(|member| member != name && self.link(member).bond.is_none());
        let primary = match &bond.primary {
            Some(selector) => self.names.links(selector),
            None => Vec::new(),
        };
        for member in &members {
            self.link(member).bond = Some(Membership {
                bond: name.to_owned(),
                is_primary: primary.contains(member),
            });
        }

        if members.is_empty() {
            self.names
                .warnings
                .insert(format!("the bond {name} has no members"));
        }
        if let Some(NicKind::Bond { mode }) = self.names.nic(name).map(|nic| &nic.kind)
            && mode != bond.mode()
        {
            self.names.warnings.insert(format!(
                "the bond {name} was made in mode {mode}, and keeps that in place of {}",
                bond.mode()
            ));
        }

        // Left to itself, a bond takes the address of whichever member joins first, and a DHCP
        // reservation would not hold.
        let first_mac = members
            .iter()
            .find_map(|member| self.names.nic(member)?.macs.first());
        self.link(name).device = Some(Device::Bond(Bond {
            mac: bond.mac.clone().or(first_mac.cloned()),
            ..bond.clone()
        }));
    }

    /// Returns the VLAN's name.
    fn add_vlan(
        &mut self,
        parent: &str,
        id: u16,
        name: String,
        protocol: Option<String>,
    ) -> String {
        let name = self.names.vlan(parent, id, name);
        self.link(parent).vlans.insert(name.clone());
        let device = &mut self.link(&name).device;
        device.get_or_insert(Device::Vlan { id, protocol });
        name
    }

    fn add_entries(&mut self, layer: &Network) {
        let mut of_layer = BTreeMap::<String, Link>::new();
        for (selector, entry) in &layer.links {
            for name in self.names.links(selector) {
                if entry.is_ignored {
                    self.ignored.insert(name);
                    continue;
                }
                for (id, vlan_entry) in &entry.unnamed_vlans {
                    let wanted = vlan_name(name_as_written(selector).unwrap_or(&name), *id);
                    let vlan = self.add_vlan(&name, *id, wanted, None);
                    add(of_layer.entry(vlan).or_default(), vlan_entry);
                }
                add(of_layer.entry(name).or_default(), entry);
            }
        }

        for (name, entry) in of_layer {
            let settings = &mut self.link(&name).settings;
            let replaced: BTreeSet<_> = entry.routes.iter().map(route_key).collect();
            settings
                .routes
                .retain(|route| !replaced.contains(&route_key(route)));
            add(settings, &entry);
        }
    }

    fn finish(mut self) -> (BTreeMap<String, MergedLink>, Vec<String>) {
        let mut warnings = Vec::from_iter(std::mem::take(&mut self.names.warnings));
        for (name, link) in &mut self.links {
            if link.device.is_none() && self.names.nic(name).is_none() {
                self.names.unmatched.insert(name.clone());
            }
            warnings.extend(settle_addressing(name, link));
        }
        for name in self.ignored {
            self.links.entry(name).or_insert_with(|| {
                let mut link = MergedLink::default();
                link.settings.is_ignored = true;
                link
            });
        }

        if !self.names.unmatched.is_empty() {
            let selectors = shortened(&listed(&self.names.unmatched), 400);
            warnings.push(format!(
                "some settings are for links that are not here: {selectors}"
            ));
        }
        (self.links, warnings)
    }
}

fn name_as_written(selector: &Selector) -> Option<&str> {
    match selector {
        Selector::Name(name) if !name.contains(['*', ':']) => Some(name),
        _ => None,
    }
}

/// Addresses, routes and DHCP clients add up. Of any other setting, the later one counts.
fn add(link: &mut Link, later: &Link) {
    link.addresses.extend(&later.addresses);
    link.routes.extend(later.routes.iter().cloned());
    link.dhcp4 = later.dhcp4.clone().or(link.dhcp4.take());
    link.dhcp6 = later.dhcp6.clone().or(link.dhcp6.take());
    link.refuses_dhcp |= later.refuses_dhcp;
    link.is_down |= later.is_down;
    link.mtu = later.mtu.or(link.mtu);
    link.multicast = later.multicast.or(link.multicast);
    link.accepts_advertisements = later.accepts_advertisements.or(link.accepts_advertisements);
}

/// A stronger layer's route replaces a weaker one's that has the same key.
fn route_key(route: &Route) -> impl Ord + use<> {
    let address = route.destination.map(|net| net.addr()).or(route.gateway);
    (
        address.map(|address| address.is_ipv4()),
        route.destination.filter(|net| net.prefix_len() > 0),
        route.table.clone().filter(|table| table != "main"),
        route.metric.unwrap_or(Route::DEFAULT_METRIC),
    )
}

/// A bond's member has no addresses, and a link of whose addresses nothing is said gets DHCP. An
/// entry that only sets an MTU, a VIP or a VLAN must not take them away: nobody could log in to
/// mend that. Returns a warning if an address is lost or lacking.
fn settle_addressing(name: &str, link: &mut MergedLink) -> Option<String> {
    let settings = &mut link.settings;
    if let Some(Membership { bond, .. }) = &link.bond {
        let mut lost = Vec::from_iter(settings.addresses.keys().map(ToString::to_string));
        lost.extend(settings.has_dhcp().then(|| "DHCP".to_owned()));
        lost.extend((!settings.routes.is_empty()).then(|| "its routes".to_owned()));
        *settings = Link {
            mtu: settings.mtu,
            is_down: settings.is_down,
            ..Link::default()
        };
        return (!lost.is_empty()).then(|| {
            format!(
                "{name} is part of {bond}, so it does not get {}",
                listed(&lost)
            )
        });
    }

    let is_decided = settings.has_dhcp() || settings.refuses_dhcp || !settings.addresses.is_empty();
    let is_bond = matches!(link.device, Some(Device::Bond(_)));
    let has_other_use = !link.vlans.is_empty() || settings.accepts_advertisements == Some(true);
    if !is_decided && is_bond && !has_other_use {
        return Some(format!(
            "the bond {name} has no address, no DHCP and no VLAN"
        ));
    }
    if !is_decided && link.device.is_none() {
        settings.dhcp4 = Some(Dhcp::default());
    }
    None
}
