//! Reads a few facts from etcd's database, a bbolt file, without etcd.
//!
//! A node of its tree is a page or a run of pages: a header, a table of elements, and then their keys and values.
//! bbolt's own numbers are in the machine's byte order.

use std::{fs::File, os::unix::fs::FileExt};

use serde::Deserialize;

use crate::model::{MemberId, Release, Revision, fnv};

const MAGIC: u32 = 0xed0c_daed;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
/// Bounds on what a damaged file can make this read.
const MAX_DEPTH: usize = 16;
const MAX_NODE: u64 = 64 << 20;
/// The size of a page's header, of a leaf's element, and of a bucket's header.
const RECORD: usize = 16;

/// The file as of its last commit.
pub struct Backend<'a> {
    file: &'a File,
    page_size: u64,
    root: u64,
    /// The bytes that are in use. The file may be longer.
    pub length: u64,
    /// Counts the commits.
    pub transaction: u64,
}

impl Backend<'_> {
    /// `None` if it is not a database, or is cut short.
    pub fn of(file: &File) -> Option<Backend<'_>> {
        let page_size = Some(u32::from_ne_bytes(field(&read(file, 0, 80)?, 24)?))
            .filter(|size| *size <= 1 << 16)?
            .into();
        // The first two pages take turns to name the root. The later transaction's is current.
        let metas = [0, page_size].into_iter().filter_map(|offset| {
            let meta = read(file, offset, 80)?;
            let number = |offset| field(&meta, offset).map(u64::from_ne_bytes);
            let is_valid =
                field(&meta, 16) == Some(MAGIC.to_ne_bytes()) && number(72)? == fnv(&meta[16..72]);
            let length = number(56)?.checked_mul(page_size).filter(|_| is_valid)?;
            Some(Backend {
                file,
                page_size,
                root: number(32)?,
                length,
                transaction: number(64)?,
            })
        });
        let current = metas.max_by_key(|meta| meta.transaction)?;
        (file.metadata().ok()?.len() >= current.length).then_some(current)
    }

    /// `None` if the file does not say, as in a cluster's first moments.
    pub fn cluster_release(&self) -> Option<Release> {
        Release::of_cluster(str::from_utf8(&self.get(b"cluster", b"clusterVersion")?).ok()?)
    }

    /// The release whose format the file has. etcd records it from 3.6 on.
    pub fn storage_release(&self) -> Option<Release> {
        Release::of_cluster(str::from_utf8(&self.get(b"meta", b"storageVersion")?).ok()?)
    }

    pub fn is_downgrading(&self) -> bool {
        #[derive(Deserialize)]
        struct Downgrade {
            enabled: bool,
        }
        let downgrade = self
            .get(b"cluster", b"downgrade")
            .and_then(|json| serde_json::from_slice(&json).ok());
        downgrade.is_some_and(|Downgrade { enabled }| enabled)
    }

    /// The last log entry whose effect the file holds.
    pub fn applied_index(&self) -> Option<u64> {
        field(&self.get(b"meta", b"consistent_index")?, 0).map(u64::from_be_bytes)
    }

    /// The revision of the last write that the file holds.
    pub fn last_revision(&self) -> Option<Revision> {
        let leaf = self.leaf_for(self.bucket(b"key")?, &[u8::MAX])?;
        let (key, _) = pairs(&leaf).last()?;
        field(key, 0).map(i64::from_be_bytes).map(Revision)
    }

    /// Among the members on the first page of their list, which holds a dozen.
    pub fn learners(&self) -> Vec<MemberId> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Listed {
            id: u64,
            #[serde(default)]
            is_learner: bool,
        }
        let leaf = self
            .bucket(b"members")
            .and_then(|members| self.leaf_for(members, &[]))
            .unwrap_or_default();
        let members =
            pairs(&leaf).filter_map(|(_, json)| serde_json::from_slice::<Listed>(json).ok());
        members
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
        match u64::from_ne_bytes(field(&entry, 0)?) {
            0 => Some(entry.get(RECORD..)?.to_vec()),
            page => self.node(page),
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
            if !is_kind(&node, BRANCH) {
                return is_kind(&node, LEAF).then_some(node);
            }
            let children: Vec<(&[u8], u64)> = elements(&node).map(child).collect::<Option<_>>()?;
            let (_, page) = children
                .iter()
                .rfind(|(first_key, _)| *first_key <= key)
                .or(children.first())?;
            node = self.node(*page)?;
        }
        None
    }

    fn node(&self, page: u64) -> Option<Vec<u8>> {
        let offset = page.checked_mul(self.page_size)?;
        let further_pages = u32::from_ne_bytes(field(&read(self.file, offset, RECORD)?, 12)?);
        let length = (u64::from(further_pages) + 1) * self.page_size;
        read(self.file, offset, length.min(MAX_NODE) as usize)
    }
}

fn read(file: &File, offset: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

fn is_kind(node: &[u8], kind: u16) -> bool {
    field(node, 8) == Some(kind.to_ne_bytes())
}

/// The node from each of its elements on, since an element's offsets count from itself.
fn elements(node: &[u8]) -> impl Iterator<Item = &[u8]> {
    let count = field(node, 10).map_or(0, u16::from_ne_bytes);
    (1..=usize::from(count)).filter_map(|index| node.get(index * RECORD..))
}

fn size_at(element: &[u8], offset: usize) -> Option<usize> {
    field(element, offset).map(|bytes| u32::from_ne_bytes(bytes) as usize)
}

/// A branch's element: the first key below it, and the page that it leads to.
fn child(element: &[u8]) -> Option<(&[u8], u64)> {
    let first_key = element
        .get(size_at(element, 0)?..)?
        .get(..size_at(element, 4)?)?;
    Some((first_key, u64::from_ne_bytes(field(element, 8)?)))
}

/// A leaf's keys and values.
fn pairs(leaf: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    elements(leaf).filter_map(|element| {
        let (key, rest) = element
            .get(size_at(element, 4)?..)?
            .split_at_checked(size_at(element, 8)?)?;
        Some((key, rest.get(..size_at(element, 12)?)?))
    })
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
