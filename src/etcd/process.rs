//! Starts, adopts, watches and stops the etcd process.

use std::{
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
    time::{Duration, SystemTime},
};

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use super::{
    binary::Binary,
    log::{LastWords, Log, REMOVED},
    pidfd::{Identity, Pidfd, write_own_identity},
};
use crate::{
    backoff::Backoff,
    disk::{self, At, DiskError, Owner},
    model::{CLIENT_PORT, Culprit, Launch, Moment, Permit, Process, Stop, Token},
    paths::{BOOT_ID, Paths},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A run this long ends the back-off.
const LONG_RUN: Duration = Duration::from_secs(30);
/// A failure at start shows within this time.
const START_WINDOW: Duration = Duration::from_secs(1);
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// Written before etcd starts, for the agent that adopts it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot: String,
    #[serde(rename = "launch")]
    particulars: Particulars,
    log_offset: u64,
    relay_port: Option<u16>,
}

impl Record {
    fn save(&self, path: &Path) -> Result<(), DiskError> {
        let json = serde_json::to_vec(self)
            .map_err(io::Error::other)
            .at("write", path)?;
        disk::replace(path, &json, 0o600, Owner::default())
    }
}

/// A launch, with what the agent needs to know of it and the planner does not.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Particulars {
    #[serde(flatten)]
    pub launch: Launch,
    /// Hashes the binary's path and every setting. Agents that know no setups go by this alone.
    pub settings: Token,
    /// When the CA that was the issuer at the start ends.
    #[serde(default)]
    pub ca_expires: Option<SystemTime>,
}

struct Running {
    record: Record,
    since: Moment,
    pidfd: Pidfd,
    /// `None` for an adopted process, which its new parent reaps.
    child: Option<Child>,
}

impl Running {
    /// Only for a process that has ended. An adopted one gives no status.
    fn reap(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.wait().ok()
    }
}

pub struct Supervisor {
    record_path: PathBuf,
    /// Where the child writes its own [`Identity`].
    stat_path: PathBuf,
    log: Log,
    running: Option<Running>,
    backoff: Backoff,
    retry_at: Moment,
    pub last_failure: Option<String>,
    /// What the last failure is blamed on.
    pub culprit: Culprit,
    pub last_stop: Option<Stop>,
}

impl Supervisor {
    /// Adopts the etcd that an earlier agent left running, if there is one.
    pub fn new(paths: &Paths) -> Supervisor {
        let mut supervisor = Supervisor {
            record_path: paths.run().join("etcd.json"),
            stat_path: paths.run().join("etcd.stat"),
            log: Log(paths.etcd_log()),
            running: None,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            retry_at: Moment::default(),
            last_failure: None,
            culprit: Culprit::Unknown,
            last_stop: None,
        };
        supervisor.running = supervisor.adopt();
        supervisor
    }

    fn adopt(&self) -> Option<Running> {
        let json = fs::read(&self.record_path).ok()?;
        let record: Record = serde_json::from_slice(&json).ok()?;
        let identity = Identity::read(&self.stat_path)?;
        let pidfd = identity.open()?;
        if record.boot != boot_id() || pidfd.has_ended() {
            return None;
        }

        tracing::info!(pid = identity.pid.as_raw_pid(), "adopted the running etcd");
        Some(Running {
            record,
            since: Moment::default(),
            pidfd,
            child: None,
        })
    }

    pub fn state(&self) -> Process {
        match &self.running {
            Some(running) => Process::Running {
                launch: running.record.particulars.launch.clone(),
                since: running.since,
            },
            None => Process::Stopped {
                retry_at: self.retry_at,
            },
        }
    }

    pub fn launch(&self) -> Option<&Launch> {
        Some(&self.particulars()?.launch)
    }

    pub fn particulars(&self) -> Option<&Particulars> {
        Some(&self.running.as_ref()?.record.particulars)
    }

    pub fn pid(&self) -> Option<Pid> {
        Some(self.running.as_ref()?.pidfd.pid)
    }

    pub fn relay_port(&self) -> Option<u16> {
        self.running.as_ref()?.record.relay_port
    }

    /// Adds what has been found out about the running etcd since it started.
    pub fn amend(&mut self, amend: impl FnOnce(&mut Particulars)) {
        let Some(running) = &mut self.running else {
            return;
        };
        amend(&mut running.record.particulars);
        // If the record cannot be saved, the next agent finds out the same again.
        running.record.save(&self.record_path).ok();
    }

    /// Whether this process has outlived the time in which a failure at start shows.
    pub fn is_stable(&self, now: Moment) -> bool {
        self.running
            .as_ref()
            .is_some_and(|running| now.since(running.since) >= START_WINDOW)
    }

    /// Read from etcd's log, since nothing else says so while its client port does not answer.
    pub fn has_applied_snapshot(&self) -> bool {
        let Some(running) = &self.running else {
            return false;
        };
        let log = self.log.after(running.record.log_offset);
        log.is_some_and(|log| log.contains(r#""msg":"applied snapshot""#))
    }

    pub fn start(
        &mut self,
        binary: &Binary,
        arguments: &[String],
        particulars: Particulars,
        relay_port: Option<u16>,
        now: Moment,
    ) -> Result<(), DiskError> {
        let log = self.log.open()?;
        let stat = File::create(&self.stat_path).at("create", &self.stat_path)?;
        let record = Record {
            boot: boot_id(),
            particulars,
            log_offset: self.log.size(),
            relay_port,
        };
        record.save(&self.record_path)?;

        let launch = &record.particulars.launch;
        let mut command = binary.command().at("run", &binary.path)?;
        let stdout = log.try_clone().at("open", &self.log.0)?;
        command.args(arguments).stdout(stdout).stderr(log);
        if let Some(port) = relay_port {
            use_relay(&mut command, port, &launch.placement.listen);
        }
        detach(&mut command, stat);

        let spawned = command.spawn();
        if spawned.as_ref().is_err_and(is_fault_of_setup) {
            self.last_stop = Some(Stop::Exited(launch.clone()));
        }
        let mut child = spawned.at("run", &binary.path)?;

        self.running = Some(Running {
            record,
            since: now,
            pidfd: watch_or_kill(&mut child).at("watch", &binary.path)?,
            child: Some(child),
        });
        Ok(())
    }

    /// Returns when etcd has ended, and never while none runs.
    pub async fn ended(&self) {
        match &self.running {
            Some(running) => running.pidfd.ended().await,
            None => std::future::pending().await,
        }
    }

    /// Rotates the log, notices an end that nobody asked for, and returns whether there was one.
    pub fn tend(&mut self, now: Moment) -> bool {
        if let Some(running) = &mut self.running
            && self.log.rotate()
        {
            running.record.log_offset = 0;
        }

        let Some(mut ended) = self.running.take_if(|running| running.pidfd.has_ended()) else {
            return false;
        };
        let status = ended.reap();
        let LastWords { reason, culprit } = self.reason_for_end(&ended.record, status);
        self.last_stop = Some(if reason.contains(REMOVED) {
            Stop::Removed
        } else {
            Stop::Exited(ended.record.particulars.launch)
        });

        if now.since(ended.since) >= LONG_RUN {
            self.backoff.reset();
        }
        self.back_off(reason, now);
        self.culprit = culprit;
        true
    }

    fn reason_for_end(&self, record: &Record, status: Option<ExitStatus>) -> LastWords {
        let flags = &record.particulars.launch.setup.flags;
        if let Some(last_words) = self.log.last_words(record.log_offset, flags) {
            return last_words;
        }
        let reason = match status {
            Some(status) => status.to_string(),
            None => "it gave no reason".to_owned(),
        };
        let culprit = Culprit::Unknown;
        LastWords { reason, culprit }
    }

    /// Counts a failed run, and puts off the next start.
    pub fn back_off(&mut self, reason: String, now: Moment) {
        self.last_failure = Some(reason);
        self.culprit = Culprit::Host;
        self.retry_at = now + self.backoff.next_pause();
    }

    /// Asks etcd to stop, and kills it after `grace`. Its data is safe either way.
    pub async fn stop(&mut self, grace: Duration, permit: Option<Permit>) {
        for (signal, patience) in [(Signal::TERM, grace), (Signal::KILL, KILL_TIMEOUT)] {
            let Some(running) = &mut self.running else {
                return;
            };
            running.pidfd.signal(signal);
            let waited = tokio::time::timeout(patience, running.pidfd.ended()).await;
            if waited.is_ok() {
                running.reap();
                self.running = None;
                self.last_failure = None;
                self.last_stop = Some(Stop::Planned(permit));
                self.backoff.reset();
                return;
            }
        }
    }
}

/// Sends etcd's peer traffic through the agent's relay.
fn use_relay(command: &mut Command, port: u16, listen: &[IpAddr]) {
    command.env("HTTPS_PROXY", format!("http://127.0.0.1:{port}"));

    // etcd's JSON gateway dials its own client port, and would go through the proxy too.
    let unspecified: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let own_sockets: Vec<String> = listen
        .iter()
        .chain(&unspecified)
        .map(|address| SocketAddr::new(*address, CLIENT_PORT).to_string())
        .collect();
    command.env("NO_PROXY", own_sockets.join(","));
}

/// Has the child take a session of its own, which keeps a terminal's signals from it, and write its
/// own identity before etcd runs. That way no crash of the agent can leave an etcd that the next
/// agent does not know of.
fn detach(command: &mut Command, stat: File) {
    let in_child = move || -> io::Result<()> {
        rustix::process::setsid()?;
        write_own_identity(&stat)
    };
    // SAFETY: the closure only makes system calls, on a buffer on its stack. It takes no lock and
    // does not allocate.
    unsafe { command.pre_exec(in_child) };
}

/// A binary that the kernel will not run is the setup's fault. A host that is short of memory or of
/// processes is not.
fn is_fault_of_setup(error: &io::Error) -> bool {
    !matches!(
        error.kind(),
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock
    )
}

/// A child that cannot be watched must not run on unsupervised.
fn watch_or_kill(child: &mut Child) -> io::Result<Pidfd> {
    let pidfd = Pidfd::open(Pid::from_child(child));
    if pidfd.is_err() && child.kill().is_ok() {
        child.wait().ok();
    }
    pidfd
}

fn boot_id() -> String {
    fs::read_to_string(BOOT_ID).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_release_29c26e9_opens_and_keeps_all_that_its_agent_reads() {
        let json = include_str!("../../tests/state/29c26e9/run/quorumd/etcd.json");
        let released: serde_json::Value = serde_json::from_str(json).unwrap();
        let record: Record = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(record.particulars.launch.trial, None);

        let mut written = serde_json::to_value(&record).unwrap();
        written["launch"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| released["launch"].get(key).is_some());
        assert_eq!(written, released);
    }
}
