//! The agent on real etcd 3.6 and 3.7: `make test-newer-etcd ETCD_3_6_DIR=... ETCD_3_7_DIR=...`.
//!
//! The other tests cannot fetch these releases, and make do with scripts that claim their versions.

use std::process::ExitCode;

use lab::{Cluster, Installation, Lab, Node, Watch, ensure, founding, settle, soak, throughout};

fn main() -> ExitCode {
    lab::program(3600, |lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let installation = Installation::on(&mut nodes);
        for minor in [6, 7] {
            nodes = case(
                &format!("3.{minor} founds, and heals a wipe"),
                nodes,
                &installation,
                minor,
                heal_a_wipe,
            );
        }
        nodes = case(
            "3.5 is upgraded to 3.7 by way of 3.6",
            nodes,
            &installation,
            5,
            |cluster| {
                upgrade(cluster, &installation);
            },
        );
        case(
            "a recovery cancels a downgrade",
            nodes,
            &installation,
            6,
            recover_during_a_downgrade,
        );
    })
}

/// Runs the body on a new cluster of this minor version, and gives the hosts back empty.
fn case(
    name: &str,
    nodes: [Node; 3],
    installation: &Installation,
    minor: u32,
    body: impl FnOnce(&mut Cluster),
) -> [Node; 3] {
    install(installation, minor);
    let lab = nodes[0].lab.clone();
    let mut cluster = Cluster::start(nodes, lab.file("config.yaml", config(&lab, "")));
    cluster
        .nodes
        .iter()
        .for_each(|node| node.knows_cluster_release(minor));
    body(&mut cluster);
    println!("ok: {name}");
    cluster.writer.pause();
    cluster.nodes.iter_mut().for_each(Node::wipe);
    cluster.nodes
}

fn config(lab: &Lab, flags: &str) -> String {
    lab.config_with_flags(flags, &(founding(&[1, 2, 3]) + &soak(3)))
}

fn install(installation: &Installation, minor: u32) {
    installation.link(&format!("etcd-3.{minor}/etcd"));
}

fn set_flags(cluster: &Cluster, flags: &str) {
    cluster.reload(&config(&cluster.nodes[0].lab, flags));
}

fn rolls_to(cluster: &Cluster, minor: u32) {
    let release = format!("3.{minor}.");
    cluster.rolls_until(|node| {
        node.etcd
            .version()
            .is_ok_and(|version| version.starts_with(&release))
    });
    cluster
        .nodes
        .iter()
        .for_each(|node| node.knows_cluster_release(minor));
}

/// Demands that every node gives this reason for leaving its etcd running.
fn holds_back(cluster: &Cluster, reason: &str, change: impl FnOnce()) {
    let pids = cluster.etcd_pids();
    change();
    for node in &cluster.nodes {
        node.warns(reason);
        node.finds_cluster("held-back");
    }
    throughout("no member restarts", 5, || {
        ensure(cluster.etcd_pids() == pids, ())
    });
}

fn heal_a_wipe(cluster: &mut Cluster) {
    cluster.nodes[2].wipe();
    cluster.nodes[2].start(&cluster.config);
    cluster.becomes(&cluster.nodes);
}

fn upgrade(cluster: &Cluster, installation: &Installation) {
    let watch = Watch::start(&cluster.nodes);
    set_flags(cluster, "enable-v2: false");
    cluster.rolls_until(|node| node.has_flag("--enable-v2"));
    holds_back(cluster, "enable-v2", || install(installation, 6));
    set_flags(cluster, "");
    rolls_to(cluster, 6);

    // 3.7 cannot decode what 3.5 wrote to the log, so 3.6 has to make a raft snapshot first.
    holds_back(cluster, "snapshot-count", || install(installation, 7));
    install(installation, 6);
    set_flags(cluster, "snapshot-count: 1");
    cluster.rolls_until(|node| node.has_flag("--snapshot-count=1\n"));
    install(installation, 7);
    rolls_to(cluster, 7);
    watch.saw_one_down_at_most();
}

/// No empty member can start while a downgrade is enabled, so the others join only if it was
/// cancelled.
fn recover_during_a_downgrade(cluster: &mut Cluster) {
    cluster.nodes[0].etcd.set_downgrade(Some("3.5"));
    cluster.quiesce(0);
    cluster.nodes[1..].iter_mut().for_each(Node::wipe);
    cluster.nodes[0].waits_for("no-quorum", "");
    cluster.nodes[0].cli("recover --yes").succeeds();
    cluster.nodes[1..]
        .iter_mut()
        .for_each(|node| node.start(&cluster.config));
    assert_ne!(settle(&cluster.nodes), cluster.id);
    cluster.writer.check(&cluster.nodes);
}
