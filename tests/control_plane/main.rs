//! The agent with Kubernetes's real programs. They are heavy, so these tests run apart from those
//! that go by etcd's timers.

mod changes;
mod running;
mod settings;

use std::sync::Arc;

use lab::{ControlPlane, Lab, Node, founding, soak};

const API_SERVER: &str = lab::PROGRAMS[0];

fn in_lab(body: impl FnOnce(&Arc<Lab>)) {
    lab::test(env!("CARGO_BIN_EXE_quorumd"), body);
}

/// The `QuorumConfig` lines of a cluster of host 1.
fn alone() -> String {
    founding(&[1]) + &soak(2)
}

/// Host 1, once it runs Kubernetes on a config with this text.
fn serving(lab: &Arc<Lab>, kube: &ControlPlane, text: &str) -> Node {
    let [mut node] = lab.nodes([1]);
    kube.start(&mut node, &lab.file("config.yaml", text));
    node.runs_kubernetes();
    node
}

/// The words of the command that rolls this text out.
fn apply(lab: &Lab, text: &str) -> String {
    format!("apply {}", lab.file("next.yaml", text).display())
}
