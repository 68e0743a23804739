//! Turns the installed binary and the config into a setup for the planner, and finds the binary of
//! any setup.

use std::{path::PathBuf, time::Duration};

use crate::{
    agent::settings::Settings,
    etcd::{Binaries, Binary, BinaryError, Supervisor},
    model::{Blocker, Moment, Release, Report, Rollout, Setup},
    paths::Paths,
};

/// After a first launch serves, its binary is left alone for this long, since the other founders
/// may need the CPU.
const HASH_DELAY: Duration = Duration::from_secs(1);

/// What is known of the installed, the running and the kept binary.
pub struct Setups {
    pub binaries: Binaries,
    /// Why the installed binary refuses the config's flags. It is asked only when they would be a
    /// change.
    pub flag_refusal: Option<String>,
    /// The running etcd's binary, until its hash is known.
    unhashed: Option<Binary>,
    /// When a node with nothing kept has reason to hash its binary.
    hash_at: Option<Moment>,
    /// The binary of the kept setup, if there is such a setup.
    kept: Option<Result<Binary, BinaryError>>,
}

impl Setups {
    pub fn new(binary: PathBuf, paths: &Paths) -> Setups {
        Setups {
            binaries: Binaries::new(binary, paths),
            flag_refusal: None,
            unhashed: None,
            hash_at: None,
            kept: None,
        }
    }

    pub fn installed(&self) -> Option<&Binary> {
        self.binaries.installed.as_ref().ok()
    }

    pub fn installed_release(&self) -> Option<Release> {
        Some(self.installed()?.version.release)
    }

    /// The setup that the installed binary and the config ask for.
    pub fn wanted(&self, settings: &Settings) -> Result<Setup, Blocker> {
        let binary = self.binaries.installed.as_ref().map_err(Blocker::clone)?;
        Ok(Setup {
            binary: binary.hash(),
            version: Some(binary.version),
            flags: settings.config.extra_args.clone(),
            trust: settings.cas.etcd.clone(),
        })
    }

    fn is_wanted(&self, setup: &Setup, settings: &Settings) -> bool {
        self.wanted(settings).as_ref() == Ok(setup)
    }

    /// Why the kept setup could not be started.
    pub fn kept_problem(&self) -> Option<String> {
        let error = self.kept.as_ref()?.as_ref().err()?;
        Some(error.to_string())
    }

    /// The user that the next etcd may run as, if it is not the agent's.
    pub fn next_user(&self) -> Option<u32> {
        let kept = self.kept.as_ref().and_then(|kept| kept.as_ref().ok());
        let mut candidates = self.installed().into_iter().chain(kept);
        candidates.find_map(|binary| binary.user)
    }

    pub fn notice(&mut self, own: &Report, now: Moment) {
        if !own.marks.is_empty() {
            self.hash_at = Some(now);
        } else if own.serving || own.rebuff.is_some() {
            self.hash_at.get_or_insert(now + HASH_DELAY);
        }
    }

    /// The binary for a setup that is about to start.
    pub async fn binary_for(&mut self, setup: &Setup) -> Result<Binary, BinaryError> {
        let binary = self.binaries.find(setup).await?;
        self.unhashed = setup.binary.is_none().then(|| binary.clone());
        Ok(binary)
    }

    pub async fn refresh(
        &mut self,
        process: &mut Supervisor,
        settings: &Settings,
        rollout: &Rollout,
        now: Moment,
    ) {
        self.binaries.look_at_installed().await;
        self.recognize_adopted(process, settings);
        if !rollout.is_empty() || self.needs_hashes(process, settings, now) {
            self.hash_binaries(process).await;
        }

        let kept = rollout.kept.as_ref();
        self.kept = match kept {
            Some(kept) => Some(self.binaries.find(kept).await),
            None => None,
        };
        let running = process.launch().map(|launch| &launch.setup);
        let in_use = kept.into_iter().chain(running);
        self.binaries.prune(in_use.filter_map(|setup| setup.binary));

        // A first launch stops nothing, so there etcd's own start is the check.
        self.flag_refusal = match running.or(kept) {
            Some(current) if !self.is_wanted(current, settings) => {
                self.binaries.refusal_of(&settings.config.extra_args).await
            }
            _ => None,
        };
    }

    /// An etcd whose agent recorded no hash runs the installed binary, if nothing has changed since
    /// it started.
    fn recognize_adopted(&mut self, process: &mut Supervisor, settings: &Settings) {
        let Some(running) = process.particulars() else {
            self.unhashed = None;
            return;
        };
        if running.launch.setup.binary.is_some() || self.unhashed.is_some() {
            return;
        }
        let (Some(binary), Ok(wanted)) = (self.installed(), self.wanted(settings)) else {
            return;
        };
        let etcd_ca = &settings.config.etcd_ca;
        if running.settings != settings.launch_hash(binary, &wanted.flags, &etcd_ca.trusted_pem()) {
            return;
        }
        process.amend(|running| {
            running.launch.setup = wanted;
            running.launch.identity = settings.identity();
            running.ca_expires = Some(etcd_ca.not_after);
        });
        self.unhashed = Some(binary.clone());
    }

    /// Founding and joining do not wait for a hash. Whatever compares two setups does.
    fn needs_hashes(&self, process: &Supervisor, settings: &Settings, now: Moment) -> bool {
        let is_replaced = match (&self.unhashed, self.installed()) {
            (Some(running), Some(installed)) => !running.is_same_file(installed),
            _ => false,
        };
        let is_changed = process
            .launch()
            .is_some_and(|launch| !self.is_wanted(&launch.setup, settings));
        let is_due = self.hash_at.is_some_and(|at| at <= now);
        is_replaced || is_changed || is_due
    }

    async fn hash_binaries(&mut self, process: &mut Supervisor) {
        if let Some(running) = &self.unhashed
            && let Ok(hash) = self.binaries.secure(running).await
        {
            process.amend(|running| running.launch.setup.binary = Some(hash));
            self.unhashed = None;
        }
        self.binaries.secure_installed().await;
    }
}
