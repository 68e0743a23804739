use std::process::Command;

use lab::{Cluster, ensure, eventually, run, throughout};

use crate::in_lab;

#[test]
fn a_wiped_node_comes_back_as_a_new_member() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: never");
        let old = cluster.nodes[0].member_id();
        cluster.nodes[0].wipe();
        cluster.nodes[0].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        assert!(!cluster.nodes[1].etcd.member_ids().contains(&old));
    });
}

#[test]
fn an_abandoned_learner_and_an_abandoned_turn_are_cleared() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "replaceAfter: 2s");
        let etcd = &cluster.nodes[0].etcd;
        let change = format!(
            r#"{{"kind": "restart", "member": "{:016x}", "urgent": false}}"#,
            cluster.members[0]
        );
        let claim = format!(
            r#"{{"holder": "00000000000000aa", "address": "10.77.0.99", "change": {change}}}"#
        );
        eventually("the key is written", || etcd.put("/quorumd/intent", &claim));
        eventually("etcd takes a learner", || {
            etcd.add_learner("https://10.77.0.99:2380")
        });
        throughout("the learner waits for the turn", 6, || {
            ensure(etcd.member_ids().len() == 4, ())
        });
        cluster.is_whole();
    });
}

#[test]
fn a_member_that_an_operator_removed_stays_retired() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let member = cluster.nodes[2].member_id();
        cluster.nodes[2].power_cut();
        let etcd = cluster.nodes[0].etcd.clone();
        eventually("etcd removes it", || {
            etcd.remove(member)
                .or_else(|error| ensure(!etcd.member_ids().contains(&member), error))
        });
        cluster.nodes[2].start(&cluster.config);
        cluster.nodes[2].until("is retired", |status| {
            status["phase"] == "retired" && status["etcdRunning"] == false
        });
        assert!(
            cluster.nodes[2]
                .root
                .join("var/lib/etcd/member/wal")
                .exists(),
            "its data was touched"
        );
        let shown = cluster.nodes[2].cli("status").succeeds();
        assert!(shown.contains("not asked"), "{shown}");
        assert!(!shown.contains("not serving"), "{shown}");
        cluster.becomes(&cluster.nodes[..2]);
    });
}

#[test]
fn a_cloned_disk_starts_no_etcd() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let [mut clone] = lab.nodes([4]);
        cluster.nodes[2].power_cut();
        run(Command::new("cp")
            .arg("-a")
            .arg(cluster.nodes[2].root.join("var"))
            .arg(&clone.root))
        .succeeds();
        cluster.nodes[2].start(&cluster.config);
        cluster.is_whole();
        // With its agent dead, only the original's etcd can tell the clone what it is.
        cluster.nodes[2].end_agent(rustix::process::Signal::KILL);
        clone.start(&cluster.config);
        clone.waits_for("clone", "also lives at 10.77.0.3");
        clone.cli("leave").fails_with("this disk is a copy");
        assert!(!clone.log().contains("start etcd"));
        cluster.is_whole();
    });
}

#[test]
fn leave_guards_quorum_and_hands_over_leadership() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let [leader, third] = [0, 2].map(|offset| &cluster.nodes[(cluster.leader() + offset) % 3]);
        third.cut_off();
        leader.cli("leave").fails_with("would cost quorum");
        third.reconnect();
        leader.cli("status --wait 120s --cluster").succeeds();

        let leader = &cluster.nodes[cluster.leader()];
        leader.cli("leave").succeeds();
        assert!(leader.log().contains("hand leadership to"));
        assert!(leader.etcd_pid().is_none());
        assert!(!leader.root.join("var/lib/etcd/member").exists());
        assert!(leader.set_aside().is_empty());
        leader.cli("leave").succeeds();
        let rest: Vec<&lab::Node> = cluster
            .nodes
            .iter()
            .filter(|node| node.address() != leader.address())
            .collect();
        cluster.becomes(rest.iter().copied());

        rest[0].cli("leave").succeeds();
        rest[1]
            .cli("leave")
            .fails_with("the last voter cannot leave");
        cluster.becomes([rest[1]]);
    });
}
