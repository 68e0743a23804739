//! What the image promises about a running node.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use lab::{Guest, ensure};

pub fn is_sealed(guest: &Guest) {
    is_read_only_and_has_no_login(guest);
    listens_only_on_its_own_ports(guest);
    keeps_block_devices_from_the_agent(guest);
    reports_its_health(guest);
    keeps_etcd_running_when_the_agent_ends(guest);
    has_valid_units(guest);
}

fn is_read_only_and_has_no_login(guest: &Guest) {
    let refusals = guest.shell("touch /usr/bin/x /etc/x");
    assert_eq!(refusals.matches("Read-only file system").count(), 2);
    assert_eq!(
        guest.shell("for it in sshd login agetty sulogin su dpkg apt; do command -v $it; done"),
        ""
    );
}

fn listens_only_on_its_own_ports(guest: &Guest) {
    // A listening TCP socket is in state 0A, and a UDP one that anyone may send to in 07.
    let sockets = guest.shell("cat /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6");
    let rows = sockets
        .lines()
        .map(|row| Vec::from_iter(row.split_whitespace()))
        .filter(|row| ["0A", "07"].contains(&row[3]));
    // timesyncd sends from a random port, so its sockets are left out.
    let time_user = guest.shell("id -u systemd-timesync");
    let ports = rows
        .filter(|row| row[7] != time_user)
        .map(|row| u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap());
    assert_eq!(
        BTreeSet::from_iter(ports),
        [68, 2379, 2380, 50000].into(),
        "{sockets}"
    );
}

fn keeps_block_devices_from_the_agent(guest: &Guest) {
    let as_the_agent = "echo $$ >/sys/fs/cgroup/system.slice/quorumd.service/cgroup.procs; \
                        for it in disk a b boot; do head -c 1 /dev/quorumd/$it; done";
    let refusals = guest.shell(&format!("sh -c '{as_the_agent}'"));
    assert_eq!(
        refusals.matches("Operation not permitted").count(),
        4,
        "{refusals}"
    );
}

fn reports_its_health(guest: &Guest) {
    assert!(
        guest
            .shell("fold -w 300 /dev/vcs1")
            .contains("voter, healthy"),
        "the screen does not show the phase"
    );
    assert_eq!(
        guest.shell("systemctl is-active quorumd-etcd.target; systemctl --failed --no-legend"),
        "active"
    );
}

/// The agent ends twice: by a kill, and by an upgrade of its package.
fn keeps_etcd_running_when_the_agent_ends(guest: &Guest) {
    let pids = || {
        guest.shell(
            "systemctl show --value -p MainPID quorumd; cut -d' ' -f1 /run/quorumd/etcd.stat",
        )
    };
    let upgrade = format!(
        "echo {} | base64 -d | sh -s configure 0.0.1",
        BASE64_STANDARD.encode(include_str!("../../../../packaging/postinst"))
    );
    for ending in [
        "kill -9 $(systemctl show --value -p MainPID quorumd)",
        &upgrade,
    ] {
        let before = pids();
        let (agent, etcd) = before.split_once('\n').unwrap();
        assert_eq!(guest.shell(ending), "");
        guest.until("etcd serves on", || guest.etcd.put("probe", ""));
        guest.until("a new agent runs", || {
            let now = pids();
            let is_running = !now.starts_with("0\n");
            let is_new = now.lines().next() != Some(agent);
            ensure(is_running && is_new, &now)
        });
        guest.until("a new agent adopts it", || {
            ensure(
                guest
                    .talosctl("logs quorumd")
                    .stdout
                    .contains("adopted the running etcd"),
                (),
            )
        });
        assert!(pids().ends_with(etcd));
    }
}

fn has_valid_units(guest: &Guest) {
    assert_eq!(
        guest.shell("systemd-analyze verify --man=no quorumd.service quorumd-wait.service quorumd-etcd.target quorumd-firewall.service quorumd-unlock.service quorumd-slots.service"),
        ""
    );
}
