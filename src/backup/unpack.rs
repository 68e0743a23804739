//! Reads a packed file as a snapshot. The decoders block, so they run on a thread of their own,
//! which stays one piece ahead of its reader.

use std::{
    fs::File,
    io::{self, Cursor, Read, Seek},
    path::Path,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use super::{
    BackupError, Identities, Snapshot,
    file::PIECE,
    packing::{MAX_UNPACKED, Packing, SIGNATURE_LENGTH, UnpackError},
};
use crate::{
    disk::At,
    etcd::{Backend, Head},
};

/// What may follow the database: a snapshot's hash, or the room into which etcd's own file was to
/// grow.
const MAX_SURPLUS: u64 = 256 << 20;

type Pieces = mpsc::Sender<Result<Bytes, BackupError>>;

/// The snapshot in a file, which may be packed. With identities, it is encrypted too. The path is
/// only for errors.
pub async fn read_file(
    mut file: File,
    path: &Path,
    identities: Option<&Identities>,
) -> Result<Snapshot, BackupError> {
    let start = start_of(&mut file).at("read", path)?;
    if let Some(identities) = identities {
        let mut plain = identities.decrypt(file)?;
        let start = start_of(&mut plain).map_err(UnpackError::from)?;
        let packing = Packing::of(&start)?.unwrap_or(Packing::Bare);
        return unpacked(plain, packing).await;
    }
    if let Some(packing) = Packing::of(&start)? {
        return unpacked(file, packing).await;
    }
    if Backend::of(&file).is_none() {
        return Err(BackupError::NotADatabase);
    }
    Snapshot::in_file(file, path)
}

/// A file's first bytes, as far as they tell how it is packed. It is left at its start.
pub fn start_of(file: &mut (impl Read + Seek)) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    file.rewind()?;
    file.take(SIGNATURE_LENGTH as u64).read_to_end(&mut start)?;
    file.rewind()?;
    Ok(start)
}

/// The snapshot's size is known, and within the limit, before its first piece is read.
pub(super) async fn unpacked(
    mut file: impl Read + Seek + Send + 'static,
    packing: Packing,
) -> Result<Snapshot, BackupError> {
    let (size_sender, size) = oneshot::channel();
    let (sender, mut receiver) = mpsc::channel(1);
    spawn_blocking(move || {
        let result = packing.open(&mut file, |database| send(database, size_sender, &sender));
        // Whoever has read to the end may count on the file's room being free.
        drop(file);
        if let Err(error) = result {
            sender.blocking_send(Err(error.into())).ok();
        }
    });

    let Ok(size) = size.await else {
        let error = receiver.recv().await.and_then(Result::err);
        return Err(error.unwrap_or(BackupError::NotADatabase));
    };
    let pieces = stream::poll_fn(move |context| receiver.poll_recv(context)).boxed();
    Ok(Snapshot { size, pieces })
}

fn send(
    content: &mut dyn Read,
    size: oneshot::Sender<u64>,
    pieces: &Pieces,
) -> Result<(), UnpackError> {
    let head = Head::read(content)?;
    let length = head.database_length().ok_or(UnpackError::NotADatabase)?;
    if length > MAX_UNPACKED {
        return Err(UnpackError::TooLarge);
    }
    size.send(length).ok();

    let mut content = Cursor::new(head.0).chain(content);
    let mut sent = 0;
    while sent <= length + MAX_SURPLUS {
        let mut piece = Vec::with_capacity(PIECE);
        (&mut content).take(PIECE as u64).read_to_end(&mut piece)?;
        sent += piece.len() as u64;
        if piece.is_empty() || pieces.blocking_send(Ok(piece.into())).is_err() {
            return Ok(());
        }
    }
    Err(UnpackError::Overlong)
}

#[cfg(test)]
#[path = "unpack_tests.rs"]
mod tests;
