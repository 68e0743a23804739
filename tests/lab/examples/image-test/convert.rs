//! A disk that the last release built and used. `tests/build-released` builds its image.

use std::{path::Path, process::Command, slice, sync::Arc};

use lab::{Guest, Hardware, Image, Lab, Signer, founding, run};

use crate::{
    config, settle,
    upgrades::{configured, quorumd, status, upgrade},
    variants::{Variant, shell},
};

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/released");

pub fn released_disk_gains_slots(lab: &Arc<Lab>, image: &Image) {
    let mut guest = configured(image, 16, Hardware::VIRTIO, &config(lab, &founding(&[16])));
    let disk = guest.disk.display().to_string();
    let on_host = |script: &str| shell(Path::new(RELEASED), script);
    on_host(&format!(
        "zstd -d -q -f --sparse -o {disk} target/image/quorumd-amd64.raw.zst
         image/set-platform {disk} metal 'own.argument=${{mac}}&1'"
    ));
    guest.resize(2);
    guest.give_shell();
    guest.start();
    let id = settle(slice::from_ref(&guest));
    let members = guest.etcd.member_ids();
    guest.until("a write", || guest.etcd.put("kept", "yes"));
    let is_the_same_member = |guest: &Guest| {
        assert_eq!(settle(slice::from_ref(guest)), id);
        assert_eq!(guest.etcd.member_ids(), members);
        assert_eq!(guest.until("a read", || guest.etcd.get("kept")).len(), 1);
    };
    guest.shut_down();
    on_host(&format!("cp --sparse=always {disk} {disk}.released"));

    println!("the last release's way to upgrade, which leaves layout 1");
    let new = Image::file("raw.zst").display().to_string();
    on_host(&format!(
        "zstdcat {new} | dd of={disk} bs=1M skip=2 seek=2 count=510 iflag=fullblock conv=notrunc"
    ));
    guest.start();
    is_the_same_member(&guest);
    let warnings = status(&guest)["warnings"].to_string();
    assert!(warnings.contains("quorumd convert"), "{warnings}");
    guest.power_cut();

    println!("the conversion");
    on_host(&format!("cp --sparse=always {disk}.released {disk}"));
    let mut convert = Command::new(&lab.quorumd);
    print!(
        "{}",
        run(convert.args(["convert", &disk, "--image", &new])).succeeds()
    );
    // The backup of the partition table follows the state partition.
    let state_bytes = (2 << 30) - (512 << 20) - 33 * 512_u64;
    on_host(&format!(
        "cmp --ignore-initial=512M --bytes={state_bytes} {disk} {disk}.released; rm {disk}.released"
    ));
    guest.resize(3);
    guest.start();
    is_the_same_member(&guest);
    assert!(guest.shell("df -BG --output=size /var").ends_with("3G"));

    let signer = Signer::new(lab);
    let trusting = config(lab, &(founding(&[16]) + &signer.trusted(300)));
    let apply = format!("apply {}", lab.file("config.yaml", trusting).display());
    run(&mut quorumd(&guest, &apply)).succeeds();
    upgrade(&guest, &Variant::Good.signed(lab, &signer)).succeeds();
    is_the_same_member(&guest);
    assert_eq!(guest.shell("cat /marker"), "new");
    let cmdline = guest.shell("cat /proc/cmdline");
    assert!(
        cmdline.contains("quorumd.platform=metal own.argument=${mac}&1"),
        "{cmdline}"
    );
}
