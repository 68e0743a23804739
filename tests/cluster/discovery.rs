use std::time::Duration;

use lab::{Bare, Ca, Dns, HUB, founding, listing, settle};
use rcgen::date_time_ymd;

use crate::{in_lab, no_etcd};

#[test]
fn a_missing_srv_set_hides_nothing_and_a_failing_one_blocks_founding() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let dns = Dns::start();
        for number in 1..=3 {
            dns.host(&format!("cp{number}.lab.test"), [10, 77, 0, number].into());
            dns.service(
                "_etcd-server._tcp.lab.test",
                &format!("cp{number}.lab.test"),
                2380,
            );
        }
        dns.fail(Some("_etcd-client-ssl._tcp.lab.test"));
        let config = lab.config("size: 3\nbootstrap: auto\ndiscovery: {srv: {domain: lab.test}}");
        nodes.iter_mut().for_each(|node| node.start(&config));
        nodes
            .iter()
            .for_each(|node| node.waits_for("discovery-failed", "_etcd-client-ssl._tcp.lab.test"));
        nodes[0].cli("bootstrap").fails_with("_etcd-client-ssl");
        no_etcd(&nodes).unwrap();
        dns.fail(None);
        settle(&nodes);
    });
}

#[test]
fn a_listed_name_blocks_founding_until_it_resolves() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let dns = Dns::start();
        let config = lab.config(&founding(&[1, 2]).replace("10.77.0.2", "late.lab.test"));
        nodes.iter_mut().for_each(|node| node.start(&config));
        nodes[0].waits_for("peers-unreachable", "late.lab.test (dns)");
        dns.host("late.lab.test", [10, 77, 0, 2].into());
        settle(&nodes);
    });
}

const BY_NAME: &str =
    "size: 2\nbootstrap: auto\ndiscovery: {static: [cp1.lab.test, cp2.lab.test]}\n";

#[test]
fn a_resolver_that_takes_seconds_is_waited_for() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let dns = Dns::start();
        dns.slow_down(Duration::from_secs(7));
        for (node, name) in nodes.iter_mut().zip(["cp1.lab.test", "cp2.lab.test"]) {
            dns.host(name, node.address());
            node.start(&lab.config(BY_NAME));
        }
        settle(&nodes);
    });
}

#[test]
fn names_with_both_families_found_over_the_one_that_is_open() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let dns = Dns::start();
        let config = lab.config_text("advertisedSubnets: ['fd77::/64']", BY_NAME);
        for (node, number) in nodes.iter_mut().zip(1..) {
            let name = format!("cp{number}.lab.test");
            dns.host(&name, node.address());
            node.block([10, 77, 0, 3 - number].into(), "2379-50000");
            node.etcd.address = format!("fd77::{number}").parse().unwrap();
            node.add_address();
            dns.host(&name, node.address());
            node.start(&lab.file("config.yaml", &config));
        }
        settle(&nodes);
    });
}

#[test]
fn a_node_answers_for_the_addresses_that_it_holds_and_for_all_of_its_own_name() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let dns = Dns::start();
        for (name, address) in [
            ("cp1.lab.test", "10.77.0.1"),
            ("cp1.lab.test", "10.77.0.91"),
            ("second.lab.test", "10.77.0.2"),
            ("second.lab.test", "198.51.100.2"),
        ] {
            dns.host(name, address.parse().unwrap());
        }
        nodes[0].block([198, 51, 100, 2].into(), "2379-50000");
        let config = lab.config(&BY_NAME.replace("cp2", "second"));
        nodes.iter_mut().for_each(|node| node.start(&config));
        settle(&nodes);
    });
}

#[test]
fn a_name_that_several_nodes_share_needs_the_word_of_each() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let dns = Dns::start();
        for node in &nodes {
            dns.host("etcd.lab.test", node.address());
        }
        let config = lab.config("size: 2\nbootstrap: auto\ndiscovery: {static: [etcd.lab.test]}");
        nodes[..2].iter_mut().for_each(|node| node.start(&config));
        nodes[0].waits_for("peers-unreachable", "none from 10.77.0.3 (");
        no_etcd(&nodes).unwrap();
        nodes[2].start(&config);
        settle(&nodes[..2]);
    });
}

#[test]
fn the_control_plane_endpoint_leads_to_the_cluster() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let dns = Dns::start();
        dns.host("api.lab.test", [10, 77, 0, 1].into());
        let endpoint = "cluster:\n  controlPlane: {endpoint: 'https://api.lab.test:6443'}\n";
        let config = lab.file(
            "config.yaml",
            lab.config_text("", "").replace("cluster:\n", endpoint),
        );
        nodes.iter_mut().for_each(|node| node.start(&config));
        nodes[0].warns("no discovery");
        nodes[0].cli("bootstrap").succeeds();
        settle(&nodes);
    });
}

#[test]
fn each_endpoint_keeps_its_own_cause() {
    in_lab(|lab| {
        let mut bare = lab.nodes([1, 2, 3, 4, 5, 6, 7]);
        let [mut node] = lab.nodes([9]);
        let dns = Dns::start();
        let ours = &lab.etcd_ca;
        let other = Ca::new("etcd", &rcgen::PKCS_ECDSA_P256_SHA256);
        let setups = [
            (other.issue(&["10.77.0.1"], |_| {}), &other),
            (ours.issue(&["10.77.0.99"], |_| {}), ours),
            (
                ours.issue(&["10.77.0.3"], |params| {
                    params.not_after = date_time_ymd(2001, 1, 1)
                }),
                ours,
            ),
            (
                ours.issue(&["10.77.0.4"], |params| {
                    params.not_before = date_time_ymd(3001, 1, 1)
                }),
                ours,
            ),
            (ours.issue(&["10.77.0.5"], |_| {}), &other),
            (ours.issue(&["named.lab.test"], |_| {}), ours),
        ];
        for (host, (identity, trusts)) in bare.iter_mut().zip(setups) {
            Bare {
                identity: Some(identity),
                trusts: trusts.clone(),
                ..Bare::founding([&*host])
            }
            .start(host);
        }
        dns.host("named.lab.test", [10, 77, 0, 6].into());
        node.ip("neigh add 10.77.0.7 lladdr 02:00:00:00:00:01 dev eth1");
        let more = format!(", named.lab.test, absent.lab.test, 192.0.2.1, {HUB}]");
        node.start(&lab.config(&format!(
            "size: 1\n{}",
            listing(&[1, 2, 3, 4, 5, 7]).replace(']', &more)
        )));

        let expected = [
            ("10.77.0.1", Some("unknown-ca")),
            ("10.77.0.2", Some("name-mismatch")),
            ("10.77.0.3", Some("expired")),
            ("10.77.0.4", Some("not-yet-valid")),
            ("10.77.0.5", Some("certificate-rejected")),
            ("10.77.0.6", None),
            ("10.77.0.7", Some("timeout")),
            ("192.0.2.1", Some("unreachable")),
            (HUB, Some("refused")),
            ("absent.lab.test", Some("dns")),
        ];
        for (host, cause) in expected {
            node.until(&format!("gives {cause:?} for {host}"), |status| {
                let mut rows = status["peers"].as_array().unwrap().iter();
                rows.any(|row| {
                    row["endpoint"] == format!("{host}:2379") && row["cause"].as_str() == cause
                })
            });
        }
        assert!(
            node.cli("status")
                .succeeds()
                .contains("not signed by the CA")
        );
    });
}
