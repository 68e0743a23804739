//! The commands that need no cluster.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use lab::{Ran, run};

fn quorumd(directory: &Path, words: &str) -> Ran {
    run(Command::new(env!("CARGO_BIN_EXE_quorumd"))
        .current_dir(directory)
        .args(words.split(' ')))
}

#[test]
fn what_talosctl_writes_is_valid_for_every_version_it_knows() {
    let directory = tempfile::tempdir().unwrap();
    let talosctl = |words: &str| {
        let mut command = Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/target/tools/talosctl"
        ));
        run(command.current_dir(&directory).args(words.split(' '))).succeeds()
    };
    talosctl("gen secrets");
    for minor in 1..=12 {
        talosctl(&format!(
            "gen config lab https://10.0.1.10:6443 --with-secrets secrets.yaml --talos-version v1.{minor} --force"
        ));
        let ran = quorumd(directory.path(), "validate controlplane.yaml");
        assert!(
            ran.ok && ran.stderr.lines().all(|line| line.contains("no discovery")),
            "1.{minor}: {ran:?}"
        );

        let config = fs::read_to_string(directory.path().join("controlplane.yaml")).unwrap();
        let enabled = config + "\n---\n{kind: QuorumConfig, kubernetes: {enabled: true}}";
        fs::write(directory.path().join("enabled.yaml"), enabled).unwrap();
        let ran = quorumd(directory.path(), "validate enabled.yaml");
        let causes = [
            "no discovery",
            "needs a kubelet",
            "no add-ons",
            "no KubePrism",
            "unencrypted",
        ];
        let is_expected = |line: &str| causes.iter().any(|cause| line.contains(cause));
        assert!(
            ran.ok && ran.stderr.lines().all(is_expected),
            "1.{minor}: {ran:?}"
        );
    }
    let generate = "gen config lab --peers 10.0.1.11 --kubernetes --format talos --force";
    quorumd(directory.path(), generate).succeeds();
    talosctl(
        "machineconfig patch controlplane.yaml --patch {\"debug\":true} --output patched.yaml",
    );
    assert_eq!(
        quorumd(directory.path(), "validate patched.yaml").stderr,
        ""
    );
    quorumd(directory.path(), "validate worker.yaml").fails_with("machine.type");
}

#[test]
fn gen_config_writes_private_files_and_overwrites_nothing_unasked() {
    let directory = tempfile::tempdir().unwrap();
    let generate = "gen config a:\"b --peers 10.0.1.11,fd00::2,cp3.example.org --output new/dir";
    quorumd(directory.path(), generate).succeeds();

    let config = directory.path().join("new/dir/controlplane.yaml");
    let talosconfig = directory.path().join("new/dir/talosconfig");
    for file in [&config, &talosconfig] {
        assert_eq!(fs::metadata(file).unwrap().mode() & 0o777, 0o600);
    }
    let validated = quorumd(directory.path(), "validate new/dir/controlplane.yaml");
    assert_eq!(validated.stderr, "");

    let first = fs::read(&talosconfig).unwrap();
    fs::remove_file(&config).unwrap();
    quorumd(directory.path(), generate).fails_with("talosconfig exists");
    assert!(!config.exists());
    assert_eq!(fs::read(&talosconfig).unwrap(), first);

    quorumd(directory.path(), &format!("{generate} --force")).succeeds();
    assert_ne!(fs::read(&talosconfig).unwrap(), first);

    quorumd(directory.path(), "gen config a --peers 10.0.1.11,10.0.1.11").fails_with("twice");
}

#[test]
fn gen_config_writes_user_data_for_each_cloud() {
    let directory = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read_to_string(directory.path().join(name)).unwrap();
    let hetzner = "gen config a --subnet 10.0.1.0/24 --hcloud-selector cluster=a --hcloud-network a --output hetzner";
    quorumd(directory.path(), hetzner).fails_with("HCLOUD_DISCOVERY_TOKEN");

    let mut with_token = Command::new(env!("CARGO_BIN_EXE_quorumd"));
    with_token
        .current_dir(&directory)
        .args(hetzner.split(' '))
        .env("HCLOUD_DISCOVERY_TOKEN", "t0ken");
    run(&mut with_token).succeeds();

    let user_data = read("hetzner/user-data");
    assert!(user_data.len() < 16_000);
    assert!(user_data.contains("t0ken"));
    let validated = quorumd(directory.path(), "validate hetzner/user-data");
    assert_eq!(validated.stderr, "");

    quorumd(
        directory.path(),
        "gen config a --size 5 --aws-tag cluster=a --srv example.org --config-url s3://b/c.yaml",
    )
    .succeeds();
    let config = read("controlplane.yaml");
    for expected in ["size: 5", r#"aws: {"tags":{"cluster":"a"}}"#, "example.org"] {
        assert!(config.contains(expected), "{expected}");
    }

    let hash =
        run(Command::new("sha256sum").arg(directory.path().join("controlplane.yaml"))).succeeds();
    assert_eq!(
        read("user-data"),
        format!("#include\ns3://b/c.yaml\nsha256:{}\n", &hash[..64])
    );
    quorumd(
        directory.path(),
        "gen user-data controlplane.yaml --config-url ftp://b/c",
    )
    .fails_with("https://");
}

#[test]
fn a_renewed_client_certificate_keeps_its_key() {
    let directory = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read(directory.path().join(name)).unwrap();
    quorumd(directory.path(), "gen config a --peers 10.0.1.11").succeeds();
    quorumd(directory.path(), "gen client-cert api").succeeds();
    let first_key = read("client.key");
    let first_certificate = read("client.crt");

    quorumd(directory.path(), "gen client-cert api").fails_with("--force");
    quorumd(
        directory.path(),
        "gen client-cert api --force --lifetime 100years",
    )
    .succeeds();
    assert_eq!(read("client.key"), first_key);
    assert_ne!(read("client.crt"), first_certificate);
}

#[test]
fn a_bad_config_changes_nothing_on_disk() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("bad.yaml"),
        "machine:\n  type: worker\n",
    )
    .unwrap();
    quorumd(directory.path(), "run --config bad.yaml --root root")
        .fails_with("bad.yaml: line 2: machine.type");
    assert!(!directory.path().join("root").exists());
}

#[test]
fn with_no_agent_the_commands_say_so() {
    let directory = tempfile::tempdir().unwrap();
    for command in [
        "status",
        "status --json",
        "status --wait 0s",
        "bootstrap",
        "leave",
    ] {
        quorumd(directory.path(), &format!("{command} --root .")).fails_with("no agent is running");
    }
}
