//! Calls to servers that are no peers: through proxies, by the config's own names, and to stores
//! that are particular.

use lab::{
    Ca, HUB, Hetzner, Lab, LockedStore, Mock, Proxy, S3, SUBNET, ensure, eventually, founding,
    settle,
};

use crate::in_lab;

/// A config with one more line under `machine`.
fn config(lab: &Lab, machine: &str, quorum: &str) -> String {
    lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), quorum)
        .replace("machine:\n", &format!("machine:\n  {machine}\n"))
}

#[test]
fn the_store_and_the_clouds_api_go_through_the_proxy_and_peers_and_metadata_do_not() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let store = S3::start(lab);
        let cloud = Hetzner::start();
        let quorum = format!(
            "size: 2\nbootstrap: auto\n{}snapshots: {{every: 1s, s3: {}}}",
            Hetzner::discovery(),
            store.settings("lab/", "")
        );
        let env = format!(
            "env: {{http_proxy: '{0}', HTTPS_PROXY: '{0}'}}",
            Proxy::url()
        );
        *cloud.user_data.lock().unwrap() = Some(config(lab, &env, &quorum).into());
        for (node, host) in nodes.iter_mut().zip(1..) {
            cloud.set(host, "running", true);
            node.block(HUB.parse().unwrap(), "8334");
            node.block([198, 51, 100, 254].into(), "8082");
            let urls = Hetzner::urls().map(|(flag, url)| format!("--{flag}={url}"));
            node.spawn(node.agent().args(["--platform", "hcloud"]).args(urls));
        }
        nodes[0].waits_for("discovery-failed", &format!("through the proxy {HUB}"));

        let proxy = Proxy::start();
        settle(&nodes);
        eventually("an upload", || {
            ensure(!store.objects("lab/").is_empty(), ())
        });

        // A node that restarts asks the metadata service with the config in force.
        let asked = cloud.metadata.count("hostname");
        nodes[0].power_cut();
        let urls = Hetzner::urls().map(|(flag, url)| format!("--{flag}={url}"));
        let mut agent = nodes[0].agent();
        nodes[0].spawn(agent.args(["--platform", "hcloud"]).args(urls));
        eventually("it asks", || {
            ensure(cloud.metadata.count("hostname") > asked, ())
        });

        for target in proxy.targets() {
            assert!(
                target.ends_with(":8334") || target.ends_with(":8082"),
                "{target}"
            );
        }
        let said = nodes[1].log() + &nodes[1].cli("status --json").stdout;
        assert!(!said.contains(Proxy::PASSWORD));
    });
}

#[test]
fn a_config_is_fetched_through_the_proxy_on_the_kernels_command_line() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let _proxy = Proxy::start();
        let served = config(lab, "", &founding(&[1]));
        Mock::start(8080, None, move |_| (200, served.clone().into()));
        node.block(HUB.parse().unwrap(), "8080");
        let cmdline = format!(
            "talos.platform=metal talos.config=http://{HUB}:8080/c talos.environment=http_proxy={}",
            Proxy::url()
        );
        node.put("proc/cmdline", cmdline);
        node.spawn(&mut node.agent());
        settle([&node]);
    });
}

#[test]
fn a_bucket_with_object_lock_in_the_hosts_name_takes_snapshots() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let store = LockedStore::start();
        let hosts = format!(
            "network: {{extraHostEntries: [{{ip: {HUB}, aliases: [{}]}}]}}",
            LockedStore::HOST
        );
        let snapshots = format!(
            "snapshots: {{every: 1s, s3: {{addressing: virtual, {}}}}}",
            LockedStore::SETTINGS
        );
        node.start(&lab.file(
            "config.yaml",
            config(lab, &hosts, &(founding(&[1]) + &snapshots)),
        ));
        eventually("an upload", || ensure(!store.keys().is_empty(), ()));
    });
}

#[test]
fn the_configs_own_names_and_roots_lead_to_peers_and_to_a_store() {
    in_lab(|lab| {
        let mut nodes = lab.nodes([1, 2]);
        let company = Ca::new("company", &rcgen::PKCS_ECDSA_P256_SHA256);
        let empty = |_: &_| (200, "<ListBucketResult/>".into());
        Mock::start(8443, Some(company.server(HUB)), empty);
        let quorum = format!(
            "size: 2\nbootstrap: auto\ndiscovery: {{static: [first, second]}}\n\
             snapshots: {{every: never, s3: {{bucket: b, endpoint: 'https://{HUB}:8443', \
             credentials: {{accessKeyId: a, secretAccessKey: b}}}}}}\n\
             ---\n{{kind: StaticHostConfig, name: 10.77.0.2, hostnames: [second]}}\n\
             ---\n{{kind: TrustedRootsConfig, name: company, certificates: {:?}}}",
            company.0.crt
        );
        let hosts = "network: {extraHostEntries: [{ip: 10.77.0.1, aliases: [First]}]}";
        let config = lab.file("config.yaml", config(lab, hosts, &quorum));
        nodes.iter_mut().for_each(|node| node.start(&config));
        settle(&nodes);
    });
}
