//! A new setup goes to one member, and no further if it fails there.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::Duration,
};

use lab::{
    Build, Ca, Cluster, Installation, Lab, Node, Pair, Watch, ensure, eventually, founding, settle,
    soak, throughout,
};
use rustix::process::Signal;

use crate::in_lab;

const FAILED: &str = "failed its trial";
/// etcd knows the flag, and exits because the election timeout is less than five times this.
const REFUSED_VALUE: &str = "heartbeat-interval: 500";

fn config(lab: &Lab, flags: &str, seconds: u64) -> String {
    lab.config_with_flags(flags, &(founding(&[1, 2, 3]) + &soak(seconds)))
}

/// Three voters that each have a setup to go back to, with a soak of so many seconds.
fn found(lab: &Arc<Lab>, seconds: u64) -> (Cluster, Installation) {
    let mut nodes = lab.nodes([1, 2, 3]);
    let installation = Installation::on(&mut nodes);
    let cluster = Cluster::start(nodes, lab.file("config.yaml", config(lab, "", seconds)));
    cluster.nodes.iter().for_each(Node::keeps_a_setup);
    (cluster, installation)
}

/// Waits until every node is a healthy voter that tells of a failed trial, with each of these
/// texts.
#[track_caller]
fn all_report_failure(cluster: &Cluster, texts: &[&str]) {
    for node in &cluster.nodes {
        node.until(
            &format!("serves, and tells of a failed trial with {texts:?}"),
            |status| {
                let mut warnings = status["warnings"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(|warning| warning.as_str());
                let has_all_texts = |warning: &str| texts.iter().all(|text| warning.contains(text));
                let is_told =
                    warnings.any(|warning| warning.contains(FAILED) && has_all_texts(warning));
                is_told
                    && status["blocker"].is_null()
                    && status["clusterBlocker"]["code"] == "trial-failed"
            },
        );
    }
    cluster.is_whole();
}

/// Waits for a member that serves on the named build and is still on trial.
fn on_trial(cluster: &Cluster, build: &str) -> usize {
    eventually("a member is on trial", || {
        let index = cluster
            .nodes
            .iter()
            .position(|node| node.runs_build(build))
            .ok_or("none runs the build")?;
        cluster.nodes[index].etcd.put("probe", "")?;
        let status = cluster.nodes[index].status()?;
        ensure(status["clusterBlocker"]["code"] == "on-trial", status).map(|()| index)
    })
}

#[test]
fn a_good_binary_soaks_on_each_member_before_the_next_gets_it() {
    in_lab(|lab| {
        let (cluster, installation) = found(lab, 4);
        let watch = Watch::start(&cluster.nodes);
        installation.install("next", Build::Good);
        on_trial(&cluster, "next");
        cluster.rolls_until(|node| node.runs_build("next"));
        watch.saw_one_down_at_most();

        let launches = installation.launches_of("next");
        assert_eq!(launches.len(), 3, "{launches:?}");
        assert!(
            launches
                .windows(2)
                .all(|pair| pair[1].at - pair[0].at >= Duration::from_secs(4)),
            "{launches:?}"
        );
    });
}

#[test]
fn a_refused_value_is_tried_once_until_the_operator_asks_again() {
    in_lab(|lab| {
        let (mut cluster, installation) = found(lab, 1);
        let tries = || installation.launches_with("--heartbeat-interval").len();
        let watch = Watch::start(&cluster.nodes);
        cluster.reload(&config(lab, REFUSED_VALUE, 1));
        all_report_failure(&cluster, &["heartbeat-interval", "5 times"]);
        watch.saw_one_down_at_most();
        cluster.nodes[0]
            .cli("status --wait 0s --cluster")
            .fails_with("trial-failed");
        assert_eq!(tries(), 1);

        cluster.nodes.iter_mut().for_each(Node::power_cut);
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        all_report_failure(&cluster, &["heartbeat-interval"]);
        throughout("the mark outlasts a power cut", 3, || {
            ensure(tries() == 1, tries())
        });

        cluster.nodes[0].signal(Signal::HUP);
        eventually("another try", || ensure(tries() > 1, ()));
        all_report_failure(&cluster, &["heartbeat-interval"]);
        throughout("one request is one try", 3, || {
            ensure(tries() == 2, tries())
        });

        cluster.reload(&config(lab, "heartbeat-interval: 150", 1));
        cluster.rolls_until(|node| node.has_flag("--heartbeat-interval=150"));
        for node in &cluster.nodes {
            node.until("has forgotten the failure", |status| {
                !status["warnings"].to_string().contains(FAILED)
            });
        }
    });
}

#[test]
fn a_binary_that_dies_during_its_soak_reaches_one_member() {
    in_lab(|lab| {
        let (cluster, installation) = found(lab, 10);
        let watch = Watch::start(&cluster.nodes);
        installation.install("dying", Build::DiesAfter(4));
        all_report_failure(&cluster, &["binary", Installation::PANIC]);
        watch.saw_one_down_at_most();
        assert!(
            cluster
                .nodes
                .iter()
                .all(|node| node.runs_build(Installation::FIRST))
        );
        assert_eq!(installation.launches_of("dying").len(), 1);
    });
}

#[test]
fn a_binary_that_never_serves_is_given_up() {
    in_lab(|lab| {
        let (cluster, installation) = found(lab, 1);
        let watch = Watch::start(&cluster.nodes);
        installation.install("mute", Build::NeverServes);
        all_report_failure(&cluster, &["binary"]);
        watch.saw_one_down_at_most();
        assert_eq!(installation.launches_of("mute").len(), 1);
    });
}

#[test]
fn a_flag_that_refuses_writes_reaches_one_member_and_no_joiner() {
    in_lab(|lab| {
        let (mut cluster, installation) = found(lab, 2);
        let tries = || installation.launches_with("--max-request-bytes").len();
        cluster.reload(&config(lab, "max-request-bytes: 10", 2));
        all_report_failure(&cluster, &["max-request-bytes"]);
        assert_eq!(tries(), 1);

        cluster.nodes[2].wipe();
        cluster.nodes[2].start(&cluster.config);
        cluster.nodes[2].waits_for("trial-failed", "");
        throughout("it does not join with that flag", 3, || {
            ensure(tries() == 1, tries())
        });
        cluster.reload(&config(lab, "", 2));
        cluster.becomes(&cluster.nodes);
    });
}

#[test]
fn a_power_cut_during_a_soak_marks_nothing() {
    in_lab(|lab| {
        let (mut cluster, installation) = found(lab, 5);
        installation.install("next", Build::Good);
        let index = on_trial(&cluster, "next");
        cluster.nodes[index].power_cut();
        cluster.nodes[index].start(&cluster.config);
        cluster.rolls_until(|node| node.runs_build("next"));
    });
}

#[test]
fn a_blip_during_a_soak_marks_nothing() {
    in_lab(|lab| {
        let (cluster, installation) = found(lab, 5);
        installation.install("next", Build::Good);
        let node = &cluster.nodes[on_trial(&cluster, "next")];
        node.cut_off();
        throughout("the others wait", 9, || {
            let launches = installation.launches_of("next");
            ensure(launches.len() == 1, launches)
        });
        node.reconnect();
        cluster.rolls_until(|node| node.runs_build("next"));
    });
}

#[test]
fn a_lone_member_goes_back_and_needs_no_installed_binary_to_start() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1]);
        let config = lab.config(&(founding(&[1]) + &soak(1)));
        let installation = Installation::on(&mut nodes);
        let [mut node] = nodes;
        node.start(&config);
        let id = settle([&node]);
        node.keeps_a_setup();

        installation.install("dying", Build::DiesAtOnce);
        node.warns(FAILED);
        node.warns(Installation::PANIC);
        assert_eq!(settle([&node]), id);

        node.power_cut();
        fs::write(&installation.path, "not a program").unwrap();
        node.start(&config);
        assert_eq!(settle([&node]), id);

        node.power_cut();
        fs::remove_file(&installation.path).unwrap();
        node.start(&config);
        assert_eq!(settle([&node]), id);
        assert!(node.runs_build(Installation::FIRST));
        assert_eq!(installation.launches_of("dying").len(), 1);
    });
}

#[test]
fn a_member_whose_kept_setup_no_longer_starts_tries_the_pending_one() {
    in_lab(|lab| {
        let folder = lab.dir.join("logs");
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let needs_folder = config(lab, &format!("log-outputs: {}/etcd", folder.display()), 1);
        let mut cluster =
            Cluster::start(lab.nodes([1, 2, 3]), lab.file("config.yaml", needs_folder));
        cluster.nodes[2].keeps_a_setup();

        cluster.nodes[2].power_cut();
        fs::remove_dir_all(folder).unwrap();
        cluster.nodes[2].start(&lab.file("config.yaml", config(lab, "", 1)));
        cluster.is_whole();
    });
}

#[test]
fn the_gate_sees_a_binary_that_was_just_replaced() {
    in_lab(|lab| {
        let (cluster, installation) = found(lab, 1);
        installation.install("next", Build::Good);
        cluster.nodes[0]
            .cli("status --wait 120s --cluster")
            .succeeds();
        assert!(cluster.nodes.iter().all(|node| node.runs_build("next")));
    });
}

#[test]
fn installing_and_reloading_node_by_node_takes_a_failed_binary_no_further() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let installations = Vec::from_iter(nodes.chunks_mut(1).map(Installation::on));
        let cluster = Cluster::start(nodes, lab.file("config.yaml", config(lab, "", 1)));
        cluster.nodes.iter().for_each(Node::keeps_a_setup);
        installations[0].install("dying", Build::DiesAtOnce);
        cluster.nodes[0].warns(FAILED);
        cluster.is_whole();

        for (node, installation) in cluster.nodes.iter().zip(&installations).skip(1) {
            node.finds_cluster("trial-failed");
            let draft = installation.path.with_extension("new");
            fs::copy(&installations[0].path, &draft)
                .and_then(|_| fs::rename(&draft, &installation.path))
                .unwrap();
            node.signal(Signal::HUP);
        }
        all_report_failure(&cluster, &["binary"]);
        throughout("nobody else tries it", 4, || {
            ensure(installations[0].launches_of("dying").len() == 1, ())
        });
    });
}

#[test]
fn a_new_binary_with_no_way_back_starts_on_the_flags_that_served() {
    in_lab(|lab| {
        let (mut cluster, installation) = found(lab, 1);
        cluster.reload(&config(lab, REFUSED_VALUE, 1));
        all_report_failure(&cluster, &["heartbeat-interval"]);

        // Simulate a replaced OS: etcd is a new build, and the agents' copies of the old one are
        // gone.
        cluster.nodes.iter_mut().for_each(Node::power_cut);
        installation.install("next", Build::Good);
        for node in &mut cluster.nodes {
            fs::remove_dir_all(node.root.join("var/lib/quorumd/binaries")).unwrap();
            node.start(&cluster.config);
        }
        all_report_failure(&cluster, &["heartbeat-interval"]);
        assert!(cluster.nodes.iter().all(|node| node.runs_build("next")));
    });
}

#[test]
fn a_ca_that_etcd_cannot_read_comes_back_out_and_stays_out_of_later_starts() {
    in_lab(|lab| {
        let (mut cluster, _installation) = found(lab, 1);
        // Go refuses a certificate that has an extension twice. rustls accepts it if the extension
        // is unknown to it.
        let twice = vec![rcgen::CustomExtension::from_oid_content(&[2, 25, 1], vec![5, 0]); 2];
        let odd = Ca::with("etcd next", &rcgen::PKCS_ECDSA_P256_SHA256, |params| {
            params.custom_extensions = twice
        });
        let both = Ca(Pair {
            crt: lab.etcd_ca.0.crt.clone() + &odd.0.crt,
            ..lab.etcd_ca.0.clone()
        });
        cluster.reload(&config(lab, "", 1).replace(&lab.etcd_ca.as_yaml(), &both.as_yaml()));
        all_report_failure(&cluster, &["the etcd CA", "duplicate extension"]);

        cluster.nodes.iter_mut().for_each(Node::power_cut);
        cluster
            .nodes
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        all_report_failure(&cluster, &["the etcd CA"]);
    });
}
