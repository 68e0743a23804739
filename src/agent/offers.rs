//! New configs, from `apply-config` or a reload, that wait for the planner's review.

use std::sync::Arc;

use super::{
    channels::{ApplyReply, NewConfig},
    config_source::ConfigError,
};
use crate::{
    config::{Config, SubnetError, firewall::ShutOut},
    disk::DiskError,
    errand::Errand,
    model::{Blocker, Code, Moment},
};

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("it is gone")]
    Gone,
    #[error("its disk does not answer")]
    DiskHangs,
    #[error(transparent)]
    Subnets(#[from] SubnetError),
    #[error(transparent)]
    Firewall(#[from] ShutOut),
    #[error("{reason}; it is taken once that is safe")]
    NotYetSafe { reason: String },
}

/// A config whose operator waits for an answer.
pub struct Applied {
    pub new: NewConfig,
    pub received: Moment,
    pub reply: ApplyReply,
}

/// A config that nobody waits for. It stays until the cluster is ready for it, or another config
/// comes.
pub struct Reloaded {
    pub config: Config,
    pub received: Moment,
}

/// The config in force came from `apply-config --mode try`.
pub struct Tentative {
    /// The config that is stored, and comes back at the end.
    pub earlier: Arc<Config>,
    pub ends: Moment,
}

#[derive(Default)]
pub struct Offers {
    pub applied: Option<Applied>,
    pub reloaded: Option<Reloaded>,
    pub tentative: Option<Tentative>,
    /// The storing of a config that has outlasted its operator's wait.
    pub late_store: Option<Errand<Result<(), DiskError>>>,
    /// Why the config file was last not taken.
    pub reload_error: Option<ReloadError>,
    /// An operator has given the same config again, and the planner has yet to hear of it.
    pub asks_again: bool,
}

impl Offers {
    pub fn forget_reload(&mut self) {
        self.reloaded = None;
        self.reload_error = None;
    }

    pub fn warning(&self) -> Option<String> {
        let cause = self.reload_error.as_ref()?;
        Some(format!("the new config was not taken: {cause}"))
    }

    /// A config that has yet to be taken is a pending change, like any other.
    pub fn blocker(&self) -> Option<Blocker> {
        if self.tentative.is_some() {
            let message = "this node has its config on trial, and goes back when that ends";
            let hint = "To keep the config, apply it again without --mode try.";
            return Some(Blocker::new(Code::OnTrial, message, hint));
        }
        self.reloaded.as_ref()?;
        let hint = "Give every node the step before this one.";
        Some(match self.warning() {
            Some(warning) => Blocker::new(Code::HeldBack, warning, hint),
            None => Blocker::passing(Code::Changing, "a new config is being checked"),
        })
    }
}
