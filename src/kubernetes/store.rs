//! The planner's stored state, with the recipes that it names. They hold keys, so the file is the
//! agent's alone.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use crate::{
    disk::{self, At, DiskError},
    model::{
        Token,
        kubernetes::{Part, Stored},
    },
    paths::Paths,
};

const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} has format {found}, and this release reads up to {FORMAT}", path.display())]
    Newer { path: PathBuf, found: u32 },
}

#[derive(Default, Serialize, Deserialize)]
struct Content {
    format: u32,
    #[serde(flatten)]
    stored: Stored,
    recipes: BTreeMap<Token, Recipe>,
}

pub struct Store {
    path: PathBuf,
    content: Content,
    is_saved: bool,
}

impl Store {
    /// A damaged file counts as none. That costs only the way back, until the next setup has served.
    pub fn open(paths: &Paths) -> Result<Store, OpenError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = paths.kubernetes_state().join("state.json");
        let json = disk::optional(fs::read(&path)).at("read", &path)?;
        let json = json.unwrap_or_default();
        if let Ok(Versioned { format: found }) = serde_json::from_slice(&json)
            && found > FORMAT
        {
            return Err(OpenError::Newer { path, found });
        }

        let content = serde_json::from_slice(&json).ok().filter(Content::is_whole);
        if content.is_none() && !json.is_empty() {
            tracing::warn!(path = %path.display(), "Kubernetes's stored state is damaged");
        }
        Ok(Store {
            path,
            content: content.unwrap_or_default(),
            is_saved: true,
        })
    }

    pub fn stored(&self) -> &Stored {
        &self.content.stored
    }

    pub fn recipe(&self, id: Token) -> Option<&Recipe> {
        self.content.recipes.get(&id)
    }

    /// `wanted` has the recipes that are new to the store.
    pub fn set(&mut self, stored: Stored, wanted: &BTreeMap<Token, Recipe>) {
        let recipes = parts_of(&stored).filter_map(|part| {
            let recipe = self.recipe(part.recipe).or(wanted.get(&part.recipe))?;
            Some((part.recipe, recipe.clone()))
        });
        self.content = Content {
            format: FORMAT,
            recipes: recipes.collect(),
            stored,
        };
        self.is_saved = false;
    }

    /// Does nothing if the disk has it all.
    pub fn save(&mut self) -> Result<(), DiskError> {
        if self.is_saved {
            return Ok(());
        }
        let json = serde_json::to_vec(&self.content).map_err(Into::into);
        let json = json.at("write", &self.path)?;
        disk::make_dir(self.path.parent().unwrap_or(Path::new("")), 0o700)?;
        disk::replace_durably(&self.path, &json)?;
        self.is_saved = true;
        Ok(())
    }
}

impl Content {
    fn is_whole(&self) -> bool {
        parts_of(&self.stored).all(|part| self.recipes.contains_key(&part.recipe))
    }
}

/// All that may have to run.
fn parts_of(stored: &Stored) -> impl Iterator<Item = &Part> {
    let setups = stored.kept.iter().chain(&stored.trying);
    setups.flat_map(|setup| setup.parts.values())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(json: &str) -> Result<Store, OpenError> {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        fs::create_dir_all(paths.kubernetes_state()).unwrap();
        fs::write(paths.kubernetes_state().join("state.json"), json).unwrap();
        Store::open(&paths)
    }

    #[test]
    fn format_1_opens_whole_a_newer_one_is_refused_and_damage_counts_as_nothing() {
        let json = include_str!("../../tests/state/format-1/var/lib/quorumd/kubernetes/state.json");
        let written = serde_json::to_value(open(json).unwrap().content).unwrap();
        assert_eq!(
            written,
            serde_json::from_str::<serde_json::Value>(json).unwrap()
        );

        let newer = open(r#"{"format": 2}"#);
        assert!(matches!(newer, Err(OpenError::Newer { found: 2, .. })));
        assert_eq!(*open(&json[..100]).unwrap().stored(), Stored::default());
    }
}
