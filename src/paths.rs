//! The names of the files and directories that quorumd uses.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use crate::model::kubernetes::Program;

/// Holds a random ID that the kernel draws anew at each boot.
pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Where everything lives, below `--root`.
#[derive(Clone, Debug)]
pub struct Paths {
    root: PathBuf,
}

impl Paths {
    pub fn new(root: &Path) -> Paths {
        Paths {
            root: std::path::absolute(root).unwrap_or_else(|_| root.to_owned()),
        }
    }

    pub fn etcd_data(&self) -> PathBuf {
        self.root.join("var/lib/etcd")
    }

    pub fn etcd_log(&self) -> PathBuf {
        self.root.join("var/log/quorumd/etcd.log")
    }

    pub fn state(&self) -> PathBuf {
        self.root.join("var/lib/quorumd")
    }

    /// Where etcd data that must not be used any more is moved, in place of being deleted.
    pub fn set_aside(&self) -> PathBuf {
        self.state().join("set-aside")
    }

    /// Used in place of `set_aside` when etcd has a file system of its own.
    pub fn set_aside_in_data(&self) -> PathBuf {
        self.etcd_data().join("set-aside")
    }

    /// Where a recovery builds the new data: on etcd's file system, so that one rename puts it in
    /// place.
    pub fn staging(&self) -> PathBuf {
        self.etcd_data().join("recovery")
    }

    /// Where a snapshot is restored only to see that it can be.
    pub fn rehearsal(&self) -> PathBuf {
        self.etcd_data().join("rehearsal")
    }

    /// A snapshot that an operator has sent, until a recovery takes it.
    pub fn upload(&self) -> PathBuf {
        self.state().join("upload/snapshot.db")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.state().join("snapshots")
    }

    pub fn state_file(&self) -> PathBuf {
        self.state().join("state.json")
    }

    pub fn stored_config(&self) -> PathBuf {
        self.state().join("config.yaml")
    }

    /// The last config that etcd served on, for as long as a later one has yet to pass.
    pub fn passed_config(&self) -> PathBuf {
        self.state().join("passed-config.yaml")
    }

    /// Applied configs that an edit of the `--config` file has put out of use.
    pub fn displaced_configs(&self) -> PathBuf {
        self.state().join("displaced")
    }

    /// Copies of the etcd binaries that this node may have to go back to.
    pub fn binaries(&self) -> PathBuf {
        self.state().join("binaries")
    }

    /// The setup of Kubernetes's programs that last served, and copies of their binaries.
    pub fn kubernetes_state(&self) -> PathBuf {
        self.state().join("kubernetes")
    }

    /// The certificates and config files of Kubernetes's programs.
    pub fn kubernetes_run(&self) -> PathBuf {
        self.run().join("kubernetes")
    }

    pub fn kubernetes_log(&self, program: Program) -> PathBuf {
        self.etcd_log().with_file_name(format!("{program}.log"))
    }

    /// The API server writes this itself, so it has a folder of its own.
    pub fn audit_log(&self) -> PathBuf {
        self.root.join("var/log/quorumd-audit/kube-apiserver.log")
    }

    pub fn platform_facts(&self) -> PathBuf {
        self.state().join("platform.json")
    }

    /// A config for the agent that starts next, from one that had no disk to keep it on.
    pub fn handed_config(&self) -> PathBuf {
        self.run().join("handed-config.yaml")
    }

    /// The script that `quorumd-firewall.service` loads.
    pub fn firewall(&self) -> PathBuf {
        self.run().join("firewall.nft")
    }

    /// What `quorumd unlock` has to tell the agent.
    pub fn partition_record(&self) -> PathBuf {
        self.run().join("state-partition.json")
    }

    /// How the agent wants `quorumd unlock` to make the state partition anew.
    pub fn partition_request(&self) -> PathBuf {
        self.run().join("encrypt.json")
    }

    /// A link to the device that holds the state's file system.
    pub fn state_device(&self) -> PathBuf {
        self.run().join("state-device")
    }

    /// Says that the free blocks of this disk may hold an earlier life's secrets.
    pub fn reset_mark(&self) -> PathBuf {
        self.root.join("var/lib/quorumd-was-reset")
    }

    /// Why the last agent could not start, for the console.
    pub fn last_failure(&self) -> PathBuf {
        self.run().join("failure")
    }

    /// Where this file exists, it stands in for the kernel's own command line.
    pub fn cmdline(&self) -> PathBuf {
        self.root.join("proc/cmdline")
    }

    pub fn uptime(&self) -> PathBuf {
        self.root.join("proc/uptime")
    }

    /// Where the image's initrd links the boot disk's partitions, and the watchdog of a trial.
    pub fn boot_devices(&self) -> PathBuf {
        self.root.join("dev/quorumd")
    }

    /// The firmware's facts about the machine.
    pub fn dmi(&self) -> PathBuf {
        self.root.join("sys/class/dmi/id")
    }

    /// Exists if the machine has a TPM 2.0.
    pub fn tpm(&self) -> PathBuf {
        self.root.join("sys/class/tpmrm/tpmrm0")
    }

    /// Block devices by the label of their file system.
    pub fn labels(&self) -> PathBuf {
        self.root.join("dev/disk/by-label")
    }

    pub fn systemd(&self) -> PathBuf {
        self.root.join("run/systemd")
    }

    pub fn run(&self) -> PathBuf {
        self.root.join("run/quorumd")
    }

    pub fn pki(&self) -> PathBuf {
        self.run().join("pki")
    }

    pub fn endpoints(&self) -> PathBuf {
        self.run().join("endpoints")
    }

    pub fn socket(&self) -> PathBuf {
        self.run().join("agent.sock")
    }

    /// `socket` by a path that is short whatever the root. See `shortened`.
    pub fn short_socket(&self) -> io::Result<(File, PathBuf)> {
        shortened(&self.run(), "agent.sock")
    }
}

/// A short path to a name in the directory, since a socket's address holds only 107 bytes. The path
/// is valid for as long as the returned directory stays open.
pub fn shortened(directory: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let directory = File::open(directory)?;
    let path = format!("/proc/self/fd/{}/{name}", directory.as_raw_fd());
    Ok((directory, path.into()))
}
