//! What is read from etcd's files without etcd, held against files that real etcd wrote.

use std::{
    fs::{self, File},
    io::Cursor,
};

use lab::{Bare, Checked, Node, ensure, eventually, settle};
use serde_json::json;

use super::{Backend, DataDir, wal};
use crate::{
    disk,
    model::{MemberId, Revision},
    paths::Paths,
};

fn data_dir(node: &Node) -> DataDir {
    DataDir::new(&Paths::new(&node.root))
}

fn in_database<T>(node: &Node, read: impl Fn(&Backend) -> T) -> Checked<T> {
    let file = File::open(data_dir(node).database()).map_err(|error| error.to_string())?;
    let backend = Backend::of(&file).ok_or_else(|| "no database".to_owned())?;
    Ok(read(&backend))
}

#[test]
fn the_database_gives_its_last_revision_its_learners_and_a_downgrade() {
    lab::test("", |lab| {
        let mut nodes = lab.nodes([1]);
        Bare::cluster(&mut nodes);
        let node = &nodes[0];
        let has_last_revision = || {
            let revision = Revision(node.etcd.revision()? as i64);
            let read = in_database(node, |backend| backend.last_revision())?;
            ensure(read == Some(revision), read)
        };
        eventually(
            "the revision, from a bucket inside its entry",
            has_last_revision,
        );

        // Enough for several levels of branches, and then a value that spans pages.
        for index in 0..600 {
            eventually("a write", || {
                node.etcd.put(&format!("key/{index}"), &"x".repeat(1000))
            });
        }
        eventually("ballast", || node.etcd.add_ballast(0));
        eventually("the revision, from a deep tree", has_last_revision);

        assert_eq!(data_dir(node).listed_learners(), []);
        let learner = MemberId(eventually("a learner", || {
            node.etcd.add_learner("https://10.77.0.9:2380")
        }));
        eventually("the learner is listed", || {
            ensure(data_dir(node).listed_learners() == [learner], ())
        });

        assert_eq!(
            in_database(node, |backend| backend.is_downgrading()),
            Ok(false)
        );
        eventually("the downgrade is recorded", || {
            // etcd 3.5 does not answer this call.
            node.etcd
                .call(
                    "maintenance/downgrade",
                    json!({"action": "ENABLE", "version": "3.4"}),
                )
                .ok();
            ensure(in_database(node, |backend| backend.is_downgrading())?, ())
        });
    });
}

#[test]
fn the_log_gives_the_v2_requests_of_each_start_and_no_other_write() {
    lab::test("", |lab| {
        let [mut node] = lab.nodes([1]);
        let mut command = Bare::founding([&node]).command(&node);
        node.spawn(command.arg("--snapshot-count=20"));
        settle([&node]);
        let data_dir = data_dir(&node);
        eventually("the cluster's version is set", || {
            ensure(data_dir.release().is_some(), ())
        });
        let first = data_dir
            .last_v2_entry()
            .unwrap()
            .expect("a start writes one");
        assert!(first > data_dir.snapshot_index());

        eventually("a raft snapshot", || {
            node.etcd
                .put("PUT", "PUT")
                .and(ensure(data_dir.snapshot_index() > first, ()))
        });
        assert_eq!(data_dir.last_v2_entry().unwrap(), Some(first));

        let snapshot = data_dir.snapshot_index();
        node.power_cut();
        node.spawn(&mut command);
        settle([&node]);
        assert!(data_dir.last_v2_entry().unwrap() > Some(snapshot));
    });
}

#[test]
fn no_flipped_bit_in_any_segment_gives_another_identity() {
    lab::test("", |lab| {
        let mut nodes = lab.nodes([1]);
        Bare::cluster(&mut nodes);
        let node = &nodes[0];
        let member = MemberId(node.member_id());
        // A later segment's checksum goes on from that of the one before it.
        let segments = eventually("a second segment", || {
            node.etcd.add_ballast(0)?;
            let mut files = disk::entries(&node.root.join("var/lib/etcd/member/wal")).unwrap();
            files.retain(|file| file.extension().is_some_and(|ending| ending == "wal"));
            ensure(files.len() > 1, &files).map(|()| files)
        });

        for segment in segments {
            let mut bytes = fs::read(segment).unwrap();
            let identity_in = |bytes: &[u8]| wal::scan(Cursor::new(bytes)).unwrap().identity;
            let whole = identity_in(&bytes).expect("a whole segment has an identity");
            assert_eq!(whole.member, member);
            for bit in 0..64 * 8 {
                bytes[bit / 8] ^= 1 << (bit % 8);
                let read = identity_in(&bytes);
                assert!(read.is_none_or(|read| read == whole), "bit {bit}");
                bytes[bit / 8] ^= 1 << (bit % 8);
            }
        }
    });
}
