//! Reads the cluster version from etcd's database, a bbolt file, so that the wrong etcd is never started on it.
//!
//! The version is the key `clusterVersion` of the bucket `cluster`. Both that bucket and the list of buckets are far
//! smaller than a page, so no branch page lies on the way. All numbers are in the machine's byte order.

use std::{fs::File, os::unix::fs::FileExt};

use crate::model::{Release, Version};

const MAGIC: u32 = 0xed0c_daed;
const LEAF: u16 = 2;
/// The size of a page's header, of a leaf's element, and of a bucket's header.
const RECORD: usize = 16;

/// `None` if the file does not say, as in a cluster's first moments.
pub fn cluster_release(database: &File) -> Option<Release> {
    let read = |offset: u64, length: usize| {
        let mut bytes = vec![0; length];
        database.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let page_size = Some(u32::from_ne_bytes(field(&read(0, 80)?, 24)?)).filter(|size| *size <= 1 << 16)?;
    let page = |number: u64| read(number.checked_mul(page_size.into())?, page_size as usize);

    // The first two pages take turns to name the root. The later transaction's is current.
    let metas = [0, 1].into_iter().filter_map(page).filter(|meta| field(meta, 16) == Some(MAGIC.to_ne_bytes()));
    let meta = metas.max_by_key(|meta| field(meta, 64).map(u64::from_ne_bytes))?;
    let buckets = page(u64::from_ne_bytes(field(&meta, 32)?))?;
    let bucket = find(&buckets, b"cluster")?;
    let keys = match u64::from_ne_bytes(field(bucket, 0)?) {
        0 => bucket.get(RECORD..)?.to_vec(),
        own_page => page(own_page)?,
    };
    let version = Version::parse(str::from_utf8(find(&keys, b"clusterVersion")?).ok()?)?;
    Some(version.release).filter(|release| *release > Release::v3(0))
}

fn find<'a>(leaf: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    let count = u16::from_ne_bytes(field(leaf, 10).filter(|_| field(leaf, 8) == Some(LEAF.to_ne_bytes()))?);
    (1..=usize::from(count)).find_map(|index| {
        let element = leaf.get(index * RECORD..)?;
        let number = |offset| field(element, offset).map(|bytes| u32::from_ne_bytes(bytes) as usize);
        let (found, rest) = element.get(number(4)?..)?.split_at_checked(number(8)?)?;
        rest.get(..number(12)?).filter(|_| found == key)
    })
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
