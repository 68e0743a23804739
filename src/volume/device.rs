//! The bytes of the state partition, and its entry in the partition table.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use gptman::GPT;
use rustix::fs::{FallocateFlags, fallocate};

use crate::{disk, plan::partition::Content};

/// A disk writes this much in one piece, or as good as.
const BLOCK: usize = 4096;
/// LUKS2's headers and key slots. The data follows them.
pub const HEADER_BYTES: u64 = 16 << 20;

const LUKS_MAGIC: &[u8] = b"LUKS\xba\xbe";
const SECOND_LUKS_MAGIC: &[u8] = b"SKUL\xba\xbe";
const SECOND_LUKS_HEADER_AT: usize = 16 << 10;
const UNFINISHED: &[u8] = b"quorumd is encrypting this partition, which holds nothing\n";
const EXT4_GROUP_BYTES: u64 = 128 << 20;

pub fn content(partition: &File) -> io::Result<Content> {
    let mut start = vec![0; SECOND_LUKS_HEADER_AT + BLOCK];
    partition.read_exact_at(&mut start, 0)?;
    if start.starts_with(UNFINISHED) {
        return Ok(Content::Unfinished);
    }
    let has_second_header = start[SECOND_LUKS_HEADER_AT..].starts_with(SECOND_LUKS_MAGIC);
    if start.starts_with(LUKS_MAGIC) || has_second_header {
        return Ok(Content::Encrypted);
    }
    Ok(Content::Plain)
}

/// From here until [`finish`], a power cut leaves the partition [`Content::Unfinished`].
pub fn begin(mut partition: &File, overwrites: bool) -> io::Result<()> {
    let mut mark = UNFINISHED.to_vec();
    mark.resize(BLOCK, 0);
    partition.write_all_at(&mark, 0)?;
    partition.sync_all()?;

    let size = partition.seek(SeekFrom::End(0))?;
    if overwrites {
        let zeros = FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE;
        fallocate(partition, zeros, BLOCK as u64, size - BLOCK as u64)?;
    }
    // If the LUKS header were ever lost, fsck would bring the old, empty file system back from
    // these, and the node would look new.
    for offset in spare_superblocks(size) {
        partition.write_all_at(&[0; BLOCK], offset)?;
    }
    partition.sync_all()
}

/// ext4 keeps them in the groups whose numbers are powers of 3, 5 and 7.
fn spare_superblocks(size: u64) -> impl Iterator<Item = u64> {
    [3, 5, 7].into_iter().flat_map(move |base| {
        let offsets = std::iter::successors(Some(EXT4_GROUP_BYTES), move |at| at.checked_mul(base));
        offsets.take_while(move |offset| *offset < size)
    })
}

/// Puts a LUKS header in place. Its first block goes last, over the mark.
pub fn finish(partition: &File, header: &[u8]) -> io::Result<()> {
    let (first, rest) = header
        .split_at_checked(BLOCK)
        .ok_or(io::ErrorKind::InvalidData)?;
    partition.write_all_at(rest, BLOCK as u64)?;
    partition.sync_all()?;
    partition.write_all_at(first, 0)?;
    partition.sync_all()
}

/// Takes the partition out of its disk's table, and then destroys its keys.
pub fn delete(partition: &Path) -> io::Result<()> {
    // While this is open, the kernel keeps the partition whatever the table says.
    let contents = disk::open_unused(partition)?;
    let device = partition.canonicalize()?;
    let described = Path::new("/sys/class/block").join(device.file_name().unwrap_or_default());
    let number = fs::read_to_string(described.join("partition"))?;
    let number = number.trim().parse().map_err(io::Error::other)?;
    let parent = described.join("..").canonicalize()?;
    let disk = Path::new("/dev").join(parent.file_name().unwrap_or_default());

    let mut disk = File::options().read(true).write(true).open(disk)?;
    let mut table = GPT::find_from(&mut disk).map_err(io::Error::other)?;
    table.remove(number).map_err(io::Error::other)?;
    table.write_into(&mut disk).map_err(io::Error::other)?;
    disk.sync_all()?;

    contents.write_all_at(&vec![0; HEADER_BYTES as usize], 0)?;
    contents.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_unfinished_until_its_header_is_whole_and_one_header_is_enough() {
        let partition = tempfile::tempfile().unwrap();
        partition.set_len(1 << 30).unwrap();
        let superblocks = [1, 3, 5, 7].map(|group| group * EXT4_GROUP_BYTES);
        for offset in superblocks {
            partition.write_all_at(b"old", offset).unwrap();
        }
        assert_eq!(content(&partition).unwrap(), Content::Plain);

        begin(&partition, false).unwrap();
        for offset in superblocks {
            let mut left = [1; 3];
            partition.read_exact_at(&mut left, offset).unwrap();
            assert_eq!(left, [0; 3]);
        }
        let mut header = LUKS_MAGIC.to_vec();
        header.resize(SECOND_LUKS_HEADER_AT, 0);
        header.extend(SECOND_LUKS_MAGIC);
        partition
            .write_all_at(&header[BLOCK..], BLOCK as u64)
            .unwrap();
        assert_eq!(content(&partition).unwrap(), Content::Unfinished);

        finish(&partition, &header).unwrap();
        assert_eq!(content(&partition).unwrap(), Content::Encrypted);
        partition.write_all_at(&[0; BLOCK], 0).unwrap();
        assert_eq!(content(&partition).unwrap(), Content::Encrypted);
    }
}
