//! The snapshots on this node's disk.

use std::{fs, path::PathBuf};

use super::{
    BackupError, Snapshot,
    file::{self, DRAFT_SUFFIX},
    name::{Lineage, Name},
    verified,
};
use crate::{
    disk::{self, At, DiskError},
    paths::Paths,
};

/// What etcd needs for its WAL and for growth, besides a second copy of its database for a defragmentation.
const HEADROOM: u64 = 512 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    pub path: PathBuf,
}

/// What has to stay free beside a database of this size.
pub fn reserve(database: u64) -> u64 {
    database.saturating_add(HEADROOM)
}

impl Folder {
    pub fn new(paths: &Paths) -> Folder {
        Folder {
            path: paths.snapshots(),
        }
    }

    /// The name and size of each `.db` file, sorted.
    pub fn list(&self) -> Result<Vec<(String, u64)>, DiskError> {
        let describe = |path: PathBuf| {
            let file = fs::symlink_metadata(&path)
                .ok()
                .filter(fs::Metadata::is_file)?;
            Some((
                path.file_name()?
                    .to_str()
                    .filter(|name| name.ends_with(".db"))?
                    .to_owned(),
                file.len(),
            ))
        };
        Ok(disk::entries(&self.path)?
            .into_iter()
            .filter_map(describe)
            .collect())
    }

    /// Only a name that `list` gives, so that no other file can be asked for.
    pub fn open(&self, name: &str) -> Result<Snapshot, BackupError> {
        match self.list()?.iter().any(|(file, _)| file == name) {
            true => Snapshot::open(&self.path.join(name)),
            false => Err(tonic::Status::not_found("this node has no snapshot of that name").into()),
        }
    }

    pub async fn add(&self, name: Name, snapshot: Snapshot) -> Result<(), BackupError> {
        disk::make_dir(self.path.parent().unwrap_or(&self.path), 0o700)?;
        disk::make_dir(&self.path, 0o700)?;
        file::save(
            verified(snapshot.pieces),
            &self.path.join(name.to_string()),
            reserve(snapshot.size),
        )
        .await
        .map(drop)
    }

    pub fn delete(&self, name: Name) -> Result<(), DiskError> {
        let path = self.path.join(name.to_string());
        disk::optional(fs::remove_file(&path))
            .map(drop)
            .at("delete", &path)
    }

    /// What a power cut left half written.
    pub fn delete_drafts(&self) -> Result<(), DiskError> {
        let is_draft = |path: &PathBuf| {
            let name = path
                .with_extension("")
                .file_stem()
                .and_then(|name| Name::parse(name.to_str()?));
            name.is_some()
                && path
                    .extension()
                    .is_some_and(|extension| extension == DRAFT_SUFFIX)
        };
        disk::entries(&self.path)?
            .iter()
            .filter(|path| is_draft(path))
            .try_for_each(|it| fs::remove_file(it).at("delete", it))
    }

    /// Deletes old snapshots so that this many bytes are free, and returns how many. `None` if that would not be enough.
    pub fn make_room(&self, lineage: &Lineage, wanted: u64) -> Result<Option<usize>, DiskError> {
        let Some(doomed) = lineage.to_free(wanted.saturating_sub(disk::free_bytes(&self.path)))
        else {
            return Ok(None);
        };
        for name in &doomed {
            tracing::warn!(%name, "deleting a snapshot early, for lack of room");
            self.delete(*name)?;
        }
        Ok(Some(doomed.len()))
    }
}
