//! Compresses and encrypts a snapshot on its way to a store: zstd, and then age.

use std::{
    fmt,
    io::{self, Write},
    sync::mpsc,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    BackupError, ByteStream,
    hash::{Proof, verified, with_checksum},
};
use crate::{config::Snapshots, pki::Recipient};

const ZSTD_SUFFIX: &str = ".zst";
const AGE_SUFFIX: &str = ".age";

/// It is displayed as the suffixes of a file's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encoding {
    pub is_compressed: bool,
    pub is_encrypted: bool,
}

impl Encoding {
    pub fn of(settings: &Snapshots) -> Encoding {
        Encoding {
            is_compressed: settings.is_compressed,
            is_encrypted: !settings.recipients.is_empty(),
        }
    }

    /// A file's name without these suffixes, and the encoding that they stand for.
    pub fn split(file: &str) -> (&str, Encoding) {
        let decrypted = file.strip_suffix(AGE_SUFFIX).unwrap_or(file);
        let stem = decrypted.strip_suffix(ZSTD_SUFFIX).unwrap_or(decrypted);
        let encoding = Encoding {
            is_compressed: stem != decrypted,
            is_encrypted: decrypted != file,
        };
        (stem, encoding)
    }

    pub fn is_plain(self) -> bool {
        self == Encoding::default()
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_compressed {
            f.write_str(ZSTD_SUFFIX)?;
        }
        if self.is_encrypted {
            f.write_str(AGE_SUFFIX)?;
        }
        Ok(())
    }
}

/// The bytes to store, which end in an error unless etcd's hash is right, and what a copy of them
/// is to be checked by.
pub fn encoded(
    snapshot: ByteStream,
    settings: &Snapshots,
) -> Result<(ByteStream, Proof), BackupError> {
    let encoding = Encoding::of(settings);
    let mut pieces = verified(snapshot);
    if encoding.is_plain() {
        return Ok((pieces, Proof::OwnHash));
    }
    if encoding.is_compressed {
        pieces = compressed(pieces)?;
    }
    if encoding.is_encrypted {
        pieces = encrypted(pieces, &settings.recipients)?;
    }
    Ok(with_checksum(pieces))
}

fn compressed(pieces: ByteStream) -> Result<ByteStream, BackupError> {
    let start = |output| {
        let mut encoder = zstd::Encoder::new(output, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        Ok(encoder)
    };
    written_through(pieces, start, zstd::Encoder::finish)
}

pub fn encrypted(pieces: ByteStream, recipients: &[Recipient]) -> Result<ByteStream, BackupError> {
    let start = |output| {
        let encryptor = Recipient::encryptor(recipients).map_err(io::Error::other)?;
        encryptor.wrap_output(output)
    };
    written_through(pieces, start, age::stream::StreamWriter::finish)
}

/// Collects what an encoder writes.
struct Output(mpsc::Sender<Bytes>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(bytes);
        self.0.send(piece).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the encoder a piece only when all its output has been read. It is finished only if the
/// pieces end without an error.
fn written_through<E: Write + Send + 'static>(
    pieces: ByteStream,
    start: impl FnOnce(Output) -> io::Result<E>,
    finish: fn(E) -> io::Result<Output>,
) -> Result<ByteStream, BackupError> {
    let (sender, output) = mpsc::channel();
    let encoder = start(Output(sender)).map_err(BackupError::Encode)?;

    let state = (pieces, Some(encoder), output);
    let next = stream::try_unfold(state, move |(mut pieces, mut running, output)| async move {
        loop {
            if let Ok(piece) = output.try_recv() {
                return Ok(Some((piece, (pieces, running, output))));
            }
            let Some(mut encoder) = running.take() else {
                return Ok(None);
            };
            if let Some(piece) = pieces.try_next().await? {
                encoder.write_all(&piece).map_err(BackupError::Encode)?;
                running = Some(encoder);
            } else {
                finish(encoder).map_err(BackupError::Encode)?;
            }
        }
    });
    Ok(next.boxed())
}
