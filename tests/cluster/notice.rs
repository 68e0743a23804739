//! Trouble that `status` names early, and by its true cause.

use lab::{Node, ensure, eventually, founding, listing, settle};

use crate::in_lab;

#[test]
fn a_path_that_drops_full_size_packets_is_named_in_the_hint() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let config = lab.config(&listing(&[1, 2]));
        nodes[0].start(&config);
        nodes[0].waits_for("needs-bootstrap", "");
        nodes[0].cli("bootstrap").succeeds();
        eventually("a large write", || nodes[0].etcd.add_ballast(0));

        nodes.iter().for_each(Node::send_single_packets);
        nodes[1].limit_path(1400);
        nodes[1].start(&config);
        nodes[1].until("names the MTU", |status| {
            status["blocker"]["hint"].to_string().contains("MTU")
        });

        nodes[1].limit_path(1500);
        settle(&nodes);
        nodes[1].until("has no warning left", |status| {
            !status["warnings"].to_string().contains("MTU")
        });
    });
}

#[test]
fn a_filling_disk_a_filling_quota_and_stale_snapshots_draw_warnings() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.mount_disk();
        let quorum = founding(&[1]) + "snapshots: {every: 2s}";
        let text = lab.config_with_flags("quota-backend-bytes: 33554432", &quorum);
        node.start(&lab.file("config.yaml", text));
        let status = node.until("has a snapshot", |status| {
            status["snapshots"]["local"]["newest"].is_string()
        });
        assert_eq!(status["warnings"], serde_json::json!([]));

        let mut number = 0;
        eventually("the database has grown", || {
            number += 1;
            node.etcd.add_ballast(number)?;
            let size = node.etcd.size()?;
            ensure(size > 26 << 20, size)
        });
        node.warns("over 80% of its quota");

        node.fill_disk(100 << 20);
        node.warns("disk is nearly full");
        node.warns("local snapshots are stale");
        assert!(node.status().unwrap()["blocker"].is_null());

        node.free_disk();
        node.until("warns only of the quota", |status| {
            status["warnings"].as_array().unwrap().len() == 1
        });
    });
}
