//! Kubernetes as etcd's client.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use lab::{
    ApiServer, Bare, Ca, Cluster, HUB, Node, Writer, ensure, eventually, founding, listing, run,
    settle,
};
use serde_json::json;

use crate::in_lab;

#[test]
fn the_api_server_rides_out_a_replacement_and_a_recovery() {
    in_lab(|lab| {
        let mut cluster = Cluster::found(lab, "");
        let pki = lab.dir.join("apiserver-pki");
        let mut generate = Command::new(&lab.quorumd);
        run(generate
            .args(["gen", "client-cert", "kube-apiserver", "--config"])
            .arg(&cluster.config)
            .arg("--output")
            .arg(&pki))
        .succeeds();
        let endpoints =
            fs::read_to_string(cluster.nodes[0].root.join("run/quorumd/endpoints")).unwrap();
        let server = ApiServer::start(
            lab,
            &Ca::new("kubernetes", &rcgen::PKCS_ECDSA_P256_SHA256),
            &endpoints,
            &pki,
            HUB,
        );
        let create = |name: &str| {
            let namespace = json!({"metadata": {"name": name}}).to_string();
            eventually(name, || {
                server
                    .call("POST /api/v1/namespaces", &namespace)
                    .and_then(|reply| ensure([201, 409].contains(&reply.0), reply))
            });
        };
        // With resourceVersion=0 the answer comes from the server's watch cache, not from etcd.
        let cached = |names: &[&str]| {
            eventually("the watch cache is current", || {
                let (_, list) = server.call("GET /api/v1/namespaces?resourceVersion=0", "")?;
                let items = list["items"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|item| item["metadata"]["name"].as_str());
                let ours: Vec<&str> = items.filter(|name| name.starts_with("t-")).collect();
                ensure(ours == names, &ours)
            })
        };
        create("t-1-before");
        cluster.nodes[0].wipe();
        cluster.nodes[0].start(&cluster.config);
        cluster.becomes(&cluster.nodes);
        create("t-2-replaced");

        let snapshot = lab.dir.join("snapshot.db").display().to_string();
        cached(&["t-1-before", "t-2-replaced"]);
        cluster.nodes[cluster.leader()]
            .cli(&format!("snapshot {snapshot}"))
            .succeeds();
        create("t-3-lost");
        cached(&["t-1-before", "t-2-replaced", "t-3-lost"]);
        cluster.nodes[1].wipe();
        cluster.nodes[2].power_cut();
        cluster.nodes[0].waits_for("no-quorum", "");
        cluster.nodes[0]
            .cli(&format!("recover --yes --from {snapshot}"))
            .succeeds();
        cluster.nodes[1..]
            .iter_mut()
            .for_each(|node| node.start(&cluster.config));
        settle(&cluster.nodes);
        create("t-4-recovered");
        cached(&["t-1-before", "t-2-replaced", "t-4-recovered"]);
    });
}

#[test]
fn the_api_server_reads_a_renewed_certificate_when_it_reconnects() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.start(&lab.config(&(founding(&[1]) + "certificates: {lifetime: 10s}")));
        settle([&node]);
        let ca = Ca::new("kubernetes", &rcgen::PKCS_ECDSA_P256_SHA256);
        let pki = node.root.join("run/quorumd/pki");
        let server = ApiServer::start(lab, &ca, &node.url(2379), &pki, HUB);
        let create = |name: &str| {
            let namespace = json!({"metadata": {"name": name}}).to_string();
            eventually(name, || {
                server
                    .call("POST /api/v1/namespaces", &namespace)
                    .and_then(|reply| ensure([201, 409].contains(&reply.0), reply))
            });
        };
        create("before");
        // Each renewal comes at half of the lifetime, so after three the first certificate has
        // expired.
        let mut seen = std::collections::BTreeSet::new();
        eventually("three renewals", || {
            seen.insert(fs::read(pki.join("client.crt")).unwrap());
            ensure(seen.len() > 3, seen.len())
        });
        node.kill_etcd();
        create("after");
    });
}

#[test]
fn a_named_group_can_read_the_client_key_and_no_other() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        // In a user namespace, the agent's own group is the only one there is.
        let group = if fs::read_to_string("/proc/self/gid_map")
            .unwrap()
            .contains("4294967295")
        {
            4321
        } else {
            0
        };
        lab::mount(
            &format!(
                "--bind {}",
                lab.file("group", format!("kubelet:x:1:\nkube:x:{group}:\n"))
                    .display()
            ),
            "/etc/group".as_ref(),
        );
        node.start(&lab.config(&(founding(&[1]) + "certificates: {clientGroup: absent}")));
        node.warns("/etc/group has no group absent");
        settle([&node]);
        node.power_cut();
        node.start(&lab.config("certificates: {clientGroup: kube}"));
        settle([&node]);
        let key = |name: &str| {
            fs::metadata(node.root.join(format!("run/quorumd/pki/{name}.key"))).unwrap()
        };
        assert_eq!(
            (key("client").gid(), key("client").mode() & 0o777),
            (group, 0o640)
        );
        assert_eq!(
            [key("server").mode() & 0o777, key("peer").mode() & 0o777],
            [0o600; 2]
        );
    });
}

#[test]
fn a_cluster_without_agents_moves_to_quorumd_one_member_at_a_time() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2, 3]);
        let id = Bare::cluster(&mut nodes);
        let writer = Writer::start(&nodes);
        let members = nodes[0].etcd.member_ids();
        let config = lab.config(&format!("size: 3\n{}", listing(&[1, 2, 3])));
        for node in &mut nodes {
            writer.await_more();
            Node::end_agent(node, rustix::process::Signal::TERM);
            node.start(&config);
            node.cli("status --wait 120s --cluster").succeeds();
        }
        Cluster {
            nodes,
            config,
            id,
            members,
            writer,
        }
        .is_whole();
    });
}
