//! Snapshots in files.

use std::{
    fs, io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{BackupError, ByteStream};
use crate::disk::{self, At};

pub(super) use crate::disk::PIECE;

/// Frequent syncs keep one large flush from stalling etcd's own, and make the free space a true
/// figure.
const SYNC_EVERY: u64 = 16 << 20;
pub(super) const DRAFT_SUFFIX: &str = "part";

/// Up to `limit` bytes, from the file's current position. The path is only for errors.
pub fn pieces(file: fs::File, path: &Path, limit: u64) -> ByteStream {
    disk::pieces(file, path, limit).err_into().boxed()
}

/// A file that has yet to get its name. It is deleted on drop, unless it has been kept.
pub struct Draft {
    path: PathBuf,
    length: u64,
}

impl Drop for Draft {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Draft {
    /// Writes and syncs a file beside `path` that only its owner may read. Fails rather than leave
    /// less than `reserve` bytes free.
    pub async fn write(
        mut pieces: ByteStream,
        path: &Path,
        reserve: u64,
    ) -> Result<Draft, BackupError> {
        let extension = format!("{}.{DRAFT_SUFFIX}", crate::random::token());
        let mut draft = Draft {
            path: path.with_added_extension(extension),
            length: 0,
        };
        let file = fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft.path)
            .at("create", path)?;
        let mut file = BufWriter::with_capacity(PIECE, tokio::fs::File::from_std(file));

        let mut next_sync = 0;
        while let Some(piece) = pieces.try_next().await? {
            draft.length += piece.len() as u64;
            if draft.length > next_sync {
                sync(&mut file).await.at("write", path)?;
                if reserve > 0 && disk::free_bytes(&draft.path) < reserve + SYNC_EVERY {
                    return Err(BackupError::NoRoom(reserve));
                }
                next_sync += SYNC_EVERY;
            }
            file.write_all(&piece).await.at("write", path)?;
        }
        sync(&mut file).await.at("write", path)?;
        Ok(draft)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the file's length.
    pub fn keep_as(self, path: &Path) -> Result<u64, BackupError> {
        fs::rename(&self.path, path).at("write", path)?;
        disk::sync_parent(path)?;
        Ok(self.length)
    }
}

/// Writes a [`Draft`], and returns its length. The file gets its name only once it is whole.
pub async fn save(pieces: ByteStream, path: &Path, reserve: u64) -> Result<u64, BackupError> {
    Draft::write(pieces, path, reserve).await?.keep_as(path)
}

async fn sync(file: &mut BufWriter<tokio::fs::File>) -> io::Result<()> {
    file.flush().await?;
    file.get_ref().sync_all().await
}

/// Reads to the end, for the sake of the checks on the way.
pub async fn drain(pieces: ByteStream) -> Result<(), BackupError> {
    pieces.try_for_each(async |_| Ok(())).await
}
