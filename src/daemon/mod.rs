//! Sets the agent up. Nothing on disk changes until the config and the stored state have both been accepted.

mod maintenance;

use std::{fs::File, io, path::PathBuf, sync::Arc, time::Duration};

use futures_util::FutureExt;
use maintenance::{Outcome, Waiting};
use tokio::task::JoinSet;

use crate::{
    agent::{
        self, ConfigError, ConfigSource, EventKind, Handle, PowerAction, PowerSwitch, Signals,
        Store, StoreError, VOTER_GRACE,
    },
    api,
    disk::{self, At, DiskError},
    etcd::Supervisor,
    host::{self, install},
    paths::Paths,
    pki::PkiError,
    platform::{self, Facts, Platform},
    ring::Ring,
    status::Status,
    tasks::{autoscaling, metrics, networkd, snapshots, watchdog},
};

const LAST_WORD: Duration = Duration::from_millis(250);

pub struct Options {
    pub paths: Paths,
    pub config: Option<PathBuf>,
    pub etcd: PathBuf,
    /// Where the log's lines are kept for the API.
    pub log: Ring<String>,
    /// Only an agent that owns its machine has one.
    pub power_switch: Option<PowerSwitch>,
    pub platform: platform::Flags,
    /// It writes systemd's network files.
    pub manages_network: bool,
    /// It only sees to the state partition, and then ends.
    pub installs: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("cannot take the machine down: {0}")]
    Power(io::Error),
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
    #[error("{0}")]
    Host(String),
}

/// Runs until a signal stops it, or an operator takes the machine down.
pub async fn run(options: Options) -> Result<(), StartError> {
    let Options {
        paths,
        config,
        etcd,
        log,
        power_switch,
        platform,
        manages_network,
        installs,
    } = options;
    let mut signals = Signals::install().map_err(StartError::Signals)?;
    let platform = Arc::new(Platform::new(platform, &paths).map_err(StartError::Host)?);
    if installs {
        host::settle_devices().await.map_err(StartError::Host)?;
        if install::has_state_partition() {
            return Ok(());
        }
    }
    let mut source = ConfigSource::new(&paths, config);
    let config = source.load()?;
    let _lock = lock(&paths)?;
    let mut store = Store::open(&paths)?;
    source.move_displaced_aside();
    // It holds the whole cluster's secrets, and no recovery will ask for it now.
    disk::remove_tree(&paths.upload().with_file_name("")).ok();
    let node = store.stored().node;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %node, "quorumd is starting");

    let (handle, mut commands) = Handle::new(
        Status::starting(node),
        paths.clone(),
        log,
        power_switch.is_some(),
        platform.cloud.clone(),
    );
    // Both are known before the network's files are written, or a restart would take those away for a moment.
    handle.facts.send_replace(Facts::load(&paths));
    handle.config.send_replace(config.clone().map(Arc::new));
    let _api = api::serve(&paths, &handle)?;
    let (mut for_the_host, mut for_the_cluster) = (JoinSet::new(), JoinSet::new());
    for_the_host.spawn(watchdog::feed_watchdog(handle.clone()).map(drop));
    if platform.cloud.is_aws {
        for_the_host.spawn(autoscaling::follow(handle.clone()));
    }
    if manages_network {
        for_the_host.spawn(networkd::follow_network(handle.clone()));
    }
    let outcome = match config {
        Some(config) => {
            for_the_host.spawn(maintenance::refresh_facts_later(
                handle.clone(),
                platform.clone(),
            ));
            Outcome::Configured(Box::new(config))
        }
        None => {
            Waiting {
                handle: &handle,
                node,
                source: &source,
                platform: &platform,
                etcd: &etcd,
                installs,
            }
            .for_config(&mut commands, &mut signals)
            .await?
        }
    };
    let ending = match outcome {
        Outcome::Configured(_) if installs => {
            // An operator's call has yet to get its answer.
            tokio::time::sleep(LAST_WORD).await;
            None
        }
        Outcome::Configured(config) => {
            let mut agent = agent::assemble(
                handle.clone(),
                Arc::from(config),
                source,
                store,
                etcd,
                manages_network,
            )
            .await
            .map_err(StartError::Netlink)?;
            for_the_cluster.spawn(snapshots::schedule(handle.clone()));
            for_the_cluster.spawn(metrics::serve(handle.clone()));

            let ending = agent.run(commands, signals).await;
            for_the_cluster.shutdown().await;
            store = agent.store;
            ending
        }
        // An etcd that an earlier agent left running has to stop too.
        Outcome::Stopped(ending) => {
            Supervisor::new(&paths).stop(VOTER_GRACE, None).await;
            ending
        }
    };

    let Some((
        PowerAction {
            erase,
            power,
            actor,
        },
        switch,
    )) = ending.zip(power_switch)
    else {
        return Ok(());
    };
    erase
        .map(|erase| agent::erase(&paths, &mut store, erase))
        .transpose()?;
    tracing::info!(?erase, ?power, "taking the machine down");
    // talosctl takes this event to mean that the work is done, so it comes after the work and before the switch.
    handle.announce(EventKind::Stopping {
        actor: actor.to_string(),
    });
    tokio::time::sleep(LAST_WORD).await;
    switch(power).map_err(StartError::Power)
}

/// Held until the agent ends, however it ends.
fn lock(paths: &Paths) -> Result<File, StartError> {
    disk::make_dir(&paths.run(), 0o755)?;
    let path = paths.run().join("agent.lock");
    // Nobody else may open it, since a reader could take the lock too.
    let file =
        std::os::unix::fs::OpenOptionsExt::mode(File::options().append(true).create(true), 0o600)
            .open(&path);
    let file = file.at("open", &path)?;
    file.try_lock()
        .map_err(|_| StartError::AlreadyRunning(paths.run()))?;
    Ok(file)
}
