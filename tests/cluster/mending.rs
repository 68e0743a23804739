//! Members that are neither alive nor dead.

use std::{fs, time::Duration};

use lab::{Cluster, Dns, Node, Writer, ensure, eventually, founding, listing, settle, throughout};
use serde_json::json;

use crate::in_lab;

#[test]
fn a_ruined_database_and_a_damaged_wal_are_set_aside_after_the_removal() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: 3s");
        cluster.nodes[0].power_cut();
        cluster.nodes[0].ruin_database();
        cluster.nodes[0].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        assert_eq!(cluster.nodes[0].set_aside(), ["0001-replaced"]);

        // One bit of the member's ID flips, which must not pass for an operator's removal.
        cluster.nodes[1].power_cut();
        let segment = cluster.nodes[1].data_path("wal/0000000000000000-0000000000000000.wal");
        let mut bytes = fs::read(&segment).unwrap();
        bytes[40] ^= 0x10;
        fs::write(segment, bytes).unwrap();
        cluster.nodes[1].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        assert_eq!(cluster.nodes[1].set_aside(), ["0001-replaced"]);
    });
}

#[test]
fn a_disk_that_was_rolled_back_ends_in_a_healthy_member() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: 3s");
        let follower = (cluster.leader() + 1) % 3;
        cluster.nodes[follower].save_data();
        eventually("a later write", || {
            cluster.nodes[follower].etcd.put("later", "")
        });
        cluster.writer.await_more();
        cluster.nodes[follower].power_cut();
        cluster.nodes[follower].roll_back();
        cluster.nodes[follower].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
    });
}

#[test]
fn if_every_member_is_damaged_all_data_stays_where_it_is() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: 1s");
        cluster.nodes.iter_mut().for_each(Node::power_cut);
        cluster.nodes[0].ruin_database();
        cluster.nodes[1].ruin_database();
        fs::remove_dir_all(cluster.nodes[2].data_path("wal")).unwrap();
        for node in &mut cluster.nodes {
            node.start(&cluster.config);
        }
        cluster.nodes[0].waits_for("etcd-failed", "");
        throughout("no data moves", 8, || {
            let is_in_place = |node: &Node| node.data_path("snap/db").exists();
            ensure(cluster.nodes.iter().all(is_in_place), ())
        });
    });
}

#[test]
fn a_spare_takes_the_place_of_a_member_that_keeps_crashing() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "replaceAfter: 5s");
        let [mut spare] = lab.nodes([4]);
        spare.start(&cluster.config);
        spare.reaches("standby");
        let _crashing = cluster.nodes[2].crash_in_a_loop(Duration::from_millis(100));
        cluster.becomes([&cluster.nodes[0], &cluster.nodes[1], &spare]);
    });
}

#[test]
fn a_stuck_learner_yields_and_its_failed_joins_keep_an_earlier_members_data() {
    in_lab(|lab| {
        let [mut first, mut stuck, mut working] = lab.nodes([1, 2, 3]);
        let config = lab.config(&format!("size: 2\nreplaceAfter: 2s\n{}", listing(&[1])));
        let earlier = stuck
            .root
            .join("var/lib/quorumd/set-aside/0001-replaced/member");
        fs::create_dir_all(&earlier).unwrap();
        first.start(&config);
        first.waits_for("needs-bootstrap", "");
        first.cli("bootstrap").succeeds();

        // A new member's data comes over a connection that the leader opens.
        first.etcd.outgrow_log();
        first.block(stuck.address(), "2380");
        stuck.block(first.address(), "2380");
        stuck.start(&config);
        stuck.waits_for("queued", "any other node goes first");
        eventually("it tries again", || {
            ensure(first.etcd.member_ids().len() == 2, ())
        });

        working.start(&config);
        settle([&first, &working]);
        assert!(earlier.exists());
        let set_aside = stuck.set_aside();
        assert_eq!(
            set_aside
                .iter()
                .filter(|name| name.ends_with("replaced"))
                .count(),
            1
        );
    });
}

#[test]
fn a_damaged_state_file_is_rebuilt_or_explained() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let state = |node: &Node| node.root.join("var/lib/quorumd/state.json");
        cluster.nodes[0].power_cut();
        fs::write(state(&cluster.nodes[0]), "").unwrap();
        cluster.nodes[0].start(&cluster.config);
        cluster.is_whole();
        cluster.nodes[0].warns("the state was rebuilt");

        let [mut alone] = lab.nodes([9]);
        fs::create_dir_all(state(&alone).with_file_name("")).unwrap();
        fs::write(state(&alone), "{").unwrap();
        alone.start(&lab.config(&founding(&[9])));
        alone.waits_for("state-damaged", "state.json is damaged");
        throughout("it never founds", 2, || {
            ensure(alone.etcd_pid().is_none(), ())
        });
        assert_eq!(fs::read_to_string(state(&alone)).unwrap(), "{");
    });
}

#[test]
fn deleted_certificates_are_written_again() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.config(&founding(&[1])));
        node.cli("status --wait 120s").succeeds();
        let pid = node.etcd_pid();
        fs::remove_dir_all(node.root.join("run/quorumd/pki")).unwrap();
        settle([&node]);
        assert_eq!(node.etcd_pid(), pid);
    });
}

#[test]
fn the_only_voter_leaves_its_data_to_a_node_that_waits() {
    in_lab(|lab| {
        let [mut old, mut new] = lab.nodes([1, 2]);
        let config = lab.config(&founding(&[1]));
        old.start(&config);
        let id = settle([&old]);
        let writer = Writer::start([&old]);
        writer.await_more();
        new.start(&config);
        new.reaches("standby");

        old.cli("leave").succeeds();
        assert_eq!(settle([&new]), id);
        writer.check([&new]);
    });
}

#[test]
fn a_member_that_is_registered_by_name_is_replaced_by_its_wiped_node() {
    in_lab(|lab| {
        let dns = Dns::start();
        dns.host("cp3.lab.test", [10, 77, 0, 3].into());
        let mut cluster = Cluster::found(lab, "replaceAfter: never");
        let member = cluster.nodes[2].member_id();
        cluster.nodes[2].wipe();
        let update = json!({"ID": member.to_string(), "peerURLs": ["https://CP3.lab.test:2380"]});
        eventually("the member has a name", || {
            cluster.nodes[0]
                .etcd
                .call("cluster/member/update", update.clone())
        });
        cluster.nodes[2].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
    });
}

#[test]
fn a_member_that_has_missed_the_others_moves_catches_up_through_the_relay() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "replaceAfter: never");
        cluster.nodes[2].power_cut();
        cluster.nodes[0].renumber(11);
        cluster.nodes[1].renumber(12);
        let config = lab.config_text("advertisedSubnets: [10.77.0.0/24]", &founding(&[11, 12, 3]));
        fs::write(&cluster.config, config).unwrap();
        for node in &cluster.nodes[..2] {
            node.signal(rustix::process::Signal::HUP);
            // As with a dead connection, the others do not reach the member by themselves.
            node.block(cluster.nodes[2].address(), "2380");
        }
        eventually("both moves are recorded", || {
            let members = format!("{:?}", cluster.nodes[0].etcd.members()?);
            ensure(
                members.contains(".11:2380") && members.contains(".12:2380"),
                members,
            )
        });

        cluster.nodes[2].start(&cluster.config);
        eventually("it has heard of the moves", || {
            let members = format!("{:?}", cluster.nodes[2].etcd.members()?);
            ensure(members.contains(".11:2380"), members)
        });
        cluster.nodes.iter().for_each(Node::reconnect);
        cluster.is_whole();
    });
}
