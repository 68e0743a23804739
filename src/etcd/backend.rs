//! Reads a few facts from etcd's database, a bbolt file, without etcd.
//!
//! A node of its tree is a page or a run of pages: a header, a table of elements, and then their
//! keys and values. bbolt's own numbers are in the machine's byte order.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

use serde::Deserialize;

use crate::model::{MemberId, Release, Revision, fnv};

/// Offsets in the header of any page.
mod page {
    pub const KIND: usize = 8;
    pub const ELEMENT_COUNT: usize = 10;
    pub const FURTHER_PAGES: usize = 12;
}

/// Offsets in a meta page.
mod meta {
    pub const MAGIC: usize = 16;
    pub const PAGE_SIZE: usize = 24;
    pub const ROOT: usize = 32;
    pub const PAGE_COUNT: usize = 56;
    pub const TRANSACTION: usize = 64;
    /// Covers everything from the magic number up to itself.
    pub const CHECKSUM: usize = 72;
    pub const END: usize = 80;
}

const MAGIC: u32 = 0xed0c_daed;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
/// The size of a page's header, of a node's element, and of a bucket's header.
const RECORD: usize = 16;

// Bounds on what a damaged file can make this read.
const MAX_PAGE_SIZE: u64 = 64 << 10;
const MAX_DEPTH: usize = 16;
const MAX_NODE: u64 = 64 << 20;

/// Where a database is read from: a file, or the fuzzer's bytes.
pub trait Storage {
    fn size(&self) -> Option<u64>;

    /// `None` unless all of the bytes are there.
    fn bytes_at(&self, offset: u64, length: usize) -> Option<Vec<u8>>;
}

impl Storage for File {
    fn size(&self) -> Option<u64> {
        Some(self.metadata().ok()?.len())
    }

    fn bytes_at(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}

impl Storage for Vec<u8> {
    fn size(&self) -> Option<u64> {
        Some(self.len() as u64)
    }

    fn bytes_at(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let rest = self.get(usize::try_from(offset).ok()?..)?;
        Some(rest.get(..length)?.to_vec())
    }
}

/// The database as of its last commit.
pub struct Backend<'a, S = File> {
    storage: &'a S,
    page_size: u64,
    root: u64,
    /// The bytes that are in use. The file may be longer.
    pub length: u64,
    /// Counts the commits.
    pub transaction: u64,
}

/// The first bytes of a file, which are enough to tell whether it is a database.
pub struct Head(pub Vec<u8>);

impl Head {
    pub fn read(file: &mut dyn Read) -> io::Result<Head> {
        let mut bytes = Vec::new();
        let both_meta_pages = MAX_PAGE_SIZE + meta::END as u64;
        file.take(both_meta_pages).read_to_end(&mut bytes)?;
        Ok(Head(bytes))
    }

    /// The length that the database says it has. `None` if it is no database.
    pub fn database_length(&self) -> Option<u64> {
        Some(Backend::from_head(&self.0)?.length)
    }
}

impl<'a, S: Storage> Backend<'a, S> {
    /// `None` if it is not a database, or is cut short.
    pub fn of(storage: &'a S) -> Option<Self> {
        let current = Self::from_head(storage)?;
        if storage.size()? < current.length {
            return None;
        }
        Some(current)
    }

    fn from_head(storage: &'a S) -> Option<Self> {
        let first_meta = storage.bytes_at(0, meta::END)?;
        let page_size = u64::from(u32_at(&first_meta, meta::PAGE_SIZE)?);
        if page_size > MAX_PAGE_SIZE {
            return None;
        }

        // The first two pages take turns to name the root. The later transaction's is current.
        [0, page_size]
            .into_iter()
            .filter_map(|offset| Self::from_meta_page(storage, offset, page_size))
            .max_by_key(|backend| backend.transaction)
    }

    fn from_meta_page(storage: &'a S, offset: u64, page_size: u64) -> Option<Self> {
        let bytes = storage.bytes_at(offset, meta::END)?;
        let checksum = fnv(&bytes[meta::MAGIC..meta::CHECKSUM]);
        if u32_at(&bytes, meta::MAGIC)? != MAGIC || u64_at(&bytes, meta::CHECKSUM)? != checksum {
            return None;
        }
        Some(Backend {
            storage,
            page_size,
            root: u64_at(&bytes, meta::ROOT)?,
            length: u64_at(&bytes, meta::PAGE_COUNT)?.checked_mul(page_size)?,
            transaction: u64_at(&bytes, meta::TRANSACTION)?,
        })
    }

    /// `None` if the file does not say, as in a cluster's first moments.
    pub fn cluster_release(&self) -> Option<Release> {
        let version = self.get(b"cluster", b"clusterVersion")?;
        Release::of_cluster(str::from_utf8(&version).ok()?)
    }

    /// The release whose format the file has. etcd records it from 3.6 on.
    pub fn storage_release(&self) -> Option<Release> {
        let version = self.get(b"meta", b"storageVersion")?;
        Release::of_cluster(str::from_utf8(&version).ok()?)
    }

    pub fn is_downgrading(&self) -> bool {
        #[derive(Deserialize)]
        struct Downgrade {
            enabled: bool,
        }

        let Some(json) = self.get(b"cluster", b"downgrade") else {
            return false;
        };
        serde_json::from_slice::<Downgrade>(&json).is_ok_and(|downgrade| downgrade.enabled)
    }

    /// The last log entry whose effect the file holds.
    pub fn applied_index(&self) -> Option<u64> {
        let index = self.get(b"meta", b"consistent_index")?;
        field(&index, 0).map(u64::from_be_bytes)
    }

    /// The revision of the last write that the file holds.
    pub fn last_revision(&self) -> Option<Revision> {
        // Each key in this bucket starts with a revision, so the last key has the highest.
        let last_leaf = self.leaf_for(self.bucket(b"key")?, &[u8::MAX])?;
        let (key, _) = pairs(&last_leaf).last()?;
        Some(Revision(i64::from_be_bytes(field(key, 0)?)))
    }

    /// The learners among the members on the first page of their list, which holds a dozen.
    pub fn learners(&self) -> Vec<MemberId> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Listed {
            id: u64,
            #[serde(default)]
            is_learner: bool,
        }

        let first_leaf = self
            .bucket(b"members")
            .and_then(|members| self.leaf_for(members, &[]))
            .unwrap_or_default();
        pairs(&first_leaf)
            .filter_map(|(_, json)| serde_json::from_slice::<Listed>(json).ok())
            .filter(|member| member.is_learner)
            .map(|member| MemberId(member.id))
            .collect()
    }

    fn get(&self, bucket: &[u8], key: &[u8]) -> Option<Vec<u8>> {
        self.value_in(self.bucket(bucket)?, key)
    }

    /// A bucket's top node. A small bucket has it inside its own entry.
    fn bucket(&self, name: &[u8]) -> Option<Vec<u8>> {
        let entry = self.value_in(self.node(self.root)?, name)?;
        match u64_at(&entry, 0)? {
            0 => Some(entry.get(RECORD..)?.to_vec()),
            page_number => self.node(page_number),
        }
    }

    fn value_in(&self, top: Vec<u8>, key: &[u8]) -> Option<Vec<u8>> {
        let leaf = self.leaf_for(top, key)?;
        pairs(&leaf)
            .find(|(found, _)| *found == key)
            .map(|(_, value)| value.to_vec())
    }

    /// The leaf below a node in which a key is, or would be.
    fn leaf_for(&self, mut node: Vec<u8>, key: &[u8]) -> Option<Vec<u8>> {
        for _ in 0..MAX_DEPTH {
            match u16_at(&node, page::KIND)? {
                LEAF => return Some(node),
                BRANCH => node = self.node(child_for(&node, key)?)?,
                _ => return None,
            }
        }
        None
    }

    fn node(&self, page_number: u64) -> Option<Vec<u8>> {
        let offset = page_number.checked_mul(self.page_size)?;
        let header = self.storage.bytes_at(offset, RECORD)?;
        let page_count = u64::from(u32_at(&header, page::FURTHER_PAGES)?) + 1;
        let length = (page_count * self.page_size).min(MAX_NODE);
        self.storage.bytes_at(offset, length as usize)
    }
}

/// The node from each of its elements on, since an element's offsets count from itself.
fn elements(node: &[u8]) -> impl Iterator<Item = &[u8]> {
    let count = u16_at(node, page::ELEMENT_COUNT).unwrap_or(0);
    (1..=usize::from(count)).filter_map(|index| node.get(index * RECORD..))
}

/// An element of a branch.
struct Child<'a> {
    first_key: &'a [u8],
    page_number: u64,
}

/// The number of the page below a branch that leads to a key.
fn child_for(branch: &[u8], key: &[u8]) -> Option<u64> {
    let children: Vec<Child> = elements(branch).map(child).collect::<Option<_>>()?;
    let last_not_after = children.iter().rfind(|child| child.first_key <= key);
    Some(last_not_after.or(children.first())?.page_number)
}

fn child(element: &[u8]) -> Option<Child<'_>> {
    let key_start = u32_at(element, 0)? as usize;
    let key_size = u32_at(element, 4)? as usize;
    Some(Child {
        first_key: element.get(key_start..)?.get(..key_size)?,
        page_number: u64_at(element, 8)?,
    })
}

/// A leaf's keys and values.
fn pairs(leaf: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    elements(leaf).filter_map(|element| {
        let key_start = u32_at(element, 4)? as usize;
        let key_size = u32_at(element, 8)? as usize;
        let value_size = u32_at(element, 12)? as usize;
        let (key, rest) = element.get(key_start..)?.split_at_checked(key_size)?;
        Some((key, rest.get(..value_size)?))
    })
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    field(bytes, offset).map(u16::from_ne_bytes)
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    field(bytes, offset).map(u32::from_ne_bytes)
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    field(bytes, offset).map(u64::from_ne_bytes)
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
