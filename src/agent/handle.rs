//! What the loop shares with the API and the probers. Each side only publishes; none waits for another.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustls::ServerConfig;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    time::Instant,
};

use super::{ApplyError, NewConfig, OWN_ETCD, PowerAction, clock::wall_millis};
use crate::{
    backup::RestoreSource,
    cloud::Cloud,
    config::Config,
    counters::Counters,
    model::{Blocker, CLIENT_PORT, Operation, Phase, Recovery, Report},
    net::Host,
    paths::Paths,
    pki::Credentials,
    plan::{Answer, Termination},
    platform::Facts,
    ring::Ring,
    rpc::{
        Channel, Target,
        proto::quorumd::{DescribeRequest, Description},
    },
    status::{SnapshotStore, Status, StoreStatus},
};

pub const REPORT_FORMAT: u32 = 1;
/// Longer than the loop's longest step, which is stopping an etcd that will not stop.
const LONGEST_TURN: Duration = Duration::from_secs(60);
const LOOK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CALLERS: usize = 64;
/// How long an agent that has called stays a hint.
const CALLER_MEMORY: Duration = Duration::from_secs(60);

/// The loop takes these one at a time.
pub enum Command {
    Operation(Operation, oneshot::Sender<Answer>),
    Apply(Box<NewConfig>, oneshot::Sender<Result<String, ApplyError>>),
    Recover {
        origin: RestoreSource,
        recovery: Recovery,
        reply: oneshot::Sender<Answer>,
    },
    End(PowerAction),
}

impl Command {
    /// Its caller gave up while it was queued, and would not expect it to happen now.
    pub fn is_abandoned(&self) -> bool {
        match self {
            Command::Operation(_, reply) | Command::Recover { reply, .. } => reply.is_closed(),
            Command::Apply(_, reply) => reply.is_closed(),
            Command::End(_) => false,
        }
    }
}

#[derive(Clone)]
pub struct Event {
    pub at: SystemTime,
    pub kind: EventKind,
}

#[derive(Clone, PartialEq)]
pub enum EventKind {
    State {
        phase: Phase,
        blocker: Option<Blocker>,
        etcd_runs: bool,
    },
    /// The machine is about to go down. `actor` names the call that asked for it.
    Stopping { actor: String },
}

pub struct Handle {
    pub paths: Paths,
    pub owns_machine: bool,
    pub started: SystemTime,
    pub log: Ring<String>,
    pub events: Ring<Event>,
    pub config: watch::Sender<Option<Arc<Config>>>,
    /// What port 50000 greets a new connection with.
    pub server_tls: watch::Sender<Option<Arc<ServerConfig>>>,
    pub status: watch::Sender<Arc<Status>>,
    pub credentials: watch::Sender<Option<Arc<Credentials>>>,
    pub snapshots: watch::Sender<BTreeMap<SnapshotStore, StoreStatus>>,
    pub counters: Counters,
    pub facts: watch::Sender<Facts>,
    pub cloud: Arc<Cloud>,
    /// Warnings from the tasks beside the loop, each under the name of its subject.
    pub problems: watch::Sender<BTreeMap<&'static str, String>>,
    /// When the loop last came round.
    pub heartbeat: watch::Sender<Option<Instant>>,
    /// When the turn of the loop began that the status is from.
    pub status_observed: watch::Sender<Option<Instant>>,
    /// The cloud is about to take this machine away.
    pub is_terminating: watch::Sender<bool>,
    /// The planner's word on that.
    pub termination: watch::Sender<Option<Termination>>,
    pub report: watch::Sender<Option<Report>>,
    /// Tells the loop to look again.
    pub wake: Arc<Notify>,
    callers: watch::Sender<BTreeMap<IpAddr, Caller>>,
    commands: mpsc::Sender<Command>,
}

struct Caller {
    last_call: Instant,
    has_news: bool,
}

impl Handle {
    pub fn new(
        status: Status,
        paths: Paths,
        log: Ring<String>,
        owns_machine: bool,
        cloud: Arc<Cloud>,
    ) -> (Arc<Handle>, mpsc::Receiver<Command>) {
        let (commands, inbox) = mpsc::channel(1);
        let handle = Handle {
            paths,
            owns_machine,
            started: SystemTime::now(),
            log,
            events: Ring::default(),
            config: watch::Sender::default(),
            status: watch::Sender::new(Arc::new(status)),
            credentials: watch::Sender::default(),
            server_tls: watch::Sender::default(),
            report: watch::Sender::default(),
            snapshots: watch::Sender::default(),
            counters: Counters::default(),
            problems: watch::Sender::default(),
            facts: watch::Sender::default(),
            cloud,
            heartbeat: watch::Sender::default(),
            status_observed: watch::Sender::default(),
            is_terminating: watch::Sender::default(),
            termination: watch::Sender::default(),
            wake: Arc::default(),
            callers: watch::Sender::default(),
            commands,
        };
        (Arc::new(handle), inbox)
    }

    /// Whether the loop is turning, or has yet to start.
    pub fn is_alive(&self) -> bool {
        self.heartbeat
            .borrow()
            .is_none_or(|beat| beat.elapsed() < LONGEST_TURN)
    }

    /// Returns once the status is from an observation that began after this call, or the loop is too busy for one.
    pub async fn look_again(&self) {
        if self.heartbeat.borrow().is_none() {
            return;
        }
        let asked = Some(Instant::now());
        let mut observed = self.status_observed.subscribe();
        self.wake.notify_one();
        tokio::time::timeout(LOOK_TIMEOUT, observed.wait_for(|began| *began >= asked))
            .await
            .ok();
    }

    pub fn note_problem(&self, subject: &'static str, problem: Option<String>) {
        self.problems.send_modify(|problems| match problem {
            Some(problem) => _ = problems.insert(subject, problem),
            None => _ = problems.remove(subject),
        });
    }

    pub fn in_maintenance(&self) -> bool {
        self.status.borrow().phase == Phase::Maintenance
    }

    pub fn announce(&self, kind: EventKind) {
        self.events.push(Event {
            at: SystemTime::now(),
            kind,
        });
    }

    pub async fn order(&self, operation: Operation) -> Option<Answer> {
        self.command(|reply| Command::Operation(operation, reply))
            .await
    }

    pub async fn apply(&self, new: NewConfig) -> Option<Result<String, ApplyError>> {
        self.command(|reply| Command::Apply(Box::new(new), reply))
            .await
    }

    pub async fn recover(&self, origin: RestoreSource, recovery: Recovery) -> Option<Answer> {
        self.command(|reply| Command::Recover {
            origin,
            recovery,
            reply,
        })
        .await
    }

    /// A connection of its own to this node's etcd.
    pub async fn etcd(&self) -> Result<Channel, tonic::Status> {
        let unavailable = |cause: String| {
            let blocker = self
                .status
                .borrow()
                .blocker
                .as_ref()
                .map(|blocker| blocker.message.clone());
            tonic::Status::unavailable(format!(
                "etcd does not serve on this node: {}",
                blocker.unwrap_or(cause)
            ))
        };
        let credentials = self
            .credentials
            .borrow()
            .clone()
            .ok_or_else(|| unavailable(String::new()))?;
        let target = Target {
            socket: (OWN_ETCD, CLIENT_PORT).into(),
            names: Vec::new(),
        };
        Channel::connect(&target, &credentials.etcd_client, None)
            .await
            .map_err(|it| unavailable(it.to_string()))
    }

    /// Tries until the port is free, and has `status` say so meanwhile.
    pub async fn listen<T>(&self, purpose: &'static str, bind: impl Fn() -> io::Result<T>) -> T {
        loop {
            let result = bind();
            self.note_problem(
                purpose,
                result
                    .as_ref()
                    .err()
                    .map(|cause| format!("cannot listen for {purpose}: {cause}")),
            );
            match result {
                Ok(listener) => return listener,
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }

    pub async fn end(&self, ending: PowerAction) {
        // It fails only if the agent is stopping anyway.
        self.commands.send(Command::End(ending)).await.ok();
    }

    /// `None` if the agent stops first.
    async fn command<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).await.ok()?;
        answer.await.ok()
    }

    /// Answers another agent, and notes where it can be asked in return.
    pub fn describe(&self, request: &DescribeRequest) -> Option<Description> {
        if let Some(Host::Address(address)) = Host::parse_node(&request.address) {
            self.callers.send_modify(|callers| {
                let known = callers.get(&address);
                let has_news = request.has_news || known.is_none_or(|caller| caller.has_news);
                if known.is_some() || callers.len() < MAX_CALLERS {
                    callers.insert(
                        address,
                        Caller {
                            last_call: Instant::now(),
                            has_news,
                        },
                    );
                }
                if has_news {
                    self.wake.notify_one();
                }
            });
        }
        let report = serde_json::to_vec(self.report.borrow().as_ref()?).ok()?;
        Some(Description {
            format: REPORT_FORMAT,
            report,
            clock: wall_millis(),
        })
    }

    /// The agents that have called lately, and whether each has had news since this was last asked.
    pub fn take_callers(&self) -> Vec<(IpAddr, bool)> {
        let mut taken = Vec::new();
        self.callers.send_modify(|callers| {
            callers.retain(|_, caller| caller.last_call.elapsed() < CALLER_MEMORY);
            taken.extend(
                callers
                    .iter_mut()
                    .map(|(address, caller)| (*address, std::mem::take(&mut caller.has_news))),
            );
        });
        taken
    }
}
