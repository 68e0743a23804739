//! A boot disk's partitions as plain files, and the image's own GRUB script on them under
//! `grub-emu`.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use gptman::{GPT, GPTPartitionEntry};

use crate::{bundle::archive, run};

const MIB: u64 = 1 << 20;
const SLOT_SIZE: u64 = 4 * MIB;
/// Each partition's name, number and start.
const LAYOUT: [(&str, u32, u64); 3] = [
    ("boot", 6, 63 * MIB),
    ("a", 3, 64 * MIB),
    ("b", 5, 288 * MIB),
];
const ENVIRONMENT_AT: u64 = 512;
const SCRIPT: &str = include_str!("../../../image/slots.cfg");

/// The folder with the files `boot`, `a` and `b`.
pub struct Partitions(pub PathBuf);

fn block(variables: &str) -> String {
    format!("{:#<512}", format!("# GRUB Environment Block\n{variables}"))
}

impl Partitions {
    /// A new disk, whose good slot holds this.
    pub fn new(folder: &Path, slot: &[u8], arguments: &str) -> Partitions {
        fs::create_dir_all(folder).unwrap();
        let partitions = Partitions(folder.to_owned());
        for (name, size) in [("boot", MIB), ("a", SLOT_SIZE), ("b", SLOT_SIZE)] {
            let file = File::create(folder.join(name)).unwrap();
            file.set_len(size).unwrap();
        }
        let environment = archive(&[("grubenv", block("good=a\n").as_bytes())]);
        let arguments = format!("{:4096}", format!("set arguments='{arguments}'"));
        partitions.write("boot", 0, &environment);
        partitions.write("boot", 4096, arguments.as_bytes());
        partitions.write("a", 0, slot);
        partitions
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.join(name)).unwrap()
    }

    pub fn write(&self, name: &str, offset: u64, bytes: &[u8]) {
        let file = File::options().write(true).open(self.0.join(name));
        file.unwrap().write_all_at(bytes, offset).unwrap();
    }

    /// Lines of `name=value`.
    pub fn set_environment(&self, variables: &str) {
        self.write("boot", ENVIRONMENT_AT, block(variables).as_bytes());
    }

    pub fn variable(&self, name: &str) -> String {
        let bytes = self.read("boot");
        let text = String::from_utf8_lossy(&bytes[ENVIRONMENT_AT as usize..][..512]);
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{name}=")));
        value.unwrap_or_default().to_owned()
    }

    /// Runs GRUB. Returns the etcd and the kernel's command line of the slot that it boots.
    pub fn boot(&self) -> Option<(PathBuf, String)> {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let disk = self.assemble(&path("disk"));
        fs::write(path("map"), format!("(hd0) {}\n", path("disk").display())).unwrap();
        let script = format!("set root=hd0,gpt2\n{SCRIPT}");
        fs::write(path("grub.cfg"), script).unwrap();

        let mut grub = Command::new("timeout");
        grub.args(["60", "grub-emu", "--root=host", "--device-map"])
            .arg(path("map"))
            .arg("--directory")
            .arg(folder.path())
            .stdin(Stdio::null());
        let printed = run(&mut grub).succeeds();

        let (_, _, boot_at) = LAYOUT[0];
        let mut environment = [0; 512];
        disk.read_exact_at(&mut environment, boot_at + ENVIRONMENT_AT)
            .unwrap();
        self.write("boot", ENVIRONMENT_AT, &environment);

        // GRUB wraps its lines at a space.
        let printed = Vec::from_iter(printed.split_whitespace()).join(" ");
        let (booted, _) = printed.split_once("BOOTED ")?.1.split_once(" END")?;
        let (etcd, options) = booted.split_once(' ')?;
        Some((etcd.into(), options.to_owned()))
    }

    fn assemble(&self, path: &Path) -> File {
        let mut options = File::options();
        let mut disk = options
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)
            .unwrap();
        disk.set_len(513 * MIB).unwrap();
        let mut table = GPT::new_from(&mut disk, 512, [1; 16]).unwrap();
        for (name, number, start) in LAYOUT {
            let content = self.read(name);
            disk.write_all_at(&content, start).unwrap();
            table[number] = GPTPartitionEntry {
                partition_type_guid: [1; 16],
                unique_partition_guid: [number as u8; 16],
                starting_lba: start / 512,
                ending_lba: (start + content.len() as u64) / 512 - 1,
                ..GPTPartitionEntry::empty()
            };
        }
        table.write_into(&mut disk).unwrap();
        GPT::write_protective_mbr_into(&mut disk, 512).unwrap();
        disk
    }
}
