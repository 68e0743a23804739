//! A peer that is alive but cannot be read does not count as lost quorum.

use std::fs;

use lab::{Bare, Ca, Cluster, Node, Watch, ensure, eventually, founding, settle, soak};
use rustix::process::Signal;
use serde_json::Value;

use crate::in_lab;

const DOUBT: &str = "cannot tell";

fn other_ca() -> Ca {
    Ca::new("stranger", &rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Waits until the node has no quorum of its own, and gives this cause for one port of the other
/// host.
#[track_caller]
fn is_stranded_and_sees(node: &Node, other: &Node, port: u16, cause: &str) {
    let endpoint = format!("{}:{port}", other.address());
    node.until(&format!("sees {cause} at {endpoint}"), |status| {
        let is_seen = |peer: &Value| peer["endpoint"] == endpoint && peer["cause"] == cause;
        let is_stranded = !status["blocker"].is_null() && status["blocker"]["code"] != "starting";
        is_stranded && status["peers"].as_array().unwrap().iter().any(is_seen)
    });
}

#[test]
fn etcds_authentication_forbids_recovery_and_lets_settings_roll() {
    in_lab(|lab| {
        let cluster = Cluster::found(lab, "");
        let node = &cluster.nodes[0];
        for words in [
            "user add root --no-password",
            "user grant-role root root",
            "auth enable",
        ] {
            node.etcdctl(words).succeeds();
        }
        cluster
            .nodes
            .iter()
            .for_each(|node| node.waits_for("denied", ""));
        node.cli("recover --yes").fails_with(DOUBT);

        let watch = Watch::start(&cluster.nodes);
        cluster.reload(
            &lab.config_with_flags("snapshot-count: 7777", &(founding(&[1, 2, 3]) + &soak(2))),
        );
        let has_flag = |node: &Node| node.has_flag("7777");
        eventually("every member has the flag", || {
            ensure(cluster.nodes.iter().all(has_flag), ())
        });
        eventually("authentication is off", || {
            let ran = node.etcdctl("auth disable");
            ensure(ran.ok, ran)
        });
        cluster.rolls_until(has_flag);
        watch.saw_one_down_at_most();
    });
}

#[test]
fn a_member_with_another_etcd_ca_refuses_recovery_and_takes_the_right_config() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, &soak(1));
        let right = fs::read_to_string(&cluster.config).unwrap();
        let config = lab.file(
            "config.yaml",
            right.replace(&lab.etcd_ca.as_yaml(), &other_ca().as_yaml()),
        );
        let node = &mut cluster.nodes[2];
        node.keeps_a_setup();
        node.power_cut();
        node.start(&config);
        node.waits_for("wrong-ca", "");
        // The other agents share this node's machine CA, so they can tell it that they have a
        // quorum.
        node.cli("recover --yes --force").fails_with("has a quorum");

        fs::write(&config, right).unwrap();
        node.signal(Signal::HUP);
        cluster.is_whole();
    });
}

#[test]
fn force_overrides_doubt_and_never_a_quorum() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[0]
            .cli("recover --yes --force")
            .fails_with("has a quorum");

        let ca = other_ca();
        let stranger = &mut cluster.nodes[1];
        stranger.wipe();
        let identity = Some(ca.issue(&[&stranger.address().to_string()], |_| {}));
        Bare {
            trusts: ca,
            identity,
            ..Bare::founding([&*stranger])
        }
        .start(stranger);
        cluster.quiesce(0);
        cluster.nodes[2].wipe();
        let survivor = &cluster.nodes[0];
        is_stranded_and_sees(survivor, &cluster.nodes[1], 2379, "unknown-ca");

        eventually("a refusal for doubt", || {
            let ran = survivor.cli("recover --yes");
            assert!(!ran.ok, "it recovered beside something that it cannot read");
            ensure(ran.stderr.contains(DOUBT), ran)
        });
        assert!(survivor.set_aside().is_empty());
        survivor.cli("recover --yes --force").succeeds();
        assert_ne!(settle([survivor]), cluster.id);
        cluster.writer.check([survivor]);
    });
}

#[test]
fn a_node_in_maintenance_mode_is_no_doubt() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.quiesce(0);
        for node in &mut cluster.nodes[1..] {
            node.wipe();
            node.spawn(&mut node.agent());
        }
        let survivor = &cluster.nodes[0];
        survivor.waits_for("no-quorum", "");
        is_stranded_and_sees(survivor, &cluster.nodes[1], 50000, "maintenance");
        survivor.cli("recover --yes").succeeds();
        assert_ne!(settle([survivor]), cluster.id);
        cluster.writer.check([survivor]);
    });
}
