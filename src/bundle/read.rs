//! Reads a bundle as a stream, with no more than a piece of it in memory.

use std::io::{Read, Write};

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};

use super::{BundleError, Head, MANIFEST_FILE, Manifest, SIGNATURE_FILE, SLOT_FILE};
use crate::{disk::At, hash};

/// The slot's content begins within this.
const MAX_HEAD: usize = 16 << 10;
/// What may follow the content: tar ends with zeros, up to a multiple of its record.
const MAX_PADDING: u64 = 64 << 10;

pub type Pieces = BoxStream<'static, Result<Bytes, BundleError>>;

/// A bundle of which only the head has been read.
pub struct Bundle {
    pub head: Head,
    rest: Pieces,
}

impl Bundle {
    pub async fn read(mut pieces: Pieces) -> Result<Bundle, BundleError> {
        let mut start = Vec::new();
        while start.len() < MAX_HEAD
            && let Some(piece) = pieces.try_next().await?
        {
            start.extend_from_slice(&piece);
        }
        let front = &start[..start.len().min(MAX_HEAD)];
        let (head, content_at) = parse_head(front).ok_or(BundleError::NotABundle)?;
        let first = Bytes::from(start).slice(content_at..);
        let rest = stream::iter([Ok(first)]).chain(pieces).boxed();
        Ok(Bundle { head, rest })
    }

    /// Copies the slot's content. What was written is of no use unless this succeeds.
    pub async fn unpack(
        mut self,
        manifest: &Manifest,
        output: &mut impl Write,
    ) -> Result<(), BundleError> {
        let size = manifest.size;
        let mut digest = Context::new(&SHA256);
        let mut got = 0;
        while let Some(piece) = self.rest.try_next().await? {
            let wanted = size.saturating_sub(got).min(piece.len() as u64);
            let content = &piece[..wanted as usize];
            digest.update(content);
            output.write_all(content).at("keep", SLOT_FILE.as_ref())?;

            got += piece.len() as u64;
            if got > size.saturating_add(MAX_PADDING) {
                return Err(BundleError::TooLong);
            }
        }
        if got < size {
            return Err(BundleError::CutShort { got, size });
        }
        if hash::hex(digest.finish()) != manifest.sha256 {
            return Err(BundleError::Damaged);
        }
        Ok(())
    }
}

/// The head, and where the slot's content begins.
fn parse_head(front: &[u8]) -> Option<(Head, usize)> {
    let mut archive = tar::Archive::new(front);
    let mut entries = archive.entries().ok()?.raw(true);
    let mut next = |name: &str| {
        let entry = entries.next()?.ok()?;
        (*entry.path_bytes() == *name.as_bytes()).then_some(entry)
    };

    let mut head = Head {
        manifest: Vec::new(),
        signature: Vec::new(),
    };
    next(MANIFEST_FILE)?.read_to_end(&mut head.manifest).ok()?;
    next(SIGNATURE_FILE)?
        .read_to_end(&mut head.signature)
        .ok()?;
    let content_at = next(SLOT_FILE)?.raw_file_position();
    Some((head, content_at.try_into().ok()?))
}
