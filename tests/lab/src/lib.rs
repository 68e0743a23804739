//! Hosts in network namespaces, on two bridges with no route out, that run the real agent and real
//! etcd.
//!
//! The lab shares no code with quorumd. It judges a cluster by etcd's own JSON gateway.

mod age;
mod bare;
mod bootloader;
mod bundle;
mod ca;
mod clouds;
mod cluster;
mod control_plane;
mod damage;
mod dns;
mod gateway;
mod guest;
mod http;
mod image;
mod installation;
mod kubernetes;
mod locked_store;
mod mock;
mod node;
mod operator;
mod processes;
mod proxy;
mod s3;
mod sandbox;
mod session;
mod slotted;
mod wait;
mod watch;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use age::AgeKey;
pub use bare::Bare;
pub use bootloader::Partitions;
pub use bundle::{Bundle, Signer};
pub use ca::{Ca, Pair, ip_sans};
pub use clouds::{Aws, Hetzner};
pub use cluster::{Cluster, Writer, settle, try_settle};
pub use control_plane::{ControlPlane, PROGRAMS};
pub use damage::CrashLoop;
pub use dns::Dns;
pub use gateway::{Gateway, Member};
pub use guest::{Guest, Hardware};
pub use http::{http, http_with, https};
pub use image::Image;
pub use installation::{Build, Installation, Launch};
pub use kubernetes::ApiServer;
pub use locked_store::LockedStore;
pub use mock::{Fault, Mock};
pub use node::Node;
pub use operator::Operator;
pub use processes::peak_memory;
pub use proxy::Proxy;
pub use s3::S3;
pub use sandbox::{outer_pid, program, test};
pub use session::Session;
pub use slotted::Slotted;
pub use wait::{Checked, ensure, eventually, throughout, within};
pub use watch::{Pulse, Watch};

pub const SUBNET: &str = "10.77.0.0/24";
/// The lab's own address on the private bridge. It refuses connections to the nodes' ports.
pub const HUB: &str = "10.77.0.254";

pub struct Lab {
    pub quorumd: PathBuf,
    pub dir: PathBuf,
    pub etcd_ca: Ca,
    pub machine_ca: Ca,
    files: AtomicUsize,
}

impl Lab {
    fn new(quorumd: &Path, dir: PathBuf) -> Arc<Lab> {
        ip("link set lo up");
        for (index, (bridge, address)) in [("private", HUB), ("public", "198.51.100.254")]
            .into_iter()
            .enumerate()
        {
            ip(&format!(
                "link add {bridge} address 02:00:00:00:00:f{index} type bridge"
            ));
            ip(&format!("addr add {address}/24 dev {bridge}"));
            ip(&format!("link set {bridge} up"));
        }
        ip("addr add fd77::fe/64 dev private nodad");
        let etcd_ca = Ca::new("etcd", &rcgen::PKCS_ECDSA_P256_SHA256);
        let machine_ca = Ca::new("talos", &rcgen::PKCS_ED25519);
        Arc::new(Lab {
            quorumd: quorumd.to_owned(),
            dir,
            etcd_ca,
            machine_ca,
            files: AtomicUsize::new(0),
        })
    }

    /// A program that `tests/fetch-tools` has fetched, such as `etcd-3.4/etcd`.
    pub fn tool(&self, name: &str) -> PathBuf {
        let path = self.dir.join("tools").join(name);
        assert!(
            path.exists(),
            "{name} is missing from target/tools: run `make tools`"
        );
        path
    }

    /// Writes a new file.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(format!(
            "{}-{name}",
            self.files.fetch_add(1, Ordering::Relaxed)
        ));
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes a new shell script.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let source = self.file(name, format!("#!/bin/sh\n{body}\n"));
        let script = source.with_extension("sh");
        // `cp` makes the script, since a file that this process wrote may still be open in another
        // thread's child, and then cannot be run.
        run(Command::new("cp").arg(source).arg(&script)).succeeds();
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
        script
    }

    /// A machine config for the private subnet, with these lines in its `QuorumConfig`.
    pub fn config(&self, quorum: &str) -> PathBuf {
        self.file(
            "config.yaml",
            self.config_text(&format!("advertisedSubnets: [{SUBNET}]"), quorum),
        )
    }

    /// The text of a machine config, with `etcd` under `cluster.etcd` and `quorum` in its
    /// `QuorumConfig`.
    pub fn config_text(&self, etcd: &str, quorum: &str) -> String {
        let machine_ca = self.machine_ca.as_yaml();
        let etcd_ca = self.etcd_ca.as_yaml();
        let etcd = etcd.replace('\n', "\n    ");
        format!(
            "machine:\n  type: controlplane\n  ca: {machine_ca}\ncluster:\n  etcd:\n    ca: {etcd_ca}\n    {etcd}\n\
             ---\napiVersion: v1alpha1\nkind: QuorumConfig\n{quorum}\n"
        )
    }

    /// The text of a config for the private subnet, with these entries in `extraArgs`.
    pub fn config_with_flags(&self, flags: &str, quorum: &str) -> String {
        self.config_text(
            &format!("advertisedSubnets: [{SUBNET}]\nextraArgs: {{{flags}}}"),
            quorum,
        )
    }

    /// talosctl, with a certificate for one role.
    pub fn talosctl(&self, role: &str) -> Command {
        let mut command = Command::new(self.tool("talosctl"));
        command.env("TALOSCONFIG", self.talosconfig(role));
        command
    }

    pub fn talosconfig(&self, role: &str) -> PathBuf {
        let ca = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &self.machine_ca.0.crt);
        let context = format!(
            "{{ca: {ca}, {}}}",
            self.machine_ca.issue_for_role(role).as_fields()
        );
        self.file(
            "talosconfig",
            format!("context: lab\ncontexts: {{lab: {context}}}"),
        )
    }

    /// Hosts that have both their links.
    pub fn nodes<const N: usize>(self: &Arc<Lab>, numbers: [u8; N]) -> [Node; N] {
        numbers.map(|number| {
            let node = Node::new(self, number);
            node.plug_private();
            node
        })
    }
}

/// `QuorumConfig` lines that list the numbered hosts.
pub fn listing(numbers: &[u8]) -> String {
    let addresses: Vec<String> = numbers
        .iter()
        .map(|number| format!("10.77.0.{number}"))
        .collect();
    format!("discovery: {{static: [{}]}}\n", addresses.join(", "))
}

/// `QuorumConfig` lines by which the numbered hosts found a cluster.
pub fn founding(numbers: &[u8]) -> String {
    format!(
        "size: {}\nbootstrap: auto\n{}",
        numbers.len(),
        listing(numbers)
    )
}

/// The `QuorumConfig` line that sets how long a member is on trial.
pub fn soak(seconds: u64) -> String {
    format!("rollout: {{soak: {seconds}s}}\n")
}

/// What a program printed, and whether it succeeded.
#[derive(Debug)]
pub struct Ran {
    pub ok: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> String {
        assert!(self.ok, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails_with(self, text: &str) {
        assert!(
            !self.ok,
            "no failure, where one that names {text:?} was expected: {self:?}"
        );
        assert!(
            self.stderr.contains(text),
            "no failure that names {text:?}: {self:?}"
        );
    }
}

pub fn run(command: &mut Command) -> Ran {
    let Output {
        status,
        stdout,
        stderr,
    } = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran {
        ok: status.success(),
        stdout: text(&stdout),
        stderr: text(&stderr),
    }
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, content.as_ref())
        .and_then(|()| encoder.finish())
        .unwrap()
}

#[track_caller]
fn ip(words: &str) {
    run(Command::new("ip").args(words.split_whitespace())).succeeds();
}

#[track_caller]
pub fn mount(words: &str, at: &Path) {
    run(Command::new("mount")
        .arg("--no-mtab")
        .args(words.split_whitespace())
        .arg(at))
    .succeeds();
}
