//! Made-up data directories: what each is taken for, and what is kept of it.

use super::*;
use crate::model::{ClusterId, MemberId};

const FIRST: &str = "member/wal/0000000000000000-0000000000000000.wal";
/// A checksum, and member 5 of cluster 7.
const METADATA: &[u8] = &[
    0x08, 1, 0x10, 0xaf, 0x96, 0xce, 0xf5, 0x6, 0x1a, 4, 0x08, 5, 0x10, 7,
];
const HARD_STATE: &[u8] = &[0x08, 3, 0x1a, 2, 0x08, 1];

/// The records in their frames, and then the zeros that end a segment.
fn segment(records: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for record in records {
        let padding = record.len().next_multiple_of(8) - record.len();
        let mut header = record.len() as u64;
        if padding > 0 {
            header |= (0x80 | padding as u64) << 56;
        }
        bytes.extend_from_slice(&header.to_le_bytes());
        bytes.extend_from_slice(record);
        bytes.resize(bytes.len() + padding, 0);
    }
    bytes.extend_from_slice(&[0; 64]);
    bytes
}

fn holding(files: &[(&str, &[u8])]) -> (tempfile::TempDir, DataDir) {
    let root = tempfile::tempdir().unwrap();
    let data_dir = DataDir::new(&Paths::new(root.path()));
    for (name, content) in files {
        write(&data_dir, name, content);
    }
    (root, data_dir)
}

fn write(data_dir: &DataDir, name: &str, content: &[u8]) {
    let path = data_dir.path.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[test]
fn only_a_wal_with_a_term_is_a_member() {
    let inspect = |files: &[(&str, &[u8])]| holding(files).1.inspect();
    assert_eq!(inspect(&[]), Data::Empty);
    assert_eq!(inspect(&[("lost+found/x", b"")]), Data::Empty);
    assert_eq!(inspect(&[("member/snap/db", b"")]), Data::Partial);
    assert_eq!(inspect(&[("member/wal.tmp/0.wal", b"")]), Data::Partial);
    assert_eq!(inspect(&[(FIRST, &segment(&[METADATA]))]), Data::Partial);

    let member = Data::Member {
        cluster: ClusterId(7),
        member: MemberId(5),
    };
    assert_eq!(
        inspect(&[(FIRST, &segment(&[METADATA, &[0xff; 100_001], HARD_STATE]))]),
        member
    );

    for damaged in [
        &b""[..],
        &[0xff; 64],
        &segment(&[HARD_STATE]),
        &segment(&[METADATA, &[0xff; 9]]),
    ] {
        assert!(matches!(inspect(&[(FIRST, damaged)]), Data::Unreadable(_)));
    }
}

#[test]
fn data_set_aside_is_bounded_for_each_reason_and_only_leaving_deletes() {
    let (_root, data_dir) = holding(&[("lost+found/x", b"")]);
    let reasons = [Discard::Replaced, Discard::Left]
        .into_iter()
        .chain([Discard::Unused; 5]);
    for (index, reason) in reasons.enumerate() {
        write(&data_dir, "member/snap/db", &[index as u8]);
        data_dir.discard(reason).unwrap();
        assert_eq!(data_dir.inspect(), Data::Empty);
    }

    let folders = set_aside::folders(&data_dir.aside).unwrap();
    let kept: Vec<(&str, u8)> = folders
        .iter()
        .map(|folder| {
            let database = fs::read(folder.path.join("member/snap/db")).unwrap();
            (folder.reason.as_str(), database[0])
        })
        .collect();
    assert_eq!(
        kept,
        [("replaced", 0), ("unused", 4), ("unused", 5), ("unused", 6)]
    );
    assert!(data_dir.path.join("lost+found/x").exists());
}
