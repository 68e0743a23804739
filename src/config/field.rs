//! A cursor over the YAML tree. It carries the line and the key, so that every problem names them.

use std::cell::RefCell;

use rustls::pki_types::CertificateDer;

use super::{
    problem::{EMPTY, MISSING, Problem, Remarks, is_not, shown},
    syntax,
    yaml::{Entry, Node, Value},
};
use crate::pki;

#[derive(Clone)]
pub struct Field<'a> {
    /// `None` when the key is absent or null.
    node: Option<&'a Node>,
    /// For an absent key, the line of the nearest parent.
    line: usize,
    path: String,
    remarks: &'a RefCell<Remarks>,
}

impl<'a> Field<'a> {
    pub fn document(node: &'a Node, remarks: &'a RefCell<Remarks>) -> Field<'a> {
        Field {
            node: unless_null(node),
            line: node.line,
            path: String::new(),
            remarks,
        }
    }

    /// A document that is embedded in this field's text.
    pub fn embedded<'b>(&self, node: &'b Node) -> Field<'b>
    where
        'a: 'b,
    {
        Field::document(node, self.remarks)
    }

    fn child(&self, node: Option<&'a Node>, line: usize, path: String) -> Field<'a> {
        Field {
            node: node.and_then(unless_null),
            line,
            path,
            remarks: self.remarks,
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
        self.remarks.borrow_mut().warnings.push(self.problem(cause));
    }

    /// Makes an error one of the [`Remarks::refusals`], and goes on as if the setting were absent.
    pub fn or_refuse<T: Default>(&self, read: Result<T, Problem>) -> T {
        read.unwrap_or_else(|problem| {
            self.remarks.borrow_mut().refusals.push(problem);
            T::default()
        })
    }

    fn mapping(&self) -> Result<&'a [Entry], Problem> {
        match self.node.map(|node| &node.value) {
            None => Ok(&[]),
            Some(Value::Map(entries)) => Ok(entries),
            Some(_) => Err(self.problem("must be a mapping of keys to values")),
        }
    }

    pub fn entries(&self) -> Result<Vec<(&'a str, Field<'a>)>, Problem> {
        let mut entries = Vec::new();
        for entry in self.mapping()? {
            entries.push((&*entry.key, self.below(&entry.key, Some(entry))));
        }
        Ok(entries)
    }

    pub fn get(&self, key: &str) -> Result<Field<'a>, Problem> {
        Ok(self.below(key, find(self.mapping()?, key)))
    }

    /// Picks keys from a mapping of Talos's. The others are skipped, with a warning for a near
    /// miss.
    pub fn pick<const N: usize>(&self, keys: [&str; N]) -> Result<[Field<'a>; N], Problem> {
        let entries = self.mapping()?;
        for other in entries.iter().filter(|entry| !keys.contains(&&*entry.key)) {
            if let Some(meant) = near_miss(&other.key, &keys) {
                let field = self.below(&other.key, Some(other));
                field.warn(format!("skipped; did you mean {meant}?"));
            }
        }
        Ok(keys.map(|key| self.below(key, find(entries, key))))
    }

    /// For a mapping of ours, in which any key but these is an error.
    pub fn refuse_other_keys(&self, keys: &[&str]) -> Result<(), Problem> {
        let entries = self.mapping()?;
        let Some(other) = entries.iter().find(|entry| !keys.contains(&&*entry.key)) else {
            return Ok(());
        };
        let cause = match near_miss(&other.key, keys) {
            Some(meant) => format!("unknown key; did you mean {meant}?"),
            None => format!("unknown key; the keys here are {}", keys.join(", ")),
        };
        Err(self.below(&other.key, Some(other)).problem(cause))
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

    /// `expected` ends the message "... is not", for text that `parse` refuses.
    pub fn parse<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Problem> {
        let Some(text) = self.text()? else {
            return Ok(None);
        };
        parse(text)
            .map(Some)
            .ok_or_else(|| self.problem(is_not(text, expected)))
    }

    pub fn parse_required<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T, Problem> {
        self.parse(expected, parse)?
            .ok_or_else(|| self.problem(MISSING))
    }

    pub fn parse_each<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>, Problem> {
        let parse_item = |item: &Field| {
            item.parse(expected, &parse)?
                .ok_or_else(|| item.problem(EMPTY))
        };
        self.items()?.iter().map(parse_item).collect()
    }

    /// For a value that Talos accepts in any form, and that nothing here depends on.
    pub fn parse_or_skip<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        match self.parse(expected, parse) {
            Ok(value) => value,
            Err(problem) => {
                self.warn(format!("skipped: {}", problem.cause));
                None
            }
        }
    }

    pub fn required_text(&self) -> Result<&'a str, Problem> {
        self.text()?.ok_or_else(|| self.problem(MISSING))
    }

    pub fn flag(&self) -> Result<Option<bool>, Problem> {
        self.parse(syntax::FLAG, syntax::flag)
    }

    pub fn pem(&self) -> Result<Vec<u8>, Problem> {
        syntax::pem(self.required_text()?).map_err(|error| self.problem(error.to_string()))
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Problem> {
        pki::certificates(&self.pem()?).map_err(|error| self.problem(error.to_string()))
    }
}

fn unless_null(node: &Node) -> Option<&Node> {
    match node.value {
        Value::Null => None,
        _ => Some(node),
    }
}

fn find<'a>(entries: &'a [Entry], key: &str) -> Option<&'a Entry> {
    entries.iter().find(|entry| &*entry.key == key)
}

/// The known word that `given` may be a misspelling of. A longer word may have more mistakes.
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
