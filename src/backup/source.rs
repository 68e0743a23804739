//! Where a snapshot comes from: etcd, its database file, or the other end of a call.

use std::{
    fs::File,
    path::Path,
    sync::{Arc, LazyLock},
};

use futures_util::{StreamExt, TryStreamExt, future, stream, stream::BoxStream};

use super::{BackupError, ByteStream, file, hash, s3_client::TRANSFER_TIMEOUT};
use crate::{
    disk::At,
    errand,
    etcd::{Backend, admin},
    model::ClusterId,
    rpc::{Channel, proto::quorumd::SnapshotPiece, while_read},
};

/// Each snapshot that etcd is sending holds a reference.
static STREAMS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// Whether etcd is sending a snapshot. A defragmentation would wait for it, and the member would
/// answer nothing meanwhile.
pub fn is_streaming() -> bool {
    Arc::strong_count(&STREAMS) > 1
}

pub struct Snapshot {
    /// In bytes. A live database may have grown since.
    pub size: u64,
    pub pieces: ByteStream,
}

impl Snapshot {
    pub async fn take(etcd: &Channel) -> Result<Snapshot, BackupError> {
        let status = admin::status(etcd).await?;
        let cluster = ClusterId(status.header.unwrap_or_default().cluster_id);
        admin::note_origin(etcd, cluster).await;

        // The stream owns this reference, so it counts until the stream is dropped.
        let reference = STREAMS.clone();
        let pieces = admin::snapshot(etcd)
            .await?
            .inspect(move |_| _ = &reference)
            .err_into()
            .boxed();
        Ok(Snapshot {
            size: status.db_size.try_into().unwrap_or(0),
            // A store may take this long over one part, and a caller has a shorter limit of its own.
            pieces: while_read(pieces, TRANSFER_TIMEOUT),
        })
    }

    /// Returns once the first piece has come, since that carries the size.
    pub async fn received(
        mut messages: BoxStream<'static, Result<SnapshotPiece, tonic::Status>>,
    ) -> Result<Snapshot, BackupError> {
        let first = messages.try_next().await?.unwrap_or_default();
        let size = first.size;
        let pieces = stream::iter([Ok(first)])
            .chain(messages)
            .map_ok(|piece| piece.bytes.into())
            .err_into()
            .boxed();
        Ok(Snapshot { size, pieces })
    }

    pub fn open(path: &Path) -> Result<Snapshot, BackupError> {
        Snapshot::in_file(File::open(path).at("open", path)?, path)
    }

    pub fn in_file(file: File, path: &Path) -> Result<Snapshot, BackupError> {
        Ok(Snapshot {
            size: file.metadata().at("read", path)?.len(),
            pieces: file::pieces(file, path, u64::MAX),
        })
    }
}

/// A snapshot made from etcd's own file. bbolt writes only to free pages until it commits, so
/// the copy is sound if no commit came between its first byte and its last.
pub fn copy_database(path: &Path) -> Result<Snapshot, BackupError> {
    let database = File::open(path).at("open", path)?;
    let Backend {
        length,
        transaction,
        ..
    } = Backend::of(&database).ok_or(BackupError::NotADatabase)?;
    let copy = file::pieces(database.try_clone().at("open", path)?, path, length);

    // This runs once the copy has ended, and yields either an error or nothing.
    let check = stream::once(errand::apart(async move {
        let is_same = Backend::of(&database).is_some_and(|now| now.transaction == transaction);
        (!is_same).then_some(Err(BackupError::Changed))
    }));
    let checked_copy = copy.chain(check.filter_map(future::ready)).boxed();
    Ok(Snapshot {
        size: length,
        pieces: hash::sealed(checked_copy),
    })
}
