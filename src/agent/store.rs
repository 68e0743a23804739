//! The agent's durable state: one JSON file with a format version.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{
    disk::{self, At, DiskError},
    model::{NodeId, Role, Stored},
    paths::Paths,
};

const FORMAT: u32 = Stored::NEWEST_FORMAT;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} has format {found}, and this release reads up to {FORMAT}; run a later release", path.display())]
    Newer { path: PathBuf, found: u32 },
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
#[derive(Clone)]
pub struct Store {
    path: PathBuf,
    stored: Stored,
    /// Why the file could not be read when the agent started.
    damage: Option<String>,
    /// A new state has taken the damaged file's place.
    is_rebuilt: bool,
}

impl Store {
    /// Reads the state file. A node that has none gets a blank state, with a new ID.
    pub fn open(paths: &Paths) -> Result<Store, StoreError> {
        let mut store = Store {
            path: paths.state_file(),
            stored: Stored::new(NodeId(crate::random::token().0)),
            damage: None,
            is_rebuilt: false,
        };
        match read(&store.path)? {
            Found::Nothing => store.create(),
            Found::State(stored) => {
                // The last agent may have died between its rename and its sync. A read-only disk
                // has nothing to sync.
                disk::sync_parent(&store.path).ok();
                store.stored = *stored;
            }
            // The file may have recorded a promise or a member, so the node must never found.
            Found::Damage(cause) => {
                store.stored.role = Role::Outsider { cluster: None };
                store.damage = Some(format!("{} is damaged ({cause})", store.path.display()));
            }
        }
        Ok(store)
    }

    fn create(&mut self) {
        // Losing a blank state is the same as a wipe, so a disk that takes no writes need not stop
        // the agent here.
        if let Err(error) = self.save(self.stored.clone()) {
            tracing::warn!(cause = error.to_string(), "the node's ID is not saved yet");
        }
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    /// Why the state in use is a blank one, for as long as the damaged file is in place.
    pub fn damage(&self) -> Option<&str> {
        if self.is_rebuilt {
            return None;
        }
        self.damage.as_deref()
    }

    pub fn warning(&self) -> Option<String> {
        let damage = self.damage.as_ref()?;
        if !self.is_rebuilt {
            return Some(damage.clone());
        }
        Some(format!(
            "{damage}, so the state was rebuilt. The old file is {}",
            damaged_path(&self.path).display()
        ))
    }

    /// The new state is seen, by the planner and so by other agents, only once it is synced.
    pub fn save(&mut self, stored: Stored) -> Result<(), DiskError> {
        disk::make_dir(self.path.parent().unwrap_or(&self.path), 0o700)?;
        if self.damage().is_some() {
            // A second name, and not a move: with no file at all, a power cut would leave a node
            // that may found.
            let kept = damaged_path(&self.path);
            fs::remove_file(&kept).ok();
            fs::hard_link(&self.path, &kept).ok();
        }

        let versioned = Versioned {
            format: stored.format(),
            content: &stored,
        };
        let json = serde_json::to_vec_pretty(&versioned)
            .map_err(io::Error::other)
            .at("write", &self.path)?;
        disk::replace_durably(&self.path, &json)?;

        self.stored = stored;
        self.is_rebuilt = self.damage.is_some();
        Ok(())
    }
}

pub fn damaged_path(state_file: &Path) -> PathBuf {
    state_file.with_added_extension("damaged")
}

enum Found {
    Nothing,
    State(Box<Stored>),
    /// Why the file cannot be read.
    Damage(String),
}

fn read(path: &Path) -> Result<Found, StoreError> {
    let bytes = match disk::optional(fs::read(path)) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return Ok(Found::Nothing),
        Err(error) if Errno::from_io_error(&error).is_some_and(is_damage) => {
            return Ok(Found::Damage(error.to_string()));
        }
        Err(error) => Err(error).at("read", path)?,
    };

    if let Ok(header) = serde_json::from_slice::<Versioned<Anything>>(&bytes)
        && header.format > FORMAT
    {
        return Err(StoreError::Newer {
            path: path.to_owned(),
            found: header.format,
        });
    }
    Ok(match serde_json::from_slice::<Versioned<Stored>>(&bytes) {
        Ok(whole) => Found::State(Box::new(whole.content)),
        Err(cause) => Found::Damage(place_of(&cause)),
    })
}

/// Bad blocks and failed checksums. Any other error leaves a file that may be whole.
fn is_damage(error: Errno) -> bool {
    [Errno::IO, Errno::BADMSG, Errno::UCLEAN].contains(&error)
}

/// The parser's own words may quote the file, which holds etcd's flags.
fn place_of(error: &serde_json::Error) -> String {
    if error.is_eof() {
        return "it is cut short".to_owned();
    }
    format!("it cannot be read past line {}", error.line())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ClusterId;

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
        let network = facts.network().0;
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
            serde_json::to_value(Versioned { format: 1, content }).unwrap(),
            on_disk
        );
    }

    #[test]
    fn a_newer_state_is_refused_untouched() {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        let path = Store::open(&paths).unwrap().path;
        let content = r#"{"format": 3, "role": 7}"#;
        fs::write(&path, content).unwrap();

        let error = Store::open(&paths).err().unwrap();
        assert!(error.to_string().contains("format 3"));
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
    }

    #[test]
    fn a_damaged_state_never_founds_and_is_kept_beside_the_new_one() {
        let root = tempfile::tempdir().unwrap();
        let paths = Paths::new(root.path());
        let path = Store::open(&paths).unwrap().path;
        for content in [
            "",
            "\0\0\0",
            r#"{"format": 1"#,
            r#"{"format": 1, "node": "hush"}"#,
        ] {
            fs::write(&path, content).unwrap();
            let mut store = Store::open(&paths).unwrap();
            assert_eq!(store.stored().role, Role::Outsider { cluster: None });
            assert!(!store.damage().unwrap().contains("hush"));
            assert_eq!(fs::read_to_string(&path).unwrap(), content);

            store.save(store.stored().clone()).unwrap();
            store.save(store.stored().clone()).unwrap();
            assert_eq!(store.damage(), None);
            assert_eq!(fs::read_to_string(damaged_path(&path)).unwrap(), content);
            assert_eq!(Store::open(&paths).unwrap().stored(), store.stored());
        }
    }
}
