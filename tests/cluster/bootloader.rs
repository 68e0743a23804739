//! The image's GRUB script, under `grub-emu`.

use std::path::Path;

use lab::{Bundle, Partitions};
use tempfile::TempDir;

const ARGUMENTS: &str = "quiet talos.config=http://host/?a=${mac}&b=*;c";

fn slot(name: &str) -> Vec<u8> {
    Bundle::new(1, Some(Path::new(name))).slot()
}

/// Slot a holds `old`, and slot b `new`.
fn disk(environment: &str) -> (TempDir, Partitions) {
    let folder = tempfile::tempdir().unwrap();
    let disk = Partitions::new(folder.path(), &slot("old"), ARGUMENTS);
    disk.write("b", 0, &slot("new"));
    disk.set_environment(environment);
    (folder, disk)
}

#[track_caller]
fn assert_boots(disk: &Partitions, image: &str, options: &str) {
    let expected = (image.into(), format!("{options} {ARGUMENTS}"));
    assert_eq!(disk.boot(), Some(expected));
}

#[test]
fn the_good_slot_boots_with_the_nodes_arguments_and_nothing_is_written() {
    for (good, image) in [("a", "old"), ("b", "new")] {
        let (_folder, disk) = disk(&format!("good={good}\n"));
        let before = disk.read("boot");
        assert_boots(&disk, image, &format!("quorumd.slot={good}"));
        assert_eq!(disk.read("boot"), before);
    }
}

#[test]
fn a_trial_boots_once() {
    for (good, trial, [first, second]) in [("a", "b", ["new", "old"]), ("b", "a", ["old", "new"])] {
        let (_folder, disk) = disk(&format!(
            "good={good}\ntrial={trial}\nlimit=77\nawaited=yes\n"
        ));
        let options = format!("quorumd.slot={trial} quorumd.trial=77");
        assert_boots(&disk, first, &options);
        assert_boots(&disk, second, &format!("quorumd.slot={good}"));
        assert_eq!(disk.variable("stage"), "booting");
        assert_eq!(disk.variable("awaited"), "yes");
    }
}

#[test]
fn a_trial_that_does_not_load_ends_on_the_good_slot_in_the_same_boot() {
    for content in [Bundle::new(2, None).slot(), vec![0; 4096]] {
        let (_folder, disk) = disk("good=a\ntrial=b\nlimit=77\n");
        disk.write("b", 0, &content);
        assert_boots(&disk, "old", "quorumd.slot=a");
        assert_eq!(disk.variable("stage"), "unloadable");
        assert_eq!(disk.variable("trial"), "");
    }
}

#[test]
fn a_trial_that_cannot_be_struck_off_is_not_booted() {
    // The block has no room for the variable that GRUB adds.
    let variables = "good=a\ntrial=b\nlimit=77\n";
    let (_folder, disk) = disk(&format!("{variables}x={}\n", "y".repeat(455)));
    assert_boots(&disk, "old", "quorumd.slot=a");
}

#[test]
fn damage_leaves_whichever_slot_still_loads() {
    let (_folder, disk) = disk("good=b\n");
    disk.write("boot", 512, &[0; 512]);
    assert_boots(&disk, "old", "quorumd.slot=a");

    disk.write("a", 0, &[0; 4096]);
    assert_boots(&disk, "new", "quorumd.slot=b");

    disk.write("b", 0, &[0; 4096]);
    assert_eq!(disk.boot(), None);
}
