//! The snapshots on this node's disk.

use std::{
    fs,
    path::{Path, PathBuf},
};

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::{
    BackupError, ByteStream, Snapshot,
    encoding::encrypted,
    file::{self, DRAFT_SUFFIX},
    name::{Lineage, Name, is_snapshot},
};
use crate::{
    disk::{self, At, DiskError},
    paths::Paths,
    pki::Recipient,
};

/// What etcd needs for its WAL and for growth, besides a second copy of its database for a
/// defragmentation.
const HEADROOM: u64 = 512 << 20;
/// A piece from age has 64 KiB.
const PIECES_AHEAD: usize = 64;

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

    /// The name and size of each snapshot, sorted.
    pub fn list(&self) -> Result<Vec<(String, u64)>, DiskError> {
        let entries = disk::entries(&self.path)?;
        Ok(entries.iter().filter_map(|path| describe(path)).collect())
    }

    /// Accepts only a name that `list` gives, so that no other file can be asked for.
    pub fn open(&self, name: &str) -> Result<Snapshot, BackupError> {
        let is_listed = self.list()?.iter().any(|(file, _)| file == name);
        if !is_listed {
            return Err(tonic::Status::not_found("this node has no snapshot of that name").into());
        }
        Snapshot::open(&self.path.join(name))
    }

    /// The file appears only if the pieces end without an error.
    pub async fn add(&self, name: Name, snapshot: Snapshot) -> Result<(), BackupError> {
        disk::make_dir(self.path.parent().unwrap_or(&self.path), 0o700)?;
        disk::make_dir(&self.path, 0o700)?;

        let path = self.path.join(name.to_string());
        let save = |pieces| file::save(pieces, &path, reserve(snapshot.size));
        if name.encoding.is_plain() {
            save(snapshot.pieces).await?;
        } else {
            reading_ahead(snapshot.pieces, save).await?;
        }
        Ok(())
    }

    /// Replaces a snapshot with an encrypted copy, and leaves `reserve` bytes free meanwhile.
    pub async fn encrypt(
        &self,
        plain: Name,
        recipients: &[Recipient],
        reserve: u64,
    ) -> Result<(), BackupError> {
        let mut name = plain;
        name.encoding.is_encrypted = true;
        let pieces = encrypted(self.open(&plain.to_string())?.pieces, recipients)?;
        file::save(pieces, &self.path.join(name.to_string()), reserve).await?;
        Ok(self.delete(plain)?)
    }

    pub fn delete(&self, name: Name) -> Result<(), DiskError> {
        let path = self.path.join(name.to_string());
        disk::optional(fs::remove_file(&path)).at("delete", &path)?;
        Ok(())
    }

    /// Deletes the snapshots that a power cut left half written.
    pub fn delete_drafts(&self) -> Result<(), DiskError> {
        for path in disk::entries(&self.path)? {
            if is_draft(&path) {
                fs::remove_file(&path).at("delete", &path)?;
            }
        }
        Ok(())
    }

    /// Deletes old snapshots until `wanted` bytes are free, and returns how many it deleted.
    /// Deletes nothing and returns `None` if that much cannot be freed.
    pub fn make_room(&self, lineage: &Lineage, wanted: u64) -> Result<Option<usize>, DiskError> {
        let lacking = wanted.saturating_sub(disk::free_bytes(&self.path));
        let Some(doomed) = lineage.to_free(lacking) else {
            return Ok(None);
        };
        for name in &doomed {
            tracing::warn!(%name, "deleting a snapshot early, for lack of room");
            self.delete(*name)?;
        }
        Ok(Some(doomed.len()))
    }
}

/// Keeps an encoder at work while the consumer waits for the disk. Both stay on this thread, since
/// each thread that allocates such buffers keeps their memory.
async fn reading_ahead<F: Future>(
    mut pieces: ByteStream,
    consume: impl FnOnce(ByteStream) -> F,
) -> F::Output {
    let (sender, mut receiver) = mpsc::channel(PIECES_AHEAD);
    let read = async move {
        while let Some(piece) = pieces.next().await
            && sender.send(piece).await.is_ok()
        {}
    };
    let ahead = stream::poll_fn(move |context| receiver.poll_recv(context));
    tokio::join!(consume(ahead.boxed()), read).0
}

/// The name and size of a regular file with a snapshot's name.
fn describe(path: &Path) -> Option<(String, u64)> {
    let metadata = fs::symlink_metadata(path).ok()?;
    let name = path.file_name()?.to_str()?;
    if !metadata.is_file() || !is_snapshot(name) {
        return None;
    }
    Some((name.to_owned(), metadata.len()))
}

/// A draft is named `SNAPSHOT.TOKEN.part`.
fn is_draft(path: &Path) -> bool {
    let has_suffix = path
        .extension()
        .is_some_and(|suffix| suffix == DRAFT_SUFFIX);
    let without_suffix = path.with_extension("");
    let snapshot = without_suffix
        .file_stem()
        .and_then(|name| Name::parse(name.to_str()?));
    has_suffix && snapshot.is_some()
}
