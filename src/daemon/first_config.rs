//! Takes a node's first config. It is stored only on a disk that is as the config asks.

use std::{fs, task::Poll};

use super::maintenance::{Maintenance, Outcome, Purpose, has_anything_to_lose};
use crate::{
    agent::{
        Power, PowerAction,
        channels::{ApplyError, NewConfig},
    },
    config::{Config, firewall},
    disk::{self, Owner},
    etcd::Binaries,
    host::install,
    net::Firewall,
    plan::partition,
    random,
    volume::{Record, Request},
};

impl Maintenance<'_> {
    /// A dry run has no outcome.
    pub(super) async fn apply(&self, new: NewConfig) -> Result<Option<Outcome>, ApplyError> {
        if new.is_insecure && !self.is_open() {
            return Err(ApplyError::Closed);
        }
        firewall::check_change(&Firewall::default(), &new.config.firewall, &[], new.caller)?;
        if let Purpose::Run { etcd } = self.purpose {
            let mut binaries = Binaries::new(etcd.to_owned(), self.paths);
            binaries.look_at_installed().await;
            if let Poll::Ready(Some(refusal)) = binaries.refusal_of(&new.config.extra_args).await {
                return Err(ApplyError::Flags { refusal });
            }
        }

        if new.is_dry_run {
            if let Purpose::Install = self.purpose {
                install::check(&new.config.install)?;
            }
            self.encryption_for(&new.config)?;
            return Ok(None);
        }
        self.accept(new.config).await.map(Some)
    }

    /// What has to become of the state partition, before this config may be stored on it.
    fn encryption_for(&self, config: &Config) -> Result<Option<Request>, ApplyError> {
        let record = match self.purpose {
            // The partition that is about to be made is plain.
            Purpose::Install => Some(Record::default()),
            Purpose::Run { .. } => Record::read(self.paths),
        };
        let may_ask = partition::may_ask(&self.stored.role, has_anything_to_lose(self.paths));
        match record {
            Some(record) if may_ask => Ok(record.request_for(&config.disk_encryption, self.paths)?),
            _ => Ok(None),
        }
    }

    pub(super) async fn accept(&self, config: Config) -> Result<Outcome, ApplyError> {
        let text = config.text.expose();
        let handed = self.paths.handed_config();
        let hand_on = || disk::replace(&handed, text, 0o600, Owner::default());
        match (self.purpose, self.encryption_for(&config)?) {
            (Purpose::Run { .. }, None) => {
                self.source.store(text)?;
                fs::remove_file(&handed).ok();
            }
            (Purpose::Run { .. }, Some(request)) => {
                hand_on()?;
                request.leave(self.paths)?;
                return Ok(Outcome::Stopped(Some(PowerAction {
                    erase: None,
                    power: Power::RestartUserspace,
                    actor: random::token(),
                })));
            }
            (Purpose::Install, request) => {
                let disk = install::check(&config.install)?;
                install::format(&disk).await?;
                hand_on()?;
                if let Some(request) = request {
                    request.leave(self.paths)?;
                }
            }
        }
        Ok(Outcome::Configured(Box::new(config)))
    }
}
