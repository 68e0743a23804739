//! Bundles that differ from the built one in one way, packed by the image's own script.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use lab::{Image, Lab, Signer, run};

const BUNDLE_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../image/bundle");

#[derive(Clone, Copy, Debug)]
pub enum Variant {
    /// Its root has the file `/marker`.
    Good,
    NoKernel,
    InitHangs,
    AgentCrashes,
    EtcdNeverServes,
}

impl Variant {
    /// Shell that changes the unpacked slot, whose root is in `root`.
    fn change(self) -> String {
        let replace = |program: &str, body: &str| {
            let path = format!("root/usr/{program}");
            format!(
                "mv {path} {path}.real; printf '#!/bin/sh\\n{body}\\n' >{path}; chmod +x {path}"
            )
        };
        match self {
            Variant::Good => "echo new >root/marker".to_owned(),
            Variant::NoKernel => "head -c 1M /dev/zero >vmlinuz".to_owned(),
            Variant::InitHangs => replace("lib/systemd/systemd", "exec sleep 9999"),
            // It is killed once it is up, and from then on exits at its start.
            Variant::AgentCrashes => replace(
                "bin/quorumd",
                r#"[ "$1" = run ] || exec $0.real "$@"
                   mkdir /run/quorumd/started || exit
                   (until $0.real status; do sleep 1; done; kill -9 $$) &
                   exec $0.real "$@""#,
            ),
            Variant::EtcdNeverServes => replace(
                "bin/etcd",
                r#"case "$*" in *--version*) exec $0.real "$@";; esac\nexec sleep 9999"#,
            ),
        }
    }

    pub fn signed(self, lab: &Lab, signer: &Signer) -> PathBuf {
        self.signed_from(&Image::file("bundle"), lab, signer)
    }

    pub fn signed_from(self, built: &Path, lab: &Lab, signer: &Signer) -> PathBuf {
        let folder = lab.dir.join(format!("{self:?}"));
        fs::create_dir_all(&folder).unwrap();
        let script = format!(
            "tar -xOf {built} slot.img | tar -x
             unsquashfs -quiet -no-progress -dest root root.img
             {change}
             mksquashfs root root.squashfs -quiet -no-progress -comp zstd -Xcompression-level 3 -b 256K
             etcd=$(sed 's/.*\"etcd\": \"\\([^\"]*\\).*/\\1/' image.json)
             {BUNDLE_SCRIPT} . amd64 {self:?} $etcd bundle",
            built = built.display(),
            change = self.change(),
        );
        shell(&folder, &script);
        let signed = signer.sign(fs::read(folder.join("bundle")).unwrap());
        fs::remove_dir_all(folder).unwrap();
        signed
    }
}

#[track_caller]
pub fn shell(folder: &Path, script: &str) -> String {
    run(Command::new("sh").current_dir(folder).args(["-ec", script])).succeeds()
}
