//! A YAML stream as a tree that remembers lines, with anchors and merge keys resolved.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use granit_parser::{Event, Parser, ScalarStyle};

use super::problem::{Problem, shown};

const MAX_DEPTH: usize = 64;
/// Counts a node again for each alias of it. A real config has a few hundred.
const MAX_NODES: usize = 200_000;
/// Long text counts as several nodes, since each alias of it may be copied.
const BYTES_PER_NODE: usize = 32;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Value,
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
    pub node: Node,
}

impl Node {
    /// What it says, with sorted keys and without its lines.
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

/// A collection whose end has not been read yet. A mapping's children are its keys and values in turn.
struct Open {
    line: usize,
    anchor: usize,
    nodes_before: usize,
    children: Vec<Node>,
}

/// `lines_before` places a stream that is embedded in another.
pub fn parse(text: &str, lines_before: usize) -> Result<Vec<Node>, Problem> {
    let (mut documents, mut open, mut nodes) = (Vec::new(), Vec::<Open>::new(), 0);
    let mut anchors = HashMap::<usize, (Node, usize)>::new();

    for next in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (event, span) = next.map_err(|error| {
            // The parser's message may quote an anchor or a tag, which could be a misplaced key.
            let cause = error
                .info()
                .split(' ')
                .map(shown)
                .collect::<Vec<_>>()
                .join(" ");
            let invisible = text
                .lines()
                .position(|line| line.contains('\u{a0}') && !line.trim_start().starts_with('#'));
            let hint = invisible
                .map(|index| format!("; line {} has a no-break space", lines_before + index + 1));
            Problem::at_line(
                lines_before + error.marker().line(),
                format!("not valid YAML: {cause}{}", hint.unwrap_or_default()),
            )
        })?;
        let (line, nodes_before) = (lines_before + span.start.line(), nodes);
        let (node, anchor, nodes_before) = match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                ..
            } => {
                nodes += 1 + value.len() / BYTES_PER_NODE;
                let is_null = matches!(style, ScalarStyle::Plain { .. })
                    && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let value = if is_null {
                    Value::Null
                } else {
                    Value::Scalar(value.as_ref().into())
                };
                (Node { line, value }, anchor_id, nodes_before)
            }
            Event::Alias { anchor_id, .. } => {
                let unfinished =
                    || Problem::at_line(line, "an alias refers to a node that contains it");
                let (node, size) = anchors.get(&anchor_id).ok_or_else(unfinished)?;
                nodes += size;
                (node.clone(), 0, nodes_before)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                if open.len() == MAX_DEPTH {
                    return Err(Problem::at_line(
                        line,
                        format!("nested more than {MAX_DEPTH} levels deep"),
                    ));
                }
                nodes += 1;
                open.push(Open {
                    line,
                    anchor: anchor_id,
                    nodes_before,
                    children: Vec::new(),
                });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open {
                    line,
                    anchor,
                    nodes_before,
                    children,
                }) = open.pop()
                else {
                    continue;
                };
                let is_list = matches!(event, Event::SequenceEnd { .. });
                let value = if is_list {
                    Value::List(children.into())
                } else {
                    Value::Map(entries(&children)?.into())
                };
                (Node { line, value }, anchor, nodes_before)
            }
            _ => continue,
        };
        if nodes > MAX_NODES {
            return Err(Problem::at_line(
                line,
                "too large once its aliases are expanded",
            ));
        }
        if anchor != 0 {
            anchors.insert(anchor, (node.clone(), nodes - nodes_before));
        }
        open.last_mut()
            .map_or(&mut documents, |parent| &mut parent.children)
            .push(node);
    }
    Ok(documents)
}

fn entries(children: &[Node]) -> Result<Vec<Entry>, Problem> {
    let (mut entries, mut keys, mut merged) = (Vec::new(), HashSet::new(), Vec::new());
    for [name, node] in children.as_chunks().0 {
        let Value::Scalar(key) = &name.value else {
            return Err(Problem::at_line(name.line, "a key must be text"));
        };
        if !keys.insert(key.clone()) {
            return Err(Problem::at_line(
                name.line,
                format!("the key {} is given twice", shown(key)),
            ));
        }
        match (&**key, &node.value) {
            ("<<", Value::List(sources)) => {
                merged.extend(sources.iter().map(|source| (name.line, source)))
            }
            ("<<", _) => merged.push((name.line, node)),
            _ => entries.push(Entry {
                key: key.clone(),
                line: name.line,
                node: node.clone(),
            }),
        }
    }
    for (line, source) in merged {
        let Value::Map(source) = &source.value else {
            return Err(Problem::at_line(line, "<< merges only mappings"));
        };
        entries.extend(
            source
                .iter()
                .filter(|entry| keys.insert(entry.key.clone()))
                .cloned(),
        );
    }
    Ok(entries)
}
