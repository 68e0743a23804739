//! When the agent asks for its state partition to be encrypted. `make image-test
//! CASES="encrypted encrypting"` has real disks encrypted and unlocked.

use std::fs;

use lab::{Lab, Node, Ran, ensure, eventually, founding, settle};

use crate::in_lab;

const UUID: &str = "sys/class/dmi/id/product_uuid";
const REQUEST: &str = "run/quorumd/encrypt.json";

fn text(lab: &Lab, keys: &str) -> String {
    let encryption =
        format!("machine:\n  systemDiskEncryption: {{ephemeral: {{keys: [{keys}]}}}}\n");
    lab.config_with_flags("", &founding(&[1]))
        .replace("machine:\n", &encryption)
}

/// As in the image, on a plain partition. What the agent asks of systemd goes to a file.
fn boot(lab: &Lab, node: &mut Node) {
    node.put("run/quorumd/state-partition.json", "{}");
    let stubs = node.root.join("stubs");
    fs::create_dir_all(&stubs).unwrap();
    let body = format!(r#"echo "$@" >{}/asked"#, node.root.display());
    fs::rename(lab.script("systemctl", &body), stubs.join("systemctl")).unwrap();
    let mut agent = node.agent();
    node.spawn(agent.arg("--owns-machine").env("PATH", stubs));
}

fn apply(node: &Node, mode: &str, text: String) -> Ran {
    let file = node.lab.file("config.yaml", text);
    node.talosctl(&format!("apply-config {mode} -f {}", file.display()))
}

#[test]
fn a_new_disk_refuses_keys_by_name_and_never_stores_a_config_in_the_clear() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.put(UUID, "00000000-0000-0000-0000-000000000001\n");
        boot(lab, &mut node);
        node.reaches("maintenance");
        for (keys, cause) in [
            (
                "{nodeID: {}}, {static: {passphrase: open}}",
                "no static keys",
            ),
            (
                "{kms: {endpoint: 'https://kms.example.org'}}",
                "no kms keys",
            ),
            ("{tpm: {}}", "needs a TPM 2.0"),
            ("{nodeID: {}}", "mostly one character"),
        ] {
            apply(&node, "--insecure", text(lab, keys)).fails_with(cause);
        }
        assert!(!node.root.join(REQUEST).exists());

        node.put(UUID, "7c9e6679-7425-40de-944b-e07fc1f90ae7\n");
        apply(&node, "--insecure", text(lab, "{nodeID: {}}")).succeeds();
        eventually("userspace is restarted", || {
            let asked = fs::read_to_string(node.root.join("asked")).unwrap_or_default();
            ensure(asked.contains("soft-reboot"), asked)
        });
        assert!(node.root.join(REQUEST).exists());
        assert_eq!(node.stored_config(), "");
    });
}

#[test]
fn a_plain_disk_with_data_keeps_serving_whatever_the_config_says() {
    in_lab(|lab| {
        let [mut node] = lab.nodes([1]);
        node.put(UUID, "7c9e6679-7425-40de-944b-e07fc1f90ae7\n");
        node.start(&lab.file("config.yaml", text(lab, "{static: {passphrase: open}}")));
        let id = settle([&node]);
        node.warns("only in its own image");

        // Its platform gives it a config, as it would a new node.
        for keys in ["{nodeID: {}}", "{kms: {}}"] {
            node.power_cut();
            fs::remove_file(node.root.join("var/lib/quorumd/config.yaml")).ok();
            node.put("run/quorumd/handed-config.yaml", text(lab, keys));
            boot(lab, &mut node);
            assert_eq!(settle([&node]), id);
            node.warns("disk is plain. To convert it");
            assert!(!node.root.join(REQUEST).exists());
        }
    });
}
