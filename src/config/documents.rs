//! Sorts the documents of a config by kind, so that their order does not matter.

use std::cell::RefCell;

use super::{
    field::Field,
    problem::{Problem, Remarks, shown},
    yaml::Node,
};

pub struct Documents<'a> {
    /// The document with `machine` and `cluster`. It is absent from a partial config.
    pub main: Field<'a>,
    kinds: Vec<(&'a str, Field<'a>)>,
}

impl<'a> Documents<'a> {
    pub fn sort(
        nodes: &'a [Node],
        remarks: &'a RefCell<Remarks>,
    ) -> Result<Documents<'a>, Problem> {
        let mut main = None;
        let mut kinds = Vec::new();
        for node in nodes {
            let document = Field::document(node, remarks);
            if !document.is_present() {
                continue;
            }
            match kind_of(&document)? {
                Kind::Named(name) => kinds.push((name, document)),
                Kind::Main if main.is_some() => {
                    return Err(document.problem("a second document has machine or cluster"));
                }
                Kind::Main => main = Some(document),
            }
        }

        let main = main.unwrap_or_else(|| Field::absent(remarks));
        Ok(Documents { main, kinds })
    }

    /// Every document but the main one, with its kind.
    pub fn kinds(&self) -> &[(&'a str, Field<'a>)] {
        &self.kinds
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Field<'a>> {
        self.kinds
            .iter()
            .filter(move |(name, _)| *name == kind)
            .map(|(_, document)| document)
    }

    /// For a kind that a config may have only once.
    pub fn single(&self, kind: &str) -> Result<Option<&Field<'a>>, Problem> {
        match self.all(kind).nth(1) {
            Some(second) => Err(second.problem(format!("a second {kind} document"))),
            None => Ok(self.all(kind).next()),
        }
    }

    /// The document of this kind, which takes the place of these keys of the main document.
    pub fn in_place_of(
        &self,
        kind: &str,
        legacy: &[&Field],
    ) -> Result<Option<&Field<'a>>, Problem> {
        let document = self.single(kind)?;
        if document.is_some() {
            legacy
                .iter()
                .for_each(|field| field.warn_if_outranked(kind));
        }
        Ok(document)
    }
}

enum Kind<'a> {
    /// The document with `machine` and `cluster`, which has no `kind`.
    Main,
    Named(&'a str),
}

fn kind_of<'a>(document: &Field<'a>) -> Result<Kind<'a>, Problem> {
    let kind = document.get("kind")?;
    let is_main = document.get("machine")?.is_present() || document.get("cluster")?.is_present();

    let Some(name) = kind.text()? else {
        if is_main {
            return Ok(Kind::Main);
        }
        return Err(document.problem("this document has no kind, and no machine section"));
    };
    if is_main {
        return Err(kind.problem(format!(
            "{} needs a document of its own: put a --- line before it",
            shown(name)
        )));
    }
    Ok(Kind::Named(name))
}
