//! Snapshots that are compressed and encrypted, and the proof that one restores.

use std::{fs, path::Path, process::Command};

use lab::{
    AgeKey, Dns, HUB, Lab, LockedStore, Node, Operator, S3, ensure, eventually, founding, run,
    settle,
};
use rustix::process::Signal;
use serde_json::Value;

use crate::in_lab;

const MARKER: &str = "quorumd-marker.db";

/// What etcdutl says of a plain snapshot, whose hash it checks.
fn restored_by_etcdutl(lab: &Lab, snapshot: &Path) -> Value {
    let etcdutl = |words: &[&str]| {
        let mut command = Command::new(lab.tool("etcd-3.5/etcdutl"));
        run(command.arg("snapshot").args(words).arg(snapshot)).succeeds()
    };
    etcdutl(&[
        "restore",
        &format!("--data-dir={}.data", snapshot.display()),
    ]);
    serde_json::from_str(&etcdutl(&["status", "--write-out=json"])).unwrap()
}

fn newest(node: &Node, store: &str, suffix: &str) -> String {
    let name_in = |status: &Value| {
        status["snapshots"][store]["newest"]
            .as_str()
            .map(str::to_owned)
    };
    let is_wanted = |status: &Value| name_in(status).is_some_and(|name| name.ends_with(suffix));
    name_in(&node.until("has a snapshot", is_wanted)).unwrap()
}

fn reload(node: &Node, config: &Path, next: &Path) {
    fs::rename(next, config).unwrap();
    node.signal(Signal::HUP);
}

#[test]
fn stored_snapshots_are_read_by_stock_tools_and_restore_a_wiped_cluster() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let store = S3::start(lab);
        let [key, second, stranger] = [(); 3].map(|()| AgeKey::new(lab));
        let s3 = store.settings("prod/", "");
        let with = |more: &str| {
            lab.config(&format!(
                "{}snapshots: {{every: 1s, s3: {s3}, {more}}}",
                founding(&[1])
            ))
        };
        let config = with("keep: 100");
        node.start(&config);
        eventually("a write", || node.etcd.put("kept", "yes"));
        newest(&node, "s3", ".db");
        let earlier = newest(&node, "local", ".db");

        let encoding = format!(
            "compression: zstd, recipients: [{}, {}]",
            key.recipient, second.recipient
        );
        reload(&node, &config, &with(&format!("keep: 100, {encoding}")));
        node.warns("in the clear");
        eventually("no plain file is left", || {
            let files = node.snapshots();
            ensure(files.iter().all(|file| file.ends_with(".age")), files)
        });
        let folder = node.root.join("var/lib/quorumd/snapshots");
        let decrypt = r#"age --decrypt --identity "$IDENTITY""#;
        restored_by_etcdutl(
            lab,
            &key.pipe(lab, &folder.join(earlier + ".age"), decrypt, "earlier"),
        );

        let copy = lab.dir.join("copy");
        let url = format!("s3://backups/prod/{}", newest(&node, "s3", ".db.zst.age"));
        node.cli(&format!("snapshot --stored {url} {}", copy.display()))
            .succeeds();
        restored_by_etcdutl(
            lab,
            &second.pipe(lab, &copy, &format!("{decrypt} | zstd -d"), "latest"),
        );

        reload(&node, &config, &with(&format!("keep: 2, {encoding}")));
        let objects = || Vec::from_iter(store.objects("prod/").into_iter().map(|(name, _)| name));
        eventually("both stores are pruned", || {
            let (files, objects) = (node.snapshots(), objects());
            let is_only_plain_one = |name: &String| name.ends_with(".db") == (name == MARKER);
            let is_pruned = files.len() == 2 && objects.len() == 3;
            ensure(
                is_pruned && objects.iter().all(is_only_plain_one),
                (files, objects),
            )
        });

        node.wipe();
        node.start(&config);
        node.waits_for("snapshot-exists", ".db.zst.age");
        let listing = node.cli("snapshot --list").succeeds();
        assert!(objects().contains(&MARKER.to_owned()) && !listing.contains(MARKER));
        let url = listing.split(' ').next().unwrap();
        let recover = |from: &str, key: &AgeKey| {
            node.cli(&format!(
                "recover --yes --from {from} --identity {}",
                key.identity.display()
            ))
        };
        node.cli(&format!("recover --from {url}"))
            .fails_with("--identity");
        recover(&format!("s3://backups/prod/{MARKER}"), &key).fails_with("no snapshot");
        recover(url, &stranger).fails_with("not encrypted to this identity");
        recover(url, &key).succeeds();
        settle([&node]);
        assert_eq!(node.etcd.get("kept").unwrap().len(), 1);
    });
}

#[test]
fn an_object_that_the_store_has_damaged_does_not_count() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let store = LockedStore::start();
        let dns = Dns::start();
        dns.host(LockedStore::HOST, HUB.parse().unwrap());
        store.flip_bits(true);
        node.start(&lab.config(&format!(
            "{}snapshots: {{every: 1s, keep: 100, recipients: [{}], s3: {{addressing: virtual, {}}}}}",
            founding(&[1]),
            AgeKey::new(lab).recipient,
            LockedStore::SETTINGS
        )));
        eventually("a damaged object is deleted", || {
            ensure(!store.deleted().is_empty(), store.keys())
        });
        assert!(node.status().unwrap()["snapshots"]["s3"]["newest"].is_null());

        store.flip_bits(false);
        let name = newest(&node, "s3", ".db.age");
        assert!(store.keys().contains(&name));
    });
}

#[test]
fn files_of_talos_backup_and_of_age_itself_restore_and_damaged_ones_do_not() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.config(&founding(&[1])));
        eventually("a write", || node.etcd.put("kept", "yes"));
        eventually("ballast", || node.etcd.add_ballast(0));
        let plain = lab.dir.join("plain");
        node.etcdctl(&format!("snapshot save {}", plain.display()))
            .succeeds();

        let key = AgeKey::new(lab);
        let encrypt = r#"age --recipient "$RECIPIENT""#;
        let recover = |node: &Node, line: &str| {
            let file = key.pipe(lab, &plain, line, "backup");
            let (file, identity) = (file.display(), key.identity.display());
            node.cli(&format!(
                "recover --yes --from {file} --identity {identity}"
            ))
        };
        let archive = format!(
            "{{ cat >/dev/null; tar -czC {} plain; }}",
            lab.dir.display()
        );
        for line in [
            encrypt.to_owned(),
            format!("zstd | {encrypt}"),
            format!("{archive} | {encrypt} --armor"),
        ] {
            node.wipe();
            node.start(&lab.config(""));
            node.waits_for("needs-bootstrap", "");
            recover(&node, &format!("{line} | head -c -100")).fails_with("cannot be unpacked");
            recover(&node, &line).succeeds();
            settle([&node]);
            assert_eq!(node.etcd.get("kept").unwrap().len(), 1);
        }
    });
}

#[test]
fn verifying_says_what_a_backup_holds_and_leaves_the_cluster_as_it_is() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let key = AgeKey::new(lab);
        let with = |every: &str| {
            let encoding = format!("compression: zstd, recipients: [{}]", key.recipient);
            lab.config(&format!(
                "{}snapshots: {{every: {every}, {encoding}}}",
                founding(&[1])
            ))
        };
        let config = with("never");
        node.start(&config);
        for name in ["a", "b", "b", "c"] {
            eventually("a write", || node.etcd.put(name, "value"));
        }
        node.cli("snapshot --verify")
            .fails_with("no stored snapshot");
        reload(&node, &config, &with("1s"));
        let name = newest(&node, "local", ".age");
        reload(&node, &config, &with("never"));
        node.until("takes no more", |status| {
            status["snapshots"]["local"].is_null()
        });

        // The fourth key is the cluster's ID, which a snapshot notes.
        let (pid, revision) = (node.etcd_pid(), node.etcd.revision().unwrap());
        let assert_verified = |printed: String, source: &str| {
            let words = Vec::from_iter(printed.split_whitespace()).join(" ");
            let expected = format!("restores revision {revision} keys 4 age ");
            assert!(
                words.contains(&expected) && words.ends_with(source),
                "{words}"
            );
        };
        let identity = format!("--identity {}", key.identity.display());
        let operator = Operator::at(&node);
        operator.run("snapshot --verify").fails_with("--identity");
        assert_verified(
            operator
                .run(&format!("snapshot --verify {identity}"))
                .succeeds(),
            "name",
        );

        let by_name = operator.run(&format!("snapshot --verify {name} {identity}"));
        assert_verified(by_name.succeeds(), "name");

        let copy = lab.dir.join("copy").display().to_string();
        node.cli(&format!("snapshot --stored {name} {copy}"))
            .succeeds();
        let etcd = lab.tool("etcd-3.5/etcd");
        let alone = format!(
            "snapshot --verify {copy} {identity} --etcd {}",
            etcd.display()
        );
        let printed = run(Command::new(&lab.quorumd).args(alone.split(' '))).succeeds();
        assert_verified(printed, "time");

        let unpack = r#"age --decrypt --identity "$IDENTITY" | zstd -d"#;
        let plain = key.pipe(lab, copy.as_ref(), unpack, "plain");
        assert_eq!(restored_by_etcdutl(lab, &plain)["revision"], revision);
        let damaged = key.pipe(lab, &plain, "sed s/value/VALUE/", "damaged");
        node.cli(&format!("snapshot --verify {}", damaged.display()))
            .fails_with("damaged");

        assert_eq!(
            (node.etcd_pid(), node.etcd.revision().unwrap()),
            (pid, revision)
        );
        assert!(!node.root.join("var/lib/etcd/rehearsal").exists());
    });
}

#[test]
fn every_etcd_and_etcdutl_of_a_recovery_and_a_rehearsal_runs_as_the_members_user() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let (folder, users) = (lab.dir.join("noting"), lab.file("users", ""));
        fs::create_dir(&folder).unwrap();
        run(Command::new("chmod").arg("666").arg(&users)).succeeds();
        for program in ["etcd", "etcdutl"] {
            let real = lab.tool(&format!("etcd-3.5/{program}"));
            let body = format!(
                r#"echo {program} $(/usr/bin/id -u) >>{}; exec {} "$@""#,
                users.display(),
                real.display()
            );
            fs::rename(lab.script(program, &body), folder.join(program)).unwrap();
        }
        node.etcd_binary = folder.join("etcd");
        node.start(&lab.config(&founding(&[1])));
        eventually("a write", || node.etcd.put("kept", "yes"));
        let status = node.etcd_proc("status");
        let user = status
            .split("Uid:")
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap();

        let copy = lab.dir.join("copy").display().to_string();
        node.cli(&format!("snapshot {copy}")).succeeds();
        node.cli(&format!("snapshot --verify {copy}")).succeeds();
        node.wipe();
        node.start(&lab.config(""));
        node.waits_for("needs-bootstrap", "");
        node.cli(&format!("recover --yes --from {copy}")).succeeds();

        let noted = fs::read_to_string(&users).unwrap();
        assert_eq!(noted.matches("etcdutl").count(), 2);
        assert!(
            noted
                .lines()
                .all(|line| line.ends_with(&format!(" {user}"))),
            "{noted}"
        );
    });
}
