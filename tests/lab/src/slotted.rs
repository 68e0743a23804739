//! Hosts that have slots and reboot: GRUB's script picks the slot, and the real agent runs on it.

use std::{
    fs,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{Bundle, Node, Partitions, Ran, mount};

/// The file in a host's root that its stand-in for systemctl makes.
const REBOOT_FLAG: &str = "reboot";

pub struct Slotted {
    pub partitions: Partitions,
    config: PathBuf,
    boots: AtomicUsize,
}

impl Slotted {
    /// Gives a host a disk with this image, and boots it.
    pub fn new(node: &mut Node, image: &Bundle, config: &Path) -> Slotted {
        let flag = node.root.join(REBOOT_FLAG);
        let script = node
            .lab
            .script("systemctl", &format!(": >{}", flag.display()));
        fs::create_dir(node.root.join("bin")).unwrap();
        fs::rename(script, node.root.join("bin/systemctl")).unwrap();
        // As on the image, where no copy of another slot's etcd can be run.
        let state = node.root.join("var/lib/quorumd");
        fs::create_dir_all(&state).unwrap();
        mount("-t tmpfs -o noexec tmpfs", &state);
        let slotted = Slotted {
            partitions: Partitions::new(&node.root.join("dev/quorumd"), &image.slot(), "quiet"),
            config: config.to_owned(),
            boots: AtomicUsize::new(0),
        };
        slotted.reset(node);
        slotted
    }

    /// Cuts the power, and boots whatever GRUB picks.
    pub fn reset(&self, node: &mut Node) {
        node.power_cut();
        fs::remove_file(node.root.join(REBOOT_FLAG)).ok();
        let (etcd, cmdline) = self.partitions.boot().expect("a slot boots");
        self.boots.fetch_add(1, Ordering::Relaxed);
        node.put("proc/cmdline", cmdline);
        node.put("proc/uptime", "0.5 0.5\n");
        node.put("dev/quorumd/watchdog", "");
        node.etcd_binary = etcd;

        // As systemd does it. A power cut ends this process too.
        fs::create_dir_all(node.root.join("run/quorumd")).unwrap();
        let socket = UnixListener::bind(node.root.join("run/quorumd/slots.sock")).unwrap();
        let mut service = node.command(&node.lab.quorumd);
        service.args(["serve-slots", "--root"]).arg(&node.root);
        let mut service = service.stdin(OwnedFd::from(socket)).spawn().unwrap();
        std::thread::spawn(move || service.wait());

        let mut agent = node.agent();
        agent
            .arg("--owns-machine")
            .arg("--config")
            .arg(&self.config);
        node.spawn(agent.env("PATH", node.root.join("bin")));
    }

    pub fn boots(&self) -> usize {
        self.boots.load(Ordering::Relaxed)
    }

    /// Reboots each host that has asked for it, and returns their names.
    pub fn tend(disks: &[Slotted], nodes: &mut [Node]) -> Vec<String> {
        let mut rebooted = Vec::new();
        for (disk, node) in disks.iter().zip(nodes) {
            if node.root.join(REBOOT_FLAG).exists() {
                disk.reset(node);
                rebooted.push(node.hostname.clone());
            }
        }
        rebooted
    }

    /// Runs a command while the hosts reboot as they ask. Returns those reboots too, in order.
    pub fn run(disks: &[Slotted], nodes: &mut [Node], command: &mut Command) -> (Ran, Vec<String>) {
        let [stdout, stderr] = ["stdout.log", "stderr.log"].map(|name| nodes[0].lab.file(name, ""));
        let mut job = command
            .stdin(Stdio::null())
            .stdout(fs::File::create(&stdout).unwrap())
            .stderr(fs::File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        let started = Instant::now();
        let mut rebooted = Vec::new();
        while job.try_wait().unwrap().is_none() {
            assert!(started.elapsed().as_secs() < 300, "{command:?} never ends");
            rebooted.extend(Slotted::tend(disks, nodes));
            sleep(Duration::from_millis(20));
        }
        let ran = Ran {
            ok: job.wait().unwrap().success(),
            stdout: fs::read_to_string(stdout).unwrap(),
            stderr: fs::read_to_string(stderr).unwrap(),
        };
        (ran, rebooted)
    }
}
