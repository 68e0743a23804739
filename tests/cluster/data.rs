//! Each state that the data directory and its disk can be in.

use std::{fs, path::Path};

use lab::{Bare, Cluster, Node, Writer, founding, mount, run, settle, throughout};

use crate::{in_lab, no_etcd};

#[test]
fn data_with_no_agent_state_is_adopted() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let id = Bare::cluster(&mut nodes);
        let writer = Writer::start(&nodes);
        let members = nodes[0].etcd.member_ids();
        writer.await_more();
        nodes.iter_mut().for_each(Node::power_cut);
        let config = lab.config(&founding(&[1, 2, 3]));
        nodes.iter_mut().for_each(|node| node.start(&config));
        Cluster {
            nodes,
            config,
            id,
            members,
            writer,
        }
        .is_whole();
    });
}

#[test]
fn a_node_that_lost_only_its_data_never_founds() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        let config = lab.config(&founding(&[1]));
        nodes[0].start(&config);
        nodes[0].cli("status --wait 120s").succeeds();
        nodes[0].power_cut();
        fs::remove_dir_all(nodes[0].root.join("var/lib/etcd")).unwrap();
        nodes[0].start(&config);
        nodes[0].waits_for("peers-unreachable", "this node has seen cluster");
        nodes[0].cli("bootstrap").fails_with("already exists");
        no_etcd(&nodes).unwrap();
    });
}

#[test]
fn a_database_with_no_wal_is_set_aside_and_the_node_joins_anew() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[0].power_cut();
        fs::remove_dir_all(cluster.nodes[0].root.join("var/lib/etcd/member/wal")).unwrap();
        cluster.nodes[0].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        assert_eq!(cluster.nodes[0].set_aside(), ["0001-incomplete"]);
    });
}

#[test]
fn data_that_cannot_be_read_is_left_alone() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        let segment = nodes[0]
            .root
            .join("var/lib/etcd/member/wal/0000000000000000-0000000000000000.wal");
        fs::create_dir_all(segment.parent().unwrap())
            .and_then(|()| fs::write(&segment, "not a log at all"))
            .unwrap();
        nodes[0].start(&lab.config(&founding(&[1])));
        nodes[0].waits_for("data-unreadable", ".wal");
        throughout("no etcd starts", 1, || no_etcd(&nodes));
        assert_eq!(fs::read_to_string(segment).unwrap(), "not a log at all");
    });
}

#[test]
fn power_may_fail_at_any_point_of_a_first_start() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let config = lab.config(&founding(&[1]));
        let stages = [
            "quorumd/state.json",
            "etcd",
            "etcd/member/snap/db",
            "etcd/member/wal.tmp",
            "etcd/member/wal",
        ];
        for (index, stage) in stages.iter().enumerate() {
            let lib = node.root.join("var/lib");
            node.start(&config);
            // Poll without sleeping, since some stages last a millisecond. If one is missed, cut at
            // the next.
            while !stages[index..].iter().any(|stage| lib.join(stage).exists()) {
                assert!(node.is_on());
            }
            node.power_cut();
            println!("power was cut at {stage}");
            node.start(&config);
            settle([&node]);
            node.wipe();
        }
    });
}

#[test]
fn a_full_or_read_only_disk_is_named_and_damages_nothing() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let config = lab.config(&founding(&[1]));
        let var = node.root.join("var");
        fs::create_dir(&var).unwrap();
        mount("-t tmpfs -o size=300m,mode=755 tmpfs", &var);
        let fill = |path: &Path| {
            run(std::process::Command::new("dd")
                .arg("if=/dev/zero")
                .arg(format!("of={}", path.display()))
                .arg("bs=64k"))
        };

        fill(&var.join("filler"));
        node.start(&config);
        node.waits_for("disk", "is full");
        fs::remove_file(var.join("filler")).unwrap();
        let id = settle([&node]);
        node.etcd.put("kept", "yes").unwrap();

        node.power_cut();
        mount("-o remount,bind,ro", &var);
        node.start(&config);
        node.waits_for("disk", "read-only");
        mount("-o remount,bind,rw", &var);
        assert_eq!(settle([&node]), id);
        assert_eq!(node.etcd.get("kept").unwrap().len(), 1);
    });
}
