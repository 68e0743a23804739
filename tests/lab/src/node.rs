use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::{fd::AsFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
};

use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};
use serde_json::Value;

use crate::{Checked, Gateway, HUB, Lab, Ran, ensure, eventually, ip, run};

/// Host N has 198.51.100.N on `eth0`, and 10.77.0.N on `eth1` once that is plugged in.
pub struct Node {
    pub lab: Arc<Lab>,
    pub hostname: String,
    pub root: PathBuf,
    pub etcd_binary: PathBuf,
    /// The folder that the agent is told has Kubernetes's programs.
    pub kubernetes: Option<PathBuf>,
    /// The host's etcd, at its private address.
    pub etcd: Gateway,
    pub(crate) netns: String,
    pub(crate) process: Option<Child>,
}

impl Node {
    pub fn new(lab: &Arc<Lab>, number: u8) -> Node {
        let netns = format!("n{number}");
        let node = Node {
            lab: lab.clone(),
            hostname: format!("cp{number}"),
            root: lab.dir.join(&netns),
            etcd_binary: lab.tool("etcd-3.5/etcd"),
            etcd: Gateway::new([10, 77, 0, number].into(), &lab.etcd_ca),
            kubernetes: None,
            netns,
            process: None,
        };
        fs::create_dir(&node.root).unwrap();
        ip(&format!("netns add {}", node.netns));
        node.ip("link set lo up");
        node.plug("eth0", "public");
        node.ip(&format!("addr add 198.51.100.{number}/24 dev eth0"));
        node
    }

    pub fn address(&self) -> IpAddr {
        self.etcd.address
    }

    pub fn url(&self, port: u16) -> String {
        format!("https://{}", SocketAddr::new(self.address(), port))
    }

    #[track_caller]
    pub fn ip(&self, words: &str) {
        run(self.command("ip").args(words.split_whitespace())).succeeds();
    }

    pub fn plug(&self, device: &str, bridge: &str) {
        let netns = &self.netns;
        ip(&format!(
            "link add {netns}{device} type veth peer name {device} netns {netns}"
        ));
        ip(&format!("link set {netns}{device} master {bridge} up"));
        // Announces each new address, so that neighbours do not go on sending to its last holder.
        let announce = format!("echo 1 > /proc/sys/net/ipv4/conf/{device}/arp_notify");
        run(self.command("sh").args(["-c", &announce])).succeeds();
        self.ip(&format!("link set {device} up"));
    }

    pub fn plug_private(&self) {
        self.plug("eth1", "private");
        self.add_address();
    }

    pub fn add_address(&self) {
        self.ip(&format!(
            "addr add {}/{} dev eth1",
            self.address(),
            if self.address().is_ipv4() { 24 } else { 64 }
        ));
    }

    pub fn remove_address(&self) {
        self.ip("addr flush dev eth1 scope global");
    }

    pub fn renumber(&mut self, number: u8) {
        self.remove_address();
        self.etcd.address = [10, 77, 0, number].into();
        self.add_address();
    }

    /// Takes the host off the public bridge. It is then reached at 198.51.100.N, which the lab
    /// translates one to one. As with most routers, the host cannot reach itself there.
    pub fn put_behind_nat(&mut self, number: u8) {
        let inside = self.address();
        let outside = IpAddr::from([198, 51, 100, number]);
        self.ip("link del eth0");
        self.ip(&format!("route add default via {HUB}"));
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();

        let inward = format!("ip saddr != {inside} ip daddr {outside} dnat to {inside}");
        let outward = format!("ip saddr {inside} oif public snat to {outside}");
        let mut rules = String::new();
        for (hook, priority, rule) in [
            ("prerouting", -100, &inward),
            ("output", -100, &inward),
            ("postrouting", 100, &outward),
        ] {
            rules +=
                &format!("chain {hook} {{ type nat hook {hook} priority {priority}; {rule}; }}\n");
        }
        let table = self
            .lab
            .file("nat.nft", format!("table ip nat {{\n{rules}}}\n"));
        run(Command::new("nft").arg("-f").arg(table)).succeeds();
        self.etcd.address = outside;
    }

    /// Drops every packet on the host's private link, which stays up.
    pub fn cut_off(&self) {
        ip(&format!("link set {}eth1 nomaster", self.netns));
    }

    /// Stops this host from connecting to these ports of the other host. The other direction still
    /// works.
    pub fn block(&self, other: IpAddr, ports: &str) {
        let rule = format!("rule add pref 7 to {other} ipproto tcp dport {ports} unreachable");
        let added = run(self.command("ip").args(rule.split(' ')));
        // A chaos run may block the same ports twice.
        assert!(
            added.ok || added.stderr.contains("File exists"),
            "{added:?}"
        );
    }

    pub fn reconnect(&self) {
        ip(&format!("link set {}eth1 master private", self.netns));
        while run(self.command("ip").args(["rule", "del", "pref", "7"])).ok {}
    }

    /// A command that runs on this host.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let netns = File::open(format!("/run/netns/{}", self.netns)).unwrap();
        let hostname = self.hostname.clone();
        let mut command = Command::new(program.as_ref());
        let enter = move || {
            move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network))?;
            // SAFETY: only unsharing the table of descriptors can invalidate what other threads
            // hold.
            unsafe { unshare_unsafe(UnshareFlags::NEWUTS) }?;
            Ok(rustix::system::sethostname(hostname.as_bytes())?)
        };
        // SAFETY: `enter` only makes system calls.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Does some work on a thread in this host's network. A socket that it opens stays there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let netns = File::open(format!("/run/netns/{}", self.netns)).unwrap();
        let enter_and_work = || {
            move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|threads| threads.spawn(enter_and_work).join().unwrap())
    }

    /// Runs the host's main process, with its output in the host's log.
    pub fn spawn(&mut self, command: &mut Command) {
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.root.with_extension("log"))
            .unwrap();
        self.process = Some(
            command
                .stdin(Stdio::null())
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
    }

    /// Writes a file below the host's root.
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.root.with_extension("log")).unwrap()
    }

    /// `quorumd run`, with no config.
    pub fn agent(&self) -> Command {
        let mut command = self.command(&self.lab.quorumd);
        command
            .arg("run")
            .arg("--root")
            .arg(&self.root)
            .arg("--etcd")
            .arg(&self.etcd_binary);
        if let Some(folder) = &self.kubernetes {
            command.arg("--kubernetes").arg(folder);
        }
        command
    }

    pub fn start(&mut self, config: &Path) {
        self.spawn(self.agent().arg("--config").arg(config));
    }

    /// Signals the main process.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    /// Ends the main process alone.
    pub fn end_agent(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.process.take().unwrap().wait().unwrap()
    }

    /// Whether the main process was started and has not been seen to end. It panics if that ended
    /// by itself.
    pub fn is_on(&mut self) -> bool {
        let ended = self
            .process
            .as_mut()
            .and_then(|process| process.try_wait().unwrap());
        assert!(
            ended.is_none(),
            "the main process of {} ended: {ended:?}",
            self.hostname
        );
        self.process.is_some()
    }

    pub fn power_cut(&mut self) {
        let mut killed = Vec::new();
        eventually("the host is off", || {
            let pids = self.pids();
            killed.extend(
                pids.iter()
                    .filter(|pid| kill_process(**pid, Signal::KILL).is_ok())
                    .copied(),
            );
            // A process leaves its namespace before its last thread lets go of its ports and files.
            let threads =
                |pid: &Pid| fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
            ensure(
                pids.is_empty() && killed.iter().all(|pid| threads(pid) <= 1),
                &pids,
            )
        });
        self.process.take().map(|mut process| process.wait());
        fs::remove_dir_all(self.root.join("run")).ok();
    }

    pub fn wipe(&mut self) {
        self.power_cut();
        // A disk of the host's own is emptied, and stays mounted.
        match fs::remove_dir_all(&self.root) {
            Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {}
            removed => removed.and_then(|()| fs::create_dir(&self.root)).unwrap(),
        }
    }

    pub fn cli(&self, words: &str) -> Ran {
        run(Command::new(&self.lab.quorumd)
            .args(words.split(' '))
            .arg("--root")
            .arg(&self.root))
    }

    pub fn talosctl(&self, words: &str) -> Ran {
        let address = self.address().to_string();
        run(self
            .lab
            .talosctl("os:admin")
            .args(["-e", &address, "-n", &address])
            .args(words.split_whitespace()))
    }

    /// etcdctl, as the user `root`. The JSON gateway cannot name a user once etcd's authentication
    /// is on.
    pub fn etcdctl(&self, words: &str) -> Ran {
        let lab = &self.lab;
        let ca = &lab.etcd_ca;
        let root = ca.issue(&[], |params| {
            params
                .distinguished_name
                .push(rcgen::DnType::CommonName, "root")
        });
        let mut command = Command::new(lab.tool("etcd-3.5/etcdctl"));
        for (flag, content) in [
            ("cacert", &ca.0.crt),
            ("cert", &root.crt),
            ("key", &root.key),
        ] {
            command
                .arg(format!("--{flag}"))
                .arg(lab.file(flag, content));
        }
        run(command
            .args(["--endpoints", &self.url(2379)])
            .args(words.split_whitespace()))
    }

    pub fn status(&self) -> Checked<Value> {
        let ran = self.cli("status --json");
        serde_json::from_str(&ran.stdout).map_err(|_| ran.stderr)
    }

    /// Waits for a status of which the condition holds, and returns it.
    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{} {what}", self.hostname), || {
            self.status().and_then(|status| {
                if holds(&status) {
                    Ok(status)
                } else {
                    Err(status.to_string())
                }
            })
        })
    }

    #[track_caller]
    pub fn reaches(&self, phase: &str) -> Value {
        self.until(&format!("is {phase}"), |status| status["phase"] == phase)
    }

    /// Waits for a blocker with this code and this text in its message.
    #[track_caller]
    pub fn waits_for(&self, code: &str, text: &str) {
        self.until(&format!("waits for {code}: {text}"), |status| {
            status["blocker"]["code"] == code
                && status["blocker"]["message"]
                    .as_str()
                    .unwrap()
                    .contains(text)
        });
    }

    #[track_caller]
    pub fn warns(&self, text: &str) {
        self.until(&format!("warns of {text}"), |status| {
            status["warnings"].to_string().contains(text)
        });
    }

    /// Waits for a `clusterBlocker` with this code.
    #[track_caller]
    pub fn finds_cluster(&self, code: &str) -> Value {
        self.until(&format!("finds its cluster {code}"), |status| {
            status["clusterBlocker"]["code"] == code
        })
    }

    /// The config that the agent was last given through its API. Empty if there is none.
    pub fn stored_config(&self) -> String {
        fs::read_to_string(self.root.join("var/lib/quorumd/config.yaml")).unwrap_or_default()
    }

    pub fn stored_state(&self) -> Checked<Value> {
        let text = fs::read(self.root.join("var/lib/quorumd/state.json"))
            .map_err(|error| error.to_string())?;
        Ok(serde_json::from_slice(&text).unwrap())
    }

    /// Waits until the agent has stored that its cluster is at this minor version of etcd 3.
    #[track_caller]
    pub fn knows_cluster_release(&self, minor: u32) {
        eventually(&format!("the cluster is at 3.{minor}"), || {
            let state = self.stored_state()?;
            ensure(state["clusterRelease"]["minor"] == minor, state)
        });
    }

    /// Waits until the agent has stored a setup to go back to.
    #[track_caller]
    pub fn keeps_a_setup(&self) {
        eventually("a setup is kept", || {
            let state = self.stored_state()?;
            ensure(!state["rollout"]["kept"].is_null(), state)
        });
    }

    pub fn member_id(&self) -> u64 {
        eventually("etcd gives its ID", || self.etcd.ids())[1]
    }

    /// The names of the files in the host's snapshot folder, sorted.
    pub fn snapshots(&self) -> Vec<String> {
        let files = fs::read_dir(self.root.join("var/lib/quorumd/snapshots"))
            .into_iter()
            .flatten();
        let mut names: Vec<String> = files
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// The names of the data folders that the agent has set aside.
    pub fn set_aside(&self) -> Vec<String> {
        let folders = fs::read_dir(self.root.join("var/lib/quorumd/set-aside"))
            .into_iter()
            .flatten();
        folders
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect()
    }
}

impl AsRef<Gateway> for Node {
    fn as_ref(&self) -> &Gateway {
        &self.etcd
    }
}
