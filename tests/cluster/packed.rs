//! Recovery from backups that other tools have compressed.

use std::{fs, io::Write};

use lab::{Dns, HUB, Lab, LockedStore, Node, eventually, founding, gzip, mount, settle};

use crate::in_lab;

/// A snapshot of a cluster of one that has the key `kept`, and this many MiB of ballast. The node
/// is wiped afterwards.
fn snapshot(lab: &Lab, node: &mut Node, ballast: usize) -> Vec<u8> {
    node.start(&lab.config(&founding(&[1])));
    eventually("a write", || node.etcd.put("kept", "yes"));
    (0..ballast).for_each(|number| eventually("ballast", || node.etcd.add_ballast(number)));
    let path = lab.dir.join("snapshot");
    node.etcdctl(&format!("snapshot save {}", path.display()))
        .succeeds();
    node.wipe();
    fs::read(path).unwrap()
}

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, content) in files {
        let options = zip::write::SimpleFileOptions::default();
        archive.start_file(name, options).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_packed_snapshot_restores_from_a_file_and_from_the_store_whatever_its_name() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let plain = snapshot(lab, &mut node, 0);
        let store = LockedStore::start();
        let dns = Dns::start();
        dns.host(LockedStore::HOST, HUB.parse().unwrap());
        store.put(
            "k3s.db",
            zip(&[("README", b"hello"), ("on-demand", &plain)]),
        );
        store.put("two.zip", zip(&[("monday", &plain), ("tuesday", &plain)]));
        let config = lab.config(&format!(
            "snapshots: {{every: never, s3: {{addressing: virtual, {}}}}}",
            LockedStore::SETTINGS
        ));

        let file = |name, content| lab.file(name, content).display().to_string();
        for from in [
            file("a.db", gzip(&plain)),
            file("b.gz", zstd::encode_all(&*plain, 3).unwrap()),
            "s3://backups/k3s.db".to_owned(),
        ] {
            node.start(&config);
            node.waits_for("needs-bootstrap", "");
            node.cli("recover --yes --from s3://backups/two.zip")
                .fails_with("monday, tuesday");
            node.cli(&format!("recover --yes --from {from}")).succeeds();
            settle([&node]);
            assert_eq!(node.etcd.get("kept").unwrap().len(), 1);
            node.wipe();
        }
    });
}

#[test]
fn a_snapshot_that_cannot_fit_is_refused_by_its_first_bytes_and_leaves_nothing() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let packed = gzip(snapshot(lab, &mut node, 40));
        // Whoever read on would find the file cut short, and say that in place of the lack of room.
        let start = &packed[..packed.len() / 2];
        let store = LockedStore::start();
        let dns = Dns::start();
        dns.host(LockedStore::HOST, HUB.parse().unwrap());
        store.put("large.gz", start.to_vec());

        let var = node.root.join("var");
        fs::create_dir(&var).unwrap();
        mount("-t tmpfs -o size=230m,mode=755 tmpfs", &var);
        node.start(&lab.config(&format!(
            "snapshots: {{s3: {{addressing: virtual, {}}}}}",
            LockedStore::SETTINGS
        )));
        node.waits_for("needs-bootstrap", "");
        let file = lab.file("large.gz", start).display().to_string();
        for from in [&file, "s3://backups/large.gz"] {
            node.cli(&format!("recover --yes --from {from}"))
                .fails_with("more on etcd's disk");
        }
        eventually("nothing is left", || {
            let left =
                ["lib/etcd/recovery", "lib/quorumd/upload"].map(|path| var.join(path).exists());
            lab::ensure(left == [false, false], left)
        });
    });
}
