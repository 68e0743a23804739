use std::{fs, sync::Arc, thread};

use lab::{Bare, Ca, Cluster, Gateway, Lab, Node, SUBNET, founding, listing, settle, throughout};

use crate::{in_lab, no_etcd};

fn late_addresses_then_a_power_cut(lab: &Arc<Lab>, etcd: &str) {
    let mut nodes = [3, 1, 2].map(|number| Node::new(lab, number));
    let config = lab.config(&founding(&[1, 2, 3]));
    for node in &mut nodes {
        node.etcd_binary = lab.tool(etcd);
        node.start(&config);
    }
    nodes[0].waits_for(
        "no-address",
        &format!("in {SUBNET}: 198.51.100.3 on eth0 is outside the subnets"),
    );
    nodes[0].cli("status --wait 0s").fails_with("no-address");
    nodes[..2].iter().for_each(Node::plug_private);
    nodes[0].waits_for("peers-unreachable", "10.77.0.2");
    no_etcd(&nodes).unwrap();

    nodes[2].plug_private();
    let id = settle(&nodes);
    let writer = lab::Writer::start(&nodes);
    let mut cluster = Cluster {
        members: nodes[0].etcd.member_ids(),
        nodes,
        config,
        id,
        writer,
    };
    for node in &cluster.nodes {
        node.cli("status --wait 120s --cluster").succeeds();
        let status = node.reaches("voter");
        assert_eq!(status["clusterId"], format!("{id:016x}"));
        assert_eq!(status["memberId"], format!("{:016x}", node.member_id()));
        assert!(
            lab::ip_sans(&node.etcd.served_certificate(2380).unwrap())
                .contains(&node.address().to_string())
        );
        let endpoints = fs::read_to_string(node.root.join("run/quorumd/endpoints")).unwrap();
        assert_eq!(
            endpoints,
            "https://10.77.0.1:2379,https://10.77.0.2:2379,https://10.77.0.3:2379"
        );
    }

    cluster.writer.await_more();
    cluster.nodes.iter_mut().for_each(Node::power_cut);
    cluster
        .nodes
        .iter_mut()
        .rev()
        .for_each(|node| node.start(&cluster.config));
    cluster.is_whole();
}

#[test]
fn late_private_addresses_give_one_cluster_that_survives_a_power_cut() {
    in_lab(|lab| late_addresses_then_a_power_cut(lab, "etcd-3.5/etcd"));
}

#[test]
fn the_same_on_etcd_3_4() {
    in_lab(|lab| late_addresses_then_a_power_cut(lab, "etcd-3.4/etcd"));
}

#[test]
fn one_silent_candidate_blocks_founding_though_enough_others_answer() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3, 4]);
        let config = lab.config(&format!(
            "size: 3\nbootstrap: auto\n{}",
            listing(&[1, 2, 3, 4])
        ));
        nodes[3].cut_off();
        nodes.iter_mut().for_each(|node| node.start(&config));
        nodes[..3]
            .iter()
            .for_each(|node| node.waits_for("peers-unreachable", "none from 10.77.0.4"));
        throughout("no etcd starts", 3, || no_etcd(&nodes));
        nodes[3].reconnect();
        settle(&nodes[..3]);
        nodes[3].reaches("standby");
    });
}

#[test]
fn two_wiped_nodes_of_three_found_nothing() {
    in_lab(|lab| {
        let Cluster {
            mut nodes, config, ..
        } = Cluster::found(lab, "");
        nodes[2].power_cut();
        nodes[..2].iter_mut().for_each(Node::wipe);
        nodes[..2].iter_mut().for_each(|node| node.start(&config));
        nodes[0].waits_for("peers-unreachable", "10.77.0.3");
        nodes[2].start(&config);
        nodes
            .iter()
            .for_each(|node| node.waits_for("no-quorum", "no quorum"));
        nodes[0].cli("bootstrap").fails_with("already exists");
        // The nodes have now seen the cluster, so they remember it even when its last member is
        // gone.
        nodes[2].wipe();
        nodes[2].start(&config);
        nodes[2].waits_for("cluster-exists", "has held or seen");
        throughout("no etcd starts", 2, || no_etcd(&nodes));
    });
}

#[test]
fn of_two_bootstraps_at_once_exactly_one_wins() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let config = lab.config(&listing(&[1, 2, 3]));
        for _ in 0..3 {
            nodes.iter_mut().for_each(|node| node.start(&config));
            nodes.iter().for_each(|node| {
                node.waits_for("needs-bootstrap", "though 10.77.0.3 gave no answer")
            });
            let won = thread::scope(|scope| {
                nodes
                    .each_ref()
                    .map(|node| scope.spawn(|| node.cli("bootstrap").ok))
                    .map(|attempt| attempt.join().unwrap())
            });
            assert!(won[0] != won[1], "{won:?}");
            settle(&nodes);
            nodes.iter_mut().for_each(Node::wipe);
        }
    });
}

#[test]
fn bootstrap_is_refused_beside_an_etcd_that_cannot_be_verified() {
    in_lab(|lab| {
        let [mut stranger, mut node] = lab.nodes([1, 2]);
        let other_ca = Ca::new("etcd", &rcgen::PKCS_ECDSA_P256_SHA256);
        let identity = Some(other_ca.issue(&["10.77.0.1"], |_| {}));
        Bare {
            identity,
            trusts: other_ca,
            ..Bare::founding([&stranger])
        }
        .start(&mut stranger);
        node.start(&lab.config(&listing(&[1, 2])));
        node.waits_for("cluster-exists", "unknown-ca");
        node.cli("bootstrap").fails_with("10.77.0.1");
        assert_eq!(node.etcd_pid(), None);
    });
}

#[test]
fn rsa_and_ed25519_cas_work_with_etcd() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        for algorithm in [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ED25519] {
            let ca = Ca::new("etcd", algorithm);
            let text = lab
                .config_text("", &founding(&[1]))
                .replace(&lab.etcd_ca.as_yaml(), &ca.as_yaml());
            node.etcd = Gateway::new(node.address(), &ca);
            node.start(&lab.file("config.yaml", text));
            settle([&node]);
            node.wipe();
        }
    });
}
