//! A new config, from `apply-config` or a reload, on its way past the planner's review.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::Agent;
use crate::{
    config::Config,
    disk::DiskError,
    model::{Blocker, Code, Moment, Observation, Proposal},
    net::Address,
    plan::Review,
};

/// Every probe of another agent has ended long before this.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("this would cut the node off from its cluster: {0}")]
    CutsOff(String),
    #[error("cluster.etcd.extraArgs: this node's etcd refuses them: {0}")]
    Flags(String),
    #[error("this node is not in maintenance mode, so it takes a config only with credentials")]
    Closed,
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{0}")]
    Install(String),
}

pub struct NewConfig {
    pub config: Config,
    pub text: Vec<u8>,
    pub is_dry_run: bool,
    pub is_insecure: bool,
}

/// Takes what the config does, or in a dry run what it would do.
type ApplyReply = oneshot::Sender<Result<String, ApplyError>>;

#[derive(Default)]
pub struct Offers {
    /// Its operator waits for an answer.
    applied: Option<(NewConfig, Moment, ApplyReply)>,
    /// Nobody waits for it, so it stays until the cluster is ready for it, or another config comes.
    reloaded: Option<(Config, Moment)>,
    /// Why the config file was last not taken.
    pub reload_error: Option<String>,
}

impl Offers {
    pub fn is_busy(&self) -> bool {
        self.applied.is_some()
    }

    /// A config that has yet to be taken is a pending change, like any other.
    pub fn blocker(&self) -> Option<Blocker> {
        self.reloaded.as_ref()?;
        Some(match &self.reload_error {
            Some(cause) => Blocker::new(
                Code::HeldBack,
                cause,
                "Give every node the step before this one.",
            ),
            None => Blocker::passing(Code::Changing, "a new config is being checked"),
        })
    }
}

impl Agent {
    pub(super) fn reload(&mut self) {
        self.offers.reloaded = None;
        self.offers.reload_error = None;
        let loaded = self.source.load().map_err(|error| error.to_string());
        let config = loaded.and_then(|config| config.ok_or("it is gone".to_owned()));
        match config.and_then(|config| self.check_subnets(&config).map(|()| config)) {
            Ok(config) => self.offers.reloaded = Some((config, self.clock.now())),
            Err(cause) => {
                self.offers.reload_error = Some(format!("the new config was not taken: {cause}"))
            }
        }
        self.reprobe();
    }

    pub(super) async fn apply(&mut self, new: NewConfig, reply: ApplyReply) {
        match self.check_applied(&new).await {
            Ok(()) => self.offers.applied = Some((new, self.clock.now(), reply)),
            Err(error) => drop(reply.send(Err(error))),
        }
        self.reprobe();
    }

    async fn check_applied(&mut self, new: &NewConfig) -> Result<(), ApplyError> {
        if new.is_insecure {
            return Err(ApplyError::Closed);
        }
        self.check_subnets(&new.config)
            .map_err(ApplyError::CutsOff)?;
        self.binaries
            .refusal_of(&new.config.extra_args)
            .await
            .map_or(Ok(()), |refusal| Err(ApplyError::Flags(refusal)))
    }

    fn check_subnets(&self, next: &Config) -> Result<(), String> {
        if self.store.stored().role.membership().is_none() {
            return Ok(());
        }
        let mut held = self.addresses.borrow().clone();
        if self.manages_network {
            // networkd is about to add these.
            let coming = next.network.links.values().flat_map(|link| &link.addresses);
            held.extend(coming.map(|(address, _)| Address {
                ip: address.addr(),
                link: String::new(),
                flaw: None,
            }));
        }
        self.config.check_subnets(next, &held)
    }

    /// Returns whether the config has changed, which outdates the observation.
    pub(super) fn review_offers(&mut self, seen: &Observation) -> bool {
        self.review_applied(seen) || self.review_reloaded(seen)
    }

    fn review_applied(&mut self, seen: &Observation) -> bool {
        let Some((new, received, reply)) = self.offers.applied.take() else {
            return false;
        };
        let outcome = match self.review(&new.config, received, seen) {
            Review::Undecided if seen.now.since(received) < REVIEW_TIMEOUT => {
                self.offers.applied = Some((new, received, reply));
                return false;
            }
            Review::Undecided => Err(ApplyError::CutsOff(
                "the other voters' agents cannot be asked".to_owned(),
            )),
            Review::Refused(cause) => Err(ApplyError::CutsOff(cause)),
            Review::Accepted {
                restarts_etcd: true,
            } => Ok("etcd restarts when its turn comes and the other voters are healthy"),
            Review::Accepted {
                restarts_etcd: false,
            } => Ok("etcd needs no restart"),
        };
        let answer = outcome.and_then(|effect| {
            if new.is_dry_run {
                return Ok(format!(
                    "Dry run: the config is valid, and nothing was changed. With it, {effect}."
                ));
            }
            self.source.store(&new.text)?;
            Ok(format!("Applied without a reboot: {effect}."))
        });
        let is_taken = answer.is_ok() && !new.is_dry_run;
        if is_taken {
            self.take_config(new.config);
        }
        // The operator may have stopped waiting.
        reply.send(answer).ok();
        is_taken
    }

    fn review_reloaded(&mut self, seen: &Observation) -> bool {
        let Some((config, received)) = self.offers.reloaded.take() else {
            return false;
        };
        match self.review(&config, received, seen) {
            Review::Accepted { .. } => {
                self.take_config(config);
                return true;
            }
            Review::Refused(cause) => {
                self.offers.reload_error = Some(format!(
                    "the new config was not taken: {cause}; it is taken once that is safe"
                ));
            }
            Review::Undecided => {}
        }
        self.offers.reloaded = Some((config, received));
        false
    }

    fn review(&self, config: &Config, received: Moment, seen: &Observation) -> Review {
        let listening = self
            .etcd
            .launch()
            .map_or(&[][..], |launch| &launch.placement.listen);
        let proposal = Proposal {
            received,
            cas: config.cas(),
            flags: config.extra_args.clone(),
            identity: self.identity(config),
            placement: config
                .addresses
                .select(&self.addresses.borrow(), &self.advertised, listening)
                .ok(),
        };
        self.planner.review(self.store.stored(), seen, &proposal)
    }

    fn take_config(&mut self, config: Config) {
        tracing::info!(hash = %config.hash, "took a new config");
        self.source.move_displaced_aside();
        self.asks_again = config.hash == self.config.hash;
        self.offers.reloaded = None;
        self.offers.reload_error = None;
        self.cas = config.cas();
        self.config = Arc::new(config);
        self.handle.config.send_replace(Some(self.config.clone()));
        self.discoverer.network_changed();
        self.probes.redial();
        self.reprobe();
    }
}
