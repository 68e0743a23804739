//! Trials of flags and binaries, and restarts for etcd's voters and CA.

use std::{fs, os::unix::fs::symlink};

use lab::{ControlPlane, Node, PROGRAMS, ensure, eventually, founding, listing, settle, soak};
use rustix::process::Signal;

use crate::{API_SERVER, alone, apply, in_lab, serving};

fn has_flag(node: &Node, flag: &str) -> bool {
    let arguments = node.arguments_of(API_SERVER);
    arguments.iter().any(|argument| argument.contains(flag))
}

#[test]
fn a_flag_goes_to_one_node_at_a_time_and_a_bad_one_comes_back_out() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let with = |flags: &str| {
            let cluster = format!("apiServer: {{extraArgs: {{{flags}}}}}");
            kube.config_text(&cluster, &(founding(&[1, 2, 3]) + &soak(2)))
        };
        let config = lab.file("config.yaml", with(""));
        let mut nodes = lab.nodes([1, 2, 3]);
        nodes.iter_mut().for_each(|node| kube.start(node, &config));
        nodes.iter().for_each(|node| _ = node.runs_kubernetes());
        let api_servers = || nodes.each_ref().map(|node| node.pid_of(API_SERVER));
        let etcds = || nodes.each_ref().map(Node::etcd_pid);
        let (first, first_etcds) = (api_servers(), etcds());

        nodes[0]
            .cli(&apply(lab, &with("no-such-flag: 1")))
            .fails_with("unknown flag: --no-such-flag");
        assert_eq!(api_servers(), first);

        // Every node reads this at once, so only the agents keep it to one of them.
        let reload = |flags: &str| {
            fs::write(&config, with(flags)).unwrap();
            nodes.iter().for_each(|node| node.signal(Signal::HUP));
        };
        reload("audit-log-format: braille");
        for node in &nodes {
            let status = node.finds_cluster("trial-failed");
            assert!(
                status["clusterBlocker"]
                    .to_string()
                    .contains("invalid audit log format")
            );
        }
        nodes
            .iter()
            .for_each(|node| _ = kube.until(node, "get --raw /readyz"));
        let untouched = api_servers().into_iter().filter(|pid| first.contains(pid));
        assert_eq!(untouched.count(), 2);
        assert!(!nodes.iter().any(|node| has_flag(node, "braille")));

        reload("event-ttl: 7m");
        eventually("every node has the flag", || {
            let has_it = nodes
                .each_ref()
                .map(|node| has_flag(node, "--event-ttl=7m"));
            // Asked in this order, no node can seem to be on trial beside its successor.
            let is_on_trial =
                |node: &Node| node.status().unwrap()["clusterBlocker"]["code"] == "on-trial";
            let on_trial = nodes
                .iter()
                .zip(has_it)
                .filter(|(node, has_it)| *has_it && is_on_trial(node));
            assert!(on_trial.count() <= 1);
            ensure(has_it == [true; 3], has_it)
        });
        nodes[0].cli("health --wait 120s").succeeds();
        assert_eq!(etcds(), first_etcds);
    });
}

#[test]
fn a_setting_that_is_held_back_undoes_no_later_change_to_etcd() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let node = serving(lab, &kube, &kube.config_text("", &alone()));
        let held_back = kube.config_text("scheduler: {extraArgs: {no-such-flag: 1}}", &alone());
        let file = lab.file("next.yaml", &held_back);
        node.talosctl(&format!("apply-config -f {}", file.display()))
            .succeeds();
        node.finds_cluster("held-back");

        let flag = held_back.replace(
            "  etcd:\n",
            "  etcd:\n    extraArgs: {snapshot-count: 7777}\n",
        );
        node.cli(&apply(lab, &flag)).succeeds();
        assert!(node.has_flag("7777"));
        node.finds_cluster("held-back");
    });
}

#[test]
fn a_bad_binary_is_tried_and_the_copy_of_the_old_one_serves_on() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let folder = lab.dir.join("programs");
        fs::create_dir(&folder).unwrap();
        for program in PROGRAMS {
            symlink(lab.tool("kubernetes").join(program), folder.join(program)).unwrap();
        }
        let config = lab.file("config.yaml", kube.config_text("", &alone()));
        let [mut node] = lab.nodes([1]);
        node.kubernetes = Some(folder.clone());
        node.start(&config);
        node.runs_kubernetes();
        let first = node.pid_of(API_SERVER);

        let bad =
            r#"case "$*" in *--version) exit 0 ;; esac; echo "panic: a bad build" >&2; exit 2"#;
        fs::rename(lab.script("bad", bad), folder.join(API_SERVER)).unwrap();
        let status = node.finds_cluster("trial-failed");
        assert!(status["clusterBlocker"].to_string().contains("a bad build"));
        kube.until(&node, "create namespace back");
        assert_ne!(node.pid_of(API_SERVER), first);

        node.power_cut();
        node.start(&config);
        kube.until(&node, "get namespace back");
        let status = node.finds_cluster("trial-failed");
        assert_eq!(status["kubernetes"]["programs"][0]["failures"], 0);
    });
}

#[test]
fn the_api_server_follows_the_voters_and_a_new_etcd_ca() {
    in_lab(|lab| {
        let kube = ControlPlane::new(lab);
        let quorum = format!("size: 3\n{}{}", listing(&[1, 2, 3]), soak(1));
        let with_kubernetes = kube.config_text("", &quorum);
        let config = lab.file("config.yaml", &with_kubernetes);
        // One API server is enough to show this, so the others' programs are missing.
        let mut nodes = lab.nodes([1, 2, 3]);
        kube.start(&mut nodes[0], &config);
        nodes[0].waits_for("needs-bootstrap", "");
        nodes[0].cli("bootstrap").succeeds();
        nodes[0].runs_kubernetes();
        nodes[1..].iter_mut().for_each(|node| node.start(&config));
        settle(&nodes);
        let servers =
            "--etcd-servers=https://127.0.0.1:2379,https://10.77.0.2:2379,https://10.77.0.3:2379";
        eventually("it has the new voters", || {
            ensure(has_flag(&nodes[0], servers), ())
        });
        nodes[0].runs_kubernetes();

        nodes[0].cli("pause --for 10m").succeeds();
        kube.until(&nodes[0], "create namespace while-paused");
        nodes[0].cli("resume").succeeds();
        nodes[0].cli("status --wait 120s --cluster").succeeds();

        let own = lab.file("own.yaml", &with_kubernetes);
        nodes[0]
            .cli(&format!("rotate-ca etcd --config {}", own.display()))
            .succeeds();
        // No connection from before the rotation is left after this.
        nodes.iter().for_each(Node::kill_etcd);
        kube.until(&nodes[0], "create namespace rotated");

        nodes[0].cli("status --wait 120s --cluster").succeeds();
        nodes[0].cli("leave").succeeds();
        eventually("a node that has left runs nothing", || {
            ensure(
                PROGRAMS
                    .iter()
                    .all(|program| nodes[0].pid_of(program).is_none()),
                (),
            )
        });
    });
}
