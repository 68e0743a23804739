//! What quorumd does with each of Talos's keys and kinds. The table is a page of the manual, so
//! that the two cannot differ.

use std::collections::BTreeMap;

const PAGE: &str = include_str!("../../../docs/talos-keys.md");

/// The rows below this heading hold only while Kubernetes is enabled.
const KUBERNETES: &str = "\n## With Kubernetes\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Honoured,
    Warned,
    /// Warned of, unless it has this value.
    WarnedUnless(&'static str),
    Refused,
    NoConcern,
}

/// A key with those below it. At the top, the kinds stand beside the main document's keys.
#[derive(Default)]
pub struct Key {
    /// `None` for a section that only holds other keys.
    pub treatment: Option<Treatment>,
    note: &'static str,
    pub children: BTreeMap<&'static str, Key>,
}

impl Key {
    pub fn table(with_kubernetes: bool) -> Key {
        let (plain, kubernetes) = PAGE.split_once(KUBERNETES).unwrap_or((PAGE, ""));
        let mut root = Key::default();
        root.add_rows(plain);
        if with_kubernetes {
            let mut more = Key::default();
            more.add_rows(kubernetes);
            root.overlay(more);
        }
        root
    }

    fn add_rows(&mut self, text: &'static str) {
        let mut places = Vec::new();
        for line in text.lines() {
            if let Some(heading) = line.strip_prefix("### ") {
                places = quoted(heading).collect();
            } else if line.starts_with("| `") {
                self.add_row(&places, line);
            }
        }
    }

    /// Each key that `more` names gets its treatment from there, even one that only holds others.
    fn overlay(&mut self, more: Key) {
        (self.treatment, self.note) = (more.treatment, more.note);
        for (name, key) in more.children {
            self.children.entry(name).or_default().overlay(key);
        }
    }

    fn add_row(&mut self, places: &[&'static str], row: &'static str) {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let [_, keys, treatment, note, _] = cells[..] else {
            unreachable!("a row of talos-keys.md has three cells");
        };
        let places = if places.is_empty() { &[""] } else { places };
        for place in places {
            for path in quoted(keys) {
                let names = place.split_terminator('.').chain(path.split('.'));
                let key = names.fold(&mut *self, |key, name| {
                    key.children.entry(name).or_default()
                });
                key.treatment = Some(parse_treatment(treatment));
                key.note = note;
            }
        }
    }

    /// Whether quorumd uses this key, or any below it.
    pub fn is_used(&self) -> bool {
        self.treatment == Some(Treatment::Honoured) || self.children.values().any(Key::is_used)
    }

    /// The note, as the end of a message.
    pub fn reason(&self) -> String {
        let note = self.note.trim_end_matches('.').replace('`', "");
        let (first, rest) = note.split_at_checked(1).unwrap_or_default();
        first.to_lowercase() + rest
    }
}

/// The parts of a line that are in backticks.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn parse_treatment(cell: &'static str) -> Treatment {
    match (cell, quoted(cell).next()) {
        ("honoured", _) => Treatment::Honoured,
        ("warned", _) => Treatment::Warned,
        ("refused", _) => Treatment::Refused,
        ("no concern", _) => Treatment::NoConcern,
        (_, Some(value)) => Treatment::WarnedUnless(value),
        _ => unreachable!("talos-keys.md has no treatment {cell}"),
    }
}
