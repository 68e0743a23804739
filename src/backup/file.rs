//! Snapshots in files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};

use super::{BackupError, ByteStream};
use crate::disk::{self, At};

const PIECE: usize = 256 << 10;
/// Syncing as it goes keeps one large flush from stalling etcd's own, and makes the free space a true figure.
const SYNC_EVERY: u64 = 16 << 20;
pub(super) const DRAFT_SUFFIX: &str = "part";

/// Up to `limit` bytes, from the file's current position. The path only serves to name it in an error.
pub fn pieces(file: fs::File, path: &Path, limit: u64) -> ByteStream {
    let file = tokio::fs::File::from_std(file).take(limit);
    stream::try_unfold((file, path.to_owned()), async |(mut file, path)| {
        let mut piece = BytesMut::with_capacity(PIECE);
        let length = file.read_buf(&mut piece).await.at("read", &path)?;
        Ok((length > 0).then(|| (piece.freeze(), (file, path))))
    })
    .boxed()
}

/// Deleted unless it has been renamed.
struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        fs::remove_file(&self.0).ok();
    }
}

/// The file gets its name only once the pieces have ended without an error, and are synced. Only its owner may read
/// it. It gives up rather than leave less than `reserve` bytes free. Returns the length.
pub async fn save(mut pieces: ByteStream, path: &Path, reserve: u64) -> Result<u64, BackupError> {
    let draft =
        Draft(path.with_added_extension(format!("{}.{DRAFT_SUFFIX}", crate::random::token())));
    let file = std::os::unix::fs::OpenOptionsExt::mode(
        fs::File::options().write(true).create_new(true),
        0o600,
    )
    .open(&draft.0);
    let mut file =
        BufWriter::with_capacity(PIECE, tokio::fs::File::from_std(file.at("create", path)?));
    let sync = async |file: &mut BufWriter<tokio::fs::File>| {
        file.flush().await.at("write", path)?;
        file.get_ref().sync_all().await.at("write", path)
    };
    let (mut length, mut allowed) = (0, 0);
    while let Some(piece) = pieces.try_next().await? {
        length += piece.len() as u64;
        if length > allowed {
            sync(&mut file).await?;
            if reserve > 0 && disk::free_bytes(&draft.0) < reserve + SYNC_EVERY {
                return Err(BackupError::NoRoom(reserve));
            }
            allowed += SYNC_EVERY;
        }
        file.write_all(&piece).await.at("write", path)?;
    }
    sync(&mut file).await?;
    fs::rename(&draft.0, path).at("write", path)?;
    disk::sync_parent(path)?;
    Ok(length)
}

/// Reads to the end, for the sake of the checks on the way.
pub async fn drain(pieces: ByteStream) -> Result<(), BackupError> {
    pieces.try_for_each(async |_| Ok(())).await
}
