//! An operator's commands, on their way from the API to the loop.

use std::{net::IpAddr, time::Duration};

use tokio::sync::{mpsc, oneshot};

use crate::{
    agent::power::PowerAction,
    backup::RestoreSource,
    config::{Config, SubnetError, firewall::ShutOut},
    disk::DiskError,
    host::install::InstallError,
    model::{Operation, Recovery},
    plan::Answer,
    volume::Refusal,
};

/// The loop takes these one at a time.
pub enum Command {
    Operate(Operation, oneshot::Sender<Answer>),
    Apply(Box<NewConfig>, ApplyReply),
    Recover {
        source: RestoreSource,
        recovery: Recovery,
        reply: oneshot::Sender<Answer>,
    },
    PowerDown(PowerAction),
}

impl Command {
    /// Its caller gave up while it was queued, and would not expect it to happen now.
    pub fn is_abandoned(&self) -> bool {
        match self {
            Command::Operate(_, reply) | Command::Recover { reply, .. } => reply.is_closed(),
            Command::Apply(_, reply) => reply.is_closed(),
            Command::PowerDown(_) => false,
        }
    }
}

/// A config from `apply-config`.
pub struct NewConfig {
    pub config: Config,
    pub is_dry_run: bool,
    /// The config is not stored, and holds for so long unless another comes.
    pub try_for: Option<Duration>,
    /// It came without a client certificate.
    pub is_insecure: bool,
    /// Where it came from, unless that is this machine.
    pub caller: Option<IpAddr>,
}

/// Takes what the config does, or in a dry run what it would do.
pub type ApplyReply = oneshot::Sender<Result<String, ApplyError>>;

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("this would cut the node off from its cluster: {0}")]
    Subnets(#[from] SubnetError),
    #[error("this config is refused: {0}")]
    Firewall(#[from] ShutOut),
    #[error("this would cut the node off from its cluster: {reason}")]
    Refused { reason: String },
    #[error(
        "this would cut the node off from its cluster: the other voters' agents cannot be asked"
    )]
    VotersUnheard,
    #[error("cluster.etcd.extraArgs: this node's etcd refuses them: {refusal}")]
    Flags { refusal: String },
    #[error("this node is not in maintenance mode, so it takes a config only with credentials")]
    Closed,
    #[error(
        "this node's image is on trial, and the old one might not read this config. \
         Try again once the trial is over"
    )]
    ImageOnTrial,
    #[error("the disk does not answer, so nothing was changed")]
    DiskHangs,
    #[error("the disk does not answer; if it stores the config later, the node takes it then")]
    StoreHangs,
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Install(#[from] InstallError),
    #[error(transparent)]
    Encryption(#[from] Refusal),
}

#[derive(Debug, thiserror::Error)]
#[error("the agent is stopping")]
pub struct Stopping;

pub type Inbox = mpsc::Receiver<Command>;

/// The sending end. Each method waits for the loop's answer.
pub struct Commands(mpsc::Sender<Command>);

impl Commands {
    pub fn channel() -> (Commands, Inbox) {
        let (sender, inbox) = mpsc::channel(1);
        (Commands(sender), inbox)
    }

    pub async fn operate(&self, operation: Operation) -> Result<Answer, Stopping> {
        self.ask(|reply| Command::Operate(operation, reply)).await
    }

    pub async fn apply(&self, new: NewConfig) -> Result<Result<String, ApplyError>, Stopping> {
        self.ask(|reply| Command::Apply(Box::new(new), reply)).await
    }

    pub async fn recover(
        &self,
        source: RestoreSource,
        recovery: Recovery,
    ) -> Result<Answer, Stopping> {
        self.ask(|reply| Command::Recover {
            source,
            recovery,
            reply,
        })
        .await
    }

    pub async fn power_down(&self, action: PowerAction) {
        // It fails only if the agent is stopping anyway.
        self.0.send(Command::PowerDown(action)).await.ok();
    }

    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, Stopping> {
        let (reply, answer) = oneshot::channel();
        self.0.send(command(reply)).await.map_err(|_| Stopping)?;
        answer.await.map_err(|_| Stopping)
    }
}
