//! Turns the installed binary and the config into a setup for the planner, and a setup back into a command line.

use std::{
    error::Error,
    time::{Duration, SystemTime},
};

use super::Agent;
use crate::{
    config::Config,
    disk::{self, Owner},
    etcd::{Binary, Particulars},
    model::{Blocker, ExtraArgs, Launch, Moment, Report, Setup, Token, listed},
    pki,
};

/// After a first launch serves, its binary is left alone for this long, since the other founders may need the CPU.
const HASH_DELAY: Duration = Duration::from_secs(1);
/// In the folder of certificates: the CAs for an etcd that trusts fewer than the config does.
const KEPT_CA_FILE: &str = "ca-kept.crt";

/// What the agent has found out about binaries, beyond which one is installed.
#[derive(Default)]
pub struct Setups {
    /// The running etcd's binary, until its hash is known.
    unhashed: Option<Binary>,
    /// When a node with nothing kept has reason to hash its binary.
    hash_at: Option<Moment>,
    /// The binary of the kept setup.
    pub kept: Option<Result<Binary, String>>,
    pub flag_refusal: Option<String>,
}

impl Setups {
    pub fn notice(&mut self, own: &Report, now: Moment) {
        if !own.marks.is_empty() {
            self.hash_at = Some(now);
        } else if own.serving || own.rebuff.is_some() {
            self.hash_at.get_or_insert(now + HASH_DELAY);
        }
    }
}

impl Agent {
    pub(super) fn wanted(&self) -> Result<Setup, Blocker> {
        let binary = self.binaries.installed.as_ref().map_err(Blocker::clone)?;
        let (flags, trust) = (self.config.extra_args.clone(), self.cas.etcd.clone());
        Ok(Setup {
            binary: binary.hash(),
            version: Some(binary.version),
            flags,
            trust,
        })
    }

    pub(super) fn identity(&self, config: &Config) -> Token {
        crate::hash::of_json(&(self.names(config).short, listed(&config.addresses.listen)))
    }

    /// Must come out the same in every release, or replacing the agent alone would restart etcd.
    fn settings(&self, binary: &Binary, flags: &ExtraArgs, trusted_pem: &str) -> Token {
        let binary = (
            binary.path.to_string_lossy(),
            binary.version.to_string(),
            binary.user,
        );
        let listen = listed(&self.config.addresses.listen);
        crate::hash::of_json(&(
            binary,
            self.names(&self.config).short,
            flags,
            listen,
            trusted_pem,
        ))
    }

    /// Brings what is known of the installed, the running and the kept binary up to date.
    pub(super) async fn refresh_binaries(&mut self) {
        self.binaries.look_at_installed().await;
        self.recognize_adopted();
        if self.needs_hashes() {
            self.hash_binaries().await;
        }
        let kept = self.store.stored().rollout.kept.clone();
        self.setups.kept = match &kept {
            Some(kept) => Some(self.binaries.find(kept).await),
            None => None,
        };

        let running = self.etcd.launch().map(|launch| &launch.setup);
        self.binaries
            .prune(kept.iter().chain(running).filter_map(|setup| setup.binary));
        // A first launch stops nothing, so there etcd's own start is the check.
        let is_change = running
            .or(kept.as_ref())
            .is_some_and(|current| self.wanted().as_ref() != Ok(current));
        self.setups.flag_refusal = if is_change {
            self.binaries.refusal_of(&self.config.extra_args).await
        } else {
            None
        };
    }

    /// An etcd whose agent recorded no hash runs the installed binary, if nothing has changed since it started.
    fn recognize_adopted(&mut self) {
        let Some(running) = self.etcd.particulars() else {
            return self.setups.unhashed = None;
        };
        if running.launch.setup.binary.is_some() || self.setups.unhashed.is_some() {
            return;
        }
        let (Ok(binary), Ok(wanted)) = (self.binaries.installed.clone(), self.wanted()) else {
            return;
        };
        if running.settings
            != self.settings(&binary, &wanted.flags, &self.config.etcd_ca.trusted_pem())
        {
            return;
        }
        let (identity, ca_expires) = (self.identity(&self.config), self.config.etcd_ca.not_after);
        self.etcd.amend(|running| {
            running.launch.setup = wanted;
            running.launch.identity = identity;
            running.ca_expires = Some(ca_expires);
        });
        self.setups.unhashed = Some(binary);
    }

    /// Founding and joining do not wait for a hash. Whatever compares two setups does.
    fn needs_hashes(&self) -> bool {
        let is_replaced = match (&self.setups.unhashed, &self.binaries.installed) {
            (Some(running), Ok(installed)) => !running.is_same_file(installed),
            _ => false,
        };
        let is_changed = self
            .etcd
            .launch()
            .is_some_and(|launch| self.wanted().as_ref() != Ok(&launch.setup));
        let is_due = self.setups.hash_at.is_some_and(|at| at <= self.clock.now());
        is_replaced || is_changed || is_due || !self.store.stored().rollout.is_empty()
    }

    async fn hash_binaries(&mut self) {
        if let Some(running) = self.setups.unhashed.clone()
            && let Ok(hash) = self.binaries.secure(&running).await
        {
            self.etcd
                .amend(|running| running.launch.setup.binary = Some(hash));
            self.setups.unhashed = None;
        }
        self.binaries.secure_installed().await;
    }

    /// The user that may have to read etcd's keys, if it is not the agent's.
    pub(super) fn key_reader(&self) -> Option<u32> {
        let kept = self
            .setups
            .kept
            .as_ref()
            .and_then(|kept| kept.as_ref().ok());
        let next = self
            .binaries
            .installed
            .iter()
            .chain(kept)
            .find_map(|binary| binary.user);
        // An etcd that runs must keep its access, whatever has become of its binary.
        next.or_else(|| self.etcd.launch().and_then(|_| self.certificates.reader()))
    }

    pub(super) fn runs_on_expired_ca(&self) -> bool {
        self.etcd
            .particulars()
            .and_then(|running| running.ca_expires)
            .is_some_and(|end| end < SystemTime::now())
    }

    /// Finds a launch's binary, and writes its CAs. Returns the name of their file too.
    pub(super) async fn prepare(
        &mut self,
        launch: &Launch,
    ) -> Result<(Binary, Particulars, &'static str), Box<dyn Error>> {
        let binary = self.binaries.find(&launch.setup).await?;
        self.setups.unhashed = launch.setup.binary.is_none().then(|| binary.clone());

        let configured = &self.config.etcd_ca.trusted;
        let with_fingerprint = |wanted: &Token| {
            configured
                .iter()
                .find(|ca| pki::fingerprint(ca) == *wanted)
                .cloned()
        };
        let trusted: Vec<_> = launch
            .setup
            .trust
            .iter()
            .filter_map(with_fingerprint)
            .collect();
        let pem = pki::to_pem(&trusted);
        let ca_file = if trusted == *configured {
            pki::CA_FILE
        } else {
            KEPT_CA_FILE
        };
        if ca_file == KEPT_CA_FILE {
            disk::replace(
                &self.handle.paths.pki().join(ca_file),
                pem.as_bytes(),
                0o644,
                Owner::default(),
            )?;
        }
        let settings = self.settings(&binary, &launch.setup.flags, &pem);
        let ca_expires = Some(self.config.etcd_ca.not_after);
        Ok((
            binary,
            Particulars {
                launch: launch.clone(),
                settings,
                ca_expires,
            },
            ca_file,
        ))
    }
}
