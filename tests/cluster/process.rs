use std::{fs, os::unix::fs::MetadataExt};

use lab::{Cluster, SUBNET, eventually, founding, run, settle};
use rustix::process::Signal;
use serde_json::json;

use crate::in_lab;

#[test]
fn etcd_outlives_the_agent_and_is_adopted() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let config = lab.config(&founding(&[1]));
        node.start(&config);
        let id = settle([&node]);
        let pid = node.etcd_pid();
        run(node.agent().arg("--config").arg(&config)).fails_with("another agent is running");
        node.end_agent(Signal::KILL);
        eventually("etcd works, and logs it", || {
            node.etcd.call("maintenance/defragment", json!({}))
        });
        assert!(
            fs::read_to_string(node.root.join("var/log/quorumd/etcd.log"))
                .unwrap()
                .contains("defragment")
        );

        node.start(&config);
        node.cli("status --wait 120s --cluster").succeeds();
        assert_eq!(node.etcd_pid(), pid);
        node.kill_etcd();
        assert_eq!(settle([&node]), id);
        assert!(node.end_agent(Signal::TERM).success());
        assert!(node.etcd_pid().is_none());
    });
}

#[test]
fn sigterm_hands_over_leadership() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let index = cluster.leader();
        let leader = &mut cluster.nodes[index];
        leader.until("knows that it leads", |status| {
            status["leader"] == status["memberId"]
        });
        assert!(leader.end_agent(Signal::TERM).success());
        assert!(leader.etcd_pid().is_none());
        assert!(leader.log().contains("handed over leadership"));
    });
}

#[test]
fn etcd_gets_no_privilege_no_environment_and_no_ca_key() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let etcd = format!("advertisedSubnets: [{SUBNET}]\nextraArgs: {{snapshot-count: 7777}}");
        let config = lab.file("config.yaml", lab.config_text(&etcd, &founding(&[1])));
        node.spawn(
            node.agent()
                .arg("--config")
                .arg(config)
                .env("ETCD_NAME", "would-stop-etcd"),
        );
        settle([&node]);
        assert!(node.etcd_proc("environ").is_empty());
        assert!(
            node.etcd_proc("cmdline")
                .contains("--snapshot-count=7777\n")
        );

        // In a user namespace that maps a single user, there is no other user for etcd to run as.
        let has_other_users = !fs::read_to_string("/proc/self/uid_map")
            .unwrap()
            .trim()
            .ends_with(" 1");
        assert!(node.etcd_proc("status").contains(if has_other_users {
            "Uid:\t60\t"
        } else {
            "Uid:\t0\t"
        }));
        for secret in [
            "pki/server.key",
            "pki/peer.key",
            "pki/client.key",
            "agent.sock",
        ] {
            assert_eq!(
                fs::metadata(node.root.join("run/quorumd").join(secret))
                    .unwrap()
                    .mode()
                    & 0o077,
                0,
                "{secret}"
            );
        }
        let ca_key = lab.etcd_ca.0.key.lines().nth(2).unwrap();
        assert!(
            !run(std::process::Command::new("grep")
                .args(["-rqF", "-D", "skip", "-e", ca_key])
                .arg(&node.root))
            .ok
        );
        assert!(!node.log().contains(ca_key));
    });
}

#[test]
fn etcds_own_reason_is_shown_and_retries_are_not_logged() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let with =
            |extra: &str| lab.config_text(&format!("extraArgs: {{{extra}}}"), &founding(&[1]));
        let config = lab.file("config.yaml", with("no-such-flag: 1"));
        node.start(&config);
        node.waits_for(
            "etcd-failed",
            "flag provided but not defined: -no-such-flag",
        );
        eventually("several attempts", || {
            let attempts = fs::read_to_string(node.root.join("var/log/quorumd/etcd.log"))
                .unwrap()
                .matches("not defined")
                .count();
            lab::ensure(attempts >= 4, attempts)
        });
        assert_eq!(node.log().matches("start etcd").count(), 1);

        for (extra, reason) in [
            ("election-timeout: 1", Some("election-timeout")),
            ("", None),
        ] {
            fs::write(&config, with(extra)).unwrap();
            node.signal(Signal::HUP);
            reason.inspect(|reason| node.waits_for("etcd-failed", reason));
        }
        settle([&node]);
    });
}

#[test]
fn a_missing_binary_is_a_blocker_until_it_appears() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let real = std::mem::replace(&mut node.etcd_binary, lab.dir.join("etcd"));
        node.start(&lab.config(&founding(&[1])));
        node.waits_for("etcd-binary", "no etcd binary");
        std::os::unix::fs::symlink(real, &node.etcd_binary).unwrap();
        settle([&node]);
    });
}
