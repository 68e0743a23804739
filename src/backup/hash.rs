//! A snapshot is a database followed by its SHA-256. An encoded one hides that hash, and is checked
//! by the checksum of its bytes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aws_lc_rs::digest::{Context, SHA256, SHA256_OUTPUT_LEN as TRAILER};
use bytes::Bytes;
use flate2::Crc;
use futures_util::{StreamExt, TryStreamExt, future::ready, stream};

use super::{BackupError, ByteStream};

/// A database is a whole number of these, which is how etcd tells whether a hash follows.
const SECTOR: usize = 512;

/// Hashes everything but the last 32 bytes, without knowing when they come.
struct Check {
    hash: Context,
    tail: Vec<u8>,
    length: usize,
}

impl Check {
    fn take(&mut self, piece: &[u8]) {
        self.length = self.length.wrapping_add(piece.len());
        self.tail.extend_from_slice(piece);
        let body = self.tail.len().saturating_sub(TRAILER);
        self.hash.update(&self.tail[..body]);
        self.tail.drain(..body);
    }

    fn finish(self) -> Result<(), BackupError> {
        if self.length % SECTOR != TRAILER {
            return Err(BackupError::NoHash);
        }
        if self.hash.finish().as_ref() != self.tail {
            return Err(BackupError::WrongHash);
        }
        Ok(())
    }
}

/// The same pieces, ending in an error unless the hash is right. So whoever has read to the end
/// has a good snapshot.
pub fn verified(pieces: ByteStream) -> ByteStream {
    let check = Check {
        hash: Context::new(&SHA256),
        tail: Vec::new(),
        length: 0,
    };
    let next = async |(mut pieces, mut check): (ByteStream, Check)| match pieces.try_next().await? {
        Some(piece) => {
            check.take(&piece);
            Ok(Some((piece, (pieces, check))))
        }
        None => check.finish().map(|()| None),
    };
    stream::try_unfold((pieces, check), next).boxed()
}

/// Turns a database into a snapshot, by appending its hash.
pub fn sealed(pieces: ByteStream) -> ByteStream {
    let next = async |state: Option<(ByteStream, Context)>| {
        let Some((mut pieces, mut hash)) = state else {
            return Ok(None);
        };
        let Some(piece) = pieces.try_next().await? else {
            let trailer = Bytes::copy_from_slice(hash.finish().as_ref());
            return Ok(Some((trailer, None)));
        };
        hash.update(&piece);
        Ok(Some((piece, Some((pieces, hash)))))
    };
    stream::try_unfold(Some((pieces, Context::new(&SHA256))), next).boxed()
}

/// The CRC-32 and the length of all that has passed through a stream so far. It has only damage to
/// find, since the encoding has checks of its own for whoever restores.
#[derive(Clone)]
pub struct Checksum(Arc<Mutex<Crc>>);

impl Checksum {
    fn of(pieces: ByteStream) -> (ByteStream, Checksum) {
        let checksum = Checksum(Arc::default());
        let running = checksum.clone();
        let pieces = pieces.inspect_ok(move |piece| running.crc().update(piece));
        (pieces.boxed(), checksum)
    }

    fn crc(&self) -> MutexGuard<'_, Crc> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn value(&self) -> (u32, u32) {
        let crc = self.crc();
        (crc.sum(), crc.amount())
    }
}

/// What shows that a stored snapshot is whole.
#[derive(Clone)]
pub enum Proof {
    /// The hash at the end of a plain one.
    OwnHash,
    Checksum(Checksum),
}

/// The proof holds once the pieces have been read to their end.
pub fn with_checksum(pieces: ByteStream) -> (ByteStream, Proof) {
    let (pieces, checksum) = Checksum::of(pieces);
    (pieces, Proof::Checksum(checksum))
}

impl Proof {
    /// The same pieces, ending in an error unless they are whole.
    pub fn check(&self, pieces: ByteStream) -> ByteStream {
        let Proof::Checksum(expected) = self.clone() else {
            return verified(pieces);
        };
        let (pieces, found) = Checksum::of(pieces);
        let verdict = stream::once(async move {
            (found.value() != expected.value()).then_some(Err(BackupError::WrongChecksum))
        });
        pieces.chain(verdict.filter_map(ready)).boxed()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    fn pieces(bytes: &[u8], size: usize) -> ByteStream {
        stream::iter(Vec::from_iter(
            bytes
                .chunks(size)
                .map(|piece| Ok(Bytes::copy_from_slice(piece))),
        ))
        .boxed()
    }

    fn drain(pieces: ByteStream) -> Result<Vec<u8>, BackupError> {
        pieces
            .try_collect::<Vec<Bytes>>()
            .now_or_never()
            .unwrap()
            .map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(crate::random::seeded(200))]
        #[test]
        fn any_flipped_bit_and_any_cut_is_noticed(database in prop::collection::vec(any::<u8>(), 1024), size in 1..700usize, at in 0..1056usize) {
            let mut snapshot = drain(sealed(pieces(&database, size))).unwrap();
            prop_assert_eq!(&drain(verified(pieces(&snapshot, size))).unwrap(), &snapshot);
            prop_assert!(drain(verified(pieces(&snapshot[..at], size))).is_err());
            snapshot[at] ^= 1;
            prop_assert!(matches!(drain(verified(pieces(&snapshot, size))), Err(BackupError::WrongHash)));
        }

        #[test]
        fn a_checksum_notices_them_too(mut bytes in prop::collection::vec(any::<u8>(), 1024), size in 1..700usize, at in 0..1024usize) {
            let (written, proof) = with_checksum(pieces(&bytes, 100));
            drain(written).unwrap();
            prop_assert_eq!(&drain(proof.check(pieces(&bytes, size))).unwrap(), &bytes);
            prop_assert!(drain(proof.check(pieces(&bytes[..at], size))).is_err());
            bytes[at] ^= 1;
            prop_assert!(drain(proof.check(pieces(&bytes, size))).is_err());
        }
    }
}
