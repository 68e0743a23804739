//! A cursor over the YAML tree. It carries the line and the key, so that every problem names them.

use std::cell::RefCell;

use rustls::pki_types::CertificateDer;

use super::{
    problem::{EMPTY, MAX_WARNINGS, MISSING, Problem, Remarks, is_not, shown},
    syntax,
    typed::typed,
    yaml::{self, Entry, Node, Value},
};
use crate::{net::Host, pki};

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

    pub fn absent(remarks: &'a RefCell<Remarks>) -> Field<'a> {
        Field {
            node: None,
            line: 1,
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

    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether any further warning would be left out.
    pub fn has_enough_warnings(&self) -> bool {
        self.remarks.borrow().warnings.len() > MAX_WARNINGS
    }

    /// The line on which the value starts.
    fn value_line(&self) -> usize {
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
        self.warn_of(self.problem(cause));
    }

    /// For a problem that may be with another field.
    pub fn warn_of(&self, problem: Problem) {
        self.remarks.borrow_mut().warnings.push(problem);
    }

    /// Adds one of the [`Remarks::refusals`].
    pub fn refuse(&self, cause: impl Into<String>) {
        self.remarks.borrow_mut().refusals.push(self.problem(cause));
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

    pub fn pick<const N: usize>(&self, keys: [&str; N]) -> Result<[Field<'a>; N], Problem> {
        let entries = self.mapping()?;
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

    /// For a mapping that no table of keys covers. Warns of each key that is set, and is none of
    /// these.
    pub fn warn_of_other_keys(&self, known: &[&[&str]]) -> Result<(), Problem> {
        for (key, value) in self.entries()? {
            if value.is_set() && !known.iter().any(|keys| keys.contains(&key)) {
                value.warn_as_skipped();
            }
        }
        Ok(())
    }

    /// For a key of the main document, in a config that has a document of this kind.
    pub fn warn_if_outranked(&self, kind: &str) {
        if self.is_set() {
            self.warn(format!("skipped: the {kind} document takes its place"));
        }
    }

    pub fn warn_as_skipped(&self) {
        self.warn("skipped: quorumd does not apply this");
    }

    /// Whether the value says anything. Tools write out false, zero and empty for what is not set.
    pub fn is_set(&self) -> bool {
        self.node.is_some_and(says_anything)
    }

    pub fn is_mapping(&self) -> bool {
        self.node
            .is_some_and(|node| matches!(node.value, Value::Map(_)))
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

    /// For a list that may also be written as its only item.
    pub fn parse_one_or_each<T>(
        &self,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>, Problem> {
        if self.is_list() {
            self.parse_each(expected, parse)
        } else {
            self.parse(expected, parse).map(Vec::from_iter)
        }
    }

    /// For a value that Talos accepts in any form, and that nothing here depends on.
    pub fn parse_or_skip<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        self.or_skip(self.parse(expected, parse))
    }

    /// Makes an error a warning, and goes on as if the setting were absent.
    pub fn or_skip<T: Default>(&self, read: Result<T, Problem>) -> T {
        read.unwrap_or_else(|mut problem| {
            problem.cause.insert_str(0, "skipped: ");
            self.remarks.borrow_mut().warnings.push(problem);
            T::default()
        })
    }

    pub fn needed_by_kubernetes(&self) -> Result<(), Problem> {
        if !self.is_set() {
            return Err(self.problem("is missing, and Kubernetes needs it"));
        }
        Ok(())
    }

    pub fn required_text(&self) -> Result<&'a str, Problem> {
        self.text()?.ok_or_else(|| self.problem(MISSING))
    }

    pub fn flag(&self) -> Result<Option<bool>, Problem> {
        self.parse(syntax::FLAG, syntax::flag)
    }

    /// A mapping that is passed on to Kubernetes. `None` if it is absent or empty.
    pub fn object(&self) -> Result<Option<serde_json::Value>, Problem> {
        if self.mapping()?.is_empty() {
            return Ok(None);
        }
        Ok(self.node.map(typed))
    }

    /// The YAML documents in this field's text, with their lines in the file.
    pub fn embedded_documents(&self) -> Result<Vec<Node>, Problem> {
        let text = self.text()?.ok_or_else(|| self.problem(EMPTY))?;
        yaml::parse(text, self.value_line().saturating_sub(1))
    }

    /// A list of further hosts for a certificate. Talos takes any text there.
    pub fn sans(&self) -> Result<Vec<Host>, Problem> {
        let items = self.items()?;
        let hosts = items
            .iter()
            .filter_map(|item| item.parse_or_skip(syntax::HOST, Host::parse_san));
        Ok(hosts.collect())
    }

    pub fn pem(&self) -> Result<Vec<u8>, Problem> {
        syntax::pem(self.required_text()?).map_err(|error| self.problem(error.to_string()))
    }

    /// A mapping with a CA's certificate and its `key`.
    pub fn authority(&self, certificate_key: &str) -> Result<pki::Authority, Problem> {
        let [certificate, key] = self.pick([certificate_key, "key"])?;
        pki::Authority::from_pem(&certificate.pem()?, &key.pem()?)
            .map_err(|error| self.problem(error.to_string()))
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

fn says_anything(node: &Node) -> bool {
    match &node.value {
        Value::Null => false,
        Value::Scalar(text) => !["", "0"].contains(&&**text) && syntax::flag(text) != Some(false),
        Value::List(items) => !items.is_empty(),
        Value::Map(entries) => !entries.is_empty(),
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
