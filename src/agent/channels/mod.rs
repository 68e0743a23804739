//! The channels between the loop and what runs beside it. Each side only publishes, and none waits
//! for another.
//!
//! Only the loop, or maintenance mode before it, holds [`Outputs`]. Everything else is handed the
//! receiving ends that it uses, so a task's arguments say all that it can touch.

mod callers;
mod commands;
mod events;
mod heartbeat;
mod own_etcd;

use std::{collections::BTreeMap, sync::Arc};

pub use callers::{Callers, PeerCall};
pub use commands::{ApplyError, ApplyReply, Command, Commands, Inbox, NewConfig, Stopping};
pub use events::{Event, EventKind};
pub use heartbeat::{Heartbeat, Liveness};
pub use own_etcd::{OWN_ETCD, OwnEtcd};
use rustls::ServerConfig;
use tokio::sync::{Notify, watch};

use crate::{
    config::{Config, ConfigText},
    kubernetes::{Situation, Summary},
    model::Report,
    pki::Credentials,
    plan::Termination,
    platform::Facts,
    ring::Ring,
    status::{SnapshotStore, Status, StoreStatus},
    warnings::Warnings,
};

/// The version of the reports that agents exchange.
pub const REPORT_FORMAT: u32 = 1;

/// Tells the loop to look again.
pub type Wake = Arc<Notify>;

/// A value that is absent until the agent has it, such as the config or the certificates.
pub type Latest<T> = watch::Receiver<Option<Arc<T>>>;

pub type SnapshotStatuses = BTreeMap<SnapshotStore, StoreStatus>;

/// What the loop publishes. It has to outlive the tasks that wait for changes to it.
#[derive(Clone)]
pub struct Outputs {
    pub config: watch::Sender<Option<Arc<Config>>>,
    /// The last config that etcd served on. It is the one in force, unless that has yet to pass.
    pub passed_config: watch::Sender<Option<ConfigText>>,
    pub credentials: watch::Sender<Option<Arc<Credentials>>>,
    /// What port 50000 greets a new connection with.
    pub server_tls: watch::Sender<Option<Arc<ServerConfig>>>,
    pub status: watch::Sender<Arc<Status>>,
    pub report: watch::Sender<Option<Report>>,
    /// Whether the cloud may take this machine away yet.
    pub termination: watch::Sender<Option<Termination>>,
    /// What Kubernetes's programs go by.
    pub situation: watch::Sender<Option<Arc<Situation>>>,
    /// The agent is about to stop etcd, and end.
    pub is_stopping: watch::Sender<bool>,
    pub events: Ring<Event>,
    pub heartbeat: Heartbeat,
}

impl Outputs {
    pub fn new(status: Status) -> Outputs {
        Outputs {
            config: watch::Sender::default(),
            passed_config: watch::Sender::default(),
            credentials: watch::Sender::default(),
            server_tls: watch::Sender::default(),
            status: watch::Sender::new(Arc::new(status)),
            report: watch::Sender::default(),
            termination: watch::Sender::default(),
            situation: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
            events: Ring::default(),
            heartbeat: Heartbeat::default(),
        }
    }

    pub fn own_etcd(&self) -> OwnEtcd {
        OwnEtcd::new(self.credentials.subscribe(), self.status.subscribe())
    }

    /// Whether this node's last report said that its etcd serves.
    pub fn reports_serving(&self) -> bool {
        let report = self.report.borrow();
        report.as_ref().is_some_and(|report| report.serving)
    }
}

/// What the loop hears from the API and the tasks, apart from commands.
pub struct Inputs {
    pub wake: Wake,
    pub callers: Callers,
    pub facts: watch::Receiver<Facts>,
    pub snapshots: watch::Receiver<SnapshotStatuses>,
    pub kubernetes: watch::Receiver<Summary>,
    /// The cloud is about to take this machine away.
    pub is_terminating: watch::Receiver<bool>,
    pub warnings: Warnings,
}
