//! Defragmentation and alarms.

use std::{fs, sync::Arc, time::SystemTime};

use lab::{Cluster, Lab, Node, Watch, ensure, eventually, founding, soak, throughout};
use rustix::process::Signal;
use serde_json::Value;

use crate::in_lab;

const MIB: u64 = 1 << 20;

fn quota_config(lab: &Lab, mebibytes: u64, more: &str) -> String {
    lab.config_with_flags(
        &format!("quota-backend-bytes: {}", mebibytes * MIB),
        &(founding(&[1, 2, 3]) + more),
    )
}

/// Founds a cluster, and fills it until its data reaches the quota.
fn with_quota(lab: &Arc<Lab>, more: &str) -> Cluster {
    let cluster = Cluster::start(
        lab.nodes([1, 2, 3]),
        lab.file("config.yaml", quota_config(lab, 12, more)),
    );
    cluster.nodes[0].etcd.fill();
    cluster.nodes.iter().for_each(|node| node.warns("NOSPACE"));
    cluster
}

/// When a member's database was last rewritten. etcd makes a new file, fills it, and renames it
/// over the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rewrite {
    began: SystemTime,
    ended: SystemTime,
}

pub fn last_rewrite(node: &Node) -> Rewrite {
    let folder = node.root.join("var/lib/etcd/member/snap");
    let began = fs::metadata(folder.join("db"))
        .and_then(|file| file.created())
        .unwrap();
    let ended = fs::metadata(folder)
        .and_then(|folder| folder.modified())
        .unwrap();
    Rewrite { began, ended }
}

/// Demands that, from this revision on, each member took a turn to be defragmented, and that no two
/// were at once.
pub fn each_was_defragmented_in_turn(cluster: &Cluster, from: u64) {
    let intents = eventually("the intent's history", || {
        cluster.nodes[0].etcd.history("/quorumd/intent", from)
    });
    let claims: Vec<Value> = intents
        .iter()
        .map(|intent| serde_json::from_str(intent).unwrap())
        .collect();
    for member in &cluster.members {
        let is_its_turn = |claim: &Value| {
            claim["change"]["kind"] == "defragment"
                && claim["change"]["member"] == format!("{member:016x}")
        };
        assert!(
            claims.iter().any(is_its_turn),
            "{member:016x} took no turn: {intents:?}"
        );
    }
    let mut rewrites = cluster.nodes.each_ref().map(last_rewrite);
    rewrites.sort();
    assert!(
        rewrites
            .windows(2)
            .all(|pair| pair[0].ended <= pair[1].began),
        "{rewrites:?}"
    );
}

#[test]
fn members_are_defragmented_one_at_a_time_in_full_health_and_the_leader_last() {
    in_lab(|lab| {
        // The long election timeout keeps a busy machine from changing the leader.
        let config = |more: &str| {
            lab.config_with_flags("election-timeout: 4000", &(founding(&[1, 2, 3]) + more))
        };
        let without_upkeep = lab.file("config.yaml", config("upkeep: {defragment: false}"));
        let mut cluster = Cluster::start(lab.nodes([1, 2, 3]), without_upkeep);
        cluster.writer.pause();
        (0..40)
            .for_each(|number| eventually("ballast", || cluster.nodes[0].etcd.add_ballast(number)));
        cluster.nodes[0].etcd.drop_ballast();
        // The leader waits only for members that are due, so all have to be due before any may
        // begin.
        for node in &cluster.nodes {
            eventually("the compaction has freed the file", || {
                // etcd counts a page as free only after a later transaction.
                node.etcd.put("probe", "")?;
                node.etcd
                    .size_in_use()
                    .and_then(|size| ensure(size < 2 * MIB, size))
            });
        }

        let leader = cluster.leader();
        let down = (leader + 1) % 3;
        let revision = eventually("the revision", || cluster.nodes[leader].etcd.revision());
        let before = cluster.nodes.each_ref().map(last_rewrite);
        cluster.nodes[down].power_cut();
        fs::write(&cluster.config, config("")).unwrap();
        for index in (0..3).filter(|index| *index != down) {
            cluster.nodes[index].signal(Signal::HUP);
        }
        throughout("nobody pauses while a voter is down", 4, || {
            ensure(cluster.nodes.each_ref().map(last_rewrite) == before, ())
        });

        cluster.nodes[down].start(&cluster.config);
        for node in &cluster.nodes {
            eventually("the file has shrunk", || {
                node.etcd
                    .size()
                    .and_then(|size| ensure(size < 8 * MIB, size))
            });
        }
        each_was_defragmented_in_turn(&cluster, revision);
        let rewrites = cluster.nodes.each_ref().map(last_rewrite);
        assert_eq!(
            rewrites.iter().max(),
            Some(&rewrites[leader]),
            "the leader was not last"
        );
        cluster.is_whole();
    });
}

#[test]
fn a_higher_quota_passes_its_trial_while_no_member_takes_a_write() {
    in_lab(|lab| {
        let cluster = with_quota(lab, "");
        let watch = Watch::start(&cluster.nodes);
        // The soak is longer than a member on trial may refuse writes when there is no alarm.
        cluster.reload(&quota_config(lab, 256, &soak(5)));
        cluster.rolls_until(|node| node.has_flag(&(256 * MIB).to_string()));
        watch.saw_one_down_at_most();
    });
}

#[test]
fn nospace_is_disarmed_once_there_is_room_and_explained_until_then() {
    in_lab(|lab| {
        let mut cluster = with_quota(lab, "");
        cluster.nodes[1].warns("Delete keys and compact");
        assert_eq!(cluster.nodes[1].status().unwrap()["alarms"][0], "NOSPACE");
        let dead = cluster.nodes[2].member_id();
        cluster.nodes[2].wipe();
        cluster.nodes[0].warns("First bring back cp3");
        cluster.nodes[0].etcd.drop_ballast();
        cluster.nodes[0]
            .talosctl(&format!("etcd remove-member {dead:016x}"))
            .succeeds();
        cluster.becomes(&cluster.nodes[..2]);
        assert!(
            cluster.nodes[..2]
                .iter()
                .all(|node| node.etcd.size().unwrap() < 6 * MIB)
        );
    });
}

#[test]
fn upkeep_can_be_turned_off() {
    in_lab(|lab| {
        let cluster = with_quota(lab, "upkeep: {defragment: false, disarm: false}");
        let before = cluster.nodes.each_ref().map(last_rewrite);
        cluster.nodes[0].etcd.drop_ballast();
        cluster
            .nodes
            .iter()
            .for_each(|node| node.warns("upkeep.defragment is off"));
        throughout("no database is rewritten", 4, || {
            ensure(cluster.nodes.each_ref().map(last_rewrite) == before, ())
        });
        cluster
            .nodes
            .iter()
            .for_each(|node| _ = node.talosctl("etcd defrag").succeeds());
        cluster.nodes[0].warns("upkeep.disarm is off");
        throughout("the alarm stays", 5, || {
            ensure(
                cluster.nodes[0]
                    .etcd
                    .alarm("GET", "NONE", 0)
                    .contains("NOSPACE"),
                (),
            )
        });
    });
}

#[test]
fn a_corrupt_alarm_is_reported_stops_snapshots_and_outlasts_a_disarm_and_a_recovery() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "snapshots: {every: 1s}");
        let node = &cluster.nodes[0];
        let member = cluster.nodes[1].member_id();
        node.etcd.alarm("ACTIVATE", "CORRUPT", member);
        node.etcd.alarm("ACTIVATE", "NOSPACE", member);
        node.warns(&format!("CORRUPT alarm names cp2 ({member:016x}"));
        node.warns("none is taken under the CORRUPT alarm");
        node.cli("status --wait 1s --cluster").fails_with("corrupt");
        node.until("has only that alarm", |status| {
            status["alarms"] == serde_json::json!(["CORRUPT"])
        });

        cluster.nodes[1..].iter_mut().for_each(Node::wipe);
        cluster.nodes[0].waits_for("no-quorum", "");
        cluster.nodes[0].cli("recover --yes").succeeds();
        assert!(
            cluster.nodes[0]
                .etcd
                .alarm("GET", "NONE", 0)
                .contains("CORRUPT")
        );
    });
}
