//! A YAML stream as a tree that remembers lines, with anchors and merge keys resolved.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    rc::Rc,
};

use granit_parser::{Event, Parser, ScalarStyle, ScanError};

use super::problem::{Problem, shown};

const MAX_DEPTH: usize = 64;
/// Counts a node again for each alias of it. A real config has a few hundred.
const MAX_NODES: usize = 200_000;
/// Long text counts as several nodes, since each alias of it may be copied.
const BYTES_PER_NODE: usize = 32;
/// The parser's anchor ID for a node that has no anchor.
const NO_ANCHOR: usize = 0;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    /// Its bytes in the text.
    pub span: Range<usize>,
    pub value: Value,
    /// A scalar with neither quotes nor a tag, which may therefore be a number or a flag.
    pub is_bare: bool,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Scalar(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: Rc<str>,
    pub line: usize,
    pub key_span: Range<usize>,
    pub node: Node,
}

impl Node {
    /// The entry of a mapping.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        match &self.value {
            Value::Map(entries) => entries.iter().find(|entry| *entry.key == *key),
            _ => None,
        }
    }

    /// The scalar at a key of a mapping.
    pub fn text_at(&self, key: &str) -> Option<&str> {
        match &self.entry(key)?.node.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    /// What the node says, with sorted keys and without its lines.
    pub fn content(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Scalar(text) => (**text).into(),
            Value::List(items) => items.iter().map(Node::content).collect(),
            Value::Map(entries) => {
                let mut map: serde_json::Map<_, _> = entries
                    .iter()
                    .map(|entry| (entry.key.to_string(), entry.node.content()))
                    .collect();
                map.sort_keys();
                map.into()
            }
        }
    }
}

/// The documents of a stream. `lines_before` places a stream that is embedded in another.
pub fn parse(text: &str, lines_before: usize) -> Result<Vec<Node>, Problem> {
    let mut tree = TreeBuilder::default();
    let content = text.trim_start_matches('\u{feff}');
    let skipped = text.len() - content.len();
    for next in Parser::new_from_str(content) {
        let (event, span) = next.map_err(|error| syntax_problem(&error, text, lines_before))?;
        let line = lines_before + span.start.line();
        let bytes = span.byte_range().unwrap_or_default();
        tree.span = skipped + bytes.start..skipped + bytes.end;
        match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => tree.scalar(line, &value, &style, tag.is_some(), anchor_id)?,
            Event::Alias { anchor_id, .. } => tree.alias(line, anchor_id)?,
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                tree.open(line, anchor_id)?;
            }
            Event::SequenceEnd { .. } => tree.close(|items| Ok(Value::List(items.into())))?,
            Event::MappingEnd { .. } => {
                tree.close(|children| Ok(Value::Map(entries(&children)?.into())))?;
            }
            _ => {}
        }
    }
    Ok(tree.documents)
}

fn syntax_problem(error: &ScanError, text: &str, lines_before: usize) -> Problem {
    // The parser's message may quote an anchor or a tag, which could be a misplaced key.
    let words: Vec<String> = error.info().split(' ').map(shown).collect();
    let mut cause = format!("not valid YAML: {}", words.join(" "));

    let no_break_space = text
        .lines()
        .position(|line| line.contains('\u{a0}') && !line.trim_start().starts_with('#'));
    if let Some(index) = no_break_space {
        let line = lines_before + index + 1;
        cause += &format!("; line {line} has a no-break space");
    }
    Problem::at_line(lines_before + error.marker().line(), cause)
}

/// Makes nodes from the parser's events.
#[derive(Default)]
struct TreeBuilder {
    documents: Vec<Node>,
    /// The innermost collection is last.
    open: Vec<Open>,
    anchors: HashMap<usize, Anchored>,
    /// The nodes so far, as [`MAX_NODES`] counts them.
    nodes: usize,
    /// The bytes of the current event.
    span: Range<usize>,
}

/// A collection whose end has not been read yet.
struct Open {
    line: usize,
    start: usize,
    anchor: usize,
    nodes_before: usize,
    /// For a mapping, its keys and values in turn.
    children: Vec<Node>,
}

struct Anchored {
    node: Node,
    /// How many nodes each alias of it counts as.
    size: usize,
}

impl TreeBuilder {
    fn scalar(
        &mut self,
        line: usize,
        text: &str,
        style: &ScalarStyle,
        has_tag: bool,
        anchor: usize,
    ) -> Result<(), Problem> {
        let size = 1 + text.len() / BYTES_PER_NODE;
        self.nodes += size;
        self.check_size(line)?;

        let is_plain = matches!(style, ScalarStyle::Plain { .. });
        let is_null = is_plain && matches!(text, "" | "~" | "null" | "Null" | "NULL");
        let value = if is_null {
            Value::Null
        } else {
            Value::Scalar(text.into())
        };
        let node = Node {
            line,
            span: self.span.clone(),
            value,
            is_bare: is_plain && !has_tag,
        };
        self.add(node, anchor, size);
        Ok(())
    }

    fn alias(&mut self, line: usize, anchor: usize) -> Result<(), Problem> {
        let Some(anchored) = self.anchors.get(&anchor) else {
            return Err(Problem::at_line(
                line,
                "an alias refers to a node that contains it",
            ));
        };
        let node = Node {
            span: self.span.clone(),
            ..anchored.node.clone()
        };
        let size = anchored.size;

        self.nodes += size;
        self.check_size(line)?;
        self.add(node, NO_ANCHOR, size);
        Ok(())
    }

    fn open(&mut self, line: usize, anchor: usize) -> Result<(), Problem> {
        if self.open.len() == MAX_DEPTH {
            let cause = format!("nested more than {MAX_DEPTH} levels deep");
            return Err(Problem::at_line(line, cause));
        }
        self.open.push(Open {
            line,
            start: self.span.start,
            anchor,
            nodes_before: self.nodes,
            children: Vec::new(),
        });
        self.nodes += 1;
        Ok(())
    }

    /// Ends the innermost collection. `collect` makes its value from its children.
    fn close(
        &mut self,
        collect: impl FnOnce(Vec<Node>) -> Result<Value, Problem>,
    ) -> Result<(), Problem> {
        let Some(open) = self.open.pop() else {
            return Ok(());
        };
        let node = Node {
            line: open.line,
            span: open.start..self.span.end,
            value: collect(open.children)?,
            is_bare: false,
        };
        self.check_size(open.line)?;

        let size = self.nodes - open.nodes_before;
        self.add(node, open.anchor, size);
        Ok(())
    }

    fn check_size(&self, line: usize) -> Result<(), Problem> {
        if self.nodes > MAX_NODES {
            return Err(Problem::at_line(
                line,
                "too large once its aliases are expanded",
            ));
        }
        Ok(())
    }

    fn add(&mut self, node: Node, anchor: usize, size: usize) {
        if anchor != NO_ANCHOR {
            let node = node.clone();
            self.anchors.insert(anchor, Anchored { node, size });
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None => self.documents.push(node),
        }
    }
}

/// A mapping's entries. Its own keys win over those that `<<` merges in, and an earlier source
/// wins over a later one.
fn entries(children: &[Node]) -> Result<Vec<Entry>, Problem> {
    let mut entries = Vec::new();
    let mut keys = HashSet::new();
    let mut merged = Vec::new();
    for [name, node] in children.as_chunks().0 {
        let line = name.line;
        let Value::Scalar(key) = &name.value else {
            return Err(Problem::at_line(line, "a key must be text"));
        };
        if !keys.insert(key.clone()) {
            let cause = format!("the key {} is given twice", shown(key));
            return Err(Problem::at_line(line, cause));
        }
        match (&**key, &node.value) {
            ("<<", Value::List(sources)) => {
                merged.extend(sources.iter().map(|source| (line, source)))
            }
            ("<<", _) => merged.push((line, node)),
            _ => entries.push(Entry {
                key: key.clone(),
                line,
                key_span: name.span.clone(),
                node: node.clone(),
            }),
        }
    }

    for (line, source) in merged {
        let Value::Map(source) = &source.value else {
            return Err(Problem::at_line(line, "<< merges only mappings"));
        };
        for entry in source.iter() {
            if keys.insert(entry.key.clone()) {
                entries.push(entry.clone());
            }
        }
    }
    Ok(entries)
}
