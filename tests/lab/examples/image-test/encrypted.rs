//! Disk encryption, with the machine's UUID and with a TPM.

use std::{
    fs::{self, File},
    net::TcpStream,
    process::Command,
    slice,
    sync::Arc,
    thread::scope,
    time::Duration,
};

use lab::{Guest, Hardware, Image, Lab, SUBNET, Signer, ensure, eventually, founding, run};

use crate::{
    config, set_platform, settle,
    upgrades::{configured, quorumd, status, upgrade},
    variants::{Variant, shell},
};

const SECRET: &str = "a value that only etcd may know";
const NODE_ID: &str = "{provider: luks2, keys: [{slot: 0, nodeID: {}}]}";
const TPM: &str = "{provider: luks2, keys: [{slot: 0, tpm: {}}]}";

fn with_encryption(config: &str, settings: &str) -> String {
    format!("{config}---\n{{kind: VolumeConfig, name: STATE, encryption: {settings}}}\n")
}

/// Starts the guest in the machine of this number, which has a UUID and a TPM of its own.
fn start_in(guest: &mut Guest, machine: u8) {
    let tpm = guest
        .lab
        .dir
        .join(format!("tpm-{}-{machine}", guest.number));
    fs::create_dir_all(&tpm).unwrap();
    // It ends with the guest.
    let swtpm = "swtpm socket --tpm2 --tpmstate dir=$PWD --ctrl type=unixio,path=$PWD/socket \
                 --terminate --daemon >/dev/null";
    eventually("the last swtpm has ended", || {
        let ran = run(Command::new("sh").current_dir(&tpm).args(["-c", swtpm]));
        ensure(ran.ok, ran)
    });

    let common = guest.arguments.len();
    let own = format!(
        "-uuid 7c9e6679-7425-40de-944b-e07fc1f9{:02x}{machine:02x} -chardev socket,id=tpm,path={}/socket \
         -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm",
        guest.number,
        tpm.display()
    );
    guest.arguments.extend(own.split(' ').map(str::to_owned));
    guest.start();
    guest.arguments.truncate(common);
}

fn is_on_disk(guest: &Guest, text: &str) -> bool {
    run(Command::new("grep").args(["-qF", text]).arg(&guest.disk)).ok
}

/// Neither etcd's data nor the config's keys can be read from the raw disk.
fn assert_hides_secrets(guest: &Guest) {
    let ca = guest.lab.etcd_ca.0.as_fields();
    let (_, ca_key) = ca.split_once("key: ").unwrap();
    assert!(is_on_disk(guest, "\"keyslots\""), "there is no LUKS header");
    assert!(!is_on_disk(guest, SECRET) && !is_on_disk(guest, ca_key));
}

fn write_secret(guest: &Guest) -> u64 {
    let id = settle(slice::from_ref(guest));
    guest.until("a write", || guest.etcd.put("secret", SECRET));
    id
}

fn assert_has_secret(guest: &Guest, id: u64) {
    assert_eq!(settle(slice::from_ref(guest)), id);
    assert_eq!(
        guest.until("a read", || guest.etcd.get("secret"))[0].1,
        SECRET
    );
}

fn checksum(guest: &Guest) -> String {
    shell(&guest.lab.dir, &format!("cksum {}", guest.disk.display()))
}

fn listens(address: &str) -> bool {
    let api = format!("{address}:50000").parse().unwrap();
    TcpStream::connect_timeout(&api, Duration::from_secs(3)).is_ok()
}

pub fn each_key_guards_a_disk(lab: &Arc<Lab>, image: &Image) {
    let signer = Signer::new(lab);
    let bundle = Variant::Good.signed(lab, &signer);
    let uefi = Hardware {
        is_uefi: true,
        ..Hardware::VIRTIO
    };
    let firewall = format!(
        "---\n{{kind: NetworkDefaultActionConfig, ingress: block}}\n---\n\
         {{kind: NetworkRuleConfig, name: private, ingress: [{{subnet: {SUBNET}}}], \
         portSelector: {{protocol: tcp, ports: [2379-2380, 50000]}}}}\n"
    );
    let cases = [
        (
            16,
            Hardware::VIRTIO,
            NODE_ID,
            "not that of this machine's UUID",
        ),
        (17, uefi, TPM, "TPM does not release its key"),
    ];
    scope(|threads| {
        for (number, hardware, settings, refusal) in cases {
            let config = config(lab, &(founding(&[number]) + &signer.trusted(120))) + &firewall;
            let mut guest =
                configured(image, number, hardware, &with_encryption(&config, settings));
            guest.give_shell();
            let bundle = &bundle;
            threads.spawn(move || {
                start_in(&mut guest, 1);
                let id = write_secret(&guest);
                let now = status(&guest);
                assert_eq!(now["name"], format!("cp{number}"));
                let warnings = now["warnings"].to_string();
                assert!(
                    !warnings.contains("encrypt") && !warnings.contains("firewall"),
                    "{warnings}"
                );
                assert!(listens(&guest.address()) && !listens(&format!("198.51.100.{number}")));
                guest.shut_down();
                assert_hides_secrets(&guest);

                println!("guest {number}: another machine");
                let before = checksum(&guest);
                start_in(&mut guest, 2);
                guest.shows(refusal);
                println!("{}", guest.shows("the state partition is locked"));
                let uuid = guest.shows("quorumd.erase=")[..36].to_owned();
                guest.shows(&format!("{} (eth1)", guest.address()));
                assert!(!listens(&guest.address()));
                guest.power_cut();
                assert_eq!(checksum(&guest), before);

                println!("guest {number}: a reboot onto a larger disk, and an upgrade");
                guest.resize(5);
                start_in(&mut guest, 1);
                assert_has_secret(&guest, id);
                upgrade(&guest, bundle).succeeds();
                assert_has_secret(&guest, id);
                assert_eq!(status(&guest)["slots"]["slot"], "b");
                assert!(guest.shell("df -BG --output=size /var").ends_with("5G"));
                guest.power_cut();
                assert_hides_secrets(&guest);

                println!("guest {number}: erased in another machine");
                set_platform(&guest, "nocloud", [format!("quorumd.erase={uuid}")]);
                start_in(&mut guest, 2);
                assert_ne!(settle(slice::from_ref(&guest)), id);
                assert_eq!(guest.until("a read", || guest.etcd.get("secret")), []);
            });
        }
    });
}

pub fn plain_and_blank_disks_are_encrypted(lab: &Arc<Lab>, image: &Image) {
    scope(|threads| {
        threads.spawn(|| converts_by_a_reset(lab, image));
        threads.spawn(|| installs_over_the_network(lab, image));
    });
}

fn converts_by_a_reset(lab: &Arc<Lab>, image: &Image) {
    let mut guest = image.guest(18, Hardware::VIRTIO);
    guest.give_private_nic(2);
    start_in(&mut guest, 1);
    let plain = config(lab, &founding(&[18]));
    let apply = |guest: &Guest, mode: &str, text: &str| {
        let file = lab.file("config.yaml", text);
        guest.talosctl(&format!("apply-config {mode} -f {}", file.display()))
    };
    let await_maintenance = |guest: &Guest| {
        guest.until("maintenance mode", || {
            let ran = apply(guest, "--insecure --dry-run", &plain);
            ensure(ran.ok, ran)
        })
    };
    await_maintenance(&guest);
    apply(&guest, "--insecure", &plain).succeeds();
    let id = write_secret(&guest);

    let by_passphrase = with_encryption(&plain, "{keys: [{static: {passphrase: open}}]}");
    apply(&guest, "", &by_passphrase).succeeds();
    run(&mut quorumd(&guest, "reboot")).succeeds();
    guest.until("it is down", || ensure(!listens(&guest.address()), ()));
    assert_has_secret(&guest, id);
    assert!(
        status(&guest)["warnings"]
            .to_string()
            .contains("talosctl reset")
    );
    assert!(is_on_disk(&guest, SECRET));

    guest
        .talosctl("reset --graceful=false --reboot --wait=false")
        .succeeds();
    await_maintenance(&guest);
    apply(&guest, "--insecure", &by_passphrase).fails_with("no static keys");
    apply(&guest, "--insecure", &with_encryption(&plain, NODE_ID)).succeeds();
    assert_ne!(write_secret(&guest), id);
    guest.shut_down();
    assert_hides_secrets(&guest);
}

/// With both keys and every other setting.
fn installs_over_the_network(lab: &Arc<Lab>, image: &Image) {
    let settings = "{cipher: 'xchacha12,aes-adiantum-plain64', keySize: 256, blockSize: 4096, \
                    options: [no_read_workqueue], keys: [{nodeID: {}}, {slot: 1, tpm: {options: {pcrs: [0, 7]}}}]}";
    let config = config(lab, &founding(&[19]))
        .replace("machine:\n", "machine:\n  install: {disk: /dev/vda}\n");
    let mut guest = configured(
        image,
        19,
        Hardware::VIRTIO,
        &with_encryption(&config, settings),
    );
    File::create(&guest.disk).unwrap();
    guest.resize(2);
    guest.boot_over_network("console=ttyS0 quiet");
    guest.give_shell();
    start_in(&mut guest, 1);
    let id = write_secret(&guest);
    let volume = guest.shell("cryptsetup status quorumd-state");
    for setting in [
        "xchacha12,aes-adiantum-plain64",
        "4096",
        "no_read_workqueue",
    ] {
        assert!(volume.contains(setting), "{volume}");
    }

    guest.power_cut();
    assert_hides_secrets(&guest);
    start_in(&mut guest, 1);
    assert_has_secret(&guest, id);
}
