//! QEMU guests that boot the image, with taps on the lab's two bridges. Their DNS and NTP are the
//! lab's own address.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Checked, Gateway, Image, Lab, Ran, ensure, ip, run, within};

/// An emulated boot takes about a minute, and several at once take longer.
const PATIENCE: Duration = Duration::from_secs(600);
/// The unit that gives the tests a shell in a guest. The image has no login, but the hypervisor can
/// add a unit.
const SHELL_UNIT: &str = "[Service]\nExecStart=/bin/sh\nStandardInput=tty\nTTYPath=/dev/ttyS1\nRestart=always\nKillSignal=SIGHUP\n";

#[derive(Clone, Copy)]
pub struct Hardware {
    pub is_arm64: bool,
    pub is_uefi: bool,
    /// Its disk has the variant with Kubernetes's programs, and it has the room for them.
    pub has_kubernetes: bool,
    /// `virtio-blk`, `virtio-scsi`, `nvme` or `ahci`.
    pub disk: &'static str,
    pub nic: &'static str,
}

impl Hardware {
    pub const VIRTIO: Hardware = Hardware {
        is_arm64: false,
        is_uefi: false,
        has_kubernetes: false,
        disk: "virtio-blk",
        nic: "virtio-net-pci",
    };
    /// As on Hetzner's arm servers.
    pub const ARM64: Hardware = Hardware {
        is_arm64: true,
        is_uefi: true,
        disk: "virtio-scsi",
        ..Hardware::VIRTIO
    };
}

/// Guest N gets 198.51.100.N on its public NIC, and 10.77.0.N on its private one.
pub struct Guest {
    pub lab: Arc<Lab>,
    pub number: u8,
    pub etcd: Gateway,
    pub disk: PathBuf,
    /// More arguments for QEMU.
    pub arguments: Vec<String>,
    /// A unit that fails is expected.
    pub may_fail: bool,
    hardware: Hardware,
    accelerator: &'static str,
    qemu: Option<Child>,
}

pub(crate) fn mac(nic: u8, number: u8) -> String {
    format!("02:00:00:00:{nic:02x}:{number:02x}")
}

fn credential(name: &str, content: impl AsRef<[u8]>) -> [String; 2] {
    [
        "-smbios".to_owned(),
        format!(
            "type=11,value=io.systemd.credential.binary:{name}={}",
            BASE64_STANDARD.encode(content)
        ),
    ]
}

/// The ending of each tap's name, and its bridge.
const TAPS: [(&str, &str); 3] = [("a", "public"), ("b", "private"), ("c", "private")];

impl Guest {
    pub(crate) fn new(
        lab: &Arc<Lab>,
        number: u8,
        hardware: Hardware,
        accelerator: &'static str,
    ) -> Guest {
        for (tap, bridge) in TAPS {
            ip(&format!("tuntap add g{number}{tap} mode tap"));
            ip(&format!("link set g{number}{tap} master {bridge} up"));
        }
        let lab = lab.clone();
        let etcd = Gateway::new([10, 77, 0, number].into(), &lab.etcd_ca);
        let disk = lab.dir.join(format!("g{number}.raw"));
        let guest = Guest {
            lab,
            number,
            etcd,
            disk,
            arguments: Vec::new(),
            may_fail: false,
            hardware,
            accelerator,
            qemu: None,
        };
        // An earlier case may have had a guest of this number.
        fs::write(guest.path("log"), "").unwrap();
        guest.write_image();
        guest
    }

    fn path(&self, ending: &str) -> PathBuf {
        self.disk.with_extension(ending)
    }

    pub fn address(&self) -> String {
        self.etcd.address.to_string()
    }

    pub fn write_image(&self) {
        let variant = if self.hardware.is_arm64 {
            "arm64"
        } else if self.hardware.has_kubernetes {
            "kubernetes-amd64"
        } else {
            "amd64"
        };
        run(Command::new("zstd")
            .args(["-d", "-q", "-f", "--sparse", "-o"])
            .arg(&self.disk)
            .arg(Image::file_for(variant, "raw.zst")))
        .succeeds();
        self.resize(4);
    }

    pub fn resize(&self, gibibytes: u64) {
        File::options()
            .write(true)
            .open(&self.disk)
            .and_then(|disk| disk.set_len(gibibytes << 30))
            .unwrap();
    }

    pub fn give_credential(&mut self, name: &str, content: impl AsRef<[u8]>) {
        self.arguments.extend(credential(name, content));
    }

    pub fn give_shell(&mut self) {
        self.give_credential("systemd.extra-unit.lab-shell.service", SHELL_UNIT);
        self.give_credential(
            "systemd.unit-dropin.multi-user.target",
            "[Unit]\nWants=lab-shell.service\n",
        );
    }

    /// The same shell, from before the state partition is mounted.
    pub fn give_early_shell(&mut self) {
        let unit = format!("[Unit]\nDefaultDependencies=no\n{SHELL_UNIT}");
        self.give_credential("systemd.extra-unit.lab-shell.service", unit);
        self.give_credential(
            "systemd.unit-dropin.sysinit.target",
            "[Unit]\nWants=lab-shell.service\n",
        );
    }

    /// A `cidata` volume: a CD if `is_iso`, else a FAT disk.
    pub fn give_cidata(&mut self, user_data: &[u8], network_config: &str, is_iso: bool) {
        let folder = self.path("seed");
        let volume = self.path("cidata");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("user-data"), user_data).unwrap();
        fs::write(folder.join("network-config"), network_config).unwrap();
        fs::write(
            folder.join("meta-data"),
            format!("local-hostname: cp{}\n", self.number),
        )
        .unwrap();
        if is_iso {
            run(Command::new("genisoimage")
                .args(["-quiet", "-r", "-J", "-V", "cidata", "-o"])
                .arg(&volume)
                .arg(&folder))
            .succeeds();
        } else {
            run(Command::new("mformat")
                .args(["-C", "-f", "1440", "-v", "CIDATA", "-i"])
                .arg(&volume)
                .arg("::"))
            .succeeds();
            run(Command::new("mcopy")
                .current_dir(&folder)
                .arg("-i")
                .arg(&volume)
                .args(["user-data", "meta-data", "network-config", "::"]))
            .succeeds();
        }
        let attachment = if is_iso {
            "media=cdrom,index=2"
        } else {
            "if=virtio"
        };
        self.arguments.extend([
            "-drive".to_owned(),
            format!(
                "file={},format=raw,readonly=on,{attachment}",
                volume.display()
            ),
        ]);
    }

    /// Gives the guest a private NIC from its next boot on. `nic` is 2 for the first and 3 for a
    /// second.
    pub fn give_private_nic(&mut self, nic: u8) {
        let device = format!(
            "{},netdev=nic{nic},mac={},romfile=",
            self.hardware.nic,
            mac(nic, self.number)
        );
        self.arguments.extend(["-device".to_owned(), device]);
    }

    /// From the image's kernel and initrd, as by PXE.
    pub fn boot_over_network(&mut self, cmdline: &str) {
        let [kernel, initrd] =
            ["vmlinuz", "initrd"].map(|ending| Image::file(ending).display().to_string());
        let arguments = ["-kernel", &kernel, "-initrd", &initrd, "-append", cmdline];
        self.arguments.extend(arguments.map(str::to_owned));
    }

    pub fn start(&mut self) {
        let Hardware {
            is_arm64,
            is_uefi,
            has_kubernetes,
            disk,
            nic,
        } = self.hardware;
        let size = if has_kubernetes {
            "-m 2048 -smp 2"
        } else {
            "-m 1024"
        };
        let (program, machine, firmware) = if is_arm64 {
            (
                "qemu-system-aarch64",
                "virt -cpu neoverse-n1",
                "/usr/share/qemu-efi-aarch64/QEMU_EFI.fd",
            )
        } else {
            (
                "qemu-system-x86_64",
                // Every server has these instructions. Without them, TLS takes most of a guest's time.
                "q35 -vga std -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+aes,+pclmulqdq,+sha-ni",
                "/usr/share/ovmf/OVMF.fd",
            )
        };
        let number = self.number;
        let device = match disk {
            "virtio-scsi" => "-device virtio-scsi-pci -device scsi-hd",
            "nvme" => "-device nvme,serial=lab",
            "ahci" => "-device ide-hd,bus=ide.0",
            _ => "-device virtio-blk-pci",
        };
        let taps = [(1, "a"), (2, "b"), (3, "c")].map(|(nic, tap)| {
            format!("-netdev tap,id=nic{nic},ifname=g{number}{tap},script=no,downscript=no")
        });
        let words = format!(
            "-machine accel={} -machine {machine} {size} -nodefaults -display none -device pcie-root-port,id=late,chassis=1 \
             -drive file=g{number}.raw,format=raw,if=none,id=disk,cache=unsafe {device},drive=disk,bootindex=1 \
             {} -device {nic},netdev=nic1,mac={},romfile= -serial file:g{number}.log -serial unix:g{number}.shell,server,nowait \
             -qmp unix:g{number}.qmp,server,nowait",
            self.accelerator,
            taps.join(" "),
            mac(1, number),
        );
        let mut qemu = Command::new(program);
        qemu.current_dir(&self.lab.dir)
            .args(words.split_whitespace())
            .args(&self.arguments)
            .stdin(Stdio::null());
        qemu.args(is_uefi.then_some(["-bios", firmware]).into_iter().flatten());
        fs::write(self.path("log"), "").unwrap();
        self.qemu = Some(
            qemu.stderr(File::create(self.path("qemu.log")).unwrap())
                .spawn()
                .unwrap(),
        );
    }

    pub fn power_cut(&mut self) {
        self.qemu
            .take()
            .into_iter()
            .for_each(|mut qemu| _ = qemu.kill().and_then(|()| qemu.wait()).unwrap());
    }

    pub fn await_power_off(&mut self) {
        let mut qemu = self.qemu.take().unwrap();
        within(PATIENCE, || {
            ensure(qemu.try_wait().unwrap().is_some(), "it is still on")
        })
        .unwrap();
    }

    /// Presses the power button until the guest is off. A guest that still boots misses a press.
    pub fn shut_down(&mut self) {
        let monitor = self.path("qmp");
        let qemu = self.qemu.as_mut().unwrap();
        within(PATIENCE, || {
            // The guest may go off at any moment, so a press may fail.
            let _ = UnixStream::connect(&monitor).and_then(|mut socket| {
                for command in ["qmp_capabilities", "system_powerdown"] {
                    writeln!(socket, "{}", json!({"execute": command}))?;
                }
                std::thread::sleep(Duration::from_secs(1));
                Ok(())
            });
            ensure(qemu.try_wait().unwrap().is_some(), "it is still on")
        })
        .unwrap();
        self.qemu = None;
    }

    fn monitor(&self, command: &str, arguments: Value) {
        let mut socket = within(PATIENCE, || {
            UnixStream::connect(self.path("qmp")).map_err(|error| error.to_string())
        })
        .unwrap();
        writeln!(
            socket,
            "{}\n{}",
            json!({"execute": "qmp_capabilities"}),
            json!({"execute": command, "arguments": arguments})
        )
        .unwrap();
        let replies = BufReader::new(socket)
            .lines()
            .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let reply = replies
            .filter(|message| message.get("return").or(message.get("error")).is_some())
            .nth(1)
            .unwrap();
        assert!(reply.get("return").is_some(), "{command}: {reply}");
    }

    pub fn plug_private_nic(&self) {
        let device = json!({"driver": self.hardware.nic, "netdev": "nic2", "mac": mac(2, self.number), "bus": "late", "romfile": ""});
        self.monitor("device_add", device);
    }

    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap()).into_owned()
    }

    /// Waits until the check passes. Gives up at once if a unit fails, since the boot may then
    /// never finish.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut check: impl FnMut() -> Checked<T>) -> T {
        let result = within(PATIENCE, || {
            let console = self.console();
            let complaints = fs::read_to_string(self.path("qemu.log")).unwrap();
            assert!(
                complaints.lines().all(|line| line.contains("warning")
                    || line.to_lowercase().contains("kvm")
                    || line.contains("tcg")),
                "{complaints}"
            );
            assert!(
                self.may_fail
                    || !["FAILED", "Kernel panic", "ordering cycle"]
                        .iter()
                        .any(|sign| console.contains(sign)),
                "guest {} failed to boot",
                self.number
            );
            check().inspect_err(|_| std::thread::sleep(Duration::from_millis(400)))
        });
        result.unwrap_or_else(|seen| {
            panic!(
                "never happened on guest {}: {what}; last seen: {seen}",
                self.number
            )
        })
    }

    /// Returns the rest of the last line on the serial console that has the text.
    #[track_caller]
    pub fn shows(&self, text: &str) -> String {
        let rest = || {
            Some(
                self.console()
                    .rsplit_once(text)?
                    .1
                    .split_once('\n')?
                    .0
                    .trim()
                    .to_owned(),
            )
        };
        self.until(&format!("the console shows {text:?}"), || {
            rest().ok_or_else(String::new)
        })
    }

    /// Runs a line as root, in a guest that was given a shell. Returns what it printed.
    pub fn shell(&self, line: &str) -> String {
        self.until(line, || {
            let mut socket =
                UnixStream::connect(self.path("shell")).map_err(|error| error.to_string())?;
            socket
                .set_read_timeout(Some(Duration::from_secs(60)))
                .unwrap();
            // The terminal echoes this line. The quotes split BEGIN and END, so that the echo does
            // not match them.
            writeln!(
                socket,
                "echo BEG''IN; {{ {line}; }} 2>&1 | cat; echo; echo E''ND"
            )
            .unwrap();
            let lines = BufReader::new(socket)
                .lines()
                .map(|line| line.map_err(|error| error.to_string()));
            let lines =
                lines.skip_while(|line| line.as_ref().is_ok_and(|text| !text.ends_with("BEGIN")));
            let lines: Vec<String> = lines
                .take_while(|line| line.as_deref() != Ok("END"))
                .collect::<Checked<_>>()?;
            Ok(lines
                .get(1..)
                .unwrap_or_default()
                .join("\n")
                .trim_end()
                .to_owned())
        })
    }

    pub fn talosctl(&self, words: &str) -> Ran {
        run(self
            .lab
            .talosctl("os:admin")
            .args(["-e", &self.address(), "-n", &self.address()])
            .args(words.split_whitespace()))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.power_cut();
        for (tap, _) in TAPS {
            ip(&format!("link delete g{}{tap}", self.number));
        }
    }
}

impl AsRef<Gateway> for Guest {
    fn as_ref(&self) -> &Gateway {
        &self.etcd
    }
}
