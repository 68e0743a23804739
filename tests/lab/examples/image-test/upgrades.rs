//! Upgrades of whole guests, and the ways in which they fall back.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
    slice,
    sync::Arc,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use lab::{Guest, Hardware, Image, Lab, Ran, Signer, Writer, ensure, founding, run};
use serde_json::Value;

use crate::{config, settle, variants::Variant};

const SLOT_B_AT: u64 = 288 << 20;
/// Enough for an emulated boot beside two other guests.
const BOOT_TIMEOUT: u64 = 70;
/// Three emulated guests share two cores, and one that is busy misses etcd's default heartbeats.
const SLOW_TIMERS: &str = "heartbeat-interval: 300, election-timeout: 3000";
/// Prints the agent's peak memory on the console, until the guest reboots.
const WATCH_MEMORY: &str = "systemd-run --quiet --property=StandardOutput=file:/dev/ttyS0 sh -c \
    \"while sleep 1; do grep VmHWM /proc/$(systemctl show --value -p MainPID quorumd)/status; done\"";

pub struct Cluster {
    guests: [Guest; 3],
    signer: Signer,
    writer: Writer,
    id: u64,
    members: Vec<u64>,
}

pub fn quorumd(guest: &Guest, words: &str) -> Command {
    let mut command = Command::new(&guest.lab.quorumd);
    command
        .args(words.split(' '))
        .args(["--nodes", &guest.address(), "--talosconfig"])
        .arg(guest.lab.talosconfig("os:admin"));
    command
}

pub fn upgrade(guest: &Guest, bundle: &Path) -> Ran {
    let ran = run(&mut quorumd(
        guest,
        &format!("upgrade {}", bundle.display()),
    ));
    print!("{}{}", ran.stdout, ran.stderr);
    ran
}

pub fn status(guest: &Guest) -> Value {
    guest.until("a status", || {
        let ran = run(&mut quorumd(guest, "status --json"));
        let status: Value = serde_json::from_str(&ran.stdout).map_err(|_| ran.stderr)?;
        ensure(status["phase"] == "voter", &status).map(|()| status)
    })
}

fn slot_of(guest: &Guest) -> Value {
    status(guest)["slots"]["slot"].take()
}

pub fn configured(image: &Image, number: u8, hardware: Hardware, config: &str) -> Guest {
    let mut guest = image.guest(number, hardware);
    guest.give_private_nic(2);
    guest.give_credential("quorumd.config", config);
    guest.give_credential("quorumd.hostname", format!("cp{number}"));
    guest
}

impl Cluster {
    pub fn found(lab: &Arc<Lab>, image: &Image) -> Cluster {
        let signer = Signer::new(lab);
        let quorum = founding(&[11, 12, 13]) + &signer.trusted(BOOT_TIMEOUT);
        let config = lab.config_with_flags(SLOW_TIMERS, &quorum);
        let uefi = Hardware {
            is_uefi: true,
            disk: "nvme",
            ..Hardware::VIRTIO
        };
        let scsi = Hardware {
            disk: "virtio-scsi",
            ..Hardware::VIRTIO
        };
        let mut guests = [(11, Hardware::VIRTIO), (12, uefi), (13, scsi)]
            .map(|(number, hardware)| configured(image, number, hardware, &config));
        for guest in &mut guests {
            guest.give_shell();
            guest.start();
        }
        let id = settle(&guests);
        let cluster = Cluster {
            writer: Writer::start(&guests),
            members: guests[0].until("the members", || Ok(guests[0].etcd.member_ids())),
            guests,
            signer,
            id,
        };
        cluster.is_whole_on("a");
        cluster
    }

    fn is_whole_on(&self, slot: &str) {
        assert_eq!(settle(&self.guests), self.id);
        run(&mut quorumd(&self.guests[0], "health --wait 5m")).succeeds();
        assert_eq!(self.guests[0].etcd.member_ids(), self.members);
        self.writer.await_more();
        self.writer.check(&self.guests);
        assert_eq!(self.guests.each_ref().map(slot_of), [slot; 3]);
    }

    fn boot_ids(&self) -> [String; 3] {
        let read = |guest: &Guest| guest.shell("cat /proc/sys/kernel/random/boot_id");
        self.guests.each_ref().map(read)
    }

    pub fn falls_back(&mut self, lab: &Lab) {
        for (variant, reason) in [
            (Variant::NoKernel, "could not load its kernel"),
            (Variant::EtcdNeverServes, "etcd did not serve in time"),
        ] {
            let before = self.boot_ids();
            upgrade(&self.guests[0], &variant.signed(lab, &self.signer)).fails_with(reason);
            self.is_whole_on("a");

            let after = self.boot_ids();
            let rebooted = Vec::from_iter((0..3).filter(|it| before[*it] != after[*it]));
            assert_eq!(rebooted.len(), 1);
            let warnings = status(&self.guests[rebooted[0]])["warnings"].to_string();
            assert!(warnings.contains(reason), "{warnings}");
        }
        self.loses_power_while_a_slot_is_written(lab);
    }

    fn loses_power_while_a_slot_is_written(&mut self, lab: &Lab) {
        // The first block is written last, and what is here first.
        const SOON_WRITTEN: u64 = 8 << 20;
        const MARK: [u8; 8] = *b"old mark";
        let read = |guest: &Guest, offset: u64| {
            let mut bytes = [0; 8];
            let disk = File::open(&guest.disk).unwrap();
            disk.read_exact_at(&mut bytes, SLOT_B_AT + offset).unwrap();
            bytes
        };
        for guest in &self.guests {
            let disk = File::options().write(true).open(&guest.disk).unwrap();
            disk.write_all_at(&MARK, SLOT_B_AT + SOON_WRITTEN).unwrap();
        }

        let bundle = Variant::Good.signed(lab, &self.signer);
        let words = format!("upgrade {}", bundle.display());
        let mut job = quorumd(&self.guests[0], &words).spawn().unwrap();
        let is_written = |guest: &&mut Guest| read(guest, SOON_WRITTEN) != MARK;
        let victim = loop {
            assert!(job.try_wait().unwrap().is_none(), "no slot was written");
            match self.guests.iter_mut().find(is_written) {
                Some(guest) => break guest,
                None => sleep(Duration::from_millis(10)),
            }
        };
        victim.power_cut();
        assert_eq!(read(victim, 0), [0; 8], "the slot was whole already");
        victim.start();
        assert!(!job.wait().unwrap().success());
        assert!(status(victim)["slots"]["idle"].is_null());
        self.is_whole_on("a");
    }

    pub fn upgrades(&mut self, lab: &Lab) {
        let bundle = Variant::Good.signed(lab, &self.signer);
        for guest in &self.guests {
            assert_eq!(guest.shell(WATCH_MEMORY), "");
        }
        let started = Instant::now();
        upgrade(&self.guests[0], &bundle).succeeds();
        let took = started.elapsed();
        self.is_whole_on("b");

        let mut peak: u64 = 0;
        for guest in &self.guests {
            assert_eq!(guest.shell("cat /marker"), "new");
            assert_eq!(
                guest.shell("cat /sys/class/watchdog/watchdog0/state"),
                "inactive"
            );
            let kibibytes = guest.shows("VmHWM:");
            peak = peak.max(kibibytes.trim_end_matches(" kB").parse().unwrap());
        }
        println!(
            "three guests are upgraded in {took:.0?}, under {} acknowledged writes; \
             the agent's peak memory is {:.1} MiB",
            self.writer.count(),
            peak as f64 / 1024.0
        );
        assert!(peak <= 40 << 10);
        self.verity_finds_damage();
    }

    /// One byte of a file's data changes on the disk, below a running guest.
    fn verity_finds_damage(&mut self) {
        let guest = &mut self.guests[0];
        let read = "dd if=/dev/dm-1 of=/dev/null bs=4096 skip=5000 count=1 iflag=direct \
                    status=none && echo whole";
        assert_eq!(guest.shell(read), "whole");
        let disk = File::options().write(true).open(&guest.disk).unwrap();
        disk.write_all_at(b"damage", SLOT_B_AT + 5001 * 4096)
            .unwrap();
        assert!(guest.shell(read).contains("Input/output error"));
    }
}

/// No agent gives a verdict on these images, so only the watchdog ends their trials.
pub fn watchdog_ends_a_trial(lab: &Arc<Lab>, image: &Image) {
    let signer = Signer::new(lab);
    let cases = [
        (14, Variant::InitHangs, "its agent never started"),
        (15, Variant::AgentCrashes, "gave no verdict"),
    ];
    let cases = cases.map(|(number, variant, reason)| {
        let config = config(lab, &(founding(&[number]) + &signer.trusted(30)));
        let mut guest = configured(image, number, Hardware::VIRTIO, &config);
        guest.may_fail = true;
        guest.start();
        (guest, variant.signed(lab, &signer), reason)
    });
    scope(|threads| {
        for (guest, bundle, reason) in &cases {
            threads.spawn(move || {
                let id = settle(slice::from_ref(guest));
                upgrade(guest, bundle).fails_with(reason);
                assert_eq!(settle(slice::from_ref(guest)), id);
                assert_eq!(slot_of(guest), "a");
            });
        }
    });
}
