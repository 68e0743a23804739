//! The built agent, on real etcd, real netlink and real TLS. Each test has namespaces of its own.

mod addresses;
mod applying;
mod backups;
mod bootloader;
mod certificates;
mod checks;
mod clouds;
mod company_cas;
mod data;
mod discovery;
mod doubt;
mod encrypted;
mod firewall;
mod founding;
mod hangs;
mod healing;
mod health;
mod joining;
mod kubernetes;
mod mending;
mod neighbours;
mod networkd;
mod notice;
mod outbound;
mod packed;
mod partition;
mod pauses;
mod platforms;
mod process;
mod recovery;
mod rollbacks;
mod rolling;
mod rotating;
mod seats;
mod talos;
mod talos_machine;
mod talos_resources;
mod trials;
mod unread;
mod upgrades;
mod upkeep;
mod versions;
mod watching;

use std::sync::Arc;

use lab::Lab;

fn in_lab(body: impl FnOnce(&Arc<Lab>)) {
    lab::test(env!("CARGO_BIN_EXE_quorumd"), body);
}

/// Passes while none of the hosts runs etcd.
fn no_etcd(nodes: &[lab::Node]) -> lab::Checked {
    nodes
        .iter()
        .try_for_each(|node| lab::ensure(node.etcd_pid().is_none(), &node.hostname))
}
