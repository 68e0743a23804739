//! Two clusters with the same CAs, and a host of one that is listed in the other by mistake.

use std::fs;

use lab::{Lab, Node, ensure, founding, listing, settle, throughout};
use rustix::process::Signal;

use crate::in_lab;

fn named(lab: &Lab, name: &str, quorum: &str) -> String {
    let text = lab.config_text("advertisedSubnets: [10.77.0.0/24]", quorum);
    text.replace("cluster:\n", &format!("cluster:\n  clusterName: {name}\n"))
}

#[track_caller]
fn stays_alone(neighbour: &Node) {
    throughout("the neighbour gains no member", 3, || {
        ensure(neighbour.etcd.member_ids().len() == 1, ())
    });
}

#[test]
fn a_cluster_with_another_name_is_not_joined_and_is_forgotten() {
    in_lab(|lab| {
        let [mut neighbour, mut node] = lab.nodes([11, 1]);
        neighbour.start(&lab.file("theirs.yaml", named(lab, "theirs", &founding(&[11]))));
        let theirs = settle([&neighbour]);

        let config = lab.file("ours.yaml", named(lab, "ours", &founding(&[1, 11])));
        node.start(&config);
        node.waits_for("wrong-cluster", "theirs");
        stays_alone(&neighbour);

        // The neighbour has been called, and goes on calling back for a minute.
        fs::write(&config, named(lab, "ours", &founding(&[1]))).unwrap();
        node.signal(Signal::HUP);
        assert_ne!(settle([&node]), theirs);
    });
}

#[test]
fn a_call_from_the_neighbour_is_no_reason_to_join_it() {
    in_lab(|lab| {
        let [mut neighbour, mut node] = lab.nodes([11, 1]);
        neighbour.start(&lab.config(&listing(&[11, 1])));
        neighbour.waits_for("needs-bootstrap", "");
        neighbour.cli("bootstrap").succeeds();

        node.start(&lab.config(&founding(&[1, 2, 3])));
        node.waits_for("wrong-cluster", "calls this node");
        stays_alone(&neighbour);
    });
}

#[test]
fn a_spare_forgets_the_cluster_that_a_wrong_entry_led_it_to() {
    in_lab(|lab| {
        let [mut neighbour, mut node] = lab.nodes([11, 1]);
        neighbour.start(&lab.config(&founding(&[11])));
        settle([&neighbour]);
        let text = |numbers: &[u8]| {
            let quorum = format!("size: 1\n{}", listing(numbers));
            lab.config_text("advertisedSubnets: [10.77.0.0/24]", &quorum)
        };
        let config = lab.file("config.yaml", text(&[11]));
        node.start(&config);
        node.reaches("standby");

        fs::write(&config, text(&[2])).unwrap();
        node.signal(Signal::HUP);
        node.until("has forgotten the neighbour", |status| {
            status["clusterId"].is_null() && !status["peers"].to_string().contains("10.77.0.11")
        });
    });
}
