use std::sync::Arc;

use lab::{Bare, Cluster, Lab, ensure, eventually, listing, settle, throughout};

use crate::in_lab;

fn bootstrap_and_join(lab: &Arc<Lab>, etcd: &str) {
    let mut nodes = lab.nodes([2, 3, 1]);
    let config = lab.config(&listing(&[1, 2, 3]));
    for node in &mut nodes {
        // With one name for all, a joiner can find itself in the member list only by its ID.
        node.hostname = "same".to_owned();
        node.etcd_binary = lab.tool(etcd);
        node.start(&config);
    }
    nodes[0].waits_for("needs-bootstrap", "no cluster was found");
    let said = nodes[0].cli("bootstrap").succeeds();
    let id = format!("{:016x}", settle(&nodes));
    assert!(said.contains(&id), "{said}");
    nodes[1].cli("bootstrap").fails_with(&id);
    eventually("no turn is left over", || {
        nodes[0]
            .etcd
            .get("/quorumd/")
            .and_then(|keys| ensure(keys.is_empty(), keys))
    });
}

#[test]
fn namesakes_join_a_bootstrapped_node() {
    in_lab(|lab| bootstrap_and_join(lab, "etcd-3.5/etcd"));
}

#[test]
fn the_same_on_etcd_3_4() {
    in_lab(|lab| bootstrap_and_join(lab, "etcd-3.4/etcd"));
}

#[test]
fn each_endpoint_is_verified_on_its_own_behind_dead_ones() {
    in_lab(|lab| {
        let mut bare = lab.nodes([1, 2, 3]);
        let [silent, _refusing, mut joiner] = lab.nodes([7, 8, 4]);
        let id = Bare::cluster(&mut bare);
        silent.cut_off();
        joiner.start(&lab.config(&listing(&[7, 8, 9, 3, 2])));
        assert_eq!(settle(bare.iter().chain([&joiner])), id);
    });
}

#[test]
fn a_joiner_that_needs_a_snapshot_waits_for_no_silent_candidate() {
    in_lab(|lab| {
        let [mut first, silent, mut joiner] = lab.nodes([1, 7, 2]);
        let mut command = Bare::founding([&first]).command(&first);
        first.spawn(command.arg("--snapshot-count=1000"));
        let id = settle([&first]);
        first.etcd.outgrow_log();
        silent.cut_off();
        joiner.start(&lab.config(&listing(&[7, 1])));
        assert_eq!(settle([&first, &joiner]), id);
        let etcd_log =
            std::fs::read_to_string(joiner.root.join("var/log/quorumd/etcd.log")).unwrap();
        assert!(
            etcd_log.contains("applied snapshot"),
            "the log was not compacted"
        );
        assert!(!joiner.log().contains("asking the other members"));
    });
}

#[test]
fn a_dead_member_does_not_block_a_join() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: 2s");
        let [mut fresh] = lab.nodes([4]);
        cluster.nodes[0].power_cut();
        cluster.nodes[0].cut_off();
        cluster.nodes[1].warns("is dead");
        throughout("with no node waiting, nobody is removed", 2, || {
            ensure(cluster.nodes[1].etcd.member_ids() == cluster.members, ())
        });
        fresh.start(&cluster.config);
        cluster.becomes([&cluster.nodes[1], &cluster.nodes[2], &fresh]);

        cluster.nodes[0].reconnect();
        cluster.nodes[0].start(&cluster.config);
        cluster.nodes[0].reaches("standby");
        assert_eq!(cluster.nodes[0].set_aside(), ["0001-replaced"]);
    });
}

#[test]
fn a_dead_voter_stays_where_no_agents_can_confirm_its_death() {
    in_lab(|lab| {
        let mut bare = lab.nodes([1, 2, 3]);
        let [mut joiner] = lab.nodes([4]);
        Bare::cluster(&mut bare);
        bare[2].power_cut();
        joiner.start(&lab.config(&format!(
            "size: 3\nreplaceAfter: 1s\n{}",
            listing(&[1, 2, 3])
        )));
        joiner.reaches("standby");
        joiner.warns("does not answer");
        throughout("it stays", 4, || {
            ensure(bare[0].etcd.member_ids().len() == 3, ())
        });
    });
}

#[test]
fn a_spare_that_cannot_reach_its_namesake_leaves_it_alone() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "replaceAfter: 2s");
        let [mut spare] = lab.nodes([4]);
        spare.hostname = "cp2".to_owned();
        spare.block(cluster.nodes[1].address(), "2379-50000");
        spare.start(&cluster.config);
        spare.reaches("standby");
        throughout("it stays", 6, || {
            ensure(cluster.nodes[0].etcd.member_ids() == cluster.members, ())
        });
    });
}

#[test]
fn a_learner_that_is_cut_off_from_the_leader_is_not_promoted() {
    in_lab(|lab| {
        let [mut voter, mut learner] = lab.nodes([1, 2]);
        let config = lab.config(&listing(&[1, 2]));
        Bare::cluster(std::slice::from_mut(&mut voter));
        // Enough history that a few more entries leave the learner within etcd's own 90%.
        (0..200).for_each(|_| voter.etcd.put("history", "").unwrap());
        voter
            .etcd
            .put("/quorumd/intent", "held, so that the learner waits")
            .unwrap();
        learner.start(&config);
        learner.waits_for("queued", "/quorumd/intent");
        for (from, to, side) in [
            (&voter, &learner, "sport"),
            (&voter, &learner, "dport"),
            (&learner, &voter, "dport"),
        ] {
            from.ip(&format!(
                "rule add pref 7 to {} ipproto tcp {side} 2380 unreachable",
                to.address()
            ));
        }
        voter
            .etcd
            .call(
                "kv/deleterange",
                serde_json::json!({"key": "L3F1b3J1bWQvaW50ZW50"}),
            )
            .unwrap();
        eventually("it has the turn", || {
            ensure(learner.log().contains("take the turn to promote"), ())
        });
        throughout("it stays a learner", 3, || {
            voter
                .etcd
                .members()
                .and_then(|members| ensure(members.iter().any(|member| member.is_learner), members))
        });
        voter.reconnect();
        learner.reconnect();
        settle([&voter, &learner]);
    });
}

#[test]
fn an_older_etcd_does_not_take_the_learner_slot() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let [mut old] = lab.nodes([4]);
        let state = cluster.nodes[0].root.join("var/lib/quorumd/state.json");
        eventually("the cluster has a version", || {
            ensure(
                std::fs::read_to_string(&state)
                    .unwrap()
                    .contains("\"minor\": 5"),
                (),
            )
        });
        old.etcd_binary = lab.tool("etcd-3.4/etcd");
        old.start(&lab.config(&listing(&[1])));
        old.waits_for("etcd-version", "downgrade");
        cluster.is_whole();
    });
}
