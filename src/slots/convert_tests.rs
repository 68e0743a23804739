//! The conversion, on made-up disks. `make image-test CASES=convert` has one that a release built.

use std::{
    fs::{self, File},
    io::{Cursor, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use gptman::{GPT, GPTPartitionEntry};
use tempfile::TempDir;

use super::{ConvertError, convert};

const MIB: u64 = 1 << 20;
const OLD_SCRIPT: &str = "linux /vmlinuz root=PARTLABEL=quorumd-root quiet 'url=${mac}&1'\n\
                          initrd /initrd.zst\nboot\n";
const STATE: &[u8] = b"the member's data";

/// Each partition's number, name, first MiB and end.
type Layout<'a> = &'a [(u32, &'a str, u64, u64)];

const LAYOUT_1: Layout = &[
    (1, "bios", 1, 2),
    (2, "esp", 2, 64),
    (3, "root", 64, 512),
    (4, "state", 512, 519),
];
const LAYOUT_2: Layout = &[
    (1, "bios", 1, 2),
    (2, "esp", 2, 63),
    (3, "a", 64, 288),
    (5, "b", 288, 512),
    (6, "boot", 63, 64),
];

fn partitioned(path: &Path, layout: Layout) -> File {
    let mut file = File::create_new(path).unwrap();
    file.set_len(520 * MIB).unwrap();
    let mut table = GPT::new_from(&mut file, 512, [1; 16]).unwrap();
    for (number, name, start, end) in layout {
        table[*number] = GPTPartitionEntry {
            partition_type_guid: [1; 16],
            unique_partition_guid: [*number as u8 + 16 * layout.len() as u8; 16],
            starting_lba: start * 2048,
            ending_lba: end * 2048 - 1,
            attribute_bits: 0,
            partition_name: format!("quorumd-{name}").as_str().into(),
        };
    }
    table.write_into(&mut file).unwrap();
    file
}

fn old_disk(path: &Path, layout: Layout, script: &str) -> File {
    let disk = partitioned(path, layout);
    let mut esp = Cursor::new(vec![0; 2 * MIB as usize]);
    fatfs::format_volume(&mut esp, fatfs::FormatVolumeOptions::new()).unwrap();
    let volume = fatfs::FileSystem::new(&mut esp, fatfs::FsOptions::new()).unwrap();
    let created = volume.root_dir().create_file("grub.cfg");
    created.unwrap().write_all(script.as_bytes()).unwrap();
    drop(volume);
    disk.write_all_at(esp.get_ref(), 2 * MIB).unwrap();
    disk.write_all_at(STATE, 512 * MIB).unwrap();
    disk
}

fn new_image(folder: &TempDir) -> PathBuf {
    let raw = folder.path().join("image.raw");
    let slot = lab::Bundle::new(7, None)
        .with("architecture", "amd64")
        .slot();
    partitioned(&raw, LAYOUT_2)
        .write_all_at(&slot, 64 * MIB)
        .unwrap();
    let packed = raw.with_added_extension("zst");
    let output = File::create(&packed).unwrap();
    zstd::stream::copy_encode(File::open(raw).unwrap(), output, 1).unwrap();
    packed
}

fn read(disk: &File, offset: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    disk.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

#[test]
fn a_conversion_keeps_the_state_and_the_arguments_even_if_it_was_cut_short_once() {
    let folder = tempfile::tempdir().unwrap();
    let (path, image) = (folder.path().join("disk"), new_image(&folder));
    let disk = old_disk(&path, LAYOUT_1, OLD_SCRIPT);
    let old_table = read(&disk, 0, MIB);
    let before = GPT::read_from(&mut &disk, 512).unwrap();

    convert(&path, &image).unwrap();
    // The power failed just before the table was written, when the old grub.cfg was gone.
    disk.write_all_at(&old_table, 0).unwrap();
    assert_eq!(
        convert(&path, &image).unwrap().arguments,
        "quiet url=${mac}&1"
    );

    let after = GPT::read_from(&mut &disk, 512).unwrap();
    assert_eq!(after[5].partition_name.as_str(), "quorumd-b");
    assert_eq!(
        after[2].unique_partition_guid,
        before[2].unique_partition_guid
    );
    assert_eq!(after[4], before[4]);
    assert_eq!(read(&disk, 512 * MIB, STATE.len() as u64), STATE);
    assert!(read(&disk, 63 * MIB + 4096, 99).starts_with(b"set arguments='quiet url=${mac}&1' "));
    assert!(matches!(
        convert(&path, &image),
        Err(ConvertError::HasSlots(_))
    ));
}

#[test]
fn a_disk_is_left_alone_unless_both_it_and_the_image_are_what_they_should_be() {
    let folder = tempfile::tempdir().unwrap();
    let image = new_image(&folder);
    let cut = folder.path().join("cut.zst");
    let bytes = fs::read(&image).unwrap();
    fs::write(&cut, &bytes[..bytes.len() - 20]).unwrap();
    let moved = [
        &LAYOUT_1[..2],
        &[(3, "root", 64, 300), (4, "state", 300, 519)],
    ]
    .concat();
    let numbered = [&LAYOUT_1[..3], &[(5, "state", 512, 519)]].concat();

    let cases = [
        (
            LAYOUT_1,
            OLD_SCRIPT,
            &cut,
            "not a whole quorumd-amd64.raw.zst",
        ),
        (&moved, OLD_SCRIPT, &image, "layout 1"),
        (&numbered, OLD_SCRIPT, &image, "layout 1"),
        (LAYOUT_1, "menuentry own {}", &image, "arguments"),
    ];
    for (number, (layout, script, image, reason)) in cases.into_iter().enumerate() {
        let path = folder.path().join(number.to_string());
        let disk = old_disk(&path, layout, script);
        let before = read(&disk, 0, 66 * MIB);
        let refusal = convert(&path, image).err().unwrap().to_string();
        assert!(refusal.contains(reason), "{refusal}");
        assert!(read(&disk, 0, 66 * MIB) == before);
    }
}
