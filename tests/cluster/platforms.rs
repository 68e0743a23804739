//! The sources of a config outside a cloud. `make image-test` has them on real volumes and under
//! real systemd.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use lab::{Ca, Fault, HUB, Lab, Mock, Node, SUBNET, founding, gzip, settle};

use crate::in_lab;

fn config(lab: &Lab) -> String {
    lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), &founding(&[1]))
}

fn put(node: &Node, path: &str, content: impl AsRef<[u8]>) {
    let path = node.root.join(path);
    fs::create_dir_all(path.parent().unwrap())
        .and_then(|()| fs::write(path, content))
        .unwrap();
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
        put(
            &node,
            "proc/cmdline",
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
        put(&node, "dev/disk/by-label/CIDATA/user-data", config(lab));
        put(
            &node,
            "dev/disk/by-label/CIDATA/meta-data",
            "instance-id: 1\nlocal-hostname: seeded.example.org\n",
        );
        put(&node, "proc/cmdline", "quiet");
        node.spawn(&mut node.agent());
        node.reaches("maintenance");
        let unread = [
            ("talos.config.inline=x", "does not read"),
            ("talos.config=http://a", "needs a platform"),
            ("talos.platform=gcp", "other than"),
        ];
        for (cmdline, cause) in unread {
            node.power_cut();
            put(&node, "proc/cmdline", cmdline);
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
        put(&node, "credentials/quorumd.config", pointer.succeeds());
        put(&node, "credentials/quorumd.hostname", "credited\n");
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
