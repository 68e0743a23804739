//! Bad settings that the agent detects before it stops etcd for them.

use std::fs;

use lab::{Node, ensure, eventually, founding, settle, soak, throughout};
use rustix::process::Signal;

use crate::in_lab;

/// Waits until the node gives this reason for not restarting, and demands that its etcd goes on
/// serving.
#[track_caller]
pub fn holds_back(node: &Node, reason: &str, change: impl FnOnce()) {
    let pid = node.etcd_pid();
    change();
    node.until(&format!("holds back for {reason}"), |status| {
        let mut warnings = status["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|warning| warning.as_str());
        let is_told = warnings
            .any(|text| text.contains("etcd keeps its old settings: ") && text.contains(reason));
        is_told && status["clusterBlocker"]["code"] == "held-back"
    });
    throughout("etcd keeps running", 2, || {
        ensure(node.etcd_pid() == pid, node.etcd_pid())
    });
    settle([node]);
}

#[test]
fn an_unknown_flag_and_a_quota_below_the_data_stop_no_etcd() {
    in_lab(|lab| {
        let with_flags = |flags: &str| lab.config_with_flags(flags, &(founding(&[1]) + &soak(1)));
        let [mut node] = lab.nodes([1]);
        let config = lab.file("config.yaml", with_flags(""));
        node.start(&config);
        (0..6).for_each(|number| eventually("ballast", || node.etcd.add_ballast(number)));
        node.until("has nothing pending", |status| {
            status["clusterBlocker"].is_null()
        });
        let reload = |flags: &str| {
            fs::write(&config, with_flags(flags)).unwrap();
            node.signal(Signal::HUP);
        };

        let misspelt = lab.file("misspelt.yaml", with_flags("snapshot-cuont: 7777"));
        node.talosctl(&format!("apply-config -f {}", misspelt.display()))
            .fails_with("snapshot-cuont");
        assert!(!node.root.join("var/lib/quorumd/config.yaml").exists());

        holds_back(&node, "snapshot-cuont", || reload("snapshot-cuont: 7777"));
        holds_back(&node, "quota-backend-bytes", || {
            reload("quota-backend-bytes: 2000000")
        });
        reload("snapshot-count: 7777");
        eventually("a flag that works is taken", || {
            ensure(node.has_flag("7777"), ())
        });
        node.cli("status --wait 120s --cluster").succeeds();
    });
}
