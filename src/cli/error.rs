//! What the user is told when a command fails.

use std::{io, path::PathBuf, time::Duration};

use crate::{
    backup::{BackupError, IdentityError},
    bundle::BundleError,
    config::Problem,
    daemon::StartError,
    disk::DiskError,
    fleet::{CallError, ConnectError, JobError},
    model::Blocker,
    net::Host,
    pki::PkiError,
    platform::UserDataError,
    slots::ConvertError,
};

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    // Shared by several commands.
    #[error(transparent)]
    Runtime(io::Error),
    #[error(transparent)]
    Print(io::Error),
    #[error("{}: {problem}", path.display())]
    Config { path: PathBuf, problem: Problem },
    #[error("give --talosconfig")]
    NoTalosconfig,
    #[error("{} names no nodes; give --nodes", .0.display())]
    NoNodes(PathBuf),
    #[error("this command acts on one node; name it with --nodes")]
    SeveralNodes,
    #[error(transparent)]
    Job(#[from] JobError),
    #[error(transparent)]
    Rotate(#[from] RotateError),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error(transparent)]
    Disk(#[from] DiskError),

    // `status`, `health`, `resume` and `console`.
    #[error("{node} gave no answer in {limit:?}")]
    StatusTimeout { node: String, limit: Duration },
    #[error("{0}")]
    TwoClusters(String),
    #[error("the cluster is not healthy")]
    Unhealthy,
    #[error("{0} of the nodes did not resume")]
    NotResumed(usize),
    #[error(
        "{node} is not ready after {}: {}: {}. {}",
        humantime::format_duration(*limit),
        blocker.code,
        blocker.message,
        blocker.hint
    )]
    NotReady {
        node: String,
        limit: Duration,
        blocker: Blocker,
    },
    #[error(transparent)]
    WatchAddresses(io::Error),

    // `kubeconfig`.
    #[error("the agent's answer holds no kubeconfig: {0}")]
    UnpackKubeconfig(io::Error),
    #[error("{} exists; --force overwrites it", .0.display())]
    KubeconfigExists(PathBuf),

    // `snapshot`.
    #[error("{} exists and is not a plain file", .0.display())]
    NotAPlainFile(PathBuf),
    #[error("interrupted; nothing was saved")]
    Interrupted,
    #[error("{0}. With --etcd PATH, a file is verified on this machine, and needs no node")]
    NoRestorer(Box<CliError>),
    #[error("--verify takes a file or --stored NAME, and not both")]
    TwoToVerify,
    #[error("this node has no stored snapshot to verify")]
    NothingStored,
    /// The agent's reason for each store that it could not list.
    #[error("{}", .0.join("; "))]
    UnlistedStores(Vec<String>),

    // `recover` and `snapshot --verify`.
    #[error("{}: {cause}", path.display())]
    Identity { path: PathBuf, cause: IdentityError },
    #[error("{}: {cause}", path.display())]
    CheckSnapshot {
        path: PathBuf,
        cause: Box<BackupError>,
    },
    #[error(transparent)]
    Prompt(io::Error),
    #[error("nothing was changed; --yes goes ahead")]
    NotConfirmed,

    // `sign`, `convert` and `serve-slots`.
    #[error("standard input is not a socket that listens: {0}")]
    ServeSlots(io::Error),
    #[error("{}: {cause}", path.display())]
    SigningKey { path: PathBuf, cause: PkiError },
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error(transparent)]
    Convert(#[from] ConvertError),

    // `support`.
    #[error("{} exists; --force overwrites a plain file", .0.display())]
    ArchiveExists(PathBuf),
    #[error("no answer in {0:?}")]
    SupportTimeout(Duration),
    #[error(transparent)]
    PackArchive(io::Error),

    // `gen`.
    #[error("--peers lists {0} twice")]
    DuplicatePeer(Host),
    #[error(
        "on Hetzner give --subnet, or etcd may take the public address before the private one is there"
    )]
    HetznerNeedsSubnet,
    #[error("--kubernetes needs --endpoint, since there are no --peers")]
    KubernetesNeedsEndpoint,
    #[error("set {variable} to a read-only API token")]
    MissingToken { variable: &'static str },
    #[error("no valid config results: {0}")]
    InvalidGeneratedConfig(Problem),
    #[error(transparent)]
    InvalidConfigUrl(UserDataError),
    #[error("the user data would be over 16 KB; give --config-url")]
    UserDataTooLarge,
    #[error("the etcd CA has expired")]
    EtcdCaExpired,
    #[error("--lifetime must be at least 1s")]
    LifetimeTooShort,
    #[error("{} exists, and may be the only copy; --force overwrites it", .0.display())]
    WouldOverwrite(PathBuf),
    #[error(transparent)]
    WriteManual(io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum RotateError {
    #[error("another rotate-ca is at work in {}", .0.display())]
    Busy(PathBuf),
    #[error("{} has other CAs than {node}, so it is not this cluster's current config", file.display())]
    OtherCluster { file: PathBuf, node: String },
    #[error("{} is not an administrator's talosconfig for the machine CA of this config", .0.display())]
    OtherTalosconfig(PathBuf),
    #[error(
        "{0} has the old CA in machine.acceptedCAs too, where it would stay trusted. Remove it there first"
    )]
    AlsoAccepted(String),
    #[error("{0}. It would be left with the old CA. Bring it up, or give --skip-absent")]
    Absent(String),
    #[error("{0} has a config from --mode try. Wait for that to end, or apply it for good")]
    Tentative(String),
    #[error("the config of {node}: {problem}")]
    Edit { node: String, problem: Problem },
    #[error("{}, which has the new CA of an unfinished rotation: {cause}", path.display())]
    SavedCa { path: PathBuf, cause: PkiError },
    #[error("stopped after step {0}. To go on, run the command again")]
    Stopped(u8),
}

impl CliError {
    /// Whether the reader of stdout has gone, as `head` does once it has seen enough.
    pub fn is_broken_pipe(&self) -> bool {
        matches!(self, CliError::Print(error) if error.kind() == io::ErrorKind::BrokenPipe)
    }
}
