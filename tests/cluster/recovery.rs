//! A new cluster after quorum is lost for good.

use std::{
    fs,
    process::{Command, Stdio},
};

use lab::{Cluster, Node, ensure, eventually, founding, listing, run, settle};
use rustix::process::Signal;
use serde_json::json;

use crate::{in_lab, no_etcd};

#[test]
fn only_the_node_that_is_furthest_ahead_recovers_and_the_others_follow() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[0]
            .cli("recover --yes")
            .fails_with("has a quorum");
        cluster.nodes[2].power_cut();
        cluster.writer.await_more();
        cluster.quiesce(0);
        cluster.nodes[1].power_cut();
        cluster.nodes[0].waits_for("no-quorum", "");
        let revision = cluster.nodes[0].etcd.revision().unwrap();
        // The two agents reach each other, and their members do not.
        cluster.nodes[0].block(cluster.nodes[2].address(), "2380");
        cluster.nodes[2].block(cluster.nodes[0].address(), "2380");
        cluster.nodes[2].start(&cluster.config);
        cluster.nodes[2].waits_for("no-quorum", "");
        cluster.nodes[2]
            .cli("recover --yes")
            .fails_with("10.77.0.1 is further ahead");
        let asked = cluster.nodes[0].cli("recover");
        assert!(asked.stdout.contains("10.77.0.3"), "{asked:?}");
        assert!(asked.stdout.contains("Later ones may be lost"), "{asked:?}");
        asked.fails_with("nothing was changed");

        cluster.nodes[0].cli("recover --yes").succeeds();
        cluster.nodes.iter().for_each(Node::reconnect);
        cluster.nodes[1].start(&cluster.config);
        assert_ne!(settle(&cluster.nodes), cluster.id);
        cluster.writer.check(&cluster.nodes);
        for node in &cluster.nodes {
            // A join that began while the peer port was blocked leaves an `-unused` folder, which
            // never held a write.
            let mut kept = node.set_aside();
            kept.retain(|name| !name.ends_with("-unused"));
            assert_eq!(kept, ["0001-superseded"]);
        }
        let etcd = &cluster.nodes[1].etcd;
        assert!(etcd.revision().unwrap() >= revision + 1_000_000_000);
        assert!(
            etcd.call("kv/range", json!({"key": "AA==", "revision": revision}))
                .unwrap_err()
                .contains("compacted")
        );
    });
}

#[test]
fn writes_that_are_only_in_the_log_survive_and_so_does_a_power_cut_at_any_step() {
    in_lab(|lab| {
        // With this flag etcd commits its database only when asked, so the last writes are in the
        // log alone.
        let etcd = format!(
            "advertisedSubnets: [{}]\nextraArgs: {{backend-batch-interval: 1h}}",
            lab::SUBNET
        );
        let config = lab.file("config.yaml", lab.config_text(&etcd, &founding(&[1, 2, 3])));
        let mut cluster = Cluster::start(lab.nodes([1, 2, 3]), config);

        eventually("a write", || {
            cluster.nodes[0].etcd.put("kept/only-in-the-log", "")
        });
        cluster.writer.await_more();
        cluster.quiesce(0);
        cluster.nodes[1..].iter_mut().for_each(Node::wipe);
        cluster.nodes[0].waits_for("no-quorum", "");
        // etcd notes a commit in its log with the next entry, or when it stops.
        let node = &mut cluster.nodes[0];
        let lib = lab.dir.join("n1/var/lib");
        let database = fs::read(lib.join("etcd/member/snap/db")).unwrap();
        node.end_agent(Signal::TERM);
        assert!(!String::from_utf8_lossy(&database).contains("only-in-the-log"));
        fs::write(lib.join("etcd/member/snap/db"), database).unwrap();

        let stages = [
            "recovery/copy",
            "recovery/snapshot.db",
            "recovery/restored",
            "recovery/ready",
            "../quorumd/set-aside",
        ];
        for (index, stage) in stages.iter().enumerate() {
            node.start(&cluster.config);
            node.waits_for("no-quorum", "");
            assert!(
                !lib.join("etcd/recovery").exists(),
                "the cut before {stage} changed something"
            );
            assert!(
                node.set_aside().is_empty(),
                "the cut before {stage} changed something"
            );
            let mut command = Command::new(&lab.quorumd);
            let mut recover = command
                .args(["recover", "--yes", "--root"])
                .arg(&node.root)
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            // Poll without sleeping, since some stages last only a moment. If one is missed, cut at
            // the next.
            while !stages[index..]
                .iter()
                .any(|stage| lib.join("etcd").join(stage).exists())
            {
                assert!(
                    recover.try_wait().unwrap().is_none(),
                    "it ended before {stage}"
                );
            }
            node.power_cut();
            recover.wait().unwrap();
            if !fs::read_to_string(lib.join("quorumd/state.json"))
                .unwrap()
                .contains(&format!("{:016x}", cluster.id))
            {
                break;
            }
        }
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        assert_ne!(settle(&cluster.nodes), cluster.id);
        cluster.writer.check(&cluster.nodes);
        assert_eq!(cluster.nodes[1].etcd.get("kept/only").unwrap().len(), 1);
        assert_eq!(cluster.nodes[0].set_aside(), ["0001-superseded"]);
    });
}

#[test]
fn a_damaged_snapshot_changes_nothing_and_a_database_copy_needs_no_quorum() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let path = |name: &str| lab.dir.join(name).display().to_string();
        cluster.quiesce(0);
        cluster.nodes[1..].iter_mut().for_each(Node::power_cut);
        let node = &cluster.nodes[0];
        node.waits_for("no-quorum", "");
        node.cli(&format!("snapshot --database {}", path("copy.db")))
            .succeeds();
        let good = fs::read(path("copy.db")).unwrap();
        let pid = node.etcd_pid();
        let database = &good[..good.len() - 32];
        let mut flipped = good.clone();
        flipped[good.len() - 100] ^= 1;
        let mut scrambled = database.to_vec();
        scrambled[8192..].fill(0x55);
        for (name, content) in [
            ("flipped", &flipped[..]),
            ("short", &good[..12288]),
            ("bare", database),
            ("scrambled", &scrambled),
        ] {
            fs::write(path(name), content).unwrap();
        }
        node.cli(&format!("recover --yes --from {}", path("flipped")))
            .fails_with("damaged");
        node.cli(&format!("recover --yes --from {}", path("bare")))
            .fails_with("no hash");
        node.cli(&format!(
            "recover --yes --skip-hash-check --from {}",
            path("short")
        ))
        .fails_with("not a whole etcd database");
        node.cli(&format!(
            "recover --yes --skip-hash-check --from {}",
            path("scrambled")
        ))
        .fails_with("Nothing was changed");
        node.talosctl(&format!("bootstrap --recover-from {}", path("flipped")))
            .fails_with("damaged");
        assert_eq!(node.etcd_pid(), pid);
        assert!(node.set_aside().is_empty());

        // Recover on a new node, and send the request through another one.
        let [mut fresh] = lab.nodes([4]);
        fresh.start(&lab.config(&listing(&[1, 4])));
        fresh.waits_for("no-quorum", "");
        let mut talosctl = lab.talosctl("os:admin");
        talosctl.args([
            "-e",
            "10.77.0.1",
            "-n",
            "10.77.0.4",
            "bootstrap",
            "--recover-skip-hash-check",
            "--recover-from",
            &path("bare"),
        ]);
        run(&mut talosctl).succeeds();
        assert_ne!(settle([&fresh, node]), cluster.id);
        cluster.writer.check([&fresh]);
    });
}

#[test]
fn a_second_recovery_from_an_older_snapshot_does_not_lower_the_revision() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let snapshot = lab.dir.join("old.db").display().to_string();
        node.start(&lab.config(&founding(&[1])));
        node.cli("status --wait 120s").succeeds();
        node.cli(&format!("snapshot {snapshot}")).succeeds();

        let mut reached = 0;
        for _ in 0..2 {
            node.wipe();
            node.start(&lab.config(&listing(&[1])));
            node.waits_for("needs-bootstrap", "");
            node.cli(&format!("recover --yes --from {snapshot}"))
                .succeeds();
            let revision = eventually("its revision", || node.etcd.revision());
            assert!(
                revision > reached,
                "the revision fell from {reached} to {revision}"
            );
            (0..30).for_each(|_| eventually("a write", || node.etcd.put("later", "")));
            reached = eventually("its revision", || node.etcd.revision());
        }
    });
}

#[test]
fn a_cluster_that_was_only_cut_off_keeps_its_data_and_reports_the_split() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        cluster.writer.aim_at(&cluster.nodes[1..]);
        cluster.nodes[0].cut_off();
        cluster.nodes[0].waits_for("no-quorum", "");
        cluster.nodes[0].cli("recover --yes").succeeds();
        cluster.nodes[0].reconnect();
        cluster.nodes[1..]
            .iter()
            .for_each(|node| node.waits_for("split-cluster", "still has a quorum"));
        cluster.nodes[0].warns("split-cluster");
        cluster.writer.await_more();
        cluster.writer.check(&cluster.nodes[1..]);
        assert!(
            cluster.nodes[1..]
                .iter()
                .all(|node| node.set_aside().is_empty())
        );
    });
}

#[test]
fn an_etcd_that_cannot_restore_is_named_before_anything_stops() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        nodes[0].etcd_binary = lab.tool("etcd-3.4/etcd");
        nodes[0].start(&lab.config(&listing(&[1])));
        nodes[0].waits_for("needs-bootstrap", "");
        nodes[0].cli("recover --yes").fails_with("3.4.27");
        eventually("no etcd runs", || {
            no_etcd(&nodes).and(ensure(nodes[0].set_aside().is_empty(), ()))
        });
    });
}
