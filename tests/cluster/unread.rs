//! Clients that leave a snapshot unread, while etcd's pages pile up behind it.

use std::{fs, process::Command};

use lab::{Cluster, Lab, Node, ensure, eventually, founding, run, settle};
use serde_json::json;

use crate::in_lab;

/// In values of about 1 MiB. Together they are more than the buffers on the way to a client hold.
const BALLAST: usize = 36;
const QUOTA: u64 = 44 << 20;

fn config(lab: &Lab, numbers: &[u8]) -> String {
    lab.config_with_flags(&format!("quota-backend-bytes: {QUOTA}"), &founding(numbers))
}

fn add_ballast(node: &Node) {
    for number in 0..BALLAST {
        eventually("a write", || node.etcd.add_ballast(number));
    }
}

/// The data stays the same size, so only the open snapshot makes the file grow.
fn rewrite_until_alarm(node: &Node) {
    eventually("the quota is gone", || {
        let written = node.etcd.add_ballast(0);
        if written.is_err_and(|error| error.contains("space exceeded")) {
            return Ok(());
        }
        let request = json!({"revision": node.etcd.revision()?.to_string()});
        node.etcd.call("kv/compaction", request)?;
        Err("there is still room".to_owned())
    });
    node.warns("NOSPACE");
}

fn takes_large_writes_again(node: &Node) {
    eventually("the file has shrunk", || {
        let size = node.etcd.size()?;
        ensure(size < QUOTA / 10 * 9, size)
    });
    eventually("a large write", || node.etcd.add_ballast(0));
}

#[test]
fn the_agent_ends_an_unread_snapshot_and_then_the_alarm() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.file("config.yaml", config(lab, &[1])));
        settle([&node]);
        add_ballast(&node);

        // talosctl writes to this name first, and here nobody reads it.
        let pipe = lab.dir.join("backup.db.part");
        run(Command::new("mkfifo").arg(&pipe)).succeeds();
        let _unread = fs::File::options()
            .read(true)
            .write(true)
            .open(&pipe)
            .unwrap();
        let address = node.address().to_string();
        let mut client = lab.talosctl("os:admin");
        client.args(["-e", &address, "-n", &address, "etcd", "snapshot"]);
        let mut client = client.arg(lab.dir.join("backup.db")).spawn().unwrap();
        eventually("etcd sends the snapshot", || {
            let log = fs::read_to_string(node.root.join("var/log/quorumd/etcd.log")).unwrap();
            ensure(log.contains("sending database snapshot"), ())
        });
        let pid = node.etcd_pid();

        rewrite_until_alarm(&node);
        takes_large_writes_again(&node);
        assert_eq!(node.etcd_pid(), pid);
        assert!(
            client.try_wait().unwrap().is_none(),
            "the client never stalled"
        );
        client.kill().unwrap();
        client.wait().unwrap();
    });
}

#[test]
fn a_client_of_etcd_itself_is_cut_off_once_it_has_stopped_all_writes() {
    in_lab(|lab| {
        let config = lab.file("config.yaml", config(lab, &[1, 2, 3]));
        let cluster = Cluster::start(lab.nodes([1, 2, 3]), config);
        let node = &cluster.nodes[0];
        cluster.writer.pause();
        add_ballast(node);

        let _unread = node.etcd.stall_snapshot();
        rewrite_until_alarm(node);
        node.waits_for("changing", "defragmented");
        let blocked = node.etcd_pid();
        eventually("etcd is restarted", || {
            ensure(node.etcd_pid() != blocked, ())
        });
        takes_large_writes_again(node);
        cluster.is_whole();
    });
}
