//! Small bundles in the real format. In place of a kernel, each has a script that says what booted.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::{Lab, run};

#[derive(Clone)]
pub struct Bundle {
    pub description: Value,
    /// The etcd that a host runs after booting it. `None` for a kernel that does not load.
    pub etcd: Option<PathBuf>,
    pub root_bytes: usize,
}

/// An operator's key.
pub struct Signer {
    lab: Arc<Lab>,
    pub key: PathBuf,
    pub public: String,
}

pub(crate) fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

impl Bundle {
    pub fn new(id: u64, etcd: Option<&Path>) -> Bundle {
        let architecture = match cfg!(target_arch = "aarch64") {
            true => "arm64",
            false => "amd64",
        };
        Bundle {
            description: json!({
                "id": format!("{id:016x}"),
                "version": format!("lab-{id}"),
                "architecture": architecture,
                "layout": 2,
                "etcd": "3.5.30",
                "stateFormat": 2,
            }),
            etcd: etcd.map(Path::to_owned),
            root_bytes: 1 << 20,
        }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Bundle {
        self.description[key] = value.into();
        self
    }

    pub fn slot(&self) -> Vec<u8> {
        let script = match &self.etcd {
            Some(etcd) => format!("echo \"BOOTED {} $options END\"\nhalt\n", etcd.display()),
            None => "false\n".to_owned(),
        };
        let description = format!("{:3072}", self.description.to_string());
        let root =
            Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(self.root_bytes));
        archive(&[
            ("image.json", description.as_bytes()),
            ("root.img", &root),
            ("boot.cfg", script.as_bytes()),
        ])
    }

    pub fn unsigned(&self) -> Vec<u8> {
        let slot = self.slot();
        let hash = digest(&SHA256, &slot);
        let hex = String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")));
        let manifest =
            json!({"format": 1, "image": self.description, "size": slot.len(), "sha256": hex});
        archive(&[
            ("manifest.json", manifest.to_string().as_bytes()),
            ("manifest.sig", b""),
            ("slot.img", &slot),
        ])
    }
}

impl Signer {
    pub fn new(lab: &Arc<Lab>) -> Signer {
        let key = lab.file("signing", "").with_extension("key");
        let printed = run(Command::new(&lab.quorumd)
            .args(["gen", "signing-key"])
            .arg(&key));
        Signer {
            lab: lab.clone(),
            key,
            public: printed.succeeds().trim().to_owned(),
        }
    }

    /// The `QuorumConfig` line that trusts this key.
    pub fn trusted(&self, boot_timeout: u64) -> String {
        let key = &self.public;
        format!("upgrades: {{trustedKeys: [{key}], bootTimeout: {boot_timeout}s}}\n")
    }

    /// Writes the bundle to a new file, and signs it.
    pub fn sign(&self, bundle: impl AsRef<[u8]>) -> PathBuf {
        let file = self.lab.file("image.bundle", bundle);
        let mut command = Command::new(&self.lab.quorumd);
        run(command.arg("sign").arg(&file).arg("--key").arg(&self.key)).succeeds();
        file
    }
}
