//! How long a boot takes, and that an arm64 guest has one.

use std::{
    net::{SocketAddr, TcpStream},
    slice,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{Guest, Hardware, Image, Lab, founding};

use crate::{
    config, set_platform, settle,
    upgrades::{configured, status},
};

/// Powers the guest on, and polls more often than the other waits do.
fn seconds_until(guest: &mut Guest, holds: impl Fn(&Guest) -> bool) -> f64 {
    let started = Instant::now();
    guest.start();
    while !holds(guest) {
        assert!(started.elapsed().as_secs() < 600, "it never happened");
        sleep(Duration::from_millis(50));
    }
    started.elapsed().as_secs_f64()
}

fn api_answers(guest: &Guest) -> bool {
    let port = SocketAddr::new(guest.etcd.address, 50000);
    TcpStream::connect_timeout(&port, Duration::from_millis(200)).is_ok()
        && guest.talosctl("version").ok
}

/// The floor is the same disk, firmware and kernel, with an init that prints one word.
pub fn against_a_bare_init(lab: &Arc<Lab>, image: &Image) {
    let mut guest = configured(image, 17, Hardware::VIRTIO, &config(lab, &founding(&[17])));
    let bare = ["rdinit=/bin/busybox", "--", "echo", "BARE"];
    set_platform(&guest, "nocloud", bare.map(str::to_owned));
    let floor = seconds_until(&mut guest, |guest| guest.console().contains("BARE"));
    guest.power_cut();

    guest.write_image();
    guest.give_shell();
    for boot in ["first", "second"] {
        let api = seconds_until(&mut guest, api_answers);
        println!(
            "the {boot} boot reaches the API in {api:.1} s, {:.2}x a bare init's {floor:.1} s",
            api / floor
        );
        settle(slice::from_ref(&guest));
        guest.shell("systemctl is-system-running --wait");
        println!(
            "{}",
            guest.shell("systemd-analyze critical-chain --no-pager quorumd.service")
        );
        guest.shut_down();
    }
}

pub fn arm64_serves(lab: &Arc<Lab>, image: &Image) {
    let mut guest = configured(image, 18, Hardware::ARM64, &config(lab, &founding(&[18])));
    guest.start();
    settle(slice::from_ref(&guest));
    guest.until("a write", || guest.etcd.put("kept", "yes"));
    assert!(guest.talosctl("version").succeeds().contains("linux/arm64"));
    assert_eq!(status(&guest)["slots"]["slot"], "a");
    guest.shows("voter, healthy");

    guest.shut_down();
}
