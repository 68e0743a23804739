//! The state partition of a node that booted over the network.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt},
    path::{Path, PathBuf},
};

use gptman::GPT;

use crate::config::Install;

const LABEL: &str = "quorumd-state";
/// File systems, RAID and LVM all sign a disk within this much of one of its ends.
const SIGNED: u64 = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
enum Content {
    /// Zeros, or a partition table with no partitions, which is what a formatting that was cut short leaves.
    Blank,
    State,
    Other,
}

pub fn has_state_partition() -> bool {
    Path::new("/dev/disk/by-partlabel").join(LABEL).exists()
}

fn content(disk: &mut File) -> io::Result<Content> {
    if let Ok(table) = GPT::find_from(disk) {
        let names: Vec<&str> = table
            .iter()
            .filter(|(_, it)| it.is_used())
            .map(|(_, it)| it.partition_name.as_str())
            .collect();
        // An old table's backup at the far end says nothing about what was written over the front since.
        if names.contains(&LABEL) || table.is_primary() {
            return Ok(if names.contains(&LABEL) {
                Content::State
            } else if names.is_empty() {
                Content::Blank
            } else {
                Content::Other
            });
        }
    }
    let size = disk.seek(SeekFrom::End(0))?;
    let mut bytes = vec![0; SIGNED.min(size) as usize];
    for offset in [0, size.saturating_sub(SIGNED)] {
        disk.read_exact_at(&mut bytes, offset)?;
        if bytes.iter().any(|byte| *byte != 0) {
            return Ok(Content::Other);
        }
    }
    Ok(Content::Blank)
}

/// The disk, if it may be formatted. `wipe` never applies to one that holds a state partition, or each boot would wipe it.
pub fn check(install: &Install) -> Result<PathBuf, String> {
    if install.has_selector {
        return Err(
            "quorumd does not read machine.install.diskSelector; remove it, and name the disk in machine.install.disk"
                .to_owned(),
        );
    }
    let name = install.disk.as_ref().ok_or(
        "machine.install.disk is not set, and a node that boots over the network needs it",
    )?;
    let failed = |error: io::Error| format!("machine.install.disk: cannot read {name}: {error}");
    let path = Path::new(name).canonicalize().map_err(failed)?;
    let is_whole = path
        .file_name()
        .is_some_and(|name| Path::new("/sys/block").join(name).exists());
    if !path
        .metadata()
        .map_err(failed)?
        .file_type()
        .is_block_device()
        || !is_whole
    {
        return Err(format!("machine.install.disk: {name} is not a whole disk"));
    }
    match content(&mut File::open(&path).map_err(failed)?).map_err(failed)? {
        Content::State => Err(format!(
            "{name} lists a state partition that the kernel does not show. To start over, erase its backup partition table too"
        )),
        Content::Other if !install.wipe => Err(format!(
            "{name} is not blank, and machine.install.wipe is not true"
        )),
        Content::Blank | Content::Other => Ok(path),
    }
}

pub async fn format(disk: &Path) -> Result<(), String> {
    tracing::info!(disk = %disk.display(), "making the state partition");
    super::run(
        "systemd-repart",
        &[
            "--dry-run=no".as_ref(),
            "--empty=force".as_ref(),
            disk.as_os_str(),
        ],
    )
    .await
    .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_never_chosen_against_a_selector() {
        let install = Install {
            disk: Some("/dev/null".to_owned()),
            wipe: true,
            has_selector: true,
        };
        assert!(check(&install).unwrap_err().contains("diskSelector"));
        assert!(
            check(&Install {
                has_selector: false,
                ..install
            })
            .unwrap_err()
            .contains("not a whole disk")
        );
    }

    #[test]
    fn only_zeros_or_an_empty_table_are_blank() {
        let mut disk = tempfile::tempfile().unwrap();
        disk.set_len(32 << 20).unwrap();
        assert_eq!(content(&mut disk).unwrap(), Content::Blank);
        disk.write_all_at(b"raid", (32 << 20) - 8192 * 8).unwrap();
        assert_eq!(content(&mut disk).unwrap(), Content::Other);

        let mut table = GPT::new_from(&mut disk, 512, [7; 16]).unwrap();
        table.write_into(&mut disk).unwrap();
        assert_eq!(content(&mut disk).unwrap(), Content::Blank);
        for (name, expected) in [("data", Content::Other), (LABEL, Content::State)] {
            let (starting_lba, ending_lba, partition_name) = (2048, 4095, name.into());
            let guids = gptman::GPTPartitionEntry {
                partition_type_guid: [1; 16],
                unique_partition_guid: [2; 16],
                ..gptman::GPTPartitionEntry::empty()
            };
            table[1] = gptman::GPTPartitionEntry {
                starting_lba,
                ending_lba,
                partition_name,
                ..guids
            };
            table.write_into(&mut disk).unwrap();
            assert_eq!(content(&mut disk).unwrap(), expected);
        }
    }
}
