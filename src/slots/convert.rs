//! Gives a disk of layout 1 its slots. The state partition is not read, written or moved.
//!
//! The kernel's arguments are saved first and the partition table is written last, so a conversion
//! that is cut short is finished by running it again.

use std::{
    fs::File,
    io::{self, Cursor, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use gptman::{GPT, GPTPartitionEntry};

use super::slot;
use crate::{
    bundle::Description,
    disk::{self, At, DiskError},
    random,
};

const MIB: u64 = 1 << 20;
const SECTOR: u64 = 512;
// These are as in `image/layout`.
const ESP_AT: u64 = 2 * MIB;
const ARGUMENTS_AT: u64 = 63 * MIB + 4096;
const ARGUMENTS_SIZE: usize = 4096;
const SLOT_A_AT: u64 = 64 * MIB;
const STATE_AT: u64 = 512 * MIB;
/// The part of the first sector that is GRUB's, and not the protective partition table.
const BOOT_CODE: usize = 440;
const OLD_ROOT: &str = "quorumd-root";
const ARGUMENTS_START: &str = "set arguments='";

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{} is not a whole quorumd-amd64.raw.zst of this release", .0.display())]
    NotAnImage(PathBuf),
    #[error("{} is not a whole disk with quorumd's layout 1", .0.display())]
    OtherDisk(PathBuf),
    #[error("{} has its slots already, and is upgraded with `quorumd upgrade`", .0.display())]
    HasSlots(PathBuf),
    #[error("the kernel's arguments on {} cannot be read from its grub.cfg", .0.display())]
    NoArguments(PathBuf),
}

pub struct Converted {
    pub image: Description,
    /// The kernel's arguments that the disk had, and keeps.
    pub arguments: String,
}

pub fn convert(disk_path: &Path, image_path: &Path) -> Result<Converted, ConvertError> {
    let disk = disk::open_unused(disk_path).at("open", disk_path)?;
    let old = read_old_table(&disk, disk_path)?;
    let (new, image) = check_image(image_path)?;
    let mut table = merged(old, &new);
    let arguments = saved_arguments(&disk).or_else(|| arguments_in_grub_cfg(&disk));
    let arguments = arguments.ok_or_else(|| ConvertError::NoArguments(disk_path.into()))?;

    let script = format!("{ARGUMENTS_START}{arguments}'");
    let mut block = script.into_bytes();
    block.resize(ARGUMENTS_SIZE, b' ');
    slot::write_synced(&disk, &block, ARGUMENTS_AT).at("write", disk_path)?;
    copy_system(unpacked(image_path)?, &disk, &block).at("write", disk_path)?;
    let written = table.write_into(&mut &disk).map_err(io::Error::other);
    written
        .and_then(|_| disk.sync_all())
        .at("write", disk_path)?;
    Ok(Converted { image, arguments })
}

fn find<'a>(table: &'a GPT, name: &str) -> Option<&'a GPTPartitionEntry> {
    let mut entries = table.iter().map(|(_, entry)| entry);
    entries.find(|entry| entry.is_used() && entry.partition_name.as_str() == name)
}

fn read_old_table(mut disk: &File, path: &Path) -> Result<GPT, ConvertError> {
    let other = || ConvertError::OtherDisk(path.into());
    let table = GPT::read_from(&mut disk, SECTOR).map_err(|_| other())?;
    if find(&table, "quorumd-b").is_some() {
        return Err(ConvertError::HasSlots(path.into()));
    }

    let root = find(&table, OLD_ROOT).ok_or_else(other)?;
    let is_in_place =
        root.starting_lba == SLOT_A_AT / SECTOR && root.ending_lba == STATE_AT / SECTOR - 1;
    // The first three partitions are replaced, and the next two numbers are taken after the state's.
    let is_spared = |(number, entry): (u32, &GPTPartitionEntry)| match number {
        _ if entry.is_unused() => true,
        1..=3 => entry.ending_lba < STATE_AT / SECTOR,
        5 | 6 => false,
        _ => entry.starting_lba >= STATE_AT / SECTOR,
    };
    if !is_in_place || table.header.number_of_partition_entries < 6 || !table.iter().all(is_spared)
    {
        return Err(other());
    }
    Ok(table)
}

fn unpacked(image_path: &Path) -> Result<impl Read, DiskError> {
    let decoder = File::open(image_path).and_then(zstd::Decoder::new);
    decoder.at("open", image_path)
}

/// Reads the image to its end, where its checksum is. Returns its partition table and description.
fn check_image(path: &Path) -> Result<(GPT, Description), ConvertError> {
    let mut image = unpacked(path)?;
    let mut check = || {
        let mut front = vec![0; MIB as usize];
        image.read_exact(&mut front).ok()?;
        let table = GPT::read_from(&mut Cursor::new(&front), SECTOR).ok()?;
        find(&table, "quorumd-b")?;

        io::copy(&mut image.by_ref().take(SLOT_A_AT - MIB), &mut io::sink()).ok()?;
        image.read_exact(&mut front).ok()?;
        let description = slot::parse(&front)?;
        let rest = io::copy(&mut image, &mut io::sink()).ok()?;
        // Layout 1 was built for no other architecture.
        let fits = description.architecture == "amd64" && SLOT_A_AT + MIB + rest >= STATE_AT;
        fits.then_some((table, description))
    };
    check().ok_or_else(|| ConvertError::NotAnImage(path.into()))
}

/// The firmware's boot entry knows a partition by its GUID, so each keeps the one that it has.
fn merged(mut table: GPT, image: &GPT) -> GPT {
    for (number, entry) in image.iter().filter(|(_, entry)| entry.is_used()) {
        let mut entry = entry.clone();
        if table[number].is_used() {
            entry.unique_partition_guid = table[number].unique_partition_guid;
        } else {
            entry.unique_partition_guid[8..].copy_from_slice(&random::token().0.to_le_bytes());
        }
        table[number] = entry;
    }
    table
}

/// From a conversion that was cut short, or from a newer system that was copied onto this layout.
fn saved_arguments(disk: &File) -> Option<String> {
    let mut block = vec![0; ARGUMENTS_SIZE];
    disk.read_exact_at(&mut block, ARGUMENTS_AT).ok()?;
    let script = String::from_utf8(block).ok()?;
    let arguments = script.trim_end().strip_prefix(ARGUMENTS_START)?;
    arguments.strip_suffix('\'').map(str::to_owned)
}

fn arguments_in_grub_cfg(disk: &File) -> Option<String> {
    let mut esp = vec![0; (SLOT_A_AT - ESP_AT) as usize];
    disk.read_exact_at(&mut esp, ESP_AT).ok()?;
    let volume = fatfs::FileSystem::new(Cursor::new(esp), fatfs::FsOptions::new()).ok()?;
    let file = volume.root_dir().open_file("grub.cfg").ok()?;
    let script = io::read_to_string(file.take(ARGUMENTS_SIZE as u64 / 2)).ok()?;
    // A script that is longer than a command line has been edited, and would be misread.
    if !script.trim_end().ends_with("boot") {
        return None;
    }

    let mut lines = script.lines();
    let line = lines.find_map(|line| line.strip_prefix("linux /vmlinuz "))?;
    let words = line.split_whitespace().map(|word| word.trim_matches('\''));
    let kept: Vec<&str> = words.filter(|word| !word.starts_with("root=")).collect();
    let arguments = kept.join(" ");
    (!arguments.contains(['\'', '"', '\\'])).then_some(arguments)
}

/// Copies the boot code, and all from the first partition up to the state partition.
fn copy_system(mut image: impl Read, disk: &File, arguments: &[u8]) -> io::Result<()> {
    let mut piece = vec![0; MIB as usize];
    image.read_exact(&mut piece)?;
    disk.write_all_at(&piece[..BOOT_CODE], 0)?;

    for offset in (MIB..STATE_AT).step_by(MIB as usize) {
        image.read_exact(&mut piece)?;
        if offset / MIB == ARGUMENTS_AT / MIB {
            let start = (ARGUMENTS_AT % MIB) as usize;
            piece[start..start + ARGUMENTS_SIZE].copy_from_slice(arguments);
        }
        disk.write_all_at(&piece, offset)?;
    }
    disk.sync_all()
}
