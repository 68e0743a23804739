//! A cursor over the YAML tree. It carries the line and the key, so that every complaint can name them.

use std::{cell::RefCell, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    problem::{Problem, shown},
    yaml::{Entry, Node, Value},
};

#[derive(Clone)]
pub struct Field<'a> {
    /// `None` when the key is absent or null.
    node: Option<&'a Node>,
    /// For an absent key, the line of the nearest parent.
    line: usize,
    path: String,
    warnings: &'a RefCell<Vec<Problem>>,
}

impl<'a> Field<'a> {
    pub fn document(node: &'a Node, warnings: &'a RefCell<Vec<Problem>>) -> Field<'a> {
        Field {
            node: None,
            line: node.line,
            path: String::new(),
            warnings,
        }
        .child(Some(node), node.line, String::new())
    }

    /// A document that is embedded in this field's text.
    pub fn embedded<'b>(&self, node: &'b Node) -> Field<'b>
    where
        'a: 'b,
    {
        Field::document(node, self.warnings)
    }

    fn child(&self, node: Option<&'a Node>, line: usize, path: String) -> Field<'a> {
        Field {
            node: node.filter(|node| !matches!(node.value, Value::Null)),
            line,
            path,
            warnings: self.warnings,
        }
    }

    fn below(&self, key: &str, entry: Option<&'a Entry>) -> Field<'a> {
        let path = if self.path.is_empty() {
            shown(key)
        } else {
            format!("{}.{}", self.path, shown(key))
        };
        self.child(
            entry.map(|entry| &entry.node),
            entry.map_or(self.line, |entry| entry.line),
            path,
        )
    }

    pub fn is_present(&self) -> bool {
        self.node.is_some()
    }

    /// The line on which the value starts.
    pub fn value_line(&self) -> usize {
        self.node.map_or(self.line, |node| node.line)
    }

    pub fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem {
            line: Some(self.line),
            key: self.path.clone(),
            cause: cause.into(),
        }
    }

    pub fn warn(&self, cause: impl Into<String>) {
        self.warnings.borrow_mut().push(self.problem(cause));
    }

    fn mapping(&self) -> Result<&'a [Entry], Problem> {
        match self.node.map(|node| &node.value) {
            None => Ok(&[]),
            Some(Value::Map(entries)) => Ok(entries),
            Some(_) => Err(self.problem("must be a mapping of keys to values")),
        }
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Field<'a>)>, Problem> {
        Ok(self
            .mapping()?
            .iter()
            .map(|entry| (&*entry.key, self.below(&entry.key, Some(entry))))
            .collect())
    }

    pub fn get(&self, key: &str) -> Result<Field<'a>, Problem> {
        Ok(self.below(key, self.mapping()?.iter().find(|entry| &*entry.key == key)))
    }

    /// Picks keys from a mapping of Talos's. The others are skipped, with a warning for a near miss.
    pub fn pick<const N: usize>(&self, keys: [&str; N]) -> Result<[Field<'a>; N], Problem> {
        self.take(keys, |field, meant| {
            if let Some(meant) = meant {
                field.warn(format!("skipped; did you mean {meant}?"));
            }
            Ok(())
        })
    }

    /// Takes the keys of a mapping of ours, in which any other key is an error.
    pub fn exactly<const N: usize>(&self, keys: [&str; N]) -> Result<[Field<'a>; N], Problem> {
        self.take(keys, |field, meant| {
            Err(field.problem(match meant {
                Some(meant) => format!("unknown key; did you mean {meant}?"),
                None => format!("unknown key; the keys here are {}", keys.join(", ")),
            }))
        })
    }

    fn take<const N: usize>(
        &self,
        keys: [&str; N],
        on_other: impl Fn(Field, Option<&str>) -> Result<(), Problem>,
    ) -> Result<[Field<'a>; N], Problem> {
        let entries = self.mapping()?;
        for entry in entries.iter().filter(|entry| !keys.contains(&&*entry.key)) {
            on_other(
                self.below(&entry.key, Some(entry)),
                near_miss(&entry.key, &keys),
            )?;
        }
        Ok(keys.map(|key| self.below(key, entries.iter().find(|entry| &*entry.key == key))))
    }

    pub fn is_list(&self) -> bool {
        self.node
            .is_some_and(|node| matches!(node.value, Value::List(_)))
    }

    pub fn items(&self) -> Result<Vec<Field<'a>>, Problem> {
        let item = |(index, node): (usize, &'a Node)| {
            self.child(Some(node), node.line, format!("{}[{index}]", self.path))
        };
        match self.node.map(|node| &node.value) {
            None => Ok(Vec::new()),
            Some(Value::List(nodes)) => Ok(nodes.iter().enumerate().map(item).collect()),
            Some(_) => Err(self.problem("must be a list")),
        }
    }

    /// `None` for empty text too, which is how Talos writes a value that is not set.
    pub fn text(&self) -> Result<Option<&'a str>, Problem> {
        match self.node.map(|node| &node.value) {
            None => Ok(None),
            Some(Value::Scalar(text)) => Ok(Some(&**text).filter(|text| !text.is_empty())),
            Some(_) => Err(self.problem("must be a single value, not a list or a mapping")),
        }
    }

    pub fn parse<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        let wrong = |text| self.problem(format!("{} is not {expected}", shown(text)));
        self.text()?
            .map(|text| parse(text).ok_or_else(|| wrong(text)))
            .transpose()
    }

    pub fn parse_each<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>, Problem> {
        let parse_item = |item: &Field| {
            item.parse(expected, &parse)?
                .ok_or_else(|| item.problem("is empty"))
        };
        self.items()?.iter().map(parse_item).collect()
    }

    /// For a value that Talos accepts in any form, and that nothing here depends on.
    pub fn parse_or_skip<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        self.parse(expected, parse)
            .inspect_err(|problem| self.warn(format!("skipped: {}", problem.cause)))
            .ok()?
    }

    pub fn duration(&self, least: Duration) -> Result<Option<Duration>, Problem> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        match self.parse("a duration such as 90s, 5m or 720h", |text| {
            humantime::parse_duration(text).ok()
        })? {
            Some(duration) if duration < least => {
                Err(self.problem(format!("must be at least {least:?}")))
            }
            Some(duration) if duration > CENTURY => Err(self.problem("must be at most 100 years")),
            duration => Ok(duration),
        }
    }

    /// At least a second, or `None` for `never`.
    pub fn duration_or_never(&self, default: Duration) -> Result<Option<Duration>, Problem> {
        match self.text()? {
            Some("never") => Ok(None),
            _ => Ok(Some(
                self.duration(Duration::from_secs(1))?.unwrap_or(default),
            )),
        }
    }

    pub fn flag(&self) -> Result<Option<bool>, Problem> {
        // Talos's YAML reader takes the older spellings too.
        self.parse("true or false", |text| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        })
    }

    /// For a value that was read from this field, and has to be there.
    pub fn required<T>(&self, value: Option<T>) -> Result<T, Problem> {
        value.ok_or_else(|| self.problem("is missing"))
    }

    /// Talos writes the base64 of a PEM file, or in its newer documents the file itself.
    pub fn pem(&self) -> Result<Vec<u8>, Problem> {
        let text = self.required(self.text()?)?;
        if text.contains("-----BEGIN ") {
            return Ok(text.into());
        }
        let joined: String = text.split_ascii_whitespace().collect();
        BASE64_STANDARD
            .decode(joined)
            .map_err(|_| self.problem("is not base64; it must be the base64 of a PEM file"))
    }
}

pub fn near_miss<'k>(given: &str, known: &[&'k str]) -> Option<&'k str> {
    known.iter().copied().find(|known| {
        let tolerance = match known.len() {
            0..4 => 0,
            4..8 => 1,
            _ => 2,
        };
        given.len().abs_diff(known.len()) <= tolerance
            && strsim::damerau_levenshtein(&given.to_lowercase(), &known.to_lowercase())
                <= tolerance
    })
}
