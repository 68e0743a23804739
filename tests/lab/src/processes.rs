//! The processes on a host, as `/proc` shows them.

use std::{fs, os::unix::fs::MetadataExt};

use rustix::process::{Pid, Signal, kill_process};

use crate::Node;

impl Node {
    pub fn pids(&self) -> Vec<Pid> {
        pids_in(&self.netns)
    }

    pub fn etcd_pid(&self) -> Option<Pid> {
        etcd_in(&self.netns)
    }

    /// One of Kubernetes's programs. One that is only being asked about its flags does not count.
    pub fn pid_of(&self, program: &str) -> Option<Pid> {
        self.pids().into_iter().find(|pid| {
            let words = command_line(*pid);
            words.first().is_some_and(|path| path.ends_with(program))
                && !words.iter().any(|word| word == "--version")
        })
    }

    /// Empty while the program does not run.
    pub fn arguments_of(&self, program: &str) -> Vec<String> {
        let words = self.pid_of(program).map(command_line).unwrap_or_default();
        words.into_iter().skip(1).collect()
    }

    /// Whether the host's etcd runs with this text among its flags.
    pub fn has_flag(&self, text: &str) -> bool {
        self.etcd_proc("cmdline").contains(text)
    }

    /// A file of the etcd process in `/proc`, with a line for each NUL. Empty while there is no
    /// such process.
    pub fn etcd_proc(&self, file: &str) -> String {
        let text = self
            .etcd_pid()
            .and_then(|pid| fs::read_to_string(format!("/proc/{pid}/{file}")).ok());
        text.unwrap_or_default().replace('\0', "\n")
    }

    pub fn kill_etcd(&self) {
        self.etcd_pid().map(|pid| kill_process(pid, Signal::KILL));
    }

    /// Kills the host's processes without waiting, so that several hosts can lose power at one
    /// moment.
    pub fn kill_all(&self) {
        self.pids()
            .into_iter()
            .for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }

    fn agent_proc(&self, file: &str) -> String {
        fs::read_to_string(format!(
            "/proc/{}/{file}",
            self.process.as_ref().unwrap().id()
        ))
        .unwrap()
    }

    /// Whether the main process has been stopped by a signal.
    pub fn is_frozen(&self) -> bool {
        self.process.is_some() && self.agent_proc("stat").contains(") T ")
    }

    /// The processor time that the main process has used, in seconds.
    pub fn cpu_time(&self) -> f64 {
        let stat = self.agent_proc("stat");
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
            .sum()
    }

    /// The most memory that the main process has held, in MiB.
    pub fn peak_memory(&self) -> f64 {
        peak_memory(self.process.as_ref().unwrap().id()).unwrap()
    }
}

fn command_line(pid: Pid) -> Vec<String> {
    let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    words.split_terminator('\0').map(str::to_owned).collect()
}

/// The most memory that a process has held, in MiB. `None` once it has ended.
pub fn peak_memory(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let (_, rest) = status.split_once("VmHWM:")?;
    let kibibytes: f64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes / 1024.0)
}

/// The processes in a network namespace. The lab has its own PID namespace, so they are all
/// processes that it started.
fn pids_in(netns: &str) -> Vec<Pid> {
    let own = fs::metadata(format!("/run/netns/{netns}")).unwrap().ino();
    let all = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| {
        fs::metadata(format!("/proc/{pid}/ns/net")).is_ok_and(|namespace| namespace.ino() == own)
    })
    .filter_map(Pid::from_raw)
    .collect()
}

/// The etcd server in a network namespace. An etcd that is only being asked about its flags does
/// not count.
pub(crate) fn etcd_in(netns: &str) -> Option<Pid> {
    pids_in(netns).into_iter().find(|pid| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.contains("--data-dir=") && !words.contains("--version")
    })
}
