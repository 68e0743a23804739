//! One slot. It holds a tar, whose first block describes the image.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use aws_lc_rs::digest::{Context, SHA256};
use rustix::fs::{Advice, fadvise};

use super::SlotError;
use crate::{
    bundle::Description,
    disk::{self, At, DiskError, PIECE},
    hash,
};

/// Without it, neither GRUB nor the agent finds anything in the slot.
pub const FIRST_BLOCK: usize = 4096;
const DESCRIPTION_FILE: &[u8] = b"image.json";
/// etcd shares the disk, and one large flush would hold up its own.
const SYNC_EVERY: u64 = 4 << 20;

/// The image whose slot begins at this offset of a file. `None` if there is no whole image.
pub fn describe_at(file: &File, offset: u64) -> io::Result<Option<Description>> {
    let mut block = [0; FIRST_BLOCK];
    file.read_exact_at(&mut block, offset)?;
    Ok(parse(&block))
}

pub fn parse(first_block: &[u8]) -> Option<Description> {
    let mut archive = tar::Archive::new(first_block);
    let entry = archive.entries().ok()?.raw(true).next()?.ok()?;
    if *entry.path_bytes() != *DESCRIPTION_FILE {
        return None;
    }
    serde_json::from_reader(entry).ok()
}

pub fn size(path: &Path) -> Result<u64, DiskError> {
    let mut file = File::open(path).at("open", path)?;
    file.seek(SeekFrom::End(0)).at("read", path)
}

/// Whenever the power fails, the slot holds its old image, the new one or none.
pub fn write(path: &Path, content: impl Read, size: u64, sha256: &str) -> Result<(), SlotError> {
    let slot = disk::open_unused(path).at("open", path)?;
    let mut first = [0; FIRST_BLOCK];
    write_synced(&slot, &first, 0).at("write", path)?;

    let mut content = content.take(size);
    content.read_exact(&mut first).at("write", path)?;
    copy_rest(content, &slot).at("write", path)?;
    if hash_on_disk(&slot, &first, size).at("read", path)? != sha256 {
        return Err(SlotError::ReadBack);
    }
    Ok(write_synced(&slot, &first, 0).at("write", path)?)
}

pub fn write_synced(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)?;
    file.sync_data()
}

fn copy_rest(mut content: impl Read, slot: &File) -> io::Result<()> {
    let mut piece = vec![0; PIECE];
    let mut offset = FIRST_BLOCK as u64;
    let mut synced = offset;
    loop {
        let length = content.read(&mut piece)?;
        if length == 0 {
            return slot.sync_data();
        }
        slot.write_all_at(&piece[..length], offset)?;
        offset += length as u64;
        if offset - synced >= SYNC_EVERY {
            slot.sync_data()?;
            synced = offset;
        }
    }
}

/// The hash that the slot will have once it has its first block.
fn hash_on_disk(mut slot: &File, first: &[u8], size: u64) -> io::Result<String> {
    // Otherwise the cache would answer, and not the disk.
    fadvise(slot, 0, None, Advice::DontNeed)?;
    slot.seek(SeekFrom::Start(first.len() as u64))?;
    let mut content = first.chain(slot).take(size);

    let mut digest = Context::new(&SHA256);
    let mut piece = vec![0; PIECE];
    loop {
        match content.read(&mut piece)? {
            0 => return Ok(hash::hex(digest.finish())),
            length => digest.update(&piece[..length]),
        }
    }
}
