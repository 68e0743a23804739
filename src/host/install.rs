//! The state partition of a node that booted over the network.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt},
    path::{Path, PathBuf},
};

use gptman::GPT;

use super::HostError;
use crate::config::Install;

const LABEL: &str = "quorumd-state";
pub const STATE_PARTITION: &str = "/dev/disk/by-partlabel/quorumd-state";
/// File systems, RAID and LVM all put their signature within this many bytes of an end of the disk.
const SIGNATURE_AREA: u64 = 4 << 20;

/// Why no state partition was made. `Read` and `Format` may pass on another try. The others are
/// refusals, which stand until the config or the disk changes.
#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error(
        "quorumd does not read {selector}; name the disk by its path, in machine.install.disk or with disk.dev_path"
    )]
    HasSelector { selector: String },
    #[error(
        "neither machine.install.disk nor an UnattendedInstallConfig names a disk, and a node that boots over the network needs one"
    )]
    NoDisk,
    #[error("{disk} is not a whole disk, so nothing is installed on it")]
    NotWholeDisk { disk: String },
    #[error(
        "{disk} lists a state partition that the kernel does not show. To start over, erase its backup partition table too"
    )]
    HiddenState { disk: String },
    #[error("{disk} is not blank, and wipe is not true")]
    NotBlank { disk: String },

    #[error("cannot read {disk}, the disk to install on: {source}")]
    Read { disk: String, source: io::Error },
    #[error(transparent)]
    Format(HostError),
}

#[derive(Debug, PartialEq, Eq)]
enum Content {
    /// Zeros, or a partition table with no partitions, which is what a formatting that was cut
    /// short leaves.
    Blank,
    State,
    Other,
}

pub fn has_state_partition() -> bool {
    Path::new(STATE_PARTITION).exists()
}

fn content(disk: &mut File) -> io::Result<Content> {
    if let Ok(table) = GPT::find_from(disk) {
        let names: Vec<&str> = table
            .iter()
            .filter(|(_, partition)| partition.is_used())
            .map(|(_, partition)| partition.partition_name.as_str())
            .collect();
        if names.contains(&LABEL) {
            return Ok(Content::State);
        }
        // An old table's backup at the far end says nothing about what was written over the front
        // since, so only a primary table settles the question.
        if table.is_primary() {
            return Ok(if names.is_empty() {
                Content::Blank
            } else {
                Content::Other
            });
        }
    }

    if has_signature(disk)? {
        Ok(Content::Other)
    } else {
        Ok(Content::Blank)
    }
}

/// Whether either end of the disk holds anything but zeros.
fn has_signature(disk: &mut File) -> io::Result<bool> {
    let size = disk.seek(SeekFrom::End(0))?;
    let mut bytes = vec![0; SIGNATURE_AREA.min(size) as usize];
    for offset in [0, size.saturating_sub(SIGNATURE_AREA)] {
        disk.read_exact_at(&mut bytes, offset)?;
        if bytes.iter().any(|byte| *byte != 0) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Takes a canonical path. `/sys/block` lists disks, and not their partitions.
fn is_whole_disk(path: &Path) -> io::Result<bool> {
    let is_listed = path
        .file_name()
        .is_some_and(|name| Path::new("/sys/block").join(name).exists());
    Ok(path.metadata()?.file_type().is_block_device() && is_listed)
}

/// The disk, if it may be formatted. `wipe` never applies to a disk that holds a state partition,
/// or each boot would wipe it.
pub fn check(install: &Install) -> Result<PathBuf, InstallError> {
    if let Some(selector) = install.unread_selector.clone() {
        return Err(InstallError::HasSelector { selector });
    }
    let Some(name) = &install.disk else {
        return Err(InstallError::NoDisk);
    };
    let unreadable = |source: io::Error| InstallError::Read {
        disk: name.clone(),
        source,
    };

    let path = Path::new(name).canonicalize().map_err(unreadable)?;
    if !is_whole_disk(&path).map_err(unreadable)? {
        return Err(InstallError::NotWholeDisk { disk: name.clone() });
    }

    let mut file = File::open(&path).map_err(unreadable)?;
    match content(&mut file).map_err(unreadable)? {
        Content::State => Err(InstallError::HiddenState { disk: name.clone() }),
        Content::Other if !install.wipe => Err(InstallError::NotBlank { disk: name.clone() }),
        Content::Blank | Content::Other => Ok(path),
    }
}

/// Replaces whatever is on the disk with a state partition.
pub async fn format(disk: &Path) -> Result<(), InstallError> {
    tracing::info!(disk = %disk.display(), "making the state partition");
    let arguments = [
        OsStr::new("--dry-run=no"),
        OsStr::new("--empty=force"),
        disk.as_os_str(),
    ];
    super::run("systemd-repart", &arguments)
        .await
        .map_err(InstallError::Format)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_never_chosen_against_a_selector() {
        let install = Install {
            disk: Some("/dev/null".to_owned()),
            wipe: true,
            unread_selector: Some("diskSelector".to_owned()),
        };
        let refusal = check(&install).unwrap_err();
        assert!(refusal.to_string().contains("diskSelector"));

        let without_selector = Install {
            unread_selector: None,
            ..install
        };
        let refusal = check(&without_selector).unwrap_err();
        assert!(refusal.to_string().contains("not a whole disk"));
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
            table[1] = gptman::GPTPartitionEntry {
                partition_type_guid: [1; 16],
                unique_partition_guid: [2; 16],
                starting_lba: 2048,
                ending_lba: 4095,
                partition_name: name.into(),
                ..gptman::GPTPartitionEntry::empty()
            };
            table.write_into(&mut disk).unwrap();
            assert_eq!(content(&mut disk).unwrap(), expected);
        }
    }
}
