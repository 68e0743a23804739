//! Makes the channels, and hands each task the ends that it uses.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::Arc,
    time::SystemTime,
};

use tokio::{sync::watch, task::JoinSet};

use super::{
    error::StartError,
    facts::HostFacts,
    maintenance::{Maintenance, Outcome, Purpose},
};
use crate::{
    agent::{
        ConfigSource, Signals, Store,
        channels::{
            Callers, Commands, Event, EventKind, Inbox, Inputs, Outputs, SnapshotStatuses, Wake,
        },
    },
    api,
    config::Config,
    counters::Counters,
    disk::{self, At},
    errand::{self, Errand},
    kubernetes::{self, ControlPlane, Summary},
    net::Network,
    paths::Paths,
    platform::Platform,
    ring::Ring,
    slots::MaybeBootDisk,
    status::Status,
    tasks::{
        autoscaling::TerminationHook, firewall, metrics, networkd, snapshots::Scheduler, watchdog,
    },
    warnings::Warnings,
};

pub struct Startup {
    pub paths: Paths,
    pub config_file: Option<PathBuf>,
    pub etcd: Option<PathBuf>,
    pub log: Ring<String>,
    pub warnings: Warnings,
    pub platform: Arc<Platform>,
    pub owns_machine: bool,
    pub manages_network: bool,
    pub boot_disk: MaybeBootDisk,
}

/// What exists with or without a config. Dropping it ends the API and the tasks, and gives up the
/// lock.
pub struct Daemon {
    pub source: ConfigSource,
    pub store: Store,
    pub inbox: Inbox,
    pub outputs: Outputs,
    pub counters: Counters,

    paths: Paths,
    platform: Arc<Platform>,
    /// The config that was on disk at the start.
    initial_config: Option<Config>,
    facts: HostFacts,
    /// What a partial config asks for, until there is a whole one.
    interim_network: watch::Sender<Network>,
    wake: Wake,
    callers: Callers,
    warnings: Warnings,
    snapshots: watch::Sender<SnapshotStatuses>,
    kubernetes: watch::Sender<Summary>,
    is_terminating: watch::Sender<bool>,

    host_tasks: JoinSet<()>,
    api: JoinSet<()>,
    _lock: File,
}

impl Daemon {
    pub fn start(startup: Startup) -> Result<Daemon, StartError> {
        let paths = startup.paths;
        let mut source = ConfigSource::new(&paths, startup.config_file);
        let initial_config = source.load()?;
        let lock = lock(&paths)?;
        let store = Store::open(&paths)?;
        source.move_displaced_aside();
        // These hold the whole cluster's secrets, and nothing will ask for them now.
        disk::remove_tree(&paths.rehearsal()).ok();
        disk::remove_tree(&paths.upload().with_file_name("")).ok();
        // A request to encrypt the partition holds only while nothing is stored on that.
        let request = paths.partition_request();
        disk::optional(fs::remove_file(&request)).at("delete", &request)?;
        let node = store.stored().node;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), %node, "quorumd is starting");

        // The config and the facts are known before the network's files are written. Otherwise a
        // restart would take those files away for a moment.
        let outputs = Outputs::new(Status::starting(node));
        outputs
            .config
            .send_replace(initial_config.clone().map(Arc::new));
        outputs.passed_config.send_replace(source.load_passed());
        startup.platform.cloud.follow(outputs.config.subscribe());
        let facts = HostFacts::load(startup.platform.clone(), &paths);

        let (commands, inbox) = Commands::channel();
        let wake = Wake::default();
        let mut daemon = Daemon {
            source,
            store,
            inbox,
            outputs,
            counters: Counters::default(),
            paths,
            platform: startup.platform,
            initial_config,
            facts,
            callers: Callers::new(wake.clone()),
            wake,
            warnings: startup.warnings,
            interim_network: watch::Sender::default(),
            snapshots: watch::Sender::default(),
            kubernetes: watch::Sender::default(),
            is_terminating: watch::Sender::default(),
            host_tasks: JoinSet::new(),
            api: JoinSet::new(),
            _lock: lock,
        };
        daemon.announce_fall_back(&startup.boot_disk);
        let machine = api::Machine {
            paths: daemon.paths.clone(),
            cloud: daemon.platform.cloud.clone(),
            etcd: startup.etcd,
            is_owned: startup.owns_machine,
            boot_disk: startup.boot_disk,
            started: SystemTime::now(),
        };
        daemon.start_api(machine, commands, startup.log)?;
        daemon.start_host_tasks(startup.manages_network);
        Ok(daemon)
    }

    /// talosctl would otherwise take the old slot's readiness for the success of its upgrade.
    fn announce_fall_back(&self, boot_disk: &MaybeBootDisk) {
        if let Ok(disk) = boot_disk
            && let Some(fell_back) = disk.take_awaited_failure()
        {
            let account = fell_back.to_string();
            self.outputs
                .events
                .push(Event::now(EventKind::FellBack { account }));
        }
    }

    fn start_api(
        &mut self,
        machine: api::Machine,
        commands: Commands,
        log: Ring<String>,
    ) -> Result<(), StartError> {
        let outputs = &self.outputs;
        let node = api::Node {
            machine,
            view: api::View {
                config: outputs.config.subscribe(),
                passed_config: outputs.passed_config.subscribe(),
                credentials: outputs.credentials.subscribe(),
                status: outputs.status.subscribe(),
                report: outputs.report.subscribe(),
                liveness: outputs.heartbeat.liveness(),
                events: outputs.events.clone(),
                log,
            },
            etcd: outputs.own_etcd(),
            commands,
            callers: self.callers.clone(),
            wake: self.wake.clone(),
            talos_upgrade: Default::default(),
        };
        self.api = api::serve(node, outputs.server_tls.subscribe(), self.warnings.clone())?;
        Ok(())
    }

    /// The tasks that need no config.
    fn start_host_tasks(&mut self, manages_network: bool) {
        let outputs = &self.outputs;
        self.host_tasks
            .spawn(watchdog::feed(outputs.heartbeat.liveness()));
        if self.platform.cloud.is_aws {
            let hook = TerminationHook {
                cloud: self.platform.cloud.clone(),
                config: outputs.config.subscribe(),
                is_terminating: self.is_terminating.clone(),
                verdict: outputs.termination.subscribe(),
                wake: self.wake.clone(),
                warnings: self.warnings.clone(),
            };
            self.host_tasks.spawn(hook.follow());
        }
        if manages_network {
            let sources = networkd::Sources {
                config: outputs.config.subscribe(),
                interim: self.interim_network.subscribe(),
                facts: self.facts.latest.subscribe(),
                platform: self.platform.clone(),
            };
            self.host_tasks.spawn(networkd::follow(
                self.paths.systemd(),
                sources,
                self.warnings.clone(),
            ));
        }
    }

    /// Returns once the firewall is in place, or has failed to load.
    pub async fn start_firewall(&mut self, config: &Config, is_managed: bool) {
        let stored = self.store.stored();
        let own = stored.role.membership().map(|own| own.member);
        let mut fellows = stored.members.clone();
        fellows.retain(|member| Some(member.id) != own);

        let path = is_managed.then(|| self.paths.firewall());
        let keeper =
            firewall::Keeper::start(path, &config.firewall, fellows, self.warnings.clone()).await;
        let outputs = &self.outputs;
        let following = keeper.follow(outputs.config.subscribe(), outputs.status.subscribe());
        self.host_tasks.spawn(following);
    }

    /// Starts the tasks that run only beside the loop. They end when the result is dropped.
    pub fn cluster_tasks(&self) -> JoinSet<()> {
        let outputs = &self.outputs;
        let scheduler = Scheduler {
            paths: self.paths.clone(),
            cloud: self.platform.cloud.clone(),
            config: outputs.config.subscribe(),
            status: outputs.status.subscribe(),
            etcd: outputs.own_etcd(),
            stores: self.snapshots.clone(),
            counters: self.counters.clone(),
        };
        let sources = metrics::Sources {
            config: outputs.config.subscribe(),
            credentials: outputs.credentials.subscribe(),
            status: outputs.status.subscribe(),
            liveness: outputs.heartbeat.liveness(),
            counters: self.counters.clone(),
        };
        let mut tasks = JoinSet::new();
        tasks.spawn(errand::apart(scheduler.run()));
        tasks.spawn(metrics::serve(sources, self.warnings.clone()));
        tasks
    }

    /// The errand ends once the agent is stopping, and the programs have stopped.
    pub fn start_kubernetes(&self, programs: Option<PathBuf>) -> Errand<()> {
        let links = kubernetes::Links {
            paths: self.paths.clone(),
            programs,
            situation: self.outputs.situation.subscribe(),
            summary: self.kubernetes.clone(),
            wake: self.wake.clone(),
            warnings: self.warnings.clone(),
        };
        let mut is_stopping = self.outputs.is_stopping.subscribe();
        let stop = async move {
            // An agent that fails says nothing, and leaves the programs to the next.
            if is_stopping
                .wait_for(|is_stopping| *is_stopping)
                .await
                .is_err()
            {
                std::future::pending().await
            }
        };
        Errand::start(async { ControlPlane::new(links).run(stop).await })
    }

    /// The loop's ends of the channels.
    pub fn inputs(&self) -> Inputs {
        Inputs {
            wake: self.wake.clone(),
            callers: self.callers.clone(),
            facts: self.facts.latest.subscribe(),
            snapshots: self.snapshots.subscribe(),
            kubernetes: self.kubernetes.subscribe(),
            is_terminating: self.is_terminating.subscribe(),
            warnings: self.warnings.clone(),
        }
    }

    /// Returns the config that was on disk, or waits for one from the platform or an operator.
    pub async fn obtain_config(
        &mut self,
        purpose: Purpose<'_>,
        signals: &mut Signals,
    ) -> Result<Outcome, StartError> {
        if let Some(config) = self.initial_config.take() {
            let refresh = self
                .facts
                .clone()
                .refresh_until_answered(self.warnings.clone());
            self.host_tasks.spawn(refresh);
            return Ok(Outcome::Configured(Box::new(config)));
        }
        let maintenance = Maintenance {
            purpose,
            stored: self.store.stored(),
            paths: &self.paths,
            source: &self.source,
            platform: &self.platform,
            facts: &self.facts,
            interim_network: &self.interim_network,
            outputs: &self.outputs,
            warnings: &self.warnings,
        };
        maintenance.wait_for_config(&mut self.inbox, signals).await
    }
}

/// Held until the agent ends, however it ends.
fn lock(paths: &Paths) -> Result<File, StartError> {
    disk::make_dir(&paths.run(), 0o755)?;
    let path = paths.run().join("agent.lock");
    let file = File::options()
        .append(true)
        .create(true)
        // Nobody else may open it, since a reader could take the lock too.
        .mode(0o600)
        .open(&path)
        .at("open", &path)?;
    file.try_lock()
        .map_err(|_| StartError::AlreadyRunning(paths.run()))?;
    Ok(file)
}
