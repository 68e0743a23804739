//! Holds a config against the table of Talos's keys, so that no setting is dropped silently.

mod table;
#[cfg(test)]
mod tests;

use table::{Key, Treatment};

use super::{
    documents::Documents,
    field::{Field, near_miss},
    problem::shown,
    syntax,
};

/// No section of Talos's has these keys but etcd's, so they are astray wherever else they are. A
/// node that misses them advertises its public address.
const UNMISTAKABLE: [&str; 2] = ["advertisedSubnets", "listenSubnets"];

/// These are astray at the top of any other section. Deeper down, a pod's manifest may have them.
const OF_THE_NETWORK: [&str; 2] = ["interfaces", "nameservers"];

pub fn check(documents: &Documents, with_kubernetes: bool) {
    let table = Key::table(with_kubernetes);
    let checker = Checker { table: &table };
    checker.check_section(&documents.main, &table, None);
    for (kind, document) in documents.kinds() {
        match table.children.get(kind) {
            Some(key) if is_kind(kind) => checker.check_document(kind, document, key),
            _ => checker.warn_of_unknown_kind(kind, document),
        }
    }
}

fn is_kind(name: &str) -> bool {
    name.starts_with(char::is_uppercase)
}

struct Checker<'t> {
    table: &'t Key,
}

impl Checker<'_> {
    fn check_document(&self, kind: &str, document: &Field, key: &Key) {
        match key.treatment {
            // Our own document has a reader that knows all its keys.
            Some(Treatment::Honoured) => {}
            Some(Treatment::Warned) => {
                document.warn(format!("{kind} is skipped: {}", key.reason()))
            }
            Some(Treatment::Refused) => document.refuse(format!("{kind}: {}", key.reason())),
            _ => self.check_section(document, key, None),
        }
    }

    fn warn_of_unknown_kind(&self, kind: &str, document: &Field) {
        let advice = match near_miss(kind, &used_names(self.table)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "quorumd does not know this kind".to_owned(),
        };
        document.warn(format!("{} is skipped; {advice}", shown(kind)));
    }

    /// `parent` is `None` for a whole document. A value of the wrong shape is the reader's to name.
    fn check_section(&self, field: &Field, section: &Key, parent: Option<&Key>) {
        for (name, value) in entries_of(field) {
            if field.has_enough_warnings() {
                return;
            }
            let is_header = parent.is_none() && ["apiVersion", "kind"].contains(&name);
            match section.children.get(name) {
                Some(key) if !is_kind(name) => self.check_key(&value, key, section),
                _ if is_header => {}
                _ if section.treatment.is_none() => self.warn_of_unknown(name, &value, section),
                _ => self.look_for_strays(name, &value, parent),
            }
        }
    }

    fn check_key(&self, field: &Field, key: &Key, parent: &Key) {
        let is_skipped = match key.treatment {
            Some(Treatment::Warned | Treatment::Refused) => field.is_set(),
            Some(Treatment::WarnedUnless(value)) => differs(field, value),
            None | Some(Treatment::Honoured | Treatment::NoConcern) => {
                return self.check_section(field, key, Some(parent));
            }
        };
        if is_skipped && key.treatment == Some(Treatment::Refused) {
            field.refuse(key.reason());
        } else if is_skipped {
            field.warn(format!("skipped: {}", key.reason()));
        }
    }

    fn warn_of_unknown(&self, name: &str, field: &Field, section: &Key) {
        if !field.is_present() {
            return;
        }
        let advice = if let Some(meant) = near_miss(name, &used_names(section)) {
            format!("did you mean {meant}?")
        } else if let Some(home) = self.home_of(name, field.path()) {
            format!("it belongs at {home}, so check its indentation")
        } else {
            "quorumd does not know this key".to_owned()
        };
        field.warn(format!("skipped; {advice}"));
    }

    /// In a section whose keys the table does not list, looks for one of ours that is indented too
    /// far. `above` is the section that such a key has slipped out of.
    fn look_for_strays(&self, name: &str, field: &Field, above: Option<&Key>) {
        let is_used_above = above.is_some_and(|section| {
            used_names(section).contains(&name) || OF_THE_NETWORK.contains(&name)
        });
        // A label or a flag may well be called `type` or `network`.
        let is_like_a_label = field.text().is_ok() && !name.contains(char::is_uppercase);
        let is_stray = UNMISTAKABLE.contains(&name) || (is_used_above && !is_like_a_label);
        if is_stray && let Some(home) = self.home_of(name, field.path()) {
            field.warn(format!("it belongs at {home}, so check its indentation"));
            return;
        }
        for (name, value) in entries_of(field) {
            if !field.has_enough_warnings() {
                self.look_for_strays(name, &value, None);
            }
        }
    }

    /// Of the places at which quorumd uses a key of this name, the nearest to where it was found.
    fn home_of(&self, name: &str, found_at: &str) -> Option<String> {
        let mut homes = Vec::new();
        collect_homes(self.table, name, "", &mut homes);
        homes.into_iter().min_by_key(|home| {
            let shared = home
                .bytes()
                .zip(found_at.bytes())
                .take_while(|(a, b)| a == b);
            (std::cmp::Reverse(shared.count()), is_kind(home), home.len())
        })
    }
}

fn collect_homes(section: &Key, wanted: &str, prefix: &str, homes: &mut Vec<String>) {
    for (name, key) in section.children.iter().filter(|(_, key)| key.is_used()) {
        if *name == wanted {
            homes.push(format!("{prefix}{name}"));
        }
        collect_homes(key, wanted, &format!("{prefix}{name}."), homes);
    }
}

fn used_names(section: &Key) -> Vec<&'static str> {
    let used = section.children.iter().filter(|(_, key)| key.is_used());
    used.map(|(name, _)| *name).collect()
}

/// The entries of a mapping, or those of each mapping in a list.
fn entries_of<'a>(field: &Field<'a>) -> Vec<(&'a str, Field<'a>)> {
    let mappings = field.items().unwrap_or_else(|_| vec![field.clone()]);
    let entries = mappings.iter().filter_map(|mapping| mapping.entries().ok());
    entries.flatten().collect()
}

fn differs(field: &Field, value: &str) -> bool {
    match (field.text(), syntax::flag(value)) {
        (Ok(None), _) => false,
        (Ok(Some(text)), Some(flag)) => syntax::flag(text) != Some(flag),
        (Ok(Some(text)), None) => text != value,
        (Err(_), _) => true,
    }
}
