//! The loop: observe, plan, act. An event only means "look again".

mod certificates;
mod change_log;
mod clock;
mod config_source;
mod contents;
mod execute;
mod handle;
mod observe;
mod offers;
mod power;
mod probe;
mod publish;
mod relay;
mod setups;
mod signals;
mod store;
mod work;

use std::{path::PathBuf, sync::Arc, time::Duration};

use certificates::CertManager;
pub use change_log::ChangeLog;
use clock::Clock;
pub use config_source::{ConfigError, ConfigSource};
use contents::LogScan;
use execute::FailedStep;
pub use execute::VOTER_GRACE;
pub use handle::{Command, Event, EventKind, Handle};
use offers::Offers;
pub use offers::{ApplyError, NewConfig};
pub use power::{Erase, Power, PowerAction, PowerSwitch, ask_systemd, erase};
use probe::{OWN_ETCD, Pace, Probes};
use relay::Relay;
use setups::Setups;
pub use signals::Signals;
pub use store::{Store, StoreError};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use work::{Extent, Recovering};

use crate::{
    backup::RestoreSource,
    config::Config,
    discovery::Discoverer,
    etcd::{Binaries, DataDir, Supervisor},
    model::{
        Cas, Data, Moment, Observation, Operation, Process, Recovery, Request, Staging, Token,
    },
    net::{Address, HostNames},
    plan::{Answer, Outlook, Plan, Planner},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Agent {
    config: Arc<Config>,
    cas: Cas,
    source: ConfigSource,
    manages_network: bool,
    offers: Offers,
    /// An operator has given the same config again, and the planner has yet to hear of it.
    asks_again: bool,
    /// Set by the step that ends the loop.
    ending: Option<PowerAction>,
    clock: Clock,
    instance: Token,
    handle: Arc<Handle>,

    pub store: Store,
    planner: Planner,
    outlook: Outlook,
    request: Option<(Request, oneshot::Sender<Answer>)>,
    /// When the request was received or, if later, when work for it was last under way.
    request_since: Moment,
    recovering: Option<Recovering>,
    extent: Extent,
    defragmentation: JoinSet<Result<(), String>>,
    defragment_error: Option<String>,
    failed_step: Option<FailedStep>,
    changed_at: Moment,

    addresses: watch::Receiver<Vec<Address>>,
    advertised: Vec<std::net::IpAddr>,
    names: HostNames,
    certificates: CertManager,
    discoverer: Discoverer,
    probes: Probes,

    binaries: Binaries,
    setups: Setups,
    etcd: Supervisor,
    data_dir: DataDir,
    data: Data,
    log_scan: Option<LogScan>,
    relay: Option<Relay>,

    change_log: ChangeLog,
    endpoints: String,
}

impl Agent {
    /// Returns once etcd has stopped, with what is to become of the machine.
    pub async fn run(
        &mut self,
        mut commands: mpsc::Receiver<Command>,
        mut signals: Signals,
    ) -> Option<PowerAction> {
        let ending = loop {
            let pause = self.tick().await;
            if self.ending.is_some() {
                break self.ending;
            }
            tokio::select! {
                biased;
                () = signals.stop.wait() => break None,
                _ = signals.reload.recv() => self.reload(),
                Some(command) = commands.recv(), if self.request.is_none() && !self.offers.is_busy() => match command {
                    command if command.is_abandoned() => {}
                    Command::Operation(operation, reply) => self.accept(operation, reply),
                    Command::Apply(new, reply) => self.apply(*new, reply).await,
                    Command::Recover { origin, recovery, reply } => self.accept_recovery(origin, recovery, reply),
                    Command::End(ending) => break Some(ending),
                },
                () = self.etcd.ended() => {}
                Ok(()) = self.addresses.changed() => self.reprobe(),
                () = self.handle.wake.notified() => {}
                () = tokio::time::sleep(pause), if !pause.is_zero() => {}
                () = tokio::task::yield_now(), if pause.is_zero() => {}
            }
        };
        self.shut_down().await;
        ending
    }

    /// Returns how long the next turn can wait if nothing happens.
    async fn tick(&mut self) -> Duration {
        self.handle
            .heartbeat
            .send_replace(Some(tokio::time::Instant::now()));
        let seen = self.observe().await;
        let mut plan = self.planner.next(self.store.stored(), &seen);
        self.outlook = self.planner.outlook(self.store.stored(), &seen);
        self.failed_step.take_if(|failed_step| {
            !plan
                .step
                .as_ref()
                .is_some_and(|step| failed_step.is_about(step))
                && failed_step.is_old(seen.now)
        });
        if let Some(blocker) = self
            .failed_step
            .as_ref()
            .and_then(|failed_step| failed_step.blocker.clone())
        {
            plan.blocker = seen.local.fault.clone().or(Some(blocker));
        }
        self.publish(&seen, &plan);
        if self.review_offers(&seen) {
            return Duration::ZERO;
        }
        self.answer(&seen, &plan);
        let pace = Pace::choose(&plan, seen.now.since(self.changed_at));
        self.probes.set_pace(pace);
        self.tend_relay().await;

        match (plan.step, self.failed_step.as_ref()) {
            (Some(step), Some(failed_step))
                if failed_step.is_about(&step) && failed_step.retry_at > seen.now =>
            {
                failed_step.retry_at.since(seen.now)
            }
            (Some(step), _) => {
                self.execute(step).await;
                Duration::ZERO
            }
            (None, _) => match seen.local.process {
                Process::Stopped { retry_at } if retry_at > seen.now => {
                    retry_at.since(seen.now).min(pace.tick)
                }
                _ => pace.tick,
            },
        }
    }

    /// Something has changed, so everything is asked again, and briskly for a while.
    fn reprobe(&mut self) {
        self.changed_at = self.clock.now();
        self.probes.poke(None);
    }

    fn accept(&mut self, operation: Operation, reply: oneshot::Sender<Answer>) {
        tracing::info!(?operation, "an operator's request");
        self.request = Some((
            Request {
                operation,
                token: crate::random::token(),
                received: self.clock.now(),
            },
            reply,
        ));
        self.request_since = self.clock.now();
        self.reprobe();
    }

    fn accept_recovery(
        &mut self,
        origin: RestoreSource,
        recovery: Recovery,
        reply: oneshot::Sender<Answer>,
    ) {
        if let Some(reason) = self.lacks_restorer() {
            return drop(reply.send(Answer::Refused(reason)));
        }
        self.accept(Operation::Recover(recovery), reply);
        self.recovering = Some(Recovering::from(origin));
    }

    fn answer(&mut self, seen: &Observation, plan: &Plan) {
        if matches!(seen.local.staging, Staging::Working(_)) {
            self.request_since = seen.now;
        }
        // Nobody would expect a pause that they have stopped waiting for.
        let is_pause = |operation| matches!(operation, Operation::Defragment | Operation::Reboot);
        self.request
            .take_if(|(request, reply)| is_pause(request.operation) && reply.is_closed());
        let overdue = seen
            .request
            .filter(|_| seen.now.since(self.request_since) >= REQUEST_TIMEOUT)
            .map(|_| {
                let reason = plan
                    .blocker
                    .as_ref()
                    .map_or("etcd has not agreed", |blocker| &blocker.message);
                Answer::Refused(format!(
                    "not done after {REQUEST_TIMEOUT:?}: {reason}. See status before you try again."
                ))
            });
        if let Some(answer) = plan.answer.clone().or(overdue)
            && let Some((_, reply)) = self.request.take()
        {
            tracing::info!(?answer, "answered the operator");
            if self.recovering.take().is_some() && seen.local.staging != Staging::Idle {
                self.handle
                    .counters
                    .acted("recover", matches!(answer, Answer::Done(_)));
            }
            // The operator may have stopped waiting.
            reply.send(answer).ok();
            self.handle.wake.notify_one();
        }
    }
}

pub async fn assemble(
    handle: Arc<Handle>,
    config: Arc<Config>,
    source: ConfigSource,
    store: Store,
    etcd: PathBuf,
    manages_network: bool,
) -> std::io::Result<Agent> {
    handle.config.send_replace(Some(config.clone()));
    let (paths, node) = (handle.paths.clone(), store.stored().node);
    let (clock, members) = (
        Clock::start(),
        store
            .stored()
            .members
            .iter()
            .map(|it| (it.clone(), false))
            .collect(),
    );
    Ok(Agent {
        cas: config.cas(),
        config,
        source,
        manages_network,
        offers: Default::default(),
        asks_again: false,
        ending: None,
        clock,
        instance: crate::random::token(),
        store,
        planner: Default::default(),
        outlook: Outlook {
            members,
            ..Outlook::default()
        },
        request: None,
        request_since: clock.now(),
        recovering: None,
        extent: Default::default(),
        defragmentation: Default::default(),
        defragment_error: None,
        failed_step: None,
        changed_at: clock.now(),
        addresses: crate::net::watch().await?,
        advertised: Vec::new(),
        names: HostNames::choose(None, "", node),
        certificates: CertManager::new(paths.pki()),
        discoverer: Discoverer::new(handle.wake.clone(), handle.cloud.clone()),
        probes: Probes::new(handle.clone(), clock),
        binaries: Binaries::new(etcd, &paths),
        setups: Default::default(),
        etcd: Supervisor::new(&paths),
        data_dir: DataDir::new(&paths),
        data: Data::Empty,
        log_scan: None,
        relay: None,
        change_log: ChangeLog::default(),
        endpoints: String::new(),
        handle,
    })
}
