//! The sources of a config outside a cloud. `make image-test` has them on real volumes and under
//! real systemd.

use std::sync::{Arc, Mutex};

use lab::{Ca, Fault, HUB, Lab, Mock, Node, SUBNET, founding, gzip, settle};

use crate::in_lab;

fn config(lab: &Lab) -> String {
    lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), &founding(&[1]))
}

#[test]
fn a_url_on_the_kernel_command_line_is_retried_and_its_token_stays_secret() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let served = gzip(config(lab));
        let server = Mock::start(8080, None, move |request| {
            (
                if request.line == "GET /cp7?key=t0ken" {
                    200
                } else {
                    400
                },
                served.clone(),
            )
        });
        node.put("proc/cmdline",
            format!(
                "talos.platform=metal talos.hostname=cp7 talos.config=http://{HUB}:8080/${{hostname}}?key=t0ken\n"
            ),
        );
        server.fail("", Fault::Status(404, ""));
        node.spawn(&mut node.agent());
        node.waits_for("config-source", "404");
        server.fail("", Fault::Empty);
        node.waits_for("config-source", "no config");
        server.mend();
        settle([&node]);
        assert_eq!(node.reaches("voter")["name"], "cp7");
        assert!(!node.log().contains("t0ken"));
        assert!(!node.log().contains("maintenance"));

        node.power_cut();
        server.fail("", Fault::Slow);
        node.spawn(&mut node.agent());
        settle([&node]);
    });
}

#[test]
fn a_platform_is_used_only_when_named_and_an_unknown_one_opens_nothing() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.put("dev/disk/by-label/CIDATA/user-data", config(lab));
        node.put(
            "dev/disk/by-label/CIDATA/meta-data",
            "instance-id: 1\nlocal-hostname: seeded.example.org\n",
        );
        node.put("proc/cmdline", "quiet");
        node.spawn(&mut node.agent());
        node.reaches("maintenance");
        let unread = [
            ("talos.config.inline=x", "does not read"),
            ("talos.config=http://a", "needs a platform"),
            ("talos.platform=gcp", "other than"),
        ];
        for (cmdline, cause) in unread {
            node.power_cut();
            node.put("proc/cmdline", cmdline);
            node.spawn(&mut node.agent());
            node.waits_for("config-source", cause);
        }
        node.power_cut();
        node.spawn(node.agent().args(["--platform", "nocloud"]));
        assert_eq!(node.reaches("voter")["name"], "seeded");
    });
}

#[test]
fn a_credential_may_point_to_a_config_that_has_to_match_its_hash() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let ca = Ca::new("web", &rcgen::PKCS_ECDSA_P256_SHA256);
        let text = config(lab);
        let served = Arc::new(Mutex::new(config(lab) + "# tampered"));
        let shared = served.clone();
        Mock::start(8443, Some(ca.server(HUB)), move |_| {
            (200, shared.lock().unwrap().clone().into())
        });
        let pointer = node.cli(&format!(
            "gen user-data {} --config-url https://{HUB}:8443/c",
            lab.file("config.yaml", &text).display()
        ));
        node.put("credentials/quorumd.config", pointer.succeeds());
        node.put("credentials/quorumd.hostname", "credited\n");
        let start = |node: &mut Node, trusted: &Ca| {
            node.power_cut();
            let trusted = lab.file("trusted.crt", &trusted.0.crt);
            node.spawn(
                node.agent()
                    .env("CREDENTIALS_DIRECTORY", node.root.join("credentials"))
                    .env("SSL_CERT_FILE", trusted),
            );
        };
        start(&mut node, &lab.etcd_ca);
        node.waits_for("config-source", "UnknownIssuer");
        start(&mut node, &ca);
        node.waits_for("config-source", "does not have the SHA-256");
        *served.lock().unwrap() = text;
        assert_eq!(node.reaches("voter")["name"], "credited");
    });
}

fn boot_nocloud(node: &mut Node) {
    node.spawn(node.agent().args(["--platform", "nocloud"]));
}

#[test]
fn a_seed_in_the_smbios_serial_is_fetched_and_never_opens_maintenance_mode() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let served = config(lab);
        let server = Mock::start(8080, None, move |request| match &*request.line {
            "GET /seed/user-data" => (200, served.clone().into()),
            "GET /seed/meta-data" => (200, "local-hostname: seeded".into()),
            _ => (403, Vec::new()),
        });
        let serial = format!("ds=nocloud-net;s=http://{HUB}:8080/seed\n");
        node.put("sys/class/dmi/id/product_serial", serial);
        server.fail("user-data", Fault::Status(404, ""));
        node.spawn(node.agent().args(["--platform", "metal"]));
        node.waits_for("config-source", "ds=");
        node.power_cut();

        node.put("proc/cmdline", "ds=nocloud");
        boot_nocloud(&mut node);
        node.waits_for("config-source", "404");
        server.mend();
        assert_eq!(node.reaches("voter")["name"], "seeded");

        // The seed is taken away, and its last answers stand.
        node.power_cut();
        server.fail("", Fault::Status(404, ""));
        boot_nocloud(&mut node);
        settle([&node]);
        assert_eq!(node.reaches("voter")["name"], "seeded");
        assert!(!node.log().contains("maintenance"));
    });
}

#[test]
fn a_config_drive_gives_its_config_or_keeps_the_node_closed() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let folder = "dev/disk/by-label/config-2/openstack/latest";
        node.put(
            &format!("{folder}/meta_data.json"),
            r#"{"hostname": "driven.novalocal"}"#,
        );
        boot_nocloud(&mut node);
        node.waits_for("config-source", "config-2");
        node.put(&format!("{folder}/user_data"), config(lab));
        assert_eq!(node.reaches("voter")["name"], "driven");
        assert!(!node.log().contains("maintenance"));
    });
}

#[test]
fn a_cloud_config_names_the_node_and_an_unread_seed_closes_it() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.put("dev/disk/by-label/cidata/meta-data", "instance-id: 4f1c");
        node.put(
            "dev/disk/by-label/cidata/user-data",
            "#cloud-config\nhostname: vm101\nmanage_etc_hosts: true\nfqdn: vm101.example.org\n",
        );
        boot_nocloud(&mut node);
        assert_eq!(node.reaches("maintenance")["name"], "vm101");

        node.put(
            "dev/disk/by-label/cidata/meta-data",
            "seedfrom: http://seed.lab.test/",
        );
        node.waits_for("config-source", "seedfrom");
    });
}

#[test]
fn a_urls_variables_are_filled_as_talos_fills_them() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        let served = config(lab);
        Mock::start(8080, None, move |request| match &*request.line {
            "GET /?uuid=4f1c&host=cp1&code=%24%7Bcode%7D" => (200, served.clone().into()),
            _ => (404, Vec::new()),
        });
        node.put("sys/class/dmi/id/product_uuid", "4f1c\n");
        let url = format!("http://{HUB}:8080/?uuid=&host=${{HOSTNAME}}&code=${{code}}");
        node.put(
            "proc/cmdline",
            format!("talos.platform=metal talos.config={url}"),
        );
        node.spawn(&mut node.agent());
        node.reaches("voter");
        node.warns("no value for ${code}");
    });
}
