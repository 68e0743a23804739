//! The firewall, with real packets. A script stands in for systemd, and runs the unit's own line.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    path::Path,
    time::Duration,
};

use lab::{HUB, Lab, Node, Operator, SUBNET, Writer, ensure, eventually, founding, run, settle};
use rustix::process::Signal;

use crate::in_lab;

const BLOCK: &str = "---\n{kind: NetworkDefaultActionConfig, ingress: block}\n";

fn rule(name: &str, protocol: &str, ports: &str, ingress: &str) -> String {
    format!(
        "---\n{{kind: NetworkRuleConfig, name: {name}, ingress: [{ingress}], \
         portSelector: {{protocol: {protocol}, ports: [{ports}]}}}}\n"
    )
}

fn text(lab: &Lab, numbers: &[u8], firewall: &str) -> String {
    lab.config_with_flags("", &founding(numbers)) + firewall
}

fn start(lab: &Lab, node: &mut Node, config: &Path) {
    let unit = include_str!("../../systemd/quorumd-firewall.service");
    let line = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart="))
        .unwrap();
    let line = line.replace("/run/", &format!("{}/run/", node.root.display()));
    let body =
        format!(r#"[ "$2" = quorumd-firewall.service ] && PATH=/usr/sbin:/usr/bin exec {line}"#);
    let stubs = node.root.join("stubs");
    fs::create_dir_all(&stubs).unwrap();
    fs::rename(lab.script("systemctl", &body), stubs.join("systemctl")).unwrap();

    let mut agent = node.agent();
    node.spawn(
        agent
            .args(["--firewall", "--config"])
            .arg(config)
            .env("PATH", stubs),
    );
}

/// A packet that is dropped gives no sign, so a check that it was can only time out.
const SILENCE: Duration = Duration::from_millis(700);

fn connects(from: &Node, to: IpAddr, port: u16) -> bool {
    let target = SocketAddr::new(to, port);
    from.inside(|| std::net::TcpStream::connect_timeout(&target, SILENCE).is_ok())
}

fn delivers(from: &Node, to: IpAddr, listener: &UdpSocket) -> bool {
    let socket = from.inside(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    socket
        .send_to(b"?", (to, listener.local_addr().unwrap().port()))
        .unwrap();
    listener.set_read_timeout(Some(SILENCE)).unwrap();
    listener.recv(&mut [0]).is_ok()
}

#[test]
fn rules_intersect_by_default_and_add_up_when_the_default_blocks() {
    in_lab(|lab| {
        let [mut node, two, three] = lab.nodes([1, 2, 3]);
        for (host, number) in [(&node, 1), (&two, 2), (&three, 3)] {
            host.ip(&format!("addr add fd77::{number}/64 dev eth1 nodad"));
        }
        let _listeners =
            [7000, 7001, 7002].map(|port| node.inside(|| TcpListener::bind(("::", port)).unwrap()));
        let udp = node.inside(|| UdpSocket::bind("0.0.0.0:7000").unwrap());
        let (v4, v6) = (node.address(), "fd77::1".parse().unwrap());

        // The first rule's exception counts against its other subnet too.
        let wide = "{subnet: 10.77.0.0/24, except: 10.77.0.3/32}, {subnet: 10.77.0.3/29}";
        let rules = rule("wide", "tcp", "7000-7001", wide)
            + &rule(
                "narrow",
                "tcp",
                "7001",
                "{subnet: 10.77.0.3/32}, {subnet: 'fd77::2/128'}",
            )
            + &rule("udp", "udp", "7000", "{subnet: 10.77.0.3/32}");
        let config = lab.file("config.yaml", text(lab, &[1], &rules));
        start(lab, &mut node, &config);
        let id = settle([&node]);
        let pid = node.etcd_pid();

        let lets_in = |expected: [&str; 2]| {
            eventually("the packets go as the rules say", || {
                let found = [&two, &three].map(|host| {
                    let open = [
                        ("7000", connects(host, v4, 7000)),
                        ("7001", connects(host, v4, 7001)),
                        ("7002", connects(host, v4, 7002)),
                        ("v6", connects(host, v6, 7001)),
                        ("udp", delivers(host, v4, &udp)),
                    ];
                    let passed = open.iter().filter(|(_, has_passed)| *has_passed);
                    Vec::from_iter(passed.map(|(name, _)| *name)).join(" ")
                });
                ensure(found == expected, found)
            });
        };
        lets_in(["7000 7002", "7002 udp"]);

        let reload = |firewall: &str| {
            fs::write(&config, text(lab, &[1], firewall)).unwrap();
            node.signal(Signal::HUP);
        };
        two.ip("neigh flush all");
        reload(&(rules.clone() + BLOCK));
        lets_in(["7000 7001 v6", "7001 udp"]);
        node.warns("no rule opens TCP 50000");
        assert!(connects(&node, v4, 7002), "its own traffic passes");
        let _listener = two.inside(|| TcpListener::bind("0.0.0.0:7000").unwrap());
        assert!(connects(&node, two.address(), 7000), "replies pass");

        reload("");
        lets_in(["7000 7001 7002 v6 udp"; 2]);
        assert_eq!(
            run(node.command("nft").args(["list", "ruleset"])).succeeds(),
            ""
        );
        assert_eq!((settle([&node]), node.etcd_pid()), (id, pid));
    });
}

#[test]
fn every_kind_of_rule_loads_and_no_replacement_lets_a_packet_through() {
    in_lab(|lab| {
        let [mut node, stranger] = lab.nodes([1, 2]);
        let udp = node.inside(|| UdpSocket::bind("0.0.0.0:7000").unwrap());
        let with = |port: u16| {
            let overlapping = "{subnet: 0.0.0.0/0}, {subnet: 10.0.0.0/8}, {subnet: '::/0'}";
            let rules = rule(
                "'a\"; flush ruleset'",
                "tcp",
                &format!("{port}, 2379-2380"),
                overlapping,
            ) + &rule("ping", "icmp", "", "{subnet: 10.77.0.2/32}")
                + &rule("ping6", "icmpv6", "", "");
            let pods = "cluster:\n  network: {podSubnets: [10.244.0.0/16, 'fd00::/64']}\n";
            text(lab, &[1], &(rules + BLOCK)).replace("cluster:\n", pods)
        };
        let config = lab.file("config.yaml", with(8000));
        start(lab, &mut node, &config);
        settle([&node]);

        let flood = stranger.inside(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        let target = (node.address(), 7000);
        std::thread::scope(|threads| {
            let replacing = threads.spawn(|| {
                for port in 8001..8011 {
                    fs::rename(lab.file("next", with(port)), &config).unwrap();
                    node.signal(Signal::HUP);
                    eventually("the table is replaced", || {
                        let table = run(node.command("nft").args(["list", "ruleset"])).stdout;
                        ensure(table.contains(&port.to_string()), table)
                    });
                }
            });
            while !replacing.is_finished() {
                flood.send_to(b"?", target).unwrap();
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        assert!(!delivers(&stranger, node.address(), &udp));
        assert!(delivers(&node, node.address(), &udp));
    });
}

#[test]
fn a_config_that_shuts_out_a_member_or_its_sender_is_refused_and_a_start_spares_members() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let config = lab.file("config.yaml", text(lab, &[1, 2, 3], ""));
        nodes.iter_mut().for_each(|node| start(lab, node, &config));
        let id = settle(&nodes);
        let operator = Operator::at(&nodes[0]);
        operator.run("health --wait 2m").succeeds();
        let writer = Writer::start(&nodes);

        let all_but = |address: &str| {
            let sources = format!("{{subnet: {SUBNET}, except: {address}/32}}");
            text(
                lab,
                &[1, 2, 3],
                &(rule("all", "tcp", "2379-2380, 50000", &sources) + BLOCK),
            )
        };
        let apply =
            |text: String| operator.run(&format!("apply {}", lab.file("next", text).display()));
        apply(all_but("10.77.0.3")).fails_with("the member cp3");
        apply(all_but(HUB)).fails_with(&format!("this caller, at {HUB}, out of TCP 50000"));
        assert!(nodes.iter().all(|node| node.stored_config().is_empty()));

        fs::write(&config, all_but("10.77.0.3")).unwrap();
        nodes[0].signal(Signal::HUP);
        nodes[0].warns("not taken: its firewall would shut the member cp3");
        let [stranger] = lab.nodes([4]);
        for node in &mut nodes {
            node.end_agent(Signal::KILL);
            start(lab, node, &config);
        }
        nodes[0].warns("would shut out the members at 10.77.0.3");
        assert!(connects(&nodes[2], nodes[0].address(), 2380));

        apply(all_but("10.77.0.4")).succeeds();
        eventually("the stranger is shut out", || {
            ensure(
                nodes
                    .iter()
                    .all(|node| !connects(&stranger, node.address(), 2379)),
                (),
            )
        });
        assert_eq!(settle(&nodes), id);
        writer.await_more();
        writer.check(&nodes);
    });
}

#[test]
fn rules_that_are_not_in_force_are_warned_of() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let config = lab.file("config.yaml", text(lab, &[1], BLOCK));
        node.start(&config);
        node.warns("without --firewall");
        node.power_cut();

        let mut agent = node.agent();
        node.spawn(
            agent
                .args(["--firewall", "--config"])
                .arg(&config)
                .env("PATH", "/nowhere"),
        );
        node.warns("firewall is not loaded");
        settle([&node]);
    });
}
