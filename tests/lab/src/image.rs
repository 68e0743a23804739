//! The built image, and the network that its guests boot on.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::Arc,
};

use crate::{Guest, HUB, Hardware, Lab, guest::mac};

/// It runs the guests' DHCP server.
pub struct Image {
    lab: Arc<Lab>,
    /// QEMU's accelerators, in order of preference.
    accelerator: &'static str,
    dhcp: Child,
}

impl Image {
    pub fn new(lab: &Arc<Lab>, accelerator: &'static str) -> Image {
        // As on Hetzner, a private address is a /32, and everything else is reached through the
        // gateway.
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        let mut settings = format!(
            "no-resolv\nno-hosts\nno-ping\nuser=root\nleasefile-ro\nbind-interfaces\ninterface=private\ninterface=public\n\
             dhcp-range=set:public,198.51.100.0,static,255.255.255.0\ndhcp-range=set:private,10.77.0.0,static,255.255.255.0\n\
             dhcp-option=option:router\ndhcp-option=tag:public,option:ntp-server,198.51.100.254\n\
             dhcp-option=tag:private,option:netmask,255.255.255.255\ndhcp-option-force=tag:private,option:mtu,1450\n\
             dhcp-option=tag:private,option:classless-static-route,{HUB}/32,0.0.0.0,10.77.0.0/24,{HUB}\n"
        );
        for number in 1..20 {
            settings += &format!(
                "dhcp-host={},198.51.100.{number}\ndhcp-host={},10.77.0.{number}\n",
                mac(1, number),
                mac(2, number)
            );
        }
        let mut dnsmasq = Command::new("dnsmasq");
        dnsmasq.arg("--no-daemon").arg(format!(
            "--conf-file={}",
            lab.file("dnsmasq.conf", settings).display()
        ));
        let dhcp = dnsmasq
            .stderr(File::create(lab.dir.join("dnsmasq.txt")).unwrap())
            .spawn()
            .unwrap();
        Image {
            lab: lab.clone(),
            accelerator,
            dhcp,
        }
    }

    /// One of the files that `make image` writes, by its ending.
    pub fn file(ending: &str) -> PathBuf {
        Image::file_for("amd64", ending)
    }

    /// `variant` is what comes between `quorumd-` and the ending, such as `arm64`.
    pub fn file_for(variant: &str, ending: &str) -> PathBuf {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(format!("../../target/image/quorumd-{variant}.{ending}"));
        path.canonicalize()
            .expect("the image is missing: run `make image`")
    }

    /// Makes a guest that is powered off, with a fresh image as its disk.
    pub fn guest(&self, number: u8, hardware: Hardware) -> Guest {
        Guest::new(&self.lab, number, hardware, self.accelerator)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        self.dhcp.kill().and_then(|()| self.dhcp.wait()).unwrap();
    }
}
