//! Starts, adopts, watches and stops the etcd process.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::Child,
    time::{Duration, SystemTime},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Binary,
    log::{Log, REMOVED},
};
use crate::{
    disk::{self, At, DiskError},
    model::{CLIENT_PORT, Launch, Moment, Permit, Process, Stop, Token},
    paths::{BOOT_ID, Paths},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A run this long ends the back-off.
const STABLE: Duration = Duration::from_secs(30);

/// Written before etcd starts, for the agent that adopts it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot: String,
    launch: Particulars,
    log_offset: u64,
    relay_port: Option<u16>,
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
    /// Names this very process, even after its PID is reused, and becomes readable when it ends.
    handle: AsyncFd<OwnedFd>,
    /// `None` for an adopted process, which its new parent reaps.
    child: Option<Child>,
}

pub struct Supervisor {
    record_path: PathBuf,
    stat_path: PathBuf,
    log: Log,
    running: Option<Running>,
    pause: Duration,
    retry_at: Moment,
    pub last_failure: Option<String>,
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
            pause: FIRST_PAUSE,
            retry_at: Moment::default(),
            last_failure: None,
            last_stop: None,
        };
        supervisor.running = supervisor.adopt();
        supervisor
    }

    fn adopt(&self) -> Option<Running> {
        let record: Record = serde_json::from_slice(&fs::read(&self.record_path).ok()?).ok()?;
        let (pid, started) = identity(&fs::read_to_string(&self.stat_path).ok()?)?;
        let handle = watch(pid).ok()?;
        let is_same = identity(&fs::read_to_string(format!("/proc/{pid}/stat")).ok()?)
            == Some((pid, started));
        let running = Running {
            record,
            since: Moment::default(),
            handle,
            child: None,
        };
        let is_ours = is_same && running.record.boot == boot_id() && !running.has_ended();
        is_ours.then(|| tracing::info!(pid = pid.as_raw_pid(), "adopted the running etcd"))?;
        Some(running)
    }

    pub fn state(&self) -> Process {
        match &self.running {
            Some(running) => Process::Running {
                launch: running.record.launch.launch.clone(),
                since: running.since,
            },
            None => Process::Stopped {
                retry_at: self.retry_at,
            },
        }
    }

    pub fn launch(&self) -> Option<&Launch> {
        self.particulars().map(|particulars| &particulars.launch)
    }

    pub fn particulars(&self) -> Option<&Particulars> {
        self.running.as_ref().map(|running| &running.record.launch)
    }

    /// Adds what has been found out about the running etcd since it started.
    pub fn amend(&mut self, amend: impl FnOnce(&mut Particulars)) {
        let Some(running) = &mut self.running else {
            return;
        };
        amend(&mut running.record.launch);
        // Without it, the next agent finds out the same again.
        running.record.save(&self.record_path).ok();
    }

    /// Whether this process has outlived the time in which a failure at start shows.
    pub fn is_stable(&self, now: Moment) -> bool {
        self.running
            .as_ref()
            .is_some_and(|running| now.since(running.since) >= Duration::from_secs(1))
    }

    /// Nothing but its log says so while its client port is mute.
    pub fn has_applied_snapshot(&self) -> bool {
        let log = self
            .running
            .as_ref()
            .and_then(|running| self.log.after(running.record.log_offset));
        log.is_some_and(|log| log.contains(r#""msg":"applied snapshot""#))
    }

    pub fn relay_port(&self) -> Option<u16> {
        self.running.as_ref()?.record.relay_port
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
        let launch = particulars.launch.clone();
        let stat = File::create(&self.stat_path).at("create", &self.stat_path)?;
        let record = Record {
            boot: boot_id(),
            launch: particulars,
            log_offset: self.log.size(),
            relay_port,
        };
        record.save(&self.record_path)?;

        let mut command = binary.command().at("run", &binary.path)?;
        command.args(arguments);
        command
            .stdout(log.try_clone().at("open", &self.log.0)?)
            .stderr(log);
        if let Some(port) = relay_port {
            command.env("HTTPS_PROXY", format!("http://127.0.0.1:{port}"));
            // etcd's JSON gateway dials its own client port, and would go through the proxy too.
            let any = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
            let own = launch
                .placement
                .listen
                .iter()
                .chain(&any)
                .map(|ip| SocketAddr::new(*ip, CLIENT_PORT).to_string());
            command.env("NO_PROXY", own.collect::<Vec<_>>().join(","));
        }
        // SAFETY: `detach` only makes system calls, on a buffer on its stack. It takes no lock and does not allocate.
        unsafe { command.pre_exec(move || detach(&stat)) };

        // A binary that the kernel will not run is the setup's fault. A host that is short of something is not.
        let blame_setup = |error: &io::Error| {
            if !matches!(
                error.kind(),
                io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock
            ) {
                self.last_stop = Some(Stop::Exited(launch));
            }
        };
        let mut child = command
            .spawn()
            .inspect_err(blame_setup)
            .at("run", &binary.path)?;
        let handle = watch(Pid::from_child(&child))
            .inspect_err(|_| drop(child.kill().and_then(|()| child.wait())));
        self.running = Some(Running {
            record,
            since: now,
            handle: handle.at("watch", &binary.path)?,
            child: Some(child),
        });
        Ok(())
    }

    /// Returns when etcd has ended, and never while none runs.
    pub async fn ended(&self) {
        match &self.running {
            Some(running) => drop(running.handle.readable().await),
            None => std::future::pending().await,
        }
    }

    /// Notices an end that nobody asked for, and returns whether there was one.
    pub fn tend(&mut self, now: Moment) -> bool {
        if let Some(running) = self.running.as_mut().filter(|_| self.log.rotate()) {
            running.record.log_offset = 0;
        }
        let Some(ended) = self.running.take_if(|running| running.has_ended()) else {
            return false;
        };
        let status = ended.child.and_then(|mut child| child.wait().ok());
        let silent_end = || {
            status.map_or_else(
                || "it gave no reason".to_owned(),
                |status| status.to_string(),
            )
        };
        let launch = ended.record.launch.launch;
        let reason = self
            .log
            .last_words(ended.record.log_offset, &launch.setup.flags)
            .unwrap_or_else(silent_end);
        if now.since(ended.since) >= STABLE {
            self.pause = FIRST_PAUSE;
        }
        self.last_stop = Some(if reason.contains(REMOVED) {
            Stop::Removed
        } else {
            Stop::Exited(launch)
        });
        self.back_off(reason, now);
        true
    }

    pub fn back_off(&mut self, reason: String, now: Moment) {
        (self.last_failure, self.retry_at) = (Some(reason), now + self.pause);
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }

    /// Asks etcd to stop, and kills it after `grace`. Its data is safe either way.
    pub async fn stop(&mut self, grace: Duration, permit: Option<Permit>) {
        for (signal, patience) in [(Signal::TERM, grace), (Signal::KILL, LONGEST_PAUSE)] {
            let Some(running) = &self.running else { return };
            // It fails only if the process has already ended.
            pidfd_send_signal(running.handle.get_ref(), signal).ok();
            if tokio::time::timeout(patience, self.ended()).await.is_ok() {
                self.running
                    .take()
                    .and_then(|ended| ended.child?.wait().ok());
                (self.last_failure, self.pause) = (None, FIRST_PAUSE);
                self.last_stop = Some(Stop::Planned(permit));
            }
        }
    }
}

impl Record {
    fn save(&self, path: &Path) -> Result<(), DiskError> {
        let json = serde_json::to_vec(self)
            .map_err(io::Error::other)
            .at("write", path)?;
        disk::replace(path, &json, 0o600, Default::default())
    }
}

impl Running {
    fn has_ended(&self) -> bool {
        poll(
            &mut [PollFd::new(self.handle.get_ref(), PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1)
    }
}

fn watch(pid: Pid) -> io::Result<AsyncFd<OwnedFd>> {
    let handle = pidfd_open(pid, PidfdFlags::empty())?;
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives, and the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?)
}

/// Runs in the child, before etcd does. The child records its own identity, so no crash of the agent can leave an etcd
/// that the next agent does not know of. Its own session keeps a terminal's signals from it.
fn detach(record: &File) -> io::Result<()> {
    rustix::process::setsid()?;
    let mut stat = [0; 2048];
    let length = rustix::io::read(
        rustix::fs::open(c"/proc/self/stat", OFlags::CLOEXEC, Mode::empty())?,
        &mut stat,
    )?;
    rustix::io::write(record, &stat[..length])?;
    Ok(())
}

/// The PID and the start time, from the text of `/proc/PID/stat`. The name between them may hold anything.
fn identity(stat: &str) -> Option<(Pid, u64)> {
    let pid = Pid::from_raw(
        stat.split(' ')
            .next()?
            .parse()
            .ok()
            .filter(|pid| *pid > 0)?,
    )?;
    Some((
        pid,
        stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?,
    ))
}

fn boot_id() -> String {
    fs::read_to_string(BOOT_ID).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_release_29c26e9_opens_and_keeps_all_that_its_agent_reads() {
        let released: serde_json::Value = serde_json::from_str(include_str!(
            "../../tests/state/29c26e9/run/quorumd/etcd.json"
        ))
        .unwrap();
        let record: Record = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(record.launch.launch.trial, None);
        let mut written = serde_json::to_value(&record).unwrap();
        written["launch"]
            .as_object_mut()
            .unwrap()
            .retain(|key, _| released["launch"].get(key).is_some());
        assert_eq!(written, released);
    }
}
