//! etcd's own programs, run on a copy of some data. They listen on no network, and end when the agent does.

use std::{
    io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tokio::{
    net::UnixStream,
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{Binary, admin, is_denial, log::Log};
use crate::{
    disk::{At, DiskError},
    model::{ExtraArgs, Release, Url, Version},
    paths,
    rpc::Channel,
    text::shortened,
};

const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);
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
        reason: String,
    },
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// The programs, and the member that they make.
pub struct OfflineEtcd {
    pub binary: Binary,
    /// Their working directory, which only the agent's user may enter.
    pub folder: PathBuf,
    pub name: String,
    pub peer_urls: Vec<Url>,
    pub client_urls: Vec<Url>,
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
    let beside_target = binary
        .path
        .canonicalize()
        .map(|target| target.with_file_name(name));
    let beside = binary.path.with_file_name(name);
    [beside.clone()]
        .into_iter()
        .chain(beside_target)
        .find(|path| path.is_file())
        .ok_or(OfflineError::Missing(beside))
}

impl OfflineEtcd {
    fn command(&self, program: &Path, data: &Path) -> Command {
        let mut command = Command::new(program);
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
        command
    }

    /// Makes the data directory of a new cluster, whose IDs no other has. The snapshot's hash is not checked here.
    pub async fn restore(
        &self,
        snapshot: &Path,
        data: &Path,
        bump: i64,
    ) -> Result<(), OfflineError> {
        let (program, failed) = (restorer(&self.binary)?, |reason| OfflineError::Failed {
            program: "etcdutl",
            reason,
        });
        let mut command = self.command(&program, data);
        command
            .args(["snapshot", "restore"])
            .arg(snapshot)
            .args(["--skip-hash-check", "--mark-compacted"]);
        command.args([
            format!("--bump-revision={bump}"),
            format!("--initial-cluster-token={}", crate::random::token()),
        ]);
        let output = timeout(TIME_LIMIT, command.output())
            .await
            .map_err(|_| failed(too_slow()))?
            .at("run", &program)?;
        if output.status.success() {
            return Ok(());
        }
        let text = String::from_utf8_lossy(&output.stderr);
        let line = text.lines().find(|line| {
            ["Error:", "panic:", "fatal error:"]
                .iter()
                .any(|it| line.starts_with(it))
        });
        Err(failed(line.map_or_else(
            || output.status.to_string(),
            |line| shortened(line, 400),
        )))
    }

    /// Returns once etcd serves, by when it has applied every entry that its log shows to be committed. With
    /// `is_forced`, it drops the other members and the rest of the log.
    pub async fn serve(&self, data: &Path, is_forced: bool) -> Result<TempEtcd, OfflineError> {
        let log = Log(self.folder.join("etcd.log"));
        let (offset, mut command) = (log.size(), self.command(&self.binary.path, data));
        command.stdout(Stdio::null()).stderr(log.open()?).args([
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
        let reason = tokio::select! {
            channel = self.connect() => return Ok(TempEtcd { child, channel: channel? }),
            ended = child.wait() => log.last_words(offset, &ExtraArgs::new()).unwrap_or(ended.at("wait for", &self.binary.path)?.to_string()),
            () = sleep(TIME_LIMIT) => too_slow(),
        };
        Err(OfflineError::Failed {
            program: "etcd",
            reason,
        })
    }

    async fn connect(&self) -> Result<Channel, OfflineError> {
        let open = async || {
            let (_directory, socket) = paths::shortened(&self.folder, CLIENT_SOCKET).ok()?;
            Channel::over(UnixStream::connect(socket).await.ok()?, "http://localhost")
                .await
                .ok()
        };
        loop {
            if let Some(channel) = open().await {
                match admin::Keys::read(&channel).await {
                    Ok(_) => return Ok(channel),
                    Err(status) if is_denial(&status) => return Err(OfflineError::Denied),
                    Err(_) => {}
                }
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}

impl TempEtcd {
    /// What it has acknowledged is in its WAL, so it does not matter how it ends.
    pub async fn stop(mut self) -> io::Result<()> {
        drop(self.channel);
        if let Some(pid) = self
            .child
            .id()
            .and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
        {
            kill_process(pid, Signal::TERM)?;
        }
        match timeout(Duration::from_secs(10), self.child.wait()).await {
            Ok(ended) => ended.map(drop),
            Err(_) => self.child.kill().await,
        }
    }
}

fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(",")
}

fn too_slow() -> String {
    format!(
        "it was not done after {} minutes",
        TIME_LIMIT.as_secs() / 60
    )
}
