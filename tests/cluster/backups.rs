//! Scheduled snapshots, on disk and in S3.

use std::{collections::BTreeSet, fs, process::Command};

use lab::{
    Cluster, Node, S3, ensure, eventually, founding, listing, mount, run, settle, throughout,
};

use crate::{in_lab, no_etcd};

fn ours(names: impl IntoIterator<Item = String>) -> Vec<String> {
    names
        .into_iter()
        .filter(|name| name.starts_with("quorumd-2") && name.ends_with(".db"))
        .collect()
}

fn uploaded(store: &S3, prefix: &str) -> Vec<String> {
    ours(store.objects(prefix).into_iter().map(|(name, _)| name))
}

#[test]
fn retention_deletes_only_this_clusters_own_snapshots() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let folder = node.root.join("var/lib/quorumd/snapshots");
        let foreign = [
            "by-hand.db",
            "quorumd-19990101T000000Z-00000000000000ab-r7.db",
        ];
        let draft = "quorumd-19990101T000000Z-00000000000000ab-r8.db.0123456789abcdef.part";
        fs::create_dir_all(&folder).unwrap();
        foreign
            .iter()
            .chain([&draft])
            .for_each(|name| fs::write(folder.join(name), "kept").unwrap());
        node.start(&lab.config(&(founding(&[1]) + "snapshots: {every: 1s, keep: 2}")));
        node.waits_for("snapshot-exists", foreign[1]);
        node.cli("bootstrap").succeeds();

        let mut seen = BTreeSet::new();
        eventually("five were taken, and two are kept", || {
            seen.extend(ours(node.snapshots()));
            ensure(
                seen.len() >= 5 && node.snapshots().len() == 4,
                node.snapshots(),
            )
        });
        assert_eq!(node.snapshots()[..2], foreign);
        let copy = lab.dir.join("copy.db");
        eventually("a download", || {
            let ran = node.cli(&format!(
                "snapshot --stored {} {}",
                ours(node.snapshots()).pop().unwrap(),
                copy.display()
            ));
            ensure(ran.ok && ran.stderr.contains("100%"), ran)
        });
        let mut restore = Command::new(lab.tool("etcd-3.5/etcdutl"));
        run(restore
            .args(["snapshot", "restore"])
            .arg(&copy)
            .arg("--data-dir")
            .arg(lab.dir.join("restored")))
        .succeeds();

        let good = fs::read(&copy).unwrap();
        node.cli(&format!("snapshot --stored by-hand.db {}", copy.display()))
            .fails_with("no hash");
        node.cli(&format!(
            "snapshot --stored ../state.json {}",
            copy.display()
        ))
        .fails_with("no snapshot of that name");
        assert_eq!(fs::read(&copy).unwrap(), good);
    });
}

#[test]
fn snapshots_leave_etcd_its_room_and_still_reach_the_store() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let store = S3::start(lab);
        let var = node.root.join("var");
        fs::create_dir(&var).unwrap();
        mount("-t tmpfs -o size=400m,mode=755 tmpfs", &var);
        node.start(&lab.config(&format!(
            "{}snapshots: {{every: 1s, keep: 9, s3: {}}}",
            founding(&[1]),
            store.settings("a/", "")
        )));
        node.warns("must stay free for etcd");
        eventually("an upload", || {
            ensure(!uploaded(&store, "a/").is_empty(), node.status())
        });
        assert!(node.snapshots().is_empty());
        assert!(node.etcd.put("still", "works").is_ok());

        mount("-o remount,size=900m", &var);
        eventually("several snapshots", || {
            ensure(ours(node.snapshots()).len() >= 4, node.snapshots())
        });
        mount("-o remount,size=400m", &var);
        node.warns("must stay free for etcd");
        throughout("none is deleted when that would not make room", 2, || {
            ensure(node.snapshots().len() >= 4, node.snapshots())
        });
    });
}

#[test]
fn a_large_database_is_streamed_to_disk_to_the_store_and_back() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let store = S3::start(lab);
        let config = |every: &str| {
            lab.config(&format!(
                "{}snapshots: {{every: {every}, keep: 9, s3: {}}}",
                founding(&[1]),
                store.settings("a/", "")
            ))
        };
        let path = config("never");
        node.start(&path);
        (0..100).for_each(|number| eventually("ballast", || node.etcd.add_ballast(number)));
        let before = node.peak_memory();
        fs::rename(config("10s"), &path).unwrap();
        node.signal(rustix::process::Signal::HUP);
        let status = node.until("has uploaded", |status| {
            status["snapshots"]["s3"]["newest"].is_string()
        });
        let name = status["snapshots"]["s3"]["newest"].as_str().unwrap();
        let copy = lab.dir.join("copy.db");
        node.cli(&format!(
            "snapshot --stored s3://backups/a/{name} {}",
            copy.display()
        ))
        .succeeds();
        assert!(copy.metadata().unwrap().len() > 100 << 20);
        assert!(
            node.peak_memory() < before + 32.0,
            "from {before} to {} MiB",
            node.peak_memory()
        );
    });
}

#[test]
fn one_member_uploads_and_the_store_restores_a_cluster_that_was_wiped() {
    in_lab(|lab| {
        let store = S3::start(lab);
        let settings = format!(
            "snapshots: {{every: 3s, keep: 3, s3: {}}}",
            store.settings("prod/", "")
        );
        let mut cluster = Cluster::found(lab, &settings);
        store.put("prod/notes.db", "not ours");
        let mut seen = BTreeSet::new();
        eventually("five uploads, of which three are kept", || {
            seen.extend(uploaded(&store, "prod/"));
            ensure(seen.len() >= 5 && store.objects("prod/").len() == 4, &seen)
        });
        // Each interval of 3 s begins when the seconds of the minute are a multiple of 3.
        let interval = |name: &String| {
            (
                name[..21].to_owned(),
                name[21..23].parse::<u8>().unwrap() / 3,
            )
        };
        assert_eq!(
            BTreeSet::from_iter(seen.iter().map(interval)).len(),
            seen.len(),
            "{seen:?}"
        );

        store.freeze(true);
        cluster.nodes[1].wipe();
        cluster.nodes[1].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        cluster.nodes[0].warns("s3 snapshots: cannot");
        store.freeze(false);

        cluster.nodes[0].etcd.put("last", "word").unwrap();
        let revision = cluster.nodes[0].etcd.revision().unwrap();
        let holds_it = |name: &String| {
            name.rsplit_once("-r")
                .unwrap()
                .1
                .trim_end_matches(".db")
                .parse::<u64>()
                .unwrap()
                >= revision
        };
        eventually("a later upload", || {
            ensure(uploaded(&store, "prod/").iter().any(holds_it), ())
        });
        cluster.nodes.iter_mut().for_each(Node::wipe);
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        cluster
            .nodes
            .iter()
            .for_each(|node| node.waits_for("snapshot-exists", "s3://backups/prod/quorumd-"));
        no_etcd(&cluster.nodes).unwrap();

        let node = &cluster.nodes[2];
        let url = format!(
            "s3://backups/prod/{}",
            uploaded(&store, "prod/").pop().unwrap()
        );
        assert!(node.cli("snapshot --list").succeeds().contains(&url));
        node.cli("recover --yes --from s3://backups/prod/absent.db")
            .fails_with("404");
        node.cli("recover --yes --from s3://backups/prod/notes.db")
            .fails_with("Nothing was changed");
        node.cli(&format!("recover --yes --from {url}")).succeeds();
        assert_ne!(settle(&cluster.nodes), cluster.id);
        assert_eq!(cluster.nodes[0].etcd.get("last").unwrap().len(), 1);
        assert_eq!(
            node.reaches("voter")["supersedes"][0],
            format!("{:016x}", cluster.id)
        );
    });
}

#[test]
fn a_store_that_cannot_be_read_vetoes_founding_and_encryption_is_asked_for() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let store = S3::start(lab);
        // One snapshot is used throughout, so it must not be pruned meanwhile.
        let config = |number: u8, s3: String| {
            lab.config(&format!(
                "{}snapshots: {{every: 1s, keep: 100, s3: {s3}}}",
                founding(&[number])
            ))
        };
        let key = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
        let own_key = store.settings(
            "own/",
            &format!(", encryption: {{mode: sse-c, key: '{key}'}}"),
        );
        nodes[0].start(&config(1, own_key.replace(S3::SECRET, "wrong")));
        nodes[0].waits_for("snapshot-exists", "403 Forbidden (SignatureDoesNotMatch)");
        nodes[0].power_cut();
        nodes[0].start(&config(1, own_key));
        nodes[1].start(&config(
            2,
            store.settings("managed/", ", encryption: {mode: sse-s3}"),
        ));
        let newest = |node: &Node| {
            let status = node.until("has uploaded", |status| {
                status["snapshots"]["s3"]["newest"].is_string()
            });
            status["snapshots"]["s3"]["newest"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        let url = format!("s3://backups/own/{}", newest(&nodes[0]));
        // The second node must have uploaded too.
        newest(&nodes[1]);
        for prefix in ["own/", "managed/"] {
            let (_, entry) = store.objects(prefix).remove(0);
            assert!(
                entry["chunks"][0]["sse_type"]
                    .as_u64()
                    .is_some_and(|kind| kind > 0),
                "{entry}"
            );
        }
        nodes[0]
            .cli(&format!(
                "snapshot --stored {url} {}",
                lab.dir.join("copy.db").display()
            ))
            .succeeds();

        nodes[1].wipe();
        nodes[1].start(&lab.config(&format!(
            "{}snapshots: {{s3: {}}}",
            listing(&[2]),
            store.settings("own/", "")
        )));
        nodes[1].waits_for("needs-bootstrap", "");
        nodes[1]
            .cli(&format!("recover --yes --from {url}"))
            .fails_with("cannot read from s3://backups/own/: it answered 4");
    });
}
