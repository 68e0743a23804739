//! Sets the agent up. Nothing on disk changes until the config and the stored state have both been accepted.

use std::{fs::File, io, path::PathBuf};

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{
    Agent, Handle,
    clock::Clock,
    journal::Journal,
    probes::Probes,
    store::{Store, StoreError},
};
use crate::{
    api,
    config::{Config, Problem},
    discovery::Finder,
    disk::{self, At, DiskError},
    etcd::{DataDir, Inspector, Supervisor},
    model::{Blocker, Code, Data, Phase},
    net::{self, HostNames},
    paths::Paths,
    pki::Keeper,
    plan::Outlook,
    status::Status,
};

pub struct Options {
    pub paths: Paths,
    pub config: Option<PathBuf>,
    pub etcd: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{}: {problem}", path.display())]
    Config { path: PathBuf, problem: Problem },
    #[error("another agent is running with {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("cannot follow addresses through netlink: {0}")]
    Netlink(io::Error),
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
}

pub struct Signals {
    pub stop: Stop,
    pub reload: Signal,
}

pub struct Stop([Signal; 2]);

impl Signals {
    fn install() -> io::Result<Signals> {
        let stop = Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        Ok(Signals { stop, reload: signal(SignalKind::hangup())? })
    }
}

impl Stop {
    pub async fn wait(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Runs until a signal stops it.
pub async fn run(Options { paths, config, etcd }: Options) -> Result<(), StartError> {
    let signals = Signals::install().map_err(StartError::Signals)?;
    let config_path = config.unwrap_or_else(|| paths.stored_config());
    let config =
        Config::read(&config_path).map_err(|problem| StartError::Config { path: config_path.clone(), problem })?;
    let _lock = lock(&paths)?;
    let store = Store::open(&paths)?;
    let node = store.stored().node;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %node, "quorumd is starting");

    let starting = Blocker::passing(Code::Starting, "the agent is starting");
    let (handle, orders) = Handle::new(Status::bare(Phase::Waiting, node, starting.clone()));
    let _api = api::serve(&paths, &handle)?;
    let (clock, members) = (Clock::start(), store.stored().members.iter().map(|it| (it.clone(), false)).collect());
    let agent = Agent {
        config,
        config_path,
        reload_error: None,
        clock,
        instance: crate::random(),
        store,
        planner: Default::default(),
        outlook: Outlook { members, ..Outlook::default() },
        request: None,
        setback: None,
        changed_at: clock.now(),
        addresses: net::watch().await.map_err(StartError::Netlink)?,
        advertised: Vec::new(),
        names: HostNames::choose(None, "", node),
        keeper: Keeper::new(paths.pki()),
        finder: Finder::new(handle.wake.clone()),
        probes: Probes::new(handle.clone(), clock),
        inspector: Inspector::new(etcd, [paths.pki(), paths.etcd_data()].map(|it| it.with_file_name("")).into()),
        binary: Err(starting),
        etcd: Supervisor::new(&paths),
        data_dir: DataDir::new(&paths),
        data: Data::Empty,
        relay: None,
        journal: Journal::default(),
        endpoints: String::new(),
        handle,
        paths,
    };
    agent.run(orders, signals).await;
    Ok(())
}

/// Held until the agent ends, however it ends.
fn lock(paths: &Paths) -> Result<File, StartError> {
    disk::make_dir(&paths.run(), 0o755)?;
    let path = paths.run().join("agent.lock");
    // Nobody else may open it, since a reader could take the lock too.
    let file = std::os::unix::fs::OpenOptionsExt::mode(File::options().append(true).create(true), 0o600).open(&path);
    let file = file.at("open", &path)?;
    file.try_lock().map_err(|_| StartError::AlreadyRunning(paths.run()))?;
    Ok(file)
}
