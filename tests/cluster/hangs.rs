//! An etcd, a binary or a disk that hangs.

use std::{fs, process::Command};

use lab::{Cluster, Installation, Node, eventually, founding, run, settle};
use rustix::process::Signal;

use crate::in_lab;

#[test]
fn a_frozen_etcd_is_restarted_with_or_without_a_quorum() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[0].power_cut();
        let frozen = cluster.nodes[1].freeze_etcd();
        settle_on_two(&cluster.nodes[1], &cluster.nodes[2]);
        assert_ne!(cluster.nodes[1].etcd_pid(), frozen);
        cluster.nodes[0].start(&cluster.config);
        cluster.is_whole();
    });
}

fn settle_on_two(first: &Node, second: &Node) {
    eventually("both take a write", || {
        first.etcd.put("probe", "")?;
        second.etcd.put("probe", "")
    });
}

#[test]
fn a_binary_that_hangs_does_not_keep_the_one_that_served_from_starting() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        let _installation = Installation::on(&mut nodes);
        let [node] = &mut nodes;
        node.start(&lab.config(&founding(&[1])));
        node.keeps_a_setup();

        fs::rename(
            lab.script("hangs", "exec /bin/sleep 600"),
            &node.etcd_binary,
        )
        .unwrap();
        node.warns("--version");
        let killed = node.etcd_pid();
        node.kill_etcd();
        // The binary is given up on only later, so this start did not wait for that.
        node.until("serves beside the unanswered question", |status| {
            let is_new = node.etcd_pid().is_some_and(|pid| Some(pid) != killed);
            is_new
                && status["blocker"].is_null()
                && status["warnings"].to_string().contains("waiting for")
        });
    });
}

#[test]
fn a_disk_that_hangs_is_named_and_the_agent_goes_on_once_it_answers() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.config(&founding(&[1])));
        let id = settle([&node]);

        // To open a named pipe blocks until its other end is opened. This one passes for the oldest
        // segment of the WAL.
        let pipe = node.data_path("wal/0.wal");
        run(Command::new("mkfifo").arg(&pipe)).succeeds();
        node.kill_etcd();
        node.waits_for("disk", "does not answer");
        let status = node.status().unwrap();
        assert!(status["viewAgeSeconds"].as_u64().unwrap() >= 5, "{status}");
        assert_eq!(status["etcdRunning"], false);
        assert!(node.cli("status").succeeds().contains(" s ago"));

        let other_end = fs::File::options().write(true).open(&pipe).unwrap();
        fs::remove_file(&pipe).unwrap();
        drop(other_end);
        assert_eq!(settle([&node]), id);
    });
}

#[test]
fn an_agent_whose_disk_hangs_still_stops_on_a_signal() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let log = node.root.join("var/log/quorumd/etcd.log");
        fs::create_dir_all(log.with_file_name("")).unwrap();
        run(Command::new("mkfifo").arg(&log)).succeeds();
        node.start(&lab.config(&founding(&[1])));
        node.waits_for("disk", "start etcd");
        assert!(node.end_agent(Signal::TERM).success());
    });
}
