use std::fs;

use lab::{Cluster, Node, SUBNET, ensure, eventually, founding, ip_sans, run, settle};
use rustix::process::Signal;

use crate::in_lab;

#[test]
fn ipv6_only_nodes_found_a_cluster() {
    in_lab(|lab| {
        let mut nodes = [1, 2, 3].map(|number| Node::new(lab, number));
        let quorum = founding(&[1, 2, 3]).replace("10.77.0.", "fd77::");
        let config = lab.file(
            "config.yaml",
            lab.config_text("advertisedSubnets: ['fd77::/64']", &quorum),
        );
        for (node, number) in nodes.iter_mut().zip(1..) {
            node.start(&config);
            node.etcd.address = format!("fd77::{number}").parse().unwrap();
            node.plug_private();
        }
        settle(&nodes);
        assert!(
            nodes
                .iter()
                .all(|node| !node.log().contains("etcd stopped")),
            "etcd met a tentative address"
        );
    });
}

#[test]
fn unfit_addresses_are_passed_over_by_name() {
    in_lab(|lab| {
        let mut node = Node::new(lab, 1);
        let text = lab.config_text(
            &format!("advertisedSubnets: [{SUBNET}, '!10.77.0.9', 'fd77::/64']"),
            "",
        );
        node.start(&lab.file(
            "config.yaml",
            text + "---\napiVersion: v1alpha1\nkind: Layer2VIPConfig\nname: 10.77.0.8\n",
        ));
        node.plug("eth1", "private");
        node.ip("link add idle type veth peer name other-end");
        node.ip("link set idle up");
        let cases = [
            (
                "10.77.0.7/32 dev idle",
                "10.77.0.7 on idle is on a link that is down",
            ),
            ("10.77.0.8/32 dev eth1", "10.77.0.8 on eth1 is a VIP"),
            ("10.77.0.9/32 dev eth1", "10.77.0.9 on eth1 is excluded"),
            (
                "fd77::5/64 dev eth1 nodad preferred_lft 0",
                "fd77::5 on eth1 is deprecated",
            ),
            (
                "fd77::fe/64 dev eth1",
                "fd77::fe on eth1 is also held by another host",
            ),
        ];
        for (address, reason) in cases {
            node.ip(&format!("addr add {address}"));
            node.waits_for("no-address", reason);
        }
        node.ip("link set other-end up");
        node.until("advertises the address", |status| {
            status["advertised"][0] == "10.77.0.7"
        });
    });
}

#[test]
fn an_address_is_found_after_netlink_overruns() {
    in_lab(|lab| {
        let mut node = Node::new(lab, 1);
        node.plug("eth1", "private");
        node.start(&lab.config(&founding(&[1])));
        node.waits_for("no-address", SUBNET);
        node.signal(Signal::STOP);
        let churn =
            "addr add 203.0.113.1/32 dev eth0\naddr del 203.0.113.1/32 dev eth0\n".repeat(2000);
        run(node
            .command("ip")
            .arg("-batch")
            .arg(lab.file("batch", churn)))
        .succeeds();
        node.add_address();
        let sockets = run(node.command("cat").arg("/proc/net/netlink")).succeeds();
        assert!(
            sockets
                .lines()
                .skip(1)
                .any(|socket| socket.split_whitespace().nth(8) != Some("0")),
            "no event was dropped"
        );
        node.signal(Signal::CONT);
        settle([&node]);

        node.ip("addr add 203.0.113.2/32 dev eth0");
        eventually("events still arrive", || {
            ensure(
                ip_sans(&node.etcd.served_certificate(2379)?).contains("203.0.113.2"),
                (),
            )
        });
    });
}

#[test]
fn one_member_moves() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[2].renumber(33);
        cluster.is_whole();
        eventually(
            "the old address leaves the certificate and the endpoints",
            || {
                let endpoints =
                    fs::read_to_string(cluster.nodes[0].root.join("run/quorumd/endpoints"))
                        .unwrap();
                let sans = ip_sans(&cluster.nodes[2].etcd.served_certificate(2380)?);
                ensure(
                    endpoints.ends_with("10.77.0.33:2379") && !sans.contains("10.77.0.3"),
                    (endpoints, sans),
                )
            },
        );
    });
}

#[test]
fn a_member_that_was_off_while_everyone_moved_finds_its_way_back() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[2].power_cut();
        fs::write(
            &cluster.config,
            fs::read(lab.config(&founding(&[101, 102, 103]))).unwrap(),
        )
        .unwrap();
        cluster
            .nodes
            .iter_mut()
            .zip(101..)
            .for_each(|(node, number)| node.renumber(number));
        cluster.nodes[..2]
            .iter()
            .for_each(|node| node.signal(Signal::HUP));
        eventually("two have moved", || {
            let members = cluster.nodes[0].etcd.members()?;
            ensure(
                members
                    .iter()
                    .filter(|member| member.peer_urls[0].contains("10.77.0.10"))
                    .count()
                    == 2,
                members,
            )
        });
        cluster.nodes[2].start(&cluster.config);
        cluster.is_whole();
    });
}

#[test]
fn two_members_swap_addresses() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes[1].remove_address();
        cluster.nodes[0].renumber(2);
        cluster.nodes[1].renumber(1);
        cluster.is_whole();
    });
}

#[test]
fn every_member_moves_and_the_relay_is_gone_afterwards() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        cluster.nodes.iter_mut().for_each(Node::power_cut);
        let config = lab.config(&founding(&[101, 102, 103]));
        for (node, number) in cluster.nodes.iter_mut().zip(101..) {
            node.renumber(number);
            node.start(&config);
        }
        cluster.is_whole();
        cluster.nodes[0]
            .cli("status --wait 120s --cluster")
            .succeeds();
        for node in &cluster.nodes {
            eventually("only etcd and the API listen", || {
                let listening = run(node.command("ss").arg("-Hltn")).succeeds();
                let is_expected = |line: &str| {
                    [":2379 ", ":2380 ", ":50000 "]
                        .iter()
                        .any(|port| line.contains(port))
                };
                ensure(
                    listening.lines().all(is_expected) && node.etcd_proc("environ").is_empty(),
                    listening,
                )
            });
        }
    });
}

#[test]
fn a_node_behind_nat_founds_at_its_external_address() {
    in_lab(|lab| {
        let [mut inside] = lab.nodes([1]);
        let mut outside = Node::new(lab, 2);
        inside.put_behind_nat(101);
        outside.ip("route add 198.51.100.101 via 198.51.100.254");
        outside.etcd.address = [198, 51, 100, 2].into();

        // The list has the address that the node holds, which the other one cannot reach.
        let config = lab.config_text(
            &format!("advertisedSubnets: [{SUBNET}, 198.51.100.0/24]"),
            "size: 2\nbootstrap: auto\ndiscovery: {static: [10.77.0.1, 198.51.100.2]}\n\
             externalAddresses: {10.77.0.1: 198.51.100.101}",
        );
        let config = lab.file("config.yaml", config);
        inside.start(&config);
        outside.start(&config);
        let id = settle([&inside, &outside]);

        inside.power_cut();
        inside.start(&config);
        assert_eq!(settle([&inside, &outside]), id);
        assert_eq!(inside.reaches("voter")["advertised"][0], "198.51.100.101");
        inside.talosctl("etcd members").succeeds();
    });
}
