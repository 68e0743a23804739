//! The files that the agent writes for networkd, from real links. `make image-test CASES=network`
//! has real networkd act on them.

use std::{fs, os::unix::fs::symlink};

use lab::{Hetzner, Lab, Node, SUBNET, ensure, eventually, founding};

use crate::in_lab;

/// With programs that do nothing in place of systemd's.
fn boot(lab: &Lab, node: &mut Node, arguments: &[&str]) {
    let stubs = lab.dir.join("stubs");
    fs::create_dir(&stubs).unwrap();
    for program in ["networkctl", "systemctl"] {
        symlink("/bin/true", stubs.join(program)).unwrap();
    }
    node.put("proc/cmdline", "");
    let mut agent = node.agent();
    node.spawn(agent.arg("--networkd").args(arguments).env("PATH", stubs));
}

/// Waits until exactly one file is for the link, and has each of these lines.
#[track_caller]
fn gets(node: &Node, link: &str, lines: &[&str]) {
    eventually(&format!("{link} gets {lines:?}"), || {
        let folder = fs::read_dir(node.root.join("run/systemd/network"))
            .map_err(|error| error.to_string())?;
        let files: Vec<String> = folder
            .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
            .filter(|text| text.starts_with(&format!("[Match]\nName={link}\n")))
            .collect();
        let has = |line: &&str| files[0].lines().any(|found| found == *line);
        ensure(files.len() == 1 && lines.iter().all(has), &files)
    });
}

#[test]
fn a_link_that_comes_late_gets_one_file_with_every_entry_for_it() {
    in_lab(|lab| {
        let mut node = Node::new(lab, 1);
        let alias = r#"{kind: LinkAliasConfig, name: net%d, selector: {match: 'glob("02:77:*", mac(link.permanent_addr))'}}"#;
        let documents = format!("---\n{alias}\n---\n{{kind: LinkConfig, name: net0, mtu: 1400}}\n");
        let config = lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), &founding(&[1]));
        node.put("dev/disk/by-label/cidata/user-data", config + &documents);
        node.put(
            "dev/disk/by-label/cidata/network-config",
            "{version: 2, bridges: {br0: {stp: true}}, ethernets: {enp7s0: {addresses: [10.77.0.1/24]}}}",
        );
        boot(lab, &mut node, &["--platform", "nocloud"]);
        node.warns("links that are not here: enp7s0, net0");
        node.warns("bridges: skipped");
        node.warns("no name server is known");

        node.plug("eth1", "private");
        node.ip("link set eth1 address 02:77:00:00:00:01");
        node.ip("link property add dev eth1 altname enp7s0");
        gets(&node, "eth1", &["Address=10.77.0.1/24", "MTUBytes=1400"]);

        node.put(
            "run/systemd/resolve/resolv.conf",
            "nameserver 10.77.0.254\n",
        );
        node.until("has only the bridge to warn of", |status| {
            let warnings = status["warnings"].to_string();
            !warnings.contains("not here") && !warnings.contains("name server")
        });
    });
}

#[test]
fn hetzner_user_data_with_only_a_network_is_applied_and_waits_for_a_config() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.ip("link set eth0 address 02:00:00:00:01:01");
        let cloud = Hetzner::start();
        let user_data = "{kind: DHCPv4Config, name: eth0, routeMetric: 7}\n---\n\
                         {kind: LinkConfig, name: eth1, routes: [{gateway: 10.77.0.254}]}\n---\n\
                         {kind: HostnameConfig, auto: stable}";
        *cloud.user_data.lock().unwrap() = Some(user_data.into());
        let [(_, metadata), _] = Hetzner::urls();
        boot(
            lab,
            &mut node,
            &["--platform", "hcloud", "--metadata-url", &metadata],
        );

        node.reaches("maintenance");
        gets(&node, "eth1", &["Gateway=10.77.0.254", "DHCP=ipv4"]);
        // The entry for DHCP leaves the platform's IPv6 in place.
        gets(
            &node,
            "eth0",
            &[
                "RouteMetric=7",
                "Address=2001:db8:1::1/64",
                "Gateway=fe80::1",
            ],
        );

        let config = lab.config(&founding(&[1]));
        node.talosctl(&format!("apply-config --insecure -f {}", config.display()))
            .succeeds();
        node.reaches("voter");
    });
}
