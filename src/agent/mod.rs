//! The loop: refresh, observe, plan, publish, act. An event only means "look again".
//!
//! [`Agent`] holds the parts, and each stage of a tick has a file: `refresh`, `observe`, `publish`
//! and `execute`. Whatever touches the disk goes through `disk_work`, so that the loop outlasts a
//! disk that hangs.

mod certificates;
mod change_log;
pub mod channels;
mod clock;
mod config_source;
mod defragment;
mod disk_work;
mod execute;
mod failed_step;
mod job;
mod kubernetes;
mod local_etcd;
mod network;
mod observe;
mod offers;
mod power;
mod probe;
mod publish;
mod reconfigure;
mod recovery;
mod refresh;
mod relay;
mod request;
mod settings;
mod shutdown;
mod signals;
mod store;

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use certificates::CertManager;
pub use change_log::ChangeLog;
use channels::{ApplyError, Command, Inbox, Inputs, Outputs};
use clock::Clock;
pub use clock::wall_millis;
pub use config_source::{ConfigError, ConfigSource};
use defragment::Defragmenter;
use disk_work::{DiskStep, Premise};
use failed_step::FailedStep;
pub use local_etcd::VOTER_GRACE;
use local_etcd::{DISK_PATIENCE, LocalEtcd};
use network::Network;
use offers::Offers;
pub use power::{Erase, Power, PowerAction, PowerSwitch, ask_systemd, erase};
use probe::{Pace, ProbeLinks, end_of_pause};
use recovery::Recovering;
use request::PendingRequest;
use settings::Settings;
pub use signals::Signals;
pub use store::{Store, StoreError};
use tokio::sync::oneshot;

use crate::{
    backup::RestoreSource,
    cloud::Cloud,
    config::Config,
    counters::{Action, Counters},
    errand,
    etcd::offline,
    model::{Observation, Operation, Process, Recovery, Staging, Token},
    paths::Paths,
    plan::{Answer, Outlook, Plan, Planner},
    random,
    slots::MaybeBootDisk,
    volume::Record,
};

/// What is fixed about the machine for as long as the agent runs.
pub struct Machine {
    pub paths: Paths,
    pub cloud: Arc<Cloud>,
    /// The etcd binary that is installed.
    pub etcd: PathBuf,
    /// The agent writes systemd's network files.
    pub manages_network: bool,
    pub boot_disk: MaybeBootDisk,
    /// `None` outside the image.
    pub partition: Option<Record>,
}

pub struct Agent {
    machine: Machine,
    clock: Clock,
    /// Tells this run of the agent from any other with the same disk.
    instance: Token,
    inputs: Inputs,
    outputs: Outputs,
    counters: Counters,

    source: ConfigSource,
    settings: Settings,
    offers: Offers,

    store: Store,
    planner: Planner,
    /// The planner's summary of the cluster, as of the last tick.
    outlook: Outlook,
    pending: Option<PendingRequest>,
    failed_step: Option<FailedStep>,
    /// A step that has yet to come back from the disk. No other is taken meanwhile.
    disk_step: Option<DiskStep>,
    /// How things stood when the latest look began.
    premise: Option<Premise>,
    /// Set by the step that ends the loop.
    power_action: Option<PowerAction>,

    network: Network,
    certificates: CertManager,
    etcd: LocalEtcd,
    defragmenter: Defragmenter,

    change_log: ChangeLog,
    written_endpoints: String,
}

/// What an agent takes over from the daemon.
pub struct Parts {
    pub machine: Machine,
    pub source: ConfigSource,
    pub store: Store,
    pub inputs: Inputs,
    pub outputs: Outputs,
    pub counters: Counters,
}

/// How the loop ended. By then etcd has stopped.
pub struct Stopped {
    pub store: Store,
    /// What is to become of the machine. `None` after a signal.
    pub power_action: Option<PowerAction>,
}

impl Agent {
    /// Fails only if netlink does.
    pub async fn new(config: Config, parts: Parts) -> io::Result<Agent> {
        let Parts {
            machine,
            source,
            store,
            inputs,
            outputs,
            counters,
        } = parts;
        let config = Arc::new(config);
        outputs.config.send_replace(Some(config.clone()));

        let clock = Clock::start();
        let stored = store.stored();
        let settings = Settings::new(config, &inputs.facts.borrow(), stored.node);
        let last_known = stored.members.iter().map(|member| (member.clone(), false));
        let outlook = Outlook {
            members: last_known.collect(),
            ..Outlook::default()
        };
        let probe_links = ProbeLinks {
            credentials: outputs.credentials.subscribe(),
            own_report: outputs.report.subscribe(),
            counters: counters.clone(),
            wake: inputs.wake.clone(),
            clock,
        };
        Ok(Agent {
            network: Network::new(probe_links, machine.cloud.clone()).await?,
            certificates: CertManager::new(machine.paths.pki()),
            etcd: LocalEtcd::new(
                machine.etcd.clone(),
                &machine.paths,
                inputs.wake.clone(),
                clock,
            ),
            defragmenter: Defragmenter::new(outputs.own_etcd(), inputs.wake.clone()),
            machine,
            clock,
            instance: random::token(),
            inputs,
            outputs,
            counters,
            source,
            settings,
            offers: Offers::default(),
            store,
            planner: Planner::default(),
            outlook,
            pending: None,
            failed_step: None,
            disk_step: None,
            premise: None,
            power_action: None,
            change_log: ChangeLog::default(),
            written_endpoints: String::new(),
        })
    }

    pub async fn run(mut self, mut inbox: Inbox, mut signals: Signals) -> Stopped {
        while self.power_action.is_none() {
            let pause = self.tick().await;
            // A step may ask for a power action here, and a command may below.
            if self.power_action.is_some() {
                break;
            }
            let takes_commands = self.pending.is_none() && self.offers.applied.is_none();
            tokio::select! {
                biased;
                () = signals.stop.wait() => break,
                _ = signals.reload.recv() => self.reload().await,
                Some(command) = inbox.recv(), if takes_commands => self.obey(command).await,
                () = self.etcd.news() => {}
                () = DiskStep::ended(&mut self.disk_step) => {}
                Ok(()) = self.network.addresses.changed() => self.network.reprobe(),
                () = self.inputs.wake.notified() => {}
                () = tokio::time::sleep(pause), if !pause.is_zero() => {}
                () = tokio::task::yield_now(), if pause.is_zero() => {}
            }
        }
        self.shut_down().await;
        Stopped {
            store: self.store,
            power_action: self.power_action,
        }
    }

    /// Goes once round the loop. Returns how long the next tick can wait if nothing happens.
    async fn tick(&mut self) -> Duration {
        self.outputs.heartbeat.note_tick();
        self.finish_late_store().await;
        let refreshed = self.refresh().await;
        let Some(seen) = refreshed.and_then(|refreshed| self.observe(refreshed)) else {
            self.await_first_look();
            return Pace::BRISK.tick;
        };
        let plan = self.plan(&seen);
        self.etcd.notice(&plan.report, seen.now);
        self.publish(&seen, &plan);

        self.notice_passed_config(&plan).await;
        if self.review_offers(&seen).await {
            return Duration::ZERO;
        }
        self.answer(&seen, &plan);
        let pace = Pace::choose(&plan, seen.now.since(self.network.changed_at));
        self.network.probes.set_pace(pace);
        // An etcd that is being started has its relay already, and is not known to run yet.
        if self.disk_step.is_none() {
            self.etcd.tend_relay(&self.outlook.routes).await;
        }

        let Some(step) = plan.step else {
            return idle_pause(&seen, pace);
        };
        if let Some(failed) = &self.failed_step
            && let Some(delay) = failed.delay_for(&step, seen.now)
        {
            return delay;
        }
        self.execute(step).await;
        Duration::ZERO
    }

    /// There is no plan before the disk has answered once, so operators are told of the disk.
    fn await_first_look(&mut self) {
        let Some(blocker) = self.disk_hang() else {
            return;
        };
        if let Some(pending) = self.pending.take() {
            let refusal = Answer::Refused(blocker.message.clone());
            pending.reply.send(refusal).ok();
        }
        if let Some(applied) = self.offers.applied.take() {
            applied.reply.send(Err(ApplyError::DiskHangs)).ok();
        }
        self.publish_only(blocker);
    }

    fn plan(&mut self, seen: &Observation) -> Plan {
        let stored = self.store.stored();
        let mut plan = self.planner.next(stored, seen);
        self.outlook = self.planner.outlook(stored, seen);

        // What is known of the disk is out of date, so the plan is good only for its report.
        if self.waits_for_disk() {
            plan.step = None;
            plan.answer = None;
            plan.blocker = self.disk_hang().or(plan.blocker);
            return plan;
        }

        self.failed_step
            .take_if(|failed| failed.is_outdated(plan.step.as_ref(), seen.now));
        if let Some(blocker) = self.failed_step.as_ref().and_then(FailedStep::blocker) {
            // A fault of the node, such as a full disk, is the likelier cause of the failure.
            plan.blocker = Some(seen.local.fault.as_ref().unwrap_or(blocker).clone());
        }
        plan
    }

    async fn obey(&mut self, command: Command) {
        if command.is_abandoned() {
            return;
        }
        match command {
            Command::Operate(operation, reply) => {
                self.accept(PendingRequest::new(operation, reply, self.clock.now()));
            }
            Command::Apply(new, reply) => self.apply(*new, reply).await,
            Command::Recover {
                source,
                recovery,
                reply,
            } => self.accept_recovery(source, recovery, reply).await,
            Command::PowerDown(action) => self.power_action = Some(action),
        }
    }

    fn accept(&mut self, request: PendingRequest) {
        self.pending = Some(request);
        self.network.reprobe();
    }

    async fn accept_recovery(
        &mut self,
        source: RestoreSource,
        recovery: Recovery,
        reply: oneshot::Sender<Answer>,
    ) {
        // A node that cannot restore at all says so before the operator confirms, or etcd is
        // stopped.
        if let Some(binary) = self.etcd.installed().cloned()
            && let Some(Err(error)) =
                errand::bounded(DISK_PATIENCE, move || offline::restorer(&binary)).await
        {
            reply.send(Answer::Refused(error.to_string())).ok();
            return;
        }
        let mut request =
            PendingRequest::new(Operation::Recover(recovery), reply, self.clock.now());
        request.recovering = Some(Recovering::new(source, self.inputs.wake.clone()));
        self.accept(request);
    }

    fn recovering(&mut self) -> Option<&mut Recovering> {
        self.pending.as_mut()?.recovering.as_mut()
    }

    /// Answers the operator's request, once it is done, refused or overdue.
    fn answer(&mut self, seen: &Observation, plan: &Plan) {
        let Some(mut pending) = self.pending.take() else {
            return;
        };
        if pending.is_abandoned_pause() {
            // Nobody waits for the answer, so the request is dropped.
            return;
        }
        let Some(answer) = pending.answer_from(seen, plan) else {
            self.pending = Some(pending);
            return;
        };

        tracing::info!(?answer, "answered the operator");
        if pending.recovering.is_some() && seen.local.staging != Staging::Idle {
            let has_worked = matches!(answer, Answer::Done(_));
            self.counters.acted(Action::Recover, has_worked);
        }
        // The operator may have stopped waiting.
        pending.reply.send(answer).ok();
        self.inputs.wake.notify_one();
    }
}

/// With no step to take, the loop waits for its pace, or less if etcd may be started again before
/// that.
fn idle_pause(seen: &Observation, pace: Pace) -> Duration {
    match seen.local.process {
        Process::Stopped { retry_at } if retry_at > seen.now => {
            retry_at.since(seen.now).min(pace.tick)
        }
        _ => end_of_pause(seen.now, pace.tick).since(seen.now),
    }
}
