//! Wires the agent, the API and the tasks together, for `quorumd run` and `quorumd install`.
//!
//! Nothing on disk changes until the config and the stored state have both been accepted.

mod error;
mod facts;
mod first_config;
mod maintenance;
mod wiring;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use error::StartError;
use maintenance::{Outcome, Purpose};
use tokio::time::{sleep, timeout};
use wiring::{Daemon, Startup};

use crate::{
    agent::{
        self, Agent, Machine, Parts, PowerAction, PowerSwitch, Signals, Stopped, Store,
        VOTER_GRACE,
        channels::{Event, EventKind, Outputs},
    },
    etcd::Supervisor,
    host::{self, install},
    paths::Paths,
    platform::{self, Platform},
    ring::Ring,
    slots::{BootDisk, MaybeBootDisk, NoSlots},
    volume::Record,
    warnings::Warnings,
};

/// Long enough for a last answer or event to reach an operator.
const LAST_WORD: Duration = Duration::from_millis(250);
/// A program that outlasts its kill is left to the init system.
const KUBERNETES_STOP: Duration = Duration::from_secs(20);

pub struct Options {
    pub paths: Paths,
    pub config: Option<PathBuf>,
    pub etcd: PathBuf,
    /// The folder that has Kubernetes's programs. `None` for `PATH`.
    pub kubernetes: Option<PathBuf>,
    /// Where the log's lines are kept for the API.
    pub log: Ring<String>,
    /// Only an agent that owns its machine has one.
    pub power_switch: Option<PowerSwitch>,
    pub platform: platform::Flags,
    /// It writes systemd's network files.
    pub manages_network: bool,
    pub manages_firewall: bool,
}

pub struct InstallOptions {
    pub paths: Paths,
    pub log: Ring<String>,
    pub platform: platform::Flags,
}

/// Runs until a signal stops it, or an operator takes the machine down.
pub async fn run(options: Options) -> Result<(), StartError> {
    let boot_disk = BootDisk::open(&options.paths);
    let result = serve(options, boot_disk.clone()).await;
    if let (Err(error), Ok(disk)) = (&result, boot_disk) {
        disk.note_failure(&format!("its agent failed: {error}"));
    }
    result
}

async fn serve(options: Options, boot_disk: MaybeBootDisk) -> Result<(), StartError> {
    let paths = options.paths;
    let mut signals = Signals::install().map_err(StartError::Signals)?;
    let warnings = Warnings::default();
    let platform = Arc::new(Platform::new(options.platform, &paths, warnings.clone())?);
    let mut daemon = Daemon::start(Startup {
        paths: paths.clone(),
        config_file: options.config,
        etcd: Some(options.etcd.clone()),
        log: options.log,
        warnings,
        platform: platform.clone(),
        owns_machine: options.power_switch.is_some(),
        manages_network: options.manages_network,
        boot_disk: boot_disk.clone(),
    })?;

    let mut kubernetes = daemon.start_kubernetes(options.kubernetes);

    // The loop takes parts of `daemon`. The rest keeps the lock and the API until this returns.
    let purpose = Purpose::Run {
        etcd: &options.etcd,
    };
    let stopped = match daemon.obtain_config(purpose, &mut signals).await? {
        Outcome::Configured(config) => {
            daemon
                .start_firewall(&config, options.manages_firewall)
                .await;
            let mut cluster_tasks = daemon.cluster_tasks();
            let parts = Parts {
                machine: Machine {
                    paths: paths.clone(),
                    cloud: platform.cloud.clone(),
                    etcd: options.etcd,
                    manages_network: options.manages_network,
                    boot_disk,
                    partition: Record::read(&paths),
                },
                inputs: daemon.inputs(),
                outputs: daemon.outputs.clone(),
                counters: daemon.counters.clone(),
                source: daemon.source,
                store: daemon.store,
            };
            let agent = Agent::new(*config, parts).await;
            let agent = agent.map_err(StartError::Netlink)?;
            let stopped = agent.run(daemon.inbox, signals).await;
            cluster_tasks.shutdown().await;
            stopped
        }
        Outcome::Stopped(power_action) => {
            // An etcd that an earlier agent left running has to stop too.
            daemon.outputs.is_stopping.send_replace(true);
            Supervisor::new(&paths).stop(VOTER_GRACE, None).await;
            let store = daemon.store;
            Stopped {
                store,
                power_action,
            }
        }
    };

    timeout(KUBERNETES_STOP, kubernetes.ended()).await.ok();

    match (stopped.power_action, options.power_switch) {
        (Some(action), Some(switch)) => {
            power_down(action, switch, &paths, stopped.store, &daemon.outputs).await
        }
        _ => Ok(()),
    }
}

/// Makes the state partition on the disk that the config names, and ends. It waits for a config if
/// there is none.
pub async fn install(options: InstallOptions) -> Result<(), StartError> {
    let mut signals = Signals::install().map_err(StartError::Signals)?;
    let warnings = Warnings::default();
    let platform = Arc::new(Platform::new(
        options.platform,
        &options.paths,
        warnings.clone(),
    )?);
    host::settle_devices().await?;
    if install::has_state_partition() {
        return Ok(());
    }

    let mut daemon = Daemon::start(Startup {
        paths: options.paths,
        config_file: None,
        etcd: None,
        log: options.log,
        warnings,
        platform,
        owns_machine: false,
        manages_network: false,
        boot_disk: Err(NoSlots::Network),
    })?;
    if let Outcome::Configured(_) = daemon.obtain_config(Purpose::Install, &mut signals).await? {
        // An operator's call has yet to get its answer.
        sleep(LAST_WORD).await;
    }
    Ok(())
}

async fn power_down(
    action: PowerAction,
    switch: PowerSwitch,
    paths: &Paths,
    mut store: Store,
    outputs: &Outputs,
) -> Result<(), StartError> {
    let PowerAction {
        erase,
        power,
        actor,
    } = action;
    if let Some(erase) = erase {
        agent::erase(paths, &mut store, erase)?;
    }
    tracing::info!(?erase, ?power, "taking the machine down");

    // talosctl takes this event to mean that the work is done, so it comes after the work and
    // before the switch.
    let actor = actor.to_string();
    outputs
        .events
        .push(Event::now(EventKind::Stopping { actor }));
    sleep(LAST_WORD).await;
    switch(power).map_err(StartError::Power)
}
