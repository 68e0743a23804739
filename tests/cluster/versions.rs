//! The rules between etcd's releases, with scripts that claim to be other ones.

use std::{fs, path::Path, sync::Arc};

use lab::{
    Build, Cluster, Installation, Lab, Node, ensure, eventually, founding, listing, settle, soak,
    throughout,
};
use rustix::process::Signal;

use crate::{checks::holds_back, in_lab};

fn config(lab: &Lab, flags: &str) -> String {
    lab.config_with_flags(flags, &(founding(&[1]) + &soak(1)))
}

/// A cluster of one, on a build that claims this version.
fn lone_member(lab: &Arc<Lab>, version: &'static str, config: &Path) -> (Node, Installation) {
    let mut nodes = lab.nodes([1]);
    let installation = Installation::on(&mut nodes);
    installation.install(version, Build::Claims(version));
    let [mut node] = nodes;
    node.start(config);
    node.cli("status --wait 120s --cluster").succeeds();
    node.knows_cluster_release(5);
    node.keeps_a_setup();
    (node, installation)
}

#[track_caller]
fn moves_to(node: &Node, build: &str) {
    eventually(&format!("it runs {build}"), || {
        ensure(node.runs_build(build), ())
    });
    node.cli("status --wait 120s --cluster").succeeds();
    assert!(node.runs_build(build), "it went back");
}

#[test]
fn etcd_3_6_waits_until_the_member_has_run_a_late_3_5() {
    in_lab(|lab| {
        let (node, installation) =
            lone_member(lab, "3.5.16", &lab.file("config.yaml", config(lab, "")));
        let install = |version| installation.install(version, Build::Claims(version));
        holds_back(&node, "3.5.26", || install("3.6.5"));
        holds_back(&node, "would skip a minor version", || install("3.7.1"));
        assert!(installation.launches_of("3.6.5").is_empty());

        for version in ["3.5.26", "3.6.5"] {
            install(version);
            moves_to(&node, version);
        }
    });
}

#[test]
fn a_release_that_has_dropped_a_flag_waits_until_the_config_drops_it() {
    in_lab(|lab| {
        let path = lab.file("config.yaml", config(lab, "enable-v2: false"));
        let (node, installation) = lone_member(lab, "3.5.30", &path);
        holds_back(&node, "enable-v2", || {
            installation.install("3.6.5", Build::Claims("3.6.5"))
        });
        fs::write(&path, config(lab, "")).unwrap();
        node.signal(Signal::HUP);
        moves_to(&node, "3.6.5");
    });
}

#[test]
fn no_member_is_removed_or_added_while_a_downgrade_is_enabled() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let [mut fourth] = lab.nodes([4]);
        cluster
            .nodes
            .iter()
            .for_each(|node| node.knows_cluster_release(5));
        cluster.nodes[0].etcd.set_downgrade(Some("3.4"));

        fourth.start(&lab.config(&format!("size: 4\n{}", listing(&[1, 2, 3, 4]))));
        fourth.waits_for("downgrading", "");
        assert_eq!(cluster.nodes[0].etcd.member_ids(), cluster.members);
        fourth.wipe();

        cluster.nodes[2].wipe();
        cluster.nodes[2].start(&cluster.config);
        cluster.nodes[2].waits_for("downgrading", "");
        // etcd itself refuses changes for the first 5 s.
        throughout("the members stay", 7, || {
            let members = cluster.nodes[0].etcd.member_ids();
            ensure(members == cluster.members, members)
        });

        cluster.nodes[0].etcd.set_downgrade(None);
        assert_eq!(settle(&cluster.nodes), cluster.id);
        cluster.writer.check(&cluster.nodes);
    });
}
