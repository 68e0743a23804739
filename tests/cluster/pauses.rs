//! Whatever pauses a member takes the cluster's one turn.

use std::{fs, path::PathBuf, time::Instant};

use lab::{Cluster, Lab, ensure, eventually};

use crate::{
    in_lab,
    upkeep::{each_was_defragmented_in_turn, last_rewrite},
};

const REFUSAL: &str = "needs every voter healthy";

/// Makes a folder that holds only a stand-in for systemctl. Returns the folder, and the file that
/// records the stand-in's arguments.
fn stub_systemctl(lab: &Lab) -> (PathBuf, PathBuf) {
    let folder = lab.dir.join("stubs");
    let calls = lab.dir.join("systemctl-calls");
    fs::create_dir(&folder).unwrap();
    let stub = lab.script("systemctl", &format!(r#"echo "$*" >>{}"#, calls.display()));
    fs::rename(stub, folder.join("systemctl")).unwrap();
    (folder, calls)
}

#[test]
fn an_operators_defragmentation_needs_full_health_and_takes_turns() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.writer.pause();
        // Enough data that a rewrite takes a while.
        (0..10)
            .for_each(|number| eventually("ballast", || cluster.nodes[0].etcd.add_ballast(number)));
        let before = last_rewrite(&cluster.nodes[0]);
        cluster.nodes[2].power_cut();
        cluster.nodes[0].finds_cluster("degraded");
        cluster.nodes[0].talosctl("etcd defrag").fails_with(REFUSAL);
        assert_eq!(last_rewrite(&cluster.nodes[0]), before);

        cluster.nodes[2].start(&cluster.config);
        for node in &cluster.nodes {
            node.cli("status --wait 120s --cluster").succeeds();
        }
        let revision = eventually("the revision", || cluster.nodes[0].etcd.revision());
        std::thread::scope(|scope| {
            for node in &cluster.nodes {
                scope.spawn(|| node.talosctl("etcd defrag").succeeds());
            }
        });
        each_was_defragmented_in_turn(&cluster, revision);
        cluster.is_whole();
    });
}

#[test]
fn a_guarded_reboot_needs_full_health_and_stops_etcd() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let (stubs, calls) = stub_systemctl(lab);
        // The agent gets only the stand-in, so that a reboot cannot reach the real systemctl.
        let restart = |cluster: &mut Cluster, flags: &[&str]| {
            let node = &mut cluster.nodes[0];
            node.power_cut();
            node.spawn(
                node.agent()
                    .arg("--config")
                    .arg(&cluster.config)
                    .args(flags)
                    .env("PATH", &stubs),
            );
            cluster.is_whole();
        };
        restart(&mut cluster, &[]);
        cluster.nodes[0].cli("reboot").fails_with("--owns-machine");
        restart(&mut cluster, &["--owns-machine"]);

        let pid = cluster.nodes[0].etcd_pid();
        cluster.nodes[2].power_cut();
        cluster.nodes[0].finds_cluster("degraded");
        cluster.nodes[0].cli("reboot").fails_with(REFUSAL);
        assert_eq!(cluster.nodes[0].etcd_pid(), pid);
        assert!(!calls.exists());

        cluster.nodes[2].start(&cluster.config);
        cluster.nodes[0]
            .cli("status --wait 120s --cluster")
            .succeeds();
        cluster.nodes[0].cli("reboot").succeeds();
        eventually("the switch is called", || {
            let recorded = fs::read_to_string(&calls).unwrap_or_default();
            ensure(recorded == "--no-block reboot\n", recorded)
        });
        assert!(cluster.nodes[0].etcd_pid().is_none());

        restart(&mut cluster, &["--owns-machine"]);
    });
}

#[test]
fn a_turn_that_cannot_be_read_is_respected_and_then_cleared() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let etcd = &cluster.nodes[0].etcd;
        let from_a_later_release = r#"{"holder": "00000000000000aa", "address": "10.77.0.9", "change": {"kind": "unheard-of"}}"#;
        let written = Instant::now();
        eventually("the turn is taken", || {
            etcd.put("/quorumd/intent", from_a_later_release)
        });
        eventually("the turn is cleared", || {
            let found = etcd.get("/quorumd/intent")?;
            ensure(found.is_empty(), found)
        });
        assert!(
            written.elapsed().as_secs() >= 24,
            "its holder could still have been at work"
        );
    });
}
