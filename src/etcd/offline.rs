//! etcd's own programs, run on a copy of some data. They run as etcd's user, listen on no
//! network, and end when the agent does.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tokio::{
    net::UnixStream,
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{admin, binary::Binary, flags::joined, is_denial, log::last_words};
use crate::{
    disk::{self, At, DiskError},
    model::{ExtraArgs, Release, Url, Version},
    paths,
    process::Log,
    rpc::Channel,
    text::shortened,
};

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
const STOP_GRACE: Duration = Duration::from_secs(10);
const CONNECT_PAUSE: Duration = Duration::from_millis(20);
/// etcd wants a host and a port even for a Unix socket, and makes a file of that name.
const CLIENT_SOCKET: &str = "localhost:1";
const PEER_SOCKET: &str = "localhost:2";

#[derive(Debug, thiserror::Error)]
pub enum OfflineError {
    #[error(
        "etcd {0} cannot raise the revision of restored data; that takes 3.4.27, 3.5.10 or later"
    )]
    TooOld(Version),
    #[error("recovery needs {}", .0.display())]
    Missing(PathBuf),
    #[error(
        "this data has etcd's authentication on, which keeps the agent from recording a recovery in it"
    )]
    Denied,
    #[error("{program} cannot use the data: {reason}")]
    Failed {
        program: &'static str,
        /// The program's own words, or else its exit status.
        reason: String,
    },
    #[error(
        "{program} cannot use the data: it was not done after {} minutes",
        TIME_LIMIT.as_secs() / 60
    )]
    TooSlow { program: &'static str },
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// The programs, and the member that they make.
pub struct OfflineEtcd {
    pub binary: Binary,
    /// Their working directory, which only etcd's user and the agent may enter.
    pub folder: PathBuf,
    pub name: String,
    pub peer_urls: Vec<Url>,
    pub client_urls: Vec<Url>,
}

/// What a start does with the members that the data lists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    Keep,
    /// Drops the other members, and the part of the log that is not committed.
    ForceNew,
}

/// An etcd that serves only the agent. Dropping it kills the process.
pub struct TempEtcd {
    child: Child,
    pub channel: Channel,
}

/// The program beside etcd that restores snapshots.
pub fn restorer(binary: &Binary) -> Result<PathBuf, OfflineError> {
    let Version { release, patch } = binary.version;
    if (release == Release::v3(4) && patch < 27) || (release == Release::v3(5) && patch < 10) {
        return Err(OfflineError::TooOld(binary.version));
    }
    let name = if release == Release::v3(4) {
        "etcdctl"
    } else {
        "etcdutl"
    };

    let beside = binary.path.with_file_name(name);
    if beside.is_file() {
        return Ok(beside);
    }
    // etcd's path may be a link into the folder that it was unpacked in.
    if let Ok(target) = binary.path.canonicalize() {
        let beside_target = target.with_file_name(name);
        if beside_target.is_file() {
            return Ok(beside_target);
        }
    }
    Err(OfflineError::Missing(beside))
}

impl OfflineEtcd {
    pub fn make_folder(&self) -> Result<(), DiskError> {
        let data_dir = self.folder.parent().unwrap_or(&self.folder);
        disk::make_dir(data_dir, 0o700)?;
        if let Some(user) = self.binary.user {
            // The trailing dot follows a symbolic link to the directory.
            disk::give(&data_dir.join("."), user)?;
        }
        disk::make_dir(&self.folder, 0o700)
    }

    /// First gives the program's user what the agent has put in the folder.
    fn command(&self, program: &Path, data: &Path) -> Result<Command, DiskError> {
        let mut command = Command::new(program);
        if let Some(user) = self.binary.user {
            disk::give_tree(&self.folder, user)?;
            command.uid(user).gid(user);
        }
        command
            .env_clear()
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let initial_cluster = self
            .peer_urls
            .iter()
            .map(|url| format!("{}={url}", self.name));
        command.args([
            format!("--data-dir={}", data.display()),
            format!("--name={}", self.name),
            format!("--initial-advertise-peer-urls={}", joined(&self.peer_urls)),
            format!("--initial-cluster={}", joined(initial_cluster)),
        ]);
        // SAFETY: the closure makes one system call, and neither takes a lock nor allocates.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(command)
    }

    /// Makes the data directory of a new cluster, whose IDs no other has. The snapshot's hash is
    /// not checked here. A `bump` raises the revision, and compacts all before it.
    pub async fn restore(
        &self,
        snapshot: &Path,
        data: &Path,
        bump: Option<i64>,
    ) -> Result<(), OfflineError> {
        let program = restorer(&self.binary)?;
        let mut command = self.command(&program, data)?;
        command
            .args(["snapshot", "restore"])
            .arg(snapshot)
            .arg("--skip-hash-check")
            .arg(format!(
                "--initial-cluster-token={}",
                crate::random::token()
            ));
        if let Some(bump) = bump {
            command.args(["--mark-compacted", &format!("--bump-revision={bump}")]);
        }

        let Ok(finished) = timeout(TIME_LIMIT, command.output()).await else {
            return Err(OfflineError::TooSlow { program: "etcdutl" });
        };
        let output = finished.at("run", &program)?;
        if !output.status.success() {
            return Err(OfflineError::Failed {
                program: "etcdutl",
                reason: restore_failure(&output),
            });
        }
        Ok(())
    }

    /// Returns once etcd serves, by when it has applied every entry that its log shows to be
    /// committed.
    pub async fn serve(
        &self,
        data: &Path,
        membership: Membership,
    ) -> Result<TempEtcd, OfflineError> {
        let log = Log(self.folder.join("etcd.log"));
        let offset = log.size();
        let is_forced = membership == Membership::ForceNew;

        let mut command = self.command(&self.binary.path, data)?;
        command.stdout(Stdio::null()).stderr(log.open()?);
        command.args([
            format!("--listen-client-urls=unix://{CLIENT_SOCKET}"),
            format!("--listen-peer-urls=unix://{PEER_SOCKET}"),
            format!("--advertise-client-urls={}", joined(&self.client_urls)),
            format!("--force-new-cluster={is_forced}"),
        ]);
        command.args([
            "--initial-cluster-state=existing",
            "--quota-backend-bytes=-1",
            "--logger=zap",
        ]);
        let mut child = command.spawn().at("run", &self.binary.path)?;
        yield_memory_to_member(&child);

        let ended = tokio::select! {
            channel = self.connect() => return Ok(TempEtcd { child, channel: channel? }),
            () = sleep(TIME_LIMIT) => return Err(OfflineError::TooSlow { program: "etcd" }),
            ended = child.wait() => ended,
        };
        let status = ended.at("wait for", &self.binary.path)?;
        // This etcd was given none of the config's flags, so its log holds no secrets.
        let last_words = last_words(&log, offset, &ExtraArgs::new());
        Err(OfflineError::Failed {
            program: "etcd",
            reason: last_words.map_or_else(|| status.to_string(), |words| words.reason),
        })
    }

    /// Keeps trying until etcd answers a linearizable read.
    async fn connect(&self) -> Result<Channel, OfflineError> {
        loop {
            if let Some(channel) = self.open_channel().await {
                match admin::Keys::read(&channel).await {
                    Ok(_) => return Ok(channel),
                    Err(status) if is_denial(&status) => return Err(OfflineError::Denied),
                    Err(_) => {}
                }
            }
            sleep(CONNECT_PAUSE).await;
        }
    }

    async fn open_channel(&self) -> Option<Channel> {
        let (_directory, socket) = paths::shortened(&self.folder, CLIENT_SOCKET).ok()?;
        let stream = UnixStream::connect(socket).await.ok()?;
        Channel::over(stream, "http://localhost").await.ok()
    }
}

impl TempEtcd {
    /// What it has acknowledged is in its WAL, so it does not matter how it ends.
    pub async fn stop(mut self) -> io::Result<()> {
        drop(self.channel);
        if let Some(id) = self.child.id()
            && let Some(pid) = i32::try_from(id).ok().and_then(Pid::from_raw)
        {
            kill_process(pid, Signal::TERM)?;
        }
        match timeout(STOP_GRACE, self.child.wait()).await {
            Ok(ended) => ended.map(drop),
            Err(_) => self.child.kill().await,
        }
    }
}

/// If memory runs out, the kernel ends this process before a member's etcd.
fn yield_memory_to_member(child: &Child) {
    if let Some(pid) = child.id() {
        fs::write(format!("/proc/{pid}/oom_score_adj"), "1000").ok();
    }
}

/// Why the restorer says that it failed, or else its exit status.
fn restore_failure(output: &Output) -> String {
    const STARTS: [&str; 3] = ["Error:", "panic:", "fatal error:"];
    let stderr = String::from_utf8_lossy(&output.stderr);
    let complaint = stderr
        .lines()
        .find(|line| STARTS.iter().any(|start| line.starts_with(start)));
    match complaint {
        Some(line) => shortened(line, 400),
        None => output.status.to_string(),
    }
}
