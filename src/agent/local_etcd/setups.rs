//! Turns the installed binary and the config into a setup for the planner, and finds the binary of
//! any setup.

use std::{path::PathBuf, task::Poll};

use crate::{
    agent::settings::Settings,
    etcd::{Binaries, Binary, BinaryError, Particulars},
    model::{Blocker, Code, Release, Rollout, Setup},
    paths::Paths,
};

/// What is known of the installed and the kept binary.
pub struct Setups {
    installed: Result<Binary, Blocker>,
    /// The binary of the kept setup, if there is such a setup.
    kept: Option<Result<Binary, BinaryError>>,
    /// Why the installed binary refuses the config's flags. It is asked only when they would be a
    /// change.
    flag_refusal: Poll<Option<String>>,
    /// Why no copy of the installed binary is kept.
    pub warning: Option<String>,
}

impl Setups {
    pub fn installed(&self) -> Option<&Binary> {
        self.installed.as_ref().ok()
    }

    pub fn installed_release(&self) -> Option<Release> {
        Some(self.installed()?.version.release)
    }

    /// The setup that the installed binary and the config ask for. There is none while a binary has
    /// yet to answer: a start would pass over the check, or over the way back.
    pub fn wanted(&self, settings: &Settings) -> Result<Setup, Blocker> {
        let binary = self.installed.as_ref().map_err(Blocker::clone)?;
        if let Some(Err(error @ BinaryError::Unanswered(_))) = &self.kept {
            return Err(error.clone().into_blocker());
        }
        if self.flag_refusal.is_pending() {
            let message = "asking the etcd binary whether it takes its flags";
            return Err(Blocker::passing(Code::Starting, message));
        }
        Ok(setup_of(binary, settings))
    }

    pub fn flag_refusal(&self) -> Option<String> {
        match &self.flag_refusal {
            Poll::Ready(refusal) => refusal.clone(),
            Poll::Pending => None,
        }
    }

    /// Why the kept setup could not be started.
    pub fn kept_problem(&self) -> Option<String> {
        let error = self.kept.as_ref()?.as_ref().err()?;
        Some(error.to_string())
    }

    fn usable(&self) -> impl Iterator<Item = &Binary> {
        let kept = self.kept.as_ref().and_then(|kept| kept.as_ref().ok());
        self.installed().into_iter().chain(kept)
    }

    /// The user that the next etcd may run as, if it is not the agent's.
    pub fn next_user(&self) -> Option<u32> {
        self.usable().find_map(|binary| binary.user)
    }

    /// The binary for a setup that is about to start.
    pub fn binary_for(&self, setup: &Setup) -> Result<Binary, BinaryError> {
        let binary = self.usable().find(|binary| binary.belongs_to(setup));
        binary.cloned().ok_or(BinaryError::Replaced)
    }
}

fn setup_of(binary: &Binary, settings: &Settings) -> Setup {
    Setup {
        binary: binary.hash(),
        version: Some(binary.version),
        flags: settings.config.extra_args.clone(),
        trust: settings.cas.etcd.clone(),
    }
}

/// The running etcd, as far as its binary is concerned.
pub struct InUse<'a> {
    pub particulars: &'a mut Particulars,
    /// Its binary, until the hash of that is known.
    pub unhashed: &'a mut Option<Binary>,
}

/// Inspects, hashes, copies and prunes the binaries.
pub struct BinaryKeeper(Binaries);

impl BinaryKeeper {
    pub fn new(binary: PathBuf, paths: &Paths) -> BinaryKeeper {
        BinaryKeeper(Binaries::new(binary, paths))
    }

    /// Founding and joining do not wait for a hash. Whatever compares two setups does.
    pub async fn refresh(
        &mut self,
        mut running: Option<InUse<'_>>,
        settings: &Settings,
        rollout: &Rollout,
        is_hash_due: bool,
    ) -> Setups {
        self.0.look_at_installed().await;
        if let Some(running) = &mut running {
            self.recognize_adopted(running, settings);
        }
        let is_changed = running
            .as_ref()
            .is_some_and(|running| self.differs_from(running, settings));
        if !rollout.is_empty() || is_hash_due || is_changed {
            self.hash_binaries(running.as_mut()).await;
        }

        let kept_setup = rollout.kept.as_ref();
        let kept = match kept_setup {
            Some(setup) => Some(self.0.find(setup).await),
            None => None,
        };
        let running_setup = running
            .as_ref()
            .map(|running| &running.particulars.launch.setup);
        let in_use = kept_setup.into_iter().chain(running_setup);
        self.0.prune(in_use.filter_map(|setup| setup.binary));

        // A first launch stops nothing, so there etcd's own start is the check.
        let flag_refusal = match running_setup.or(kept_setup) {
            Some(current) if !self.is_wanted(current, settings) => {
                self.0.refusal_of(&settings.config.extra_args).await
            }
            _ => Poll::Ready(None),
        };
        Setups {
            installed: self.0.installed.clone(),
            kept,
            flag_refusal,
            warning: self.0.warning(),
        }
    }

    fn is_wanted(&self, setup: &Setup, settings: &Settings) -> bool {
        let installed = self.0.installed.as_ref();
        installed.is_ok_and(|binary| setup_of(binary, settings) == *setup)
    }

    fn differs_from(&self, running: &InUse, settings: &Settings) -> bool {
        let is_replaced = match (&running.unhashed, &self.0.installed) {
            (Some(running), Ok(installed)) => !running.is_same_file(installed),
            _ => false,
        };
        is_replaced || !self.is_wanted(&running.particulars.launch.setup, settings)
    }

    /// An etcd whose agent recorded no hash runs the installed binary, if nothing has changed since
    /// it started.
    fn recognize_adopted(&self, running: &mut InUse, settings: &Settings) {
        let particulars = &mut running.particulars;
        if particulars.launch.setup.binary.is_some() || running.unhashed.is_some() {
            return;
        }
        let Ok(binary) = &self.0.installed else {
            return;
        };
        let wanted = setup_of(binary, settings);
        let etcd_ca = &settings.config.etcd_ca;
        if particulars.settings
            != settings.launch_hash(binary, &wanted.flags, &etcd_ca.trusted_pem())
        {
            return;
        }
        particulars.launch.setup = wanted;
        particulars.launch.identity = settings.identity();
        particulars.ca_expires = Some(etcd_ca.not_after);
        *running.unhashed = Some(binary.clone());
    }

    async fn hash_binaries(&mut self, running: Option<&mut InUse<'_>>) {
        if let Some(running) = running
            && let Some(binary) = &running.unhashed
            && let Ok(hash) = self.0.secure(binary).await
        {
            running.particulars.launch.setup.binary = Some(hash);
            *running.unhashed = None;
        }
        self.0.secure_installed().await;
    }
}
