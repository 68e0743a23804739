//! Boots the image under software emulation: `make image-test`, or some of it with `CASES="forms
//! pxe"`.

mod boot;
mod convert;
mod damage;
mod encrypted;
mod kubernetes;
mod network;
mod sealed;
mod upgrades;
mod variants;

use std::{
    env,
    fs::File,
    os::unix::fs::FileExt,
    process::{Command, ExitCode},
    sync::{Arc, Mutex},
    time::Instant,
};

use lab::{
    Aws, Fault, Guest, HUB, Hardware, Hetzner, Image, Lab, Mock, SUBNET, Writer, ensure, founding,
    gzip, run,
};

const CASES: [&str; 17] = [
    "forms",
    "survives",
    "network",
    "damage",
    "pxe",
    "maintenance",
    "clouds",
    "fallback",
    "upgrade",
    "watchdog",
    "convert",
    "encrypted",
    "encrypting",
    "kubernetes",
    "kubernetes-upgrade",
    "arm64",
    "boot",
];

type Case = fn(&Arc<Lab>, &Image);

fn main() -> ExitCode {
    let given: Vec<String> = env::args().skip(2).collect();
    assert!(
        given.iter().all(|case| CASES.contains(&&**case)),
        "the cases are {CASES:?}"
    );
    let is_wanted = |case: &str| given.is_empty() || given.iter().any(|name| name == case);
    lab::program(7200, |lab| {
        let image = Image::new(lab, "tcg");
        let started = Instant::now();
        let passed = |case: &str| println!("ok {case}, at {:.0?}", started.elapsed());
        if is_wanted("forms") || is_wanted("survives") {
            let guests = forms(lab, &image);
            passed("forms");
            if is_wanted("survives") {
                survives(guests);
                passed("survives");
            }
        }
        if is_wanted("fallback") || is_wanted("upgrade") {
            let mut cluster = upgrades::Cluster::found(lab, &image);
            if is_wanted("fallback") {
                cluster.falls_back(lab);
                passed("fallback");
            }
            if is_wanted("upgrade") {
                cluster.upgrades(lab);
                passed("upgrade");
            }
        }
        if is_wanted("kubernetes") || is_wanted("kubernetes-upgrade") {
            let cluster = kubernetes::Cluster::answer_kubectl(lab, &image);
            passed("kubernetes");
            if is_wanted("kubernetes-upgrade") {
                cluster.upgrades(lab);
                passed("kubernetes-upgrade");
            }
        }
        for (case, body) in [
            ("network", network::forms_on_a_vlan as Case),
            ("damage", damage::state_is_mended_or_not_mounted),
            ("pxe", pxe),
            ("maintenance", maintenance),
            ("clouds", clouds),
            ("watchdog", upgrades::watchdog_ends_a_trial),
            ("convert", convert::released_disk_gains_slots),
            ("encrypted", encrypted::each_key_guards_a_disk),
            ("encrypting", encrypted::plain_and_blank_disks_are_encrypted),
            ("arm64", boot::arm64_serves),
            ("boot", boot::against_a_bare_init),
        ] {
            if is_wanted(case) {
                body(lab, &image);
                passed(case);
            }
        }
    })
}

fn config(lab: &Lab, quorum: &str) -> String {
    lab.config_text(&format!("advertisedSubnets: [{SUBNET}]"), quorum)
}

/// Waits until the real etcdctl shows exactly these guests as healthy voters. Returns the cluster's
/// ID.
fn settle(guests: &[Guest]) -> u64 {
    let lab = &guests[0].lab;
    let identity = lab.etcd_ca.issue(&[HUB], |_| {});
    let files = [
        ("cacert", &lab.etcd_ca.0.crt),
        ("cert", &identity.crt),
        ("key", &identity.key),
    ];
    let flags =
        files.map(|(flag, content)| format!("--{flag}={}", lab.file(flag, content).display()));
    let endpoints = Vec::from_iter(
        guests
            .iter()
            .map(|guest| format!("https://{}:2379", guest.address())),
    );
    let etcdctl = |words: &str| {
        let ran = run(Command::new(lab.tool("etcd-3.5/etcdctl"))
            .args(&flags)
            .args(["--endpoints", &endpoints.join(",")])
            .args(words.split(' ')));
        ensure(ran.ok, &ran).map(|()| ran.stdout)
    };
    guests[0].until("one cluster", || {
        etcdctl("endpoint health")?;
        let members = etcdctl("member list")?;
        let is_listed = |url: &String| members.contains(&format!("{url}, false"));
        ensure(
            members.lines().count() == guests.len() && endpoints.iter().all(is_listed),
            &members,
        )?;
        Ok(guests[0].etcd.ids()?[0])
    })
}

/// Three kinds of machine, three ways to get one config, and private NICs that come late.
fn forms(lab: &Lab, image: &Image) -> [Guest; 3] {
    let mut guests = [
        image.guest(
            1,
            Hardware {
                disk: "virtio-scsi",
                ..Hardware::VIRTIO
            },
        ),
        image.guest(
            2,
            Hardware {
                is_uefi: true,
                disk: "nvme",
                ..Hardware::VIRTIO
            },
        ),
        image.guest(
            3,
            Hardware {
                disk: "ahci",
                nic: "e1000e",
                ..Hardware::VIRTIO
            },
        ),
    ];
    let config = config(lab, &founding(&[1, 2, 3]));
    guests[0].give_cidata(config.as_bytes(), "", false);
    guests[1].give_credential("quorumd.config", gzip(&config));
    guests[1].give_credential("quorumd.hostname", "cp2");
    guests[2].give_cidata(&gzip(&config), "", true);
    guests[0].give_shell();
    guests.iter_mut().for_each(Guest::start);
    for guest in &guests {
        assert!(guest.shows("no-address: ").contains(SUBNET));
        guest.shows(&format!("198.51.100.{} (eth0)", guest.number));
        guest.plug_private_nic();
    }
    settle(&guests);
    let members = guests[2].until("talosctl", || {
        let ran = guests[2].talosctl("etcd members");
        ensure(ran.ok, &ran)?;
        Ok(ran)
    });
    assert!(
        ["cp1", "cp2", "cp3"]
            .iter()
            .all(|name| members.stdout.contains(name)),
        "{members:?}"
    );
    assert!(
        guests
            .iter()
            .all(|guest| !guest.console().contains("maintenance"))
    );
    // The agent's unit hides the kernel's buffer, so this comes from the journal.
    let kernel_log = guests[2].talosctl("dmesg").succeeds();
    assert!(kernel_log.contains("e1000e"), "{kernel_log}");
    assert_eq!(guests[0].shell("cat /sys/class/net/eth1/mtu"), "1450");
    let network = guests[0].shell("networkctl status eth1 --json=short");
    assert!(
        network.contains(r#""Address":[10,77,0,1],"PrefixLength":32"#),
        "{network}"
    );
    guests
}

fn survives(mut guests: [Guest; 3]) {
    let id = settle(&guests);
    let writer = Writer::start(&guests);
    let is_whole = |guests: &[Guest]| {
        assert_eq!(settle(guests), id);
        writer.await_more();
        writer.check(guests);
    };
    writer.await_more();
    sealed::is_sealed(&guests[0]);
    guests
        .iter_mut()
        .for_each(|guest| guest.give_private_nic(2));

    println!("the power button, a new root and a larger disk");
    let members = guests[0].etcd.member_ids();
    guests[0].shut_down();
    let zero = format!(
        "dd if=/dev/zero of={} bs=1M seek=2 count=510 conv=notrunc",
        guests[0].disk.display()
    );
    let upgrade = format!(
        "zstdcat {} | dd of={} bs=1M skip=2 seek=2 count=510 iflag=fullblock conv=notrunc",
        Image::file("raw.zst").display(),
        guests[0].disk.display()
    );
    run(Command::new("sh").args(["-ec", &format!("{zero}; {upgrade}")])).succeeds();
    guests[0].resize(6);
    guests[0].start();
    is_whole(&guests);
    assert!(guests[0].shell("df -BG --output=size /var").ends_with("6G"));
    assert!(
        guests[0]
            .shell("journalctl --merge --output=cat --unit quorumd")
            .contains("INFO stopped")
    );
    assert_eq!(guests[0].shell("ls /var/log/journal | wc -l"), "1");

    println!("a power cut");
    guests[1].power_cut();
    writer.await_more();
    guests[1].start();
    is_whole(&guests);

    println!("talosctl reboot");
    guests[0].talosctl("reboot").succeeds();
    is_whole(&guests);
    assert_eq!(guests[0].etcd.member_ids(), members);

    println!("a fresh disk");
    guests[2].power_cut();
    guests[2].write_image();
    guests[2].start();
    is_whole(&guests);
    assert_ne!(guests[0].etcd.member_ids(), members);
}

/// Boots from the kernel and the initrd, with the config at a URL and the state on the disk that it
/// names.
fn pxe(lab: &Arc<Lab>, image: &Image) {
    let mut guest = image.guest(4, Hardware::VIRTIO);
    let disk = File::create(&guest.disk).unwrap();
    disk.write_all_at(b"someone's data", 1024).unwrap();
    guest.resize(2);
    let with = |wipe: bool| {
        let selector = r#"{match: 'disk.dev_path == "/dev/vda"'}"#;
        let document = format!("provisioning: {{diskSelector: {selector}, wipe: {wipe}}}");
        config(lab, &founding(&[4])) + "---\nkind: UnattendedInstallConfig\n" + &document
    };
    let served = Arc::new(Mutex::new(with(false)));
    let shared = served.clone();
    let server = Mock::start(8080, None, move |_| {
        (200, shared.lock().unwrap().clone().into())
    });
    server.fail("", Fault::Status(404, ""));
    let cmdline = "console=ttyS0 quiet ip=dhcp talos.platform=metal talos.config=http://198.51.100.254:8080/config?mac=${mac}";
    guest.boot_over_network(cmdline);
    guest.give_private_nic(2);
    // An early shell, since no ordinary unit starts before there is a state partition.
    guest.give_early_shell();
    guest.start();
    guest.shows("404 Not Found");
    assert_eq!(
        guest.shell("systemctl is-active systemd-timesyncd"),
        "active"
    );
    // 01 and the MAC address, and so nothing from the machine ID.
    let lease = guest.shell("grep -h CLIENTID /run/systemd/netif/leases/*");
    assert!(lease.contains("CLIENTID=01020000000104"), "{lease}");
    server.mend();
    guest.shows("/dev/vda is not blank");
    let mut kept = [0; 14];
    File::open(&guest.disk)
        .and_then(|disk| disk.read_exact_at(&mut kept, 1024))
        .unwrap();
    assert_eq!(kept, *b"someone's data");
    assert!(server.count("mac=02:00:00:00:0") > 0);
    *served.lock().unwrap() = with(true);
    let id = settle(std::slice::from_ref(&guest));
    guest.until("a write", || guest.etcd.put("kept", "yes"));

    // `wipe` is still true, and must not apply to the node's own state.
    guest.power_cut();
    guest.start();
    assert_eq!(settle(std::slice::from_ref(&guest)), id);
    assert_eq!(guest.until("a read", || guest.etcd.get("kept")).len(), 1);
}

/// Boots with no config, then applies one with a static address on a bond and a VLAN, then resets
/// the node.
fn maintenance(lab: &Arc<Lab>, image: &Image) {
    let mut guest = image.guest(5, Hardware::VIRTIO);
    [2, 3]
        .into_iter()
        .for_each(|nic| guest.give_private_nic(nic));
    guest.give_shell();
    let started = Instant::now();
    guest.start();
    let fingerprint = guest.shows("--cert-fingerprint ").replace('\'', "");
    println!(
        "one guest alone is in maintenance mode after {:.0?}",
        started.elapsed()
    );
    guest.shows("198.51.100.5 (");

    let network = "machine:
  time: {servers: [10.77.0.254]}
  network:
    nameservers: [10.77.0.254]
    interfaces:
      - interface: bond0
        bond: {mode: active-backup, deviceSelectors: [{hardwareAddr: '02:00:00:00:02:05'}, {hardwareAddr: '02:00:00:00:03:*'}]}
        addresses: [10.77.0.55/24]
        routes: [{network: 192.0.2.0/24, gateway: 10.77.0.254}]
        mtu: 1400
";
    let vlan = "---\napiVersion: v1alpha1\nkind: VLANConfig\nname: storage\nvlanID: 7\nparent: bond0\naddresses: [{address: 10.78.0.5/24}]\n";
    let text = lab
        .config_text("advertisedSubnets: [10.77.0.55]", &founding(&[55]))
        .replace("machine:\n", network)
        + vlan;
    let apply = format!(
        "apply-config --insecure -n 198.51.100.5 --cert-fingerprint {fingerprint} -f {}",
        lab.file("config.yaml", text).display()
    );
    run(lab.talosctl("os:admin").args(apply.split(' '))).succeeds();
    guest.etcd.address = [10, 77, 0, 55].into();
    settle(std::slice::from_ref(&guest));
    guest.shows("10.78.0.5 (storage)");
    assert_eq!(
        guest.shell("cd /sys/class/net/bond0; cat mtu bonding/mode; wc -w < bonding/slaves"),
        "1400\nactive-backup 1\n2"
    );
    assert!(
        guest
            .shell("cat /proc/net/route")
            .contains("bond0\t000200C0\tFE004D0A")
    );
    assert_eq!(
        guest.shell("grep -m1 ^nameserver /etc/resolv.conf; timedatectl show-timesync --value -p SystemNTPServers"),
        "nameserver 10.77.0.254\n10.77.0.254"
    );

    guest
        .talosctl("reset --graceful=false --wait=false")
        .succeeds();
    guest.await_power_off();
    guest.start();
    assert_ne!(
        guest.shows("--cert-fingerprint ").replace('\'', ""),
        fingerprint
    );
}

/// Writes the kernel's command line on the guest's disk.
fn set_platform(guest: &Guest, platform: &str, arguments: impl IntoIterator<Item = String>) {
    let mut command = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../image/set-platform"
    ));
    command.arg(&guest.disk).arg(platform).args(arguments);
    run(&mut command).succeeds();
}

/// One boot for each cloud, with its metadata service a mock that the kernel's command line names.
fn clouds(lab: &Arc<Lab>, image: &Image) {
    let hetzner = Hetzner::start();
    let (aws, _imds) = Aws::metadata_only();
    let own_time = |quorum: &str| {
        config(lab, quorum).replace("machine:\n", "machine:\n  time: {disabled: true}\n")
    };
    *hetzner.user_data.lock().unwrap() = Some(
        own_time(&format!(
            "size: 1\nbootstrap: auto\n{}",
            Hetzner::discovery()
        ))
        .into(),
    );
    hetzner.set(6, "running", true);
    aws.lock().unwrap().user_data = Some(gzip(own_time(&founding(&[7]))));

    let mut guests = [
        image.guest(
            6,
            Hardware {
                disk: "virtio-scsi",
                ..Hardware::VIRTIO
            },
        ),
        image.guest(
            7,
            Hardware {
                disk: "nvme",
                ..Hardware::VIRTIO
            },
        ),
    ];
    for (guest, (platform, urls)) in guests
        .iter_mut()
        .zip([("hcloud", &Hetzner::urls()[..]), ("aws", &Aws::urls())])
    {
        let arguments = urls
            .iter()
            .map(|(name, url)| format!("quorumd.{name}={url}"));
        set_platform(guest, platform, arguments);
        guest.give_private_nic(2);
        // AWS's time server is on a metadata address, which no guest may try, even on a network
        // with no way out.
        guest.give_credential(
            "systemd.unit-dropin.systemd-timesyncd.service",
            "[Unit]\nConditionPathExists=/nowhere\n",
        );
        guest.start();
    }
    for guest in &guests {
        settle(std::slice::from_ref(guest));
    }
    guests[0].shows("2001:db8:6::1 (eth0)");
    assert!(
        guests[0]
            .talosctl("etcd members")
            .succeeds()
            .contains("server-6")
    );
    assert!(
        guests[1]
            .talosctl("etcd members")
            .succeeds()
            .contains("ip-10-77-0-7")
    );
}
