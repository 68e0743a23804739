//! A state partition that was damaged while the machine was off.

use std::{process::Command, slice, sync::Arc};

use lab::{Guest, Hardware, Image, Lab, founding, run};

use crate::{config, settle};

/// The state partition follows the root, which ends at 512 MiB.
const STATE_AT: u64 = 512 << 20;

pub fn state_is_mended_or_not_mounted(lab: &Arc<Lab>, image: &Image) {
    let mut guest = image.guest(8, Hardware::VIRTIO);
    guest.give_private_nic(2);
    guest.give_credential("quorumd.config", config(lab, &founding(&[8])));
    guest.give_early_shell();
    guest.start();
    let id = settle(slice::from_ref(&guest));

    // fsck's automatic mode gives up on a folder that no other folder has.
    damage(&mut guest, "mkdir lone\nunlink lone\nssv state 2\n");
    assert_eq!(settle(slice::from_ref(&guest)), id);
    assert_eq!(guest.shell("ls /var/lost+found | wc -l"), "1");

    // fsck gives up on a feature that it does not know, though the kernel would mount the partition.
    guest.may_fail = true;
    damage(&mut guest, "feature FEATURE_C30\nclose -a\n");
    guest.shows("the state partition is damaged beyond repair");
    assert_eq!(guest.shell("grep -c ' /var ' /proc/mounts"), "0");
}

/// Shuts the guest down, runs debugfs's commands on its state partition, and starts it again.
fn damage(guest: &mut Guest, commands: &str) {
    guest.shut_down();
    let commands = guest.lab.file("damage", commands);
    let partition = format!("{}?offset={STATE_AT}", guest.disk.display());
    let mut debugfs = Command::new("debugfs");
    run(debugfs.args(["-w", "-f"]).arg(commands).arg(partition)).succeeds();
    guest.start();
}
