//! Hetzner and AWS from user data alone. Every URL points at a mock, and the lab has no route out.

use base64::{Engine, prelude::BASE64_STANDARD};
use lab::{
    Aws, Fault, HUB, Hetzner, Lab, Node, SUBNET, Writer, ensure, eventually, gzip, run, settle,
    throughout,
};

use crate::{in_lab, no_etcd};

fn config(lab: &Lab, discovery: &str) -> String {
    lab.config_text(
        &format!("advertisedSubnets: [{SUBNET}]"),
        &format!("size: 3\nbootstrap: auto\nreplaceAfter: 3s\n{discovery}"),
    )
}

fn boot(node: &mut Node, platform: &str, urls: &[(&str, String)]) {
    let mut agent = node.agent();
    agent
        .args(["--platform", platform])
        .args(urls.iter().map(|(flag, url)| format!("--{flag}={url}")));
    if node.hostname == "proxied" {
        // Nothing listens on this port, so any request that uses the proxy fails.
        agent.env("HTTP_PROXY", format!("http://{HUB}:3128"));
    }
    node.spawn(&mut agent);
}

fn keeps_secret(nodes: &[Node], secret: &str) {
    for node in nodes {
        assert!(!node.log().contains(secret));
        assert!(!node.cli("status --json").stdout.contains(secret));
    }
}

#[test]
fn hetzner_servers_form_a_cluster_and_a_new_one_heals_it() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3, 4]);
        let cloud = Hetzner::start();
        *cloud.user_data.lock().unwrap() = Some(
            BASE64_STANDARD
                .encode(gzip(config(lab, &Hetzner::discovery())))
                .into(),
        );
        (1..=3).for_each(|host| cloud.set(host, "running", true));
        cloud.set(8, "deleting", true);
        cloud.set(9, "initializing", false);
        nodes[..3]
            .iter_mut()
            .for_each(|node| boot(node, "hcloud", &Hetzner::urls()));
        nodes[0].waits_for("peers-unreachable", "server-9 (no-address)");
        cloud.set(9, "off", true);
        nodes[0].waits_for("peers-unreachable", "10.77.0.9");
        no_etcd(&nodes).unwrap();

        cloud.set(9, "deleting", true);
        let id = settle(&nodes[..3]);
        let writer = Writer::start(&nodes[..3]);
        nodes[..3]
            .iter()
            .for_each(|node| _ = node.cli("status --wait 120s --cluster").succeeds());
        assert_eq!(nodes[1].status().unwrap()["name"], "server-2");

        // An outage of the whole cloud, through which a server reboots.
        let asked = cloud.api.count("GET");
        cloud.api.fail("", Fault::Slow);
        cloud.metadata.fail("", Fault::Status(503, ""));
        nodes[1].power_cut();
        boot(&mut nodes[1], "hcloud", &Hetzner::urls());
        nodes[1].warns("its last answers stand");
        nodes[1].until("is healthy under its name", |status| {
            status["blocker"].is_null() && status["name"] == "server-2"
        });
        throughout("a healthy cluster asks nothing", 5, || {
            ensure(cloud.api.count("GET") <= asked + 1, cloud.api.count("GET"))
        });
        [&cloud.api, &cloud.metadata]
            .iter()
            .for_each(|mock| mock.mend());

        nodes[0].wipe();
        cloud.set(1, "deleting", true);
        cloud.set(4, "running", true);
        boot(&mut nodes[3], "hcloud", &Hetzner::urls());
        assert_eq!(settle(&nodes[1..]), id);
        writer.check(&nodes[1..]);
        keeps_secret(&nodes, Hetzner::TOKEN);
    });
}

#[test]
fn a_failed_page_is_a_failed_answer_and_throttling_is_honoured() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let cloud = Hetzner::start();
        // A node that read only the first page of servers would found a cluster of one.
        *cloud.user_data.lock().unwrap() = Some(
            config(lab, &Hetzner::discovery())
                .replace("size: 3", "size: 1")
                .into(),
        );
        [(1, "running"), (2, "deleting"), (3, "deleting")]
            .into_iter()
            .for_each(|(host, status)| cloud.set(host, status, true));
        let faults = [
            (Fault::Status(503, "<html>"), "503 Service Unavailable"),
            (Fault::Empty, "cannot be read"),
            (Fault::Truncated, "end of file"),
            (Fault::Status(200, r#"{"servers": []}"#), "cannot be read"),
            (Fault::Redirect, "307"),
            (Fault::Slow, "did not answer in time"),
            (
                Fault::Status(429, r#"{"error": {"code": "rate_limit_exceeded"}}"#),
                "429 Too Many Requests (rate_limit_exceeded)",
            ),
        ];
        for (fault, cause) in faults {
            node.power_cut();
            cloud.api.fail("&page=2", fault);
            boot(&mut node, "hcloud", &Hetzner::urls());
            node.waits_for("discovery-failed", cause);
        }
        let asked = cloud.api.count("GET");
        throughout("it backs off", 3, || {
            ensure(
                cloud.api.count("GET") == asked && node.etcd_pid().is_none(),
                (),
            )
        });
        assert_eq!(cloud.api.count("/elsewhere"), 0);
        cloud.api.mend();
        settle([&node]);
    });
}

#[test]
fn a_metadata_error_is_never_taken_for_no_config() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let hetzner = Hetzner::start();
        let (aws, imds) = Aws::metadata_only();
        node.hostname = "proxied".to_owned();
        let clouds = [
            (
                "hcloud",
                &hetzner.metadata,
                "userdata",
                &Hetzner::urls()[..],
            ),
            ("aws", &imds, "user-data", &Aws::urls()),
        ];
        for (platform, mock, path, urls) in clouds {
            let give = |bytes: Option<Vec<u8>>| {
                (
                    *hetzner.user_data.lock().unwrap(),
                    aws.lock().unwrap().user_data,
                ) = (bytes.clone(), bytes)
            };
            give(Some(b"machine: {type: worker}".into()));
            mock.fail(path, Fault::Status(500, ""));
            boot(&mut node, platform, urls);
            node.waits_for("config-source", "500");
            for (fault, cause) in [
                (Fault::Truncated, "end of file"),
                (Fault::Redirect, "307"),
                (Fault::Slow, "in time"),
            ] {
                mock.fail(path, fault);
                node.waits_for("config-source", cause);
            }
            mock.mend();
            aws.lock().unwrap().token_generation += 1;
            node.waits_for("config-source", "machine.type");
            assert_eq!(
                node.log().matches("in maintenance mode").count(),
                usize::from(platform == "aws")
            );
            assert!(!node.talosctl("version --insecure").ok);
            assert_eq!(mock.count("/elsewhere"), 0);
            give(None);
            node.reaches("maintenance");
            node.wipe();
        }
        assert_eq!(
            imds.count("PUT /latest/api/token"),
            2,
            "the token is renewed when it is refused, and not before"
        );
    });
}

#[test]
fn aws_instances_form_a_cluster_from_a_pointer_and_a_new_one_heals_it() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([11, 12, 13, 14]);
        let cloud = Aws::start(lab);
        let text = config(lab, Aws::DISCOVERY);
        cloud.put_object("configs", "lab/controlplane.yaml", &text);
        let mut generate = std::process::Command::new(&lab.quorumd);
        generate
            .args([
                "gen",
                "user-data",
                "--config-url",
                "s3://configs/lab/controlplane.yaml",
            ])
            .arg(lab.file("config.yaml", &text));
        cloud.account.lock().unwrap().user_data = Some(gzip(run(&mut generate).succeeds()));
        [11, 12, 13, 18, 19]
            .into_iter()
            .for_each(|host| cloud.launch(host, false));
        cloud.launch(17, true);
        cloud.end(18, "Terminate");
        cloud.end(19, "Stop");

        cloud.api.fail(
            "NextToken",
            Fault::Status(
                503,
                "<Response><Errors><Error><Code>RequestLimitExceeded</Code></Error></Errors></Response>",
            ),
        );
        nodes[..3]
            .iter_mut()
            .for_each(|node| boot(node, "aws", &Aws::urls()));
        nodes[0].waits_for("discovery-failed", "RequestLimitExceeded");
        cloud.api.mend();
        nodes[0].waits_for("peers-unreachable", "none from 10.77.0.19 (");
        no_etcd(&nodes).unwrap();
        cloud.end(19, "Terminate");
        let id = settle(&nodes[..3]);
        let writer = Writer::start(&nodes[..3]);
        writer.await_more();
        assert_eq!(nodes[0].status().unwrap()["name"], "ip-10-77-0-11");

        nodes[0].wipe();
        cloud.end(11, "Terminate");
        cloud.launch(14, false);
        cloud.check_signatures(true);
        boot(&mut nodes[3], "aws", &Aws::urls());
        assert_eq!(settle(&nodes[1..]), id);
        writer.check(&nodes[1..]);
        cloud
            .secrets()
            .iter()
            .for_each(|secret| keeps_secret(&nodes, secret));
    });
}

fn refresh(launches_first: bool) {
    in_lab(|lab| {
        let mut nodes = lab.nodes([11, 12, 13, 14, 15, 16]);
        let cloud = Aws::start(lab);
        cloud.account.lock().unwrap().user_data =
            Some(config(lab, Aws::DISCOVERY).replace("3s", "never").into());
        (11..=13).for_each(|host| cloud.launch(host, false));
        nodes[..3]
            .iter_mut()
            .for_each(|node| boot(node, "aws", &Aws::urls()));
        let id = settle(&nodes[..3]);
        let writer = Writer::start(&nodes);
        for (old, host) in (0..3).zip(11..) {
            let launch = |nodes: &mut [Node]| {
                cloud.launch(host + 3, false);
                boot(&mut nodes[old + 3], "aws", &Aws::urls());
            };
            let is_released = || cloud.account.lock().unwrap().released.contains(&host);
            writer.aim_at(&nodes[old..old + 4]);
            if launches_first {
                launch(&mut nodes);
                nodes[old + 3].reaches("standby");
            }
            cloud.account.lock().unwrap().terminating.insert(host);
            if !launches_first {
                nodes[old].warns("holds the hook until the cluster has 3 voters");
                writer.await_more();
                assert!(!is_released());
                launch(&mut nodes);
            }
            // At every poll, a majority of the listed voters must be running.
            eventually("the hook is completed", || {
                let Ok(members) = nodes[old + 1].etcd.members() else {
                    return Err("no answer".to_owned());
                };
                let voters: Vec<_> = members.iter().filter(|member| !member.is_learner).collect();
                let running = nodes.iter().filter(|node| {
                    node.etcd_pid().is_some()
                        && voters
                            .iter()
                            .any(|voter| voter.peer_urls == [node.url(2380)])
                });
                assert!(running.count() > voters.len() / 2, "{members:?}");
                ensure(is_released(), members)
            });
            let members = eventually("a member list", || nodes[old + 1].etcd.members());
            assert_eq!(members.len(), 3, "no successor votes yet: {members:?}");
            assert!(
                members.iter().all(|member| !member.is_learner),
                "no successor votes yet: {members:?}"
            );
            assert_eq!(nodes[old].set_aside(), ["0001-replaced"]);
            nodes[old].wipe();
            cloud.end(host, "Terminate");
            writer.await_more();
        }
        assert_eq!(settle(&nodes[3..]), id);
        writer.check(&nodes[3..]);
    });
}

#[test]
fn an_instance_that_never_joined_completes_its_hook_and_stays_out() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([11]);
        let cloud = Aws::start(lab);
        cloud.account.lock().unwrap().user_data = Some(b"#cloud-config\nusers: []".into());
        cloud.launch(11, false);
        boot(&mut nodes[0], "aws", &Aws::urls());
        nodes[0].waits_for("config-source", "cloud-init");
        cloud.account.lock().unwrap().terminating.insert(11);
        eventually("the hook is completed", || {
            ensure(cloud.account.lock().unwrap().released.contains(&11), ())
        });
        cloud.account.lock().unwrap().user_data = Some(
            config(lab, Aws::DISCOVERY)
                .replace("size: 3", "size: 1")
                .into(),
        );
        nodes[0].reaches("retired");
        no_etcd(&nodes).unwrap();
    });
}

#[test]
fn ec2_and_auto_scaling_each_have_an_endpoint_of_their_own() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([11]);
        let cloud = Aws::start(lab);
        let discovery = format!(
            "discovery: {{aws: {{tags: {{cluster: lab one}}, endpoint: '{}', autoScalingEndpoint: '{}'}}}}",
            cloud.endpoint("ec2", 8085),
            cloud.endpoint("autoscaling", 8086)
        );
        cloud.account.lock().unwrap().user_data = Some(config(lab, &discovery).into());
        cloud.launch(11, false);
        boot(&mut node, "aws", &Aws::urls()[..1]);
        node.waits_for("too-few-nodes", "1 of the 3");

        cloud.account.lock().unwrap().terminating.insert(11);
        eventually("the hook is completed", || {
            ensure(cloud.account.lock().unwrap().released.contains(&11), ())
        });
    });
}

#[test]
fn hetzners_metadata_is_reached_past_a_private_route_that_drops_it() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let _cloud = Hetzner::start();
        // A server with only IPv6 has no default route for IPv4.
        node.ip("-6 route add default via fe80::1 dev eth0");
        node.ip("route add 198.51.100.254/32 via 10.77.0.200 dev eth1");
        boot(&mut node, "hcloud", &Hetzner::urls());
        assert_eq!(node.reaches("maintenance")["name"], "server-1");
    });
}

#[test]
fn an_instance_refresh_that_launches_first_keeps_quorum() {
    refresh(true);
}

#[test]
fn an_instance_refresh_that_terminates_first_keeps_quorum() {
    refresh(false);
}
