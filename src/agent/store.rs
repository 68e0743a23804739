//! The agent's durable state: one JSON file with a format version.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    disk::{self, At, DiskError},
    model::{NodeId, Stored},
    paths::Paths,
};

/// The format that this release writes, and the newest that it reads.
const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} has format {found}, and this release reads up to {FORMAT}; run a later release", path.display())]
    Newer { path: PathBuf, found: u32 },
    #[error("{} is damaged ({cause}); it was left as it is, since it may record a promise", path.display())]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Content that is skipped, so that the format can be read before the rest.
#[derive(Deserialize)]
struct Anything {}

/// The state file, and the state that it holds.
pub struct Store {
    path: PathBuf,
    stored: Stored,
}

impl Store {
    /// Reads the state file. A node that has none gets a blank state, with a new ID.
    pub fn open(paths: &Paths) -> Result<Store, StoreError> {
        let path = paths.state_file();
        let Some(bytes) = disk::optional(fs::read(&path)).at("read", &path)? else {
            return Ok(Store::create(path));
        };
        let stored = decode(&bytes, &path)?;

        // The last agent may have died between its rename and its sync. A read-only disk has
        // nothing to sync.
        disk::sync_parent(&path).ok();
        Ok(Store { path, stored })
    }

    fn create(path: PathBuf) -> Store {
        let node = NodeId(crate::random::token().0);
        let mut store = Store {
            path,
            stored: Stored::new(node),
        };
        // Losing a blank state is the same as a wipe, so a disk that takes no writes need not stop
        // the agent here.
        if let Err(error) = store.save(store.stored.clone()) {
            tracing::warn!(cause = error.to_string(), "the node's ID is not saved yet");
        }
        store
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    /// The new state is seen, by the planner and so by other agents, only once it is synced.
    pub fn save(&mut self, stored: Stored) -> Result<(), DiskError> {
        disk::make_dir(self.path.parent().unwrap_or(&self.path), 0o700)?;

        let versioned = Versioned {
            format: FORMAT,
            content: &stored,
        };
        let json = serde_json::to_vec_pretty(&versioned)
            .map_err(io::Error::other)
            .at("write", &self.path)?;
        disk::replace_durably(&self.path, &json)?;

        self.stored = stored;
        Ok(())
    }
}

fn decode(bytes: &[u8], path: &Path) -> Result<Stored, StoreError> {
    let damaged = |cause| StoreError::Damaged {
        path: path.to_owned(),
        cause,
    };

    let header: Versioned<Anything> = serde_json::from_slice(bytes).map_err(damaged)?;
    if header.format > FORMAT {
        return Err(StoreError::Newer {
            path: path.to_owned(),
            found: header.format,
        });
    }

    let whole: Versioned<Stored> = serde_json::from_slice(bytes).map_err(damaged)?;
    Ok(whole.content)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ClusterId, Role};

    #[test]
    fn state_survives_reopening() {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        let mut store = Store::open(&paths).unwrap();
        let next = store.stored().with_role(Role::Outsider {
            cluster: Some(ClusterId(u64::MAX)),
        });
        store.save(next.clone()).unwrap();
        assert_eq!(*Store::open(&paths).unwrap().stored(), next);
    }

    /// Every later release has to pass this with the files as they are.
    #[test]
    fn a_state_directory_of_format_1_opens_whole() {
        let paths =
            Paths::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/state/format-1").as_ref());
        let on_disk: serde_json::Value =
            serde_json::from_slice(&fs::read(paths.state_file()).unwrap()).unwrap();
        let content = Store::open(&paths).unwrap().stored;
        assert_eq!(
            serde_json::to_value(Versioned { format: 1, content }).unwrap(),
            on_disk
        );

        let facts = crate::platform::Facts::load(&paths);
        let network = facts.network().unwrap();
        assert_eq!(facts.hostname.as_deref(), Some("cp1"));
        assert_eq!(network.name_servers.len(), 1);
        assert_eq!(network.time_servers.len(), 1);

        let snapshots = crate::backup::Folder::new(&paths).list().unwrap();
        assert_eq!(
            crate::backup::Name::parse(&snapshots[0].0).unwrap().cluster,
            ClusterId(0xc2)
        );
    }

    #[test]
    fn the_state_of_release_29c26e9_opens_whole() {
        let paths =
            Paths::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/state/29c26e9").as_ref());
        let on_disk: serde_json::Value =
            serde_json::from_slice(&fs::read(paths.state_file()).unwrap()).unwrap();
        let content = Store::open(&paths).unwrap().stored;
        assert!(content.role.membership().is_some());
        assert!(content.rollout.is_empty());
        assert_eq!(
            serde_json::to_value(Versioned {
                format: FORMAT,
                content
            })
            .unwrap(),
            on_disk
        );
    }

    #[test]
    fn newer_or_damaged_state_is_refused_untouched() {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        let path = Store::open(&paths).unwrap().path;
        for (content, named) in [
            (r#"{"format": 2, "role": 7}"#, "format 2"),
            (r#"{"format": 1"#, "damaged"),
            ("", "damaged"),
        ] {
            fs::write(&path, content).unwrap();
            let error = Store::open(&paths).err().unwrap();
            assert!(error.to_string().contains(named));
            assert_eq!(fs::read_to_string(&path).unwrap(), content);
        }
    }
}
