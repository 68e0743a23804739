//! A node that has no config. It asks its platform for one. If that certainly has none, and the
//! node has nothing to lose, it takes one from anyone.

use std::{fs, ops::ControlFlow, path::Path, pin::pin, sync::Arc, time::Duration};

use rustls::ServerConfig;
use tokio::sync::watch;

use super::{error::StartError, facts::HostFacts};
use crate::{
    agent::{
        ChangeLog, ConfigSource, PowerAction, Signals,
        channels::{Command, Inbox, Outputs},
    },
    backoff::Backoff,
    config::{Config, PartialConfig, Problem},
    disk,
    etcd::DataDir,
    host::install,
    model::{Blocker, Data, Operation, Phase, Stored},
    net::{HostNames, Network},
    paths::Paths,
    pki,
    plan::{
        Answer,
        unconfigured::{self, Trouble},
    },
    platform::{Platform, PlatformError},
    status::Status,
    warnings::Warnings,
};

const PARTIAL_SUBJECT: &str = "partial-config";
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// How often a node looks again when there is certainly no config.
const POLL: Duration = Duration::from_secs(1);

/// What the config is wanted for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To run this etcd binary.
    Run { etcd: &'a Path },
    /// For the disk that it names. It is then handed on to the agent that starts next.
    Install,
}

pub enum Outcome {
    Configured(Box<Config>),
    Stopped(Option<PowerAction>),
}

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("the config cannot be fetched: {0}")]
    Platform(#[from] PlatformError),
    #[error("the platform's config is not valid: {0}")]
    Invalid(Problem),
}

/// When to look for a config next, and where.
#[derive(Clone, Copy)]
struct Look {
    after: Duration,
    asks_platform: bool,
}

/// What lasts from one look to the next.
#[derive(Default)]
struct MaintenanceState {
    change_log: ChangeLog,
    /// Made once, so that the fingerprint on the console stays true.
    open_port: Option<OpenPort>,
}

#[derive(Clone)]
struct OpenPort {
    tls: Arc<ServerConfig>,
    fingerprint: String,
}

pub struct Maintenance<'a> {
    pub purpose: Purpose<'a>,
    pub stored: &'a Stored,
    pub paths: &'a Paths,
    pub source: &'a ConfigSource,
    pub platform: &'a Platform,
    pub facts: &'a HostFacts,
    /// It has no receiver unless this agent sets up the network.
    pub interim_network: &'a watch::Sender<Network>,
    pub outputs: &'a Outputs,
    pub warnings: &'a Warnings,
}

impl Maintenance<'_> {
    pub async fn wait_for_config(
        &self,
        inbox: &mut Inbox,
        signals: &mut Signals,
    ) -> Result<Outcome, StartError> {
        let mut state = MaintenanceState::default();
        let mut retries = RETRIES;
        let mut looking = pin!(self.look(Look {
            after: Duration::ZERO,
            asks_platform: true,
        }));
        let outcome = loop {
            tokio::select! {
                () = signals.stop.wait() => break Outcome::Stopped(None),
                Some(command) = inbox.recv() => {
                    // A data volume may be mounted late.
                    if self.is_open() {
                        self.show(&mut state, None)?;
                    }
                    if let Some(outcome) = self.obey(command).await {
                        break outcome;
                    }
                }
                found = &mut looking => {
                    let trouble = match self.consider(found).await? {
                        ControlFlow::Break(outcome) => break outcome,
                        ControlFlow::Continue(trouble) => trouble,
                    };
                    looking.set(self.look(self.next_look(trouble.as_ref(), &mut retries)));
                    self.show(&mut state, trouble.as_ref())?;
                }
            }
        };

        if let Outcome::Configured(_) = outcome {
            self.warnings.clear(PARTIAL_SUBJECT);
            self.outputs.server_tls.send_replace(None);
            let status = Status::starting(self.stored.node);
            self.outputs.status.send_replace(Arc::new(status));
        }
        Ok(outcome)
    }

    pub(super) fn is_open(&self) -> bool {
        self.outputs.status.borrow().phase == Phase::Maintenance
    }

    fn has_partial_config(&self) -> bool {
        *self.interim_network.borrow() != Network::default()
    }

    fn next_look(&self, trouble: Option<&Trouble>, retries: &mut Backoff) -> Look {
        let retry_pause = retries.next_pause();
        match trouble {
            Some(_) => Look {
                after: retry_pause,
                asks_platform: true,
            },
            // A cloud's answer will not change, but a volume may still be plugged in.
            None => Look {
                after: POLL,
                asks_platform: !self.platform.is_cloud() && !self.has_partial_config(),
            },
        }
    }

    async fn look(&self, look: Look) -> Result<Option<Config>, FetchError> {
        tokio::time::sleep(look.after).await;
        if !look.asks_platform {
            return Ok(None);
        }
        self.facts.refresh().await?;
        let Some(text) = self.platform.config().await? else {
            return Ok(None);
        };
        // A volume may have appeared just after it was asked for its facts.
        self.facts.refresh().await?;
        if let Some(partial) = PartialConfig::parse(&text).map_err(FetchError::Invalid)? {
            self.apply_partial(partial);
            return Ok(None);
        }
        let config = Config::parse(&text).map_err(FetchError::Invalid)?;
        Ok(Some(config))
    }

    /// As in Talos, the network of a partial config holds until a whole config replaces it.
    fn apply_partial(&self, partial: PartialConfig) {
        let mut warning = if self.interim_network.is_closed() {
            "the platform's config has no machine section, and only sets up the network, which this agent leaves alone"
                .to_owned()
        } else {
            "the platform's config has no machine section, and only sets up the network; repeat its documents in the config that you apply".to_owned()
        };
        for problem in &partial.warnings {
            warning += &format!("; {problem}");
        }
        self.warnings.set(PARTIAL_SUBJECT, warning);
        self.interim_network.send_if_modified(|network| {
            let has_changed = *network != partial.network;
            *network = partial.network;
            has_changed
        });
    }

    /// Ends the wait if a look has found a config, or else gives the trouble that it met.
    async fn consider(
        &self,
        found: Result<Option<Config>, FetchError>,
    ) -> Result<ControlFlow<Outcome, Option<Trouble>>, StartError> {
        // Another program may have put a config in place, or made the partition.
        if let Some(config) = self.source.load()? {
            return Ok(ControlFlow::Break(Outcome::Configured(Box::new(config))));
        }
        if matches!(self.purpose, Purpose::Install) && install::has_state_partition() {
            return Ok(ControlFlow::Break(Outcome::Stopped(None)));
        }

        let trouble = match found {
            Ok(Some(config)) => match self.accept(config).await {
                Ok(outcome) => return Ok(ControlFlow::Break(outcome)),
                Err(error) => Some(Trouble::Disk(error.to_string())),
            },
            Ok(None) => None,
            Err(error) => Some(Trouble::Source(error.to_string())),
        };
        Ok(ControlFlow::Continue(trouble))
    }

    /// Returns an outcome if the command ends the wait.
    async fn obey(&self, command: Command) -> Option<Outcome> {
        let (reply, answer) = match command {
            Command::PowerDown(action) => return Some(Outcome::Stopped(Some(action))),
            Command::Apply(new, reply) => {
                let (answer, outcome) = match self.apply(*new).await {
                    Ok(outcome) => (Ok(account_of(outcome.as_ref()).to_owned()), outcome),
                    Err(error) => (Err(error), None),
                };
                reply.send(answer).ok();
                return outcome;
            }
            Command::Operate(Operation::Vacate, reply) => {
                (reply, Answer::Done("this node has no member".to_owned()))
            }
            Command::Operate(_, reply) | Command::Recover { reply, .. } => {
                (reply, Answer::Refused("this node has no config".to_owned()))
            }
        };
        reply.send(answer).ok();
        None
    }

    /// Publishes the status, and opens or closes port 50000 as the planner says.
    fn show(
        &self,
        state: &mut MaintenanceState,
        trouble: Option<&Trouble>,
    ) -> Result<(), StartError> {
        if let Some(refusal) = unconfigured::refusal(trouble, has_anything_to_lose(self.paths)) {
            self.publish(state, Phase::Waiting, refusal);
            self.outputs.server_tls.send_replace(None);
            return Ok(());
        }

        let OpenPort { tls, fingerprint } = state.open_port()?;
        if state.change_log.is_news(&fingerprint) {
            tracing::info!(
                fingerprint,
                "in maintenance mode: anyone who reaches port 50000 may configure this node"
            );
        }
        let invitation = unconfigured::invitation(&fingerprint);
        self.publish(state, Phase::Maintenance, invitation);
        self.outputs.server_tls.send_replace(Some(tls));
        Ok(())
    }

    fn publish(&self, state: &mut MaintenanceState, phase: Phase, blocker: Blocker) {
        let hostname = self.facts.latest.borrow().hostname.clone();
        let status = Status {
            name: HostNames::of_this_host(hostname.as_deref(), self.stored.node).short,
            warnings: self.warnings.all(),
            ..Status::bare(phase, self.stored.node, blocker)
        };
        state.change_log.follow(&status, &self.outputs.events);
        self.outputs.status.send_replace(Arc::new(status));
    }
}

impl MaintenanceState {
    fn open_port(&mut self) -> Result<OpenPort, pki::PkiError> {
        if let Some(port) = &self.open_port {
            return Ok(port.clone());
        }
        let (tls, fingerprint) = pki::open_server()?;
        Ok(self.open_port.insert(OpenPort { tls, fingerprint }).clone())
    }
}

/// What to tell the operator who has applied a config.
fn account_of(outcome: Option<&Outcome>) -> &'static str {
    match outcome {
        None => "Dry run: the config is valid, and nothing was changed.",
        Some(Outcome::Configured(_)) => "Applied without a reboot: maintenance mode has ended.",
        Some(Outcome::Stopped(_)) => {
            "Applied: the node encrypts its disk, and then stores the config and starts."
        }
    }
}

/// Whatever cannot be inspected may be something.
pub(super) fn has_anything_to_lose(paths: &Paths) -> bool {
    let folders = [
        paths.set_aside(),
        paths.set_aside_in_data(),
        paths.snapshots(),
        paths.staging(),
    ];
    DataDir::new(paths).inspect() != Data::Empty
        || !folders.iter().all(|folder| is_certainly_empty(folder))
}

fn is_certainly_empty(folder: &Path) -> bool {
    match disk::optional(fs::read_dir(folder)) {
        Ok(Some(mut entries)) => entries.next().is_none(),
        Ok(None) => true,
        Err(_) => false,
    }
}
