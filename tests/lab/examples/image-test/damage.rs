//! A state partition that was damaged while the machine was off.

use std::{process::Command, slice};

use lab::{Hardware, Image, Lab, founding, run};
use serde_json::json;

use crate::{config, settle};

/// The state partition follows the root, which ends at 512 MiB.
const STATE_AT: u64 = 512 << 20;

pub fn state_is_mended_or_not_mounted(lab: &Lab, image: &Image) {
    let mut guest = image.guest(8, Hardware::VIRTIO);
    guest.give_private_nic(2);
    guest.give_credential("quorumd.config", config(lab, &founding(&[8])));
    guest.give_early_shell();
    guest.start();
    let id = settle(slice::from_ref(&guest));
    guest.monitor("system_powerdown", json!({}));
    guest.await_power_off();

    // fsck's automatic mode gives up on an inode that no folder has.
    let damage = lab.file("damage", "mkdir lone\nunlink lone\nssv state 2\n");
    let partition = format!("{}?offset={STATE_AT}", guest.disk.display());
    run(Command::new("debugfs")
        .args(["-w", "-f"])
        .arg(damage)
        .arg(&partition))
    .succeeds();
    guest.start();
    assert_eq!(settle(slice::from_ref(&guest)), id);
    assert_eq!(guest.shell("ls /var/lost+found | wc -l"), "1");
    guest.power_cut();

    // A feature that fsck does not know makes it give up. The kernel would mount the partition.
    let damage = lab.file("damage", "feature FEATURE_C30\n");
    run(Command::new("debugfs")
        .args(["-w", "-f"])
        .arg(damage)
        .arg(&partition))
    .succeeds();
    guest.may_fail = true;
    guest.start();
    guest.shows("the state partition is damaged beyond repair");
    assert_eq!(guest.shell("grep -c ' /var ' /proc/mounts"), "0");
}
