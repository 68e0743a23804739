//! Planned changes to a running cluster.

use std::fs;

use lab::{
    Build, Cluster, Installation, Node, Watch, ensure, eventually, founding, listing, settle, soak,
    throughout,
};
use rustix::process::Signal;
use serde_json::json;

use crate::in_lab;

const KEEP_ALARMS: &str = "upkeep: {disarm: false}";

fn set_extra_args(cluster: &Cluster, flags: &str) {
    let quorum = founding(&[1, 2, 3]) + &soak(1) + KEEP_ALARMS;
    cluster.reload(&cluster.nodes[0].lab.config_with_flags(flags, &quorum));
}

#[test]
fn a_restart_waits_for_full_health_and_rolls() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let before = cluster.etcd_pids();
        let watch = Watch::start(&cluster.nodes);
        cluster.nodes[2].cut_off();
        set_extra_args(&cluster, "snapshot-count: 7777");
        cluster.nodes[0].warns("when its turn comes");
        cluster.nodes[2].waits_for("no-quorum", "");
        throughout(
            "no member restarts, not even the one that is cut off",
            12,
            || ensure(cluster.etcd_pids() == before, ()),
        );
        cluster.nodes[0]
            .cli("status --wait 0s --cluster")
            .fails_with("degraded");
        cluster.nodes[2].reconnect();
        cluster.rolls_until(|node| node.has_flag("7777"));
        watch.saw_one_down_at_most();
    });
}

#[test]
fn a_restart_rolls_under_the_nospace_alarm() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, KEEP_ALARMS);
        let alarm = |action| {
            cluster.nodes[0]
                .etcd
                .alarm(action, "NOSPACE", cluster.members[0])
        };
        alarm("ACTIVATE");
        cluster.nodes.iter().for_each(|node| node.warns("NOSPACE"));

        let watch = Watch::start(&cluster.nodes);
        set_extra_args(&cluster, "quota-backend-bytes: 4000000000");
        let has_flag = |node: &Node| node.has_flag("4000000000");
        eventually("every member has the larger quota", || {
            ensure(cluster.nodes.iter().all(has_flag), ())
        });
        alarm("DEACTIVATE");
        cluster.rolls_until(has_flag);
        watch.saw_one_down_at_most();
    });
}

#[test]
fn etcd_is_upgraded_under_writes_and_not_downgraded() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let installation = Installation::on(&mut nodes);
        installation.link("etcd-3.4/etcd");
        let mut cluster = Cluster::start(nodes, lab.config(&(founding(&[1, 2, 3]) + &soak(1))));

        let watch = Watch::start(&cluster.nodes);
        installation.link("etcd-3.5/etcd");
        let runs_3_5 = |node: &Node| {
            node.etcd
                .version()
                .is_ok_and(|version| version.starts_with("3.5."))
        };
        cluster.rolls_until(runs_3_5);
        watch.saw_one_down_at_most();
        cluster
            .nodes
            .iter()
            .for_each(|node| node.knows_cluster_release(5));

        installation.link("etcd-3.4/etcd");
        cluster
            .nodes
            .iter()
            .for_each(|node| node.warns("would be a downgrade"));
        cluster.nodes[0].power_cut();
        cluster.nodes[0].start(&cluster.config);
        cluster.is_whole();
        cluster.nodes[0].warns("would be a downgrade");
        assert!(runs_3_5(&cluster.nodes[0]));

        // With no quorum to ask and no state of the agent's, the data itself says which version it
        // is.
        cluster.nodes.iter_mut().for_each(Node::power_cut);
        fs::remove_dir_all(cluster.nodes[0].root.join("var/lib/quorumd")).unwrap();
        for node in &cluster.nodes[1..] {
            fs::remove_dir_all(node.root.join("var/lib/quorumd/binaries")).unwrap();
        }
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        cluster
            .nodes
            .iter()
            .for_each(|node| node.waits_for("etcd-version", "would be a downgrade"));
        crate::no_etcd(&cluster.nodes).unwrap();
        installation.link("etcd-3.5/etcd");
        cluster.is_whole();
    });
}

#[test]
fn a_cluster_grows_to_five_and_shrinks_back() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let mut more = lab.nodes([4, 5]);
        let sized = |size: u8| lab.config(&format!("size: {size}\n{}", listing(&[1, 2, 3, 4, 5])));
        let larger = sized(5);
        more.iter_mut().for_each(|node| node.start(&larger));
        cluster.becomes(cluster.nodes.iter().chain(&more));
        cluster.nodes[0].warns("is configured with size 5, and this node with 3");

        fs::rename(sized(3), &larger).unwrap();
        more.iter().for_each(|node| node.signal(Signal::HUP));
        cluster.nodes[0].until("finds all agreed", |status| status["warnings"] == json!([]));
        assert_eq!(
            cluster.nodes[0].etcd.member_ids().len(),
            5,
            "lowering size removed a member"
        );
        for node in &more {
            node.cli("leave").succeeds();
        }
        cluster.is_whole();
    });
}

#[test]
fn a_skipped_minor_version_is_refused_before_etcd_starts() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        let config = lab.config(&founding(&[1]));
        let installation = Installation::on(&mut nodes);
        let [mut node] = nodes;
        node.start(&config);
        node.knows_cluster_release(5);
        node.keeps_a_setup();
        node.power_cut();

        installation.install("too-new", Build::Claims("3.7.1"));
        node.start(&config);
        settle([&node]);
        node.warns("would skip a minor version");
        assert!(node.runs_build(Installation::FIRST));

        node.power_cut();
        fs::remove_dir_all(node.root.join("var/lib/quorumd/binaries")).unwrap();
        node.start(&config);
        node.waits_for("etcd-version", "would skip a minor version");
        assert!(installation.launches_of("too-new").is_empty());
    });
}
