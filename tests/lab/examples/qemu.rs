//! Three guests from the image, as one cluster to try things on: `make qemu`.

use std::{io, process::ExitCode};

use lab::{Hardware, Image, SUBNET, founding};

const LIMIT: u64 = 12 * 3600;

fn main() -> ExitCode {
    lab::program(LIMIT, |lab| {
        let image = Image::new(lab, "kvm:tcg");
        let config = lab.config_text(
            &format!("advertisedSubnets: [{SUBNET}]"),
            &founding(&[1, 2, 3]),
        );
        let mut guests = [1, 2, 3].map(|number| image.guest(number, Hardware::VIRTIO));
        for guest in &mut guests {
            guest.give_cidata(config.as_bytes(), "", false);
            guest.give_private_nic(2);
            guest.start();
        }
        println!(
            "Booting three guests. Their consoles are {}/g*.log.",
            lab.dir.display()
        );
        guests
            .iter()
            .for_each(|guest| _ = guest.shows("voter, healthy"));
        println!(
            "The cluster is up, on a network of its own. From the checkout, as root:\n\n  \
             nsenter --net=/proc/{}/ns/net target/tools/talosctl --talosconfig {} -e 10.77.0.1 -n 10.77.0.1 etcd members\n\n\
             Press Enter to stop the guests and delete their disks. They stop by themselves after 12 hours.",
            lab::outer_pid(),
            lab.talosconfig("os:admin").display(),
        );
        io::stdin().lines().next();
    })
}
