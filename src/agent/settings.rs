//! Where the config comes from, and taking a new one.
//!
//! The latest word wins. A config from `apply-config` is stored with the hash of the `--config` file that it supersedes,
//! and holds until that file changes. It is then moved aside, since the node may have the only copy.

use std::{fs, path::PathBuf, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::Agent;
use crate::{
    config::{self, Config, Problem},
    disk::{self, At, DiskError},
    net::Address,
    paths::Paths,
};

const MARK: &str = "\n# Supersedes the --config file with SHA-256 ";

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ConfigError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum ApplyError {
    #[error("this would cut the node off from its cluster: {0}")]
    CutsOff(String),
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

pub struct Source {
    paths: Paths,
    file: Option<PathBuf>,
    displaced: Vec<PathBuf>,
}

impl Source {
    pub fn new(paths: &Paths, file: Option<PathBuf>) -> Source {
        Source { paths: paths.clone(), file, displaced: Vec::new() }
    }

    /// `None` only if there is certainly no config: one that cannot be read is an error.
    pub fn load(&self) -> Result<Option<Config>, ConfigError> {
        let at = |path: &PathBuf| {
            let path = path.clone();
            move |problem| ConfigError { path, problem }
        };
        let path = self.paths.stored_config();
        let is_absent = matches!(disk::optional(fs::symlink_metadata(&path)), Ok(None));
        let stored = (!is_absent).then(|| config::read_bytes(&path)).transpose().map_err(at(&path))?;
        let Some(file) = &self.file else {
            return stored.map(|text| Config::parse(&text).map_err(at(&path))).transpose();
        };

        let given = config::read_bytes(file).map_err(at(file))?;
        let config = match stored.filter(|text| text.ends_with(&mark(&given))) {
            Some(text) => Config::parse(&text).map_err(at(&path))?.superseding(file),
            None => Config::parse(&given).map_err(at(file))?,
        };
        Ok(Some(config))
    }

    pub fn store(&self, text: &[u8]) -> Result<(), DiskError> {
        disk::make_dir(&self.paths.state(), 0o700)?;
        disk::replace_durably(&self.paths.stored_config(), &[text, &self.current_mark().unwrap_or_default()].concat())
    }

    /// Once the file has changed, the config that superseded it must not come back if the file is changed back.
    pub fn move_displaced_aside(&mut self) {
        if self.is_stored_displaced()
            && let Err(error) = self.move_stored_aside()
        {
            tracing::warn!(cause = error.to_string(), "an outdated config is still stored");
        }
        self.displaced = disk::entries(&self.paths.displaced_configs()).unwrap_or_default();
    }

    /// One for each displaced config that is still on disk.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.displaced.iter().filter(|path| path.exists()).map(|path| {
            format!(
                "an edit of the --config file displaced a config from apply-config, which is kept as {}; \
                 apply it again or delete it",
                path.display()
            )
        })
    }

    fn is_stored_displaced(&self) -> bool {
        let (Ok(stored), Some(mark)) = (config::read_bytes(&self.paths.stored_config()), self.current_mark()) else {
            return false;
        };
        String::from_utf8_lossy(&stored).contains(MARK) && !stored.ends_with(&mark)
    }

    fn move_stored_aside(&self) -> Result<(), DiskError> {
        let stored = self.paths.stored_config();
        let folder = self.paths.displaced_configs();
        disk::make_dir(&folder, 0o700)?;
        let number_of = |path: &PathBuf| path.file_stem()?.to_str()?.parse::<u32>().ok();
        let last = disk::entries(&folder)?.iter().filter_map(number_of).max().unwrap_or(0);
        let kept = folder.join(format!("{:04}.yaml", u64::from(last) + 1));
        fs::rename(&stored, &kept).at("move", &stored)?;
        disk::sync_parent(&kept)?;
        disk::sync_parent(&stored)
    }

    fn current_mark(&self) -> Option<Vec<u8>> {
        config::read_bytes(self.file.as_ref()?).ok().map(|text| mark(&text))
    }
}

/// The last line of a stored config that supersedes a file with this text.
fn mark(superseded: &[u8]) -> Vec<u8> {
    format!("{MARK}{}\n", BASE64_STANDARD.encode(digest(&SHA256, superseded))).into()
}

impl Agent {
    pub(super) fn reload(&mut self) {
        let loaded = self.source.load().map_err(|error| error.to_string());
        match loaded.and_then(|it| it.ok_or("it is gone".to_owned())).and_then(|it| self.check(&it).map(|()| it)) {
            Ok(config) => self.take_config(config),
            Err(cause) => self.reload_error = Some(format!("the new config was not taken: {cause}")),
        }
    }

    /// Returns what it does, or in a dry run what it would do.
    pub(super) fn apply(&mut self, new: NewConfig) -> Result<String, ApplyError> {
        if new.is_insecure {
            return Err(ApplyError::Closed);
        }
        self.check(&new.config).map_err(ApplyError::CutsOff)?;
        let (old, held) = (&self.config, self.addresses.borrow().clone());
        let placed = |config: &Config| config.addresses.select(&held, &self.advertised, &[]).ok();
        let is_same_etcd = self.settings(old) == self.settings(&new.config) && placed(old) == placed(&new.config);
        let effect = match self.etcd.launch() {
            Some(_) if !is_same_etcd => "etcd restarts when its turn comes and the other voters are healthy",
            _ => "etcd needs no restart",
        };
        if new.is_dry_run {
            return Ok(format!("Dry run: the config is valid, and nothing was changed. With it, {effect}."));
        }
        self.source.store(&new.text)?;
        self.take_config(new.config);
        Ok(format!("Applied without a reboot: {effect}."))
    }

    fn check(&self, next: &Config) -> Result<(), String> {
        match self.store.stored().role.membership() {
            Some(_) => {
                // networkd is about to add these.
                let coming =
                    next.network.links.values().flat_map(|link| &link.addresses).filter(|_| self.manages_network);
                let coming = coming.map(|(address, _)| Address { ip: address.addr(), link: String::new(), flaw: None });
                self.config
                    .check_change(next, &self.addresses.borrow().iter().cloned().chain(coming).collect::<Vec<_>>())
            }
            None => Ok(()),
        }
    }

    fn take_config(&mut self, config: Config) {
        tracing::info!("took a new config");
        self.source.move_displaced_aside();
        (self.config, self.reload_error) = (Arc::new(config), None);
        self.handle.config.send_replace(Some(self.config.clone()));
        self.finder.network_changed();
        self.probes.redial();
        self.stir();
    }
}
