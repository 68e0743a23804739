//! All that a handler can touch. It reads what the loop publishes, and changes the member only by
//! sending the loop a command.

use std::{path::PathBuf, sync::Arc, time::SystemTime};

use tokio::sync::{Mutex, watch};
use tonic::Status;

use super::outcome::outcome;
use crate::{
    agent::channels::{Callers, Commands, Event, Latest, Liveness, OwnEtcd, Wake},
    cloud::Cloud,
    config::{Config, ConfigText},
    fleet::{Destination, Fleet},
    model::{Operation, Phase, Report},
    net::Host,
    paths::Paths,
    pki::Credentials,
    ring::Ring,
    slots::MaybeBootDisk,
    status,
};

pub struct Node {
    pub machine: Machine,
    pub view: View,
    pub etcd: OwnEtcd,
    pub commands: Commands,
    pub callers: Callers,
    pub wake: Wake,
    /// Held during `talosctl upgrade`, which would take any sign of readiness for its end.
    pub talos_upgrade: Mutex<()>,
}

/// What stays the same while the agent runs.
pub struct Machine {
    pub paths: Paths,
    pub cloud: Arc<Cloud>,
    /// The installed etcd binary. `None` while the node is being installed.
    pub etcd: Option<PathBuf>,
    /// The agent was started with `--owns-machine`.
    pub is_owned: bool,
    pub boot_disk: MaybeBootDisk,
    pub started: SystemTime,
}

/// What the loop publishes.
pub struct View {
    pub config: Latest<Config>,
    pub passed_config: watch::Receiver<Option<ConfigText>>,
    pub credentials: Latest<Credentials>,
    pub status: watch::Receiver<Arc<status::Status>>,
    pub report: watch::Receiver<Option<Report>>,
    pub liveness: Liveness,
    pub events: Ring<Event>,
    pub log: Ring<String>,
}

impl Node {
    /// The whole cluster as this node finds it, and any more nodes that a caller expects in it.
    pub fn fleet(&self, expected: Vec<Host>) -> Fleet {
        let own = Destination::Local(self.machine.paths.clone());
        let others: Vec<Destination> = expected.into_iter().map(|host| own.onward(host)).collect();
        Fleet::new([vec![own], others].concat(), true)
    }

    /// Has the planner carry out an operator's command, and returns its message.
    pub async fn operate(&self, operation: Operation) -> Result<String, Status> {
        outcome(self.commands.operate(operation).await?)
    }
}

impl Machine {
    pub fn check_owned(&self) -> Result<(), Status> {
        if !self.is_owned {
            return Err(Status::failed_precondition(
                "this agent was not started with --owns-machine, so it leaves the machine alone",
            ));
        }
        Ok(())
    }
}

impl View {
    pub fn config(&self) -> Option<Arc<Config>> {
        self.config.borrow().clone()
    }

    pub fn required_config(&self) -> Result<Arc<Config>, Status> {
        self.config()
            .ok_or_else(|| Status::failed_precondition("this node has no config"))
    }

    pub fn status(&self) -> Arc<status::Status> {
        Arc::new(self.liveness.as_of_now(&self.status.borrow()))
    }

    pub fn in_maintenance(&self) -> bool {
        self.status.borrow().phase == Phase::Maintenance
    }
}
