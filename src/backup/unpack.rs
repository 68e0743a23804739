//! Reads a packed file as a snapshot. The decoders block, so they run on a thread of their own,
//! which stays one piece ahead of its reader.

use std::{
    fs::File,
    io::{Cursor, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};

use super::{
    BackupError, Snapshot,
    file::PIECE,
    packing::{MAX_UNPACKED, Packing, SIGNATURE_LENGTH, UnpackError},
};
use crate::{disk::At, etcd::Head};

/// What may follow the database: a snapshot's hash, or the room into which etcd's own file was to
/// grow.
const MAX_SURPLUS: u64 = 256 << 20;

type Pieces = mpsc::Sender<Result<Bytes, BackupError>>;

/// `None` if the file is not packed. The path is only for errors.
pub fn packing_of(file: &File, path: &Path) -> Result<Option<Packing>, BackupError> {
    let mut start = [0; SIGNATURE_LENGTH];
    let length = file.read_at(&mut start, 0).at("read", path)?;
    Ok(Packing::of(&start[..length])?)
}

/// The snapshot in a file. Its size is known, and within the limit, before its first piece is read.
pub async fn unpacked(file: File, packing: Packing) -> Result<Snapshot, BackupError> {
    let (size_sender, size) = oneshot::channel();
    let (sender, mut receiver) = mpsc::channel(1);
    spawn_blocking(move || {
        let result = packing.open(&file, |database| send(database, size_sender, &sender));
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
