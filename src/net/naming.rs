//! Finds the real links that selectors, aliases and a platform's names stand for. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Condition, Property,
    nic::{Nic, NicKind},
    settings::{Network, Selector, is_named_by},
};
use crate::model::listed;

/// The longest name of a parent that leaves room for a dot and any VLAN's number.
const MAX_PARENT_NAME: usize = 10;

pub(super) struct Names<'a> {
    nics: &'a [Nic],
    layers: &'a [&'a Network],
    /// What each alias matches. Several matches are an error, except for a bond's members.
    aliases: BTreeMap<String, Vec<String>>,
    /// The links behind the names that a platform uses.
    listed: BTreeMap<&'a str, Vec<String>>,
    /// The one name of each VLAN, by its parent and its ID.
    vlans: BTreeMap<(String, u16), String>,
    /// The name that a VLAN or a bond has, for each name that it is known by.
    made: BTreeMap<String, String>,
    /// The selectors that have found no link.
    pub unmatched: BTreeSet<String>,
    pub warnings: BTreeSet<String>,
}

impl<'a> Names<'a> {
    pub fn new(layers: &'a [&'a Network], nics: &'a [Nic]) -> Names<'a> {
        let mut names = Names {
            nics,
            layers,
            aliases: BTreeMap::new(),
            listed: BTreeMap::new(),
            vlans: BTreeMap::new(),
            made: BTreeMap::new(),
            unmatched: BTreeSet::new(),
            warnings: BTreeSet::new(),
        };
        for layer in layers {
            names.add_aliases(layer);
            names.add_listed(layer);
            for name in layer.bonds.keys().chain(layer.vlans.keys()) {
                names.made.insert(name.clone(), name.clone());
            }
        }
        // The kernel would refuse a second VLAN with the same parent and ID.
        for nic in nics {
            if let NicKind::Vlan { parent, id } = &nic.kind {
                names.vlans.insert((parent.clone(), *id), nic.name.clone());
            }
        }
        names
    }

    /// As in Talos, aliases go in the order of their names, and a link gets only one.
    fn add_aliases(&mut self, layer: &Network) {
        let mut taken = BTreeSet::new();
        for (alias, condition) in &layer.aliases {
            let mut found: Vec<&Nic> = self.selected(condition).collect();
            found.sort_by_key(|nic| nic.macs.first());
            let is_ambiguous = found.len() > 1 && !alias.ends_with("%d");
            let mut found: Vec<String> = found.iter().map(|nic| nic.name.clone()).collect();
            if !is_ambiguous {
                found.retain(|name| taken.insert(name.clone()));
            }

            let Some(prefix) = alias.strip_suffix("%d") else {
                self.aliases.insert(alias.clone(), found);
                continue;
            };
            for (number, name) in found.into_iter().enumerate() {
                self.aliases.insert(format!("{prefix}{number}"), vec![name]);
            }
        }
    }

    /// As in Talos, an entry whose hardware is not there is for the link of its name. That keeps a
    /// machine reachable whose NIC was replaced.
    fn add_listed(&mut self, layer: &'a Network) {
        let mut missing = Vec::new();
        for selector in layer.selectors() {
            if let Selector::Listed { hardware, name } = selector {
                let found = self.names_of(hardware);
                if found.is_empty() {
                    missing.push((hardware, name));
                }
                self.listed.insert(name, found);
            }
        }
        for (hardware, name) in missing {
            let is_claimed = self.listed.values().flatten().any(|found| found == name);
            if !is_claimed && self.nics.iter().any(|nic| nic.name == *name) {
                self.listed.insert(name, vec![name.clone()]);
                self.warnings.insert(format!(
                    "no link has {hardware}, so the platform's settings for it go to {name}"
                ));
            }
        }
    }

    fn selected(&self, condition: &Condition) -> impl Iterator<Item = &'a Nic> {
        self.nics.iter().filter(|nic| condition.selects(nic))
    }

    fn names_of(&self, condition: &Condition) -> Vec<String> {
        let selected = self.selected(condition);
        selected.map(|nic| nic.name.clone()).collect()
    }

    /// The links that a selector stands for. A plain name stands for itself even while there is no
    /// such link, so that its file is ready when one comes.
    pub fn links(&mut self, selector: &Selector) -> Vec<String> {
        if let Selector::Name(alias) = selector
            && let Some(found @ [_, _, ..]) = self.aliases.get(alias).map(Vec::as_slice)
        {
            self.warnings.insert(format!(
                "the alias {alias} matches {}, so its settings are skipped; narrow its selector",
                listed(found)
            ));
            return Vec::new();
        }
        self.members(selector)
    }

    /// The same for a bond, which may well take several links by one alias.
    pub fn members(&mut self, selector: &Selector) -> Vec<String> {
        let found = match selector {
            Selector::Name(name) => self.by_name(name),
            Selector::Hardware(condition) => self.names_of(condition),
            Selector::Listed { name, .. } => self.listed.get(&**name).cloned().unwrap_or_default(),
        };
        if found.is_empty() {
            self.unmatched.insert(selector.to_string());
        }
        found
    }

    fn by_name(&self, name: &str) -> Vec<String> {
        if let Some(made) = self.made.get(name) {
            return vec![made.clone()];
        }
        let mut aliases = self.layers.iter().flat_map(|layer| layer.aliases.keys());
        if let Some(found) = self.aliases.get(name) {
            return found.clone();
        } else if aliases.any(|alias| is_named_by(name, alias)) {
            return Vec::new();
        }
        if name.contains('*') {
            return self.names_of(&Condition::Like(Property::Name, name.to_owned()));
        }

        let answers_to_it = |nic: &&Nic| {
            nic.name == name || nic.alternative_names.iter().any(|other| other == name)
        };
        match (self.nics.iter().find(answers_to_it), self.listed.get(name)) {
            (Some(nic), _) => vec![nic.name.clone()],
            (None, Some(found)) if !found.is_empty() => found.clone(),
            (None, _) => vec![name.to_owned()],
        }
    }

    /// The name of a parent's VLAN. It is `wanted`, unless the VLAN already has another.
    pub fn vlan(&mut self, parent: &str, id: u16, wanted: String) -> String {
        let key = (parent.to_owned(), id);
        let name = self.vlans.entry(key).or_insert_with(|| wanted.clone());
        self.made.insert(wanted, name.clone());
        name.clone()
    }

    pub fn nic(&self, name: &str) -> Option<&'a Nic> {
        self.nics.iter().find(|nic| nic.name == name)
    }
}

/// What Talos calls a VLAN that has no name of its own.
pub(super) fn vlan_name(parent: &str, id: u16) -> String {
    if parent.len() <= MAX_PARENT_NAME {
        return format!("{parent}.{id}");
    }
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, parent.as_bytes());
    let hash = crate::hash::short(hash).to_string();
    format!("{}{}.{id}", &parent[..4], &hash[..6])
}
