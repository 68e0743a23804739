//! Where the config comes from.
//!
//! The latest word wins. A config from `apply-config` is stored with the hash of the `--config` file that it supersedes,
//! and holds until that file changes. It is then moved aside, since the node may have the only copy.

use std::{fs, path::PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    config::{self, Config, Problem},
    disk::{self, At, DiskError},
    paths::Paths,
};

const MARK: &str = "\n# Supersedes the --config file with SHA-256 ";

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ConfigError {
    path: PathBuf,
    problem: Problem,
}

pub struct ConfigSource {
    paths: Paths,
    file: Option<PathBuf>,
    displaced: Vec<PathBuf>,
}

impl ConfigSource {
    pub fn new(paths: &Paths, file: Option<PathBuf>) -> ConfigSource {
        ConfigSource {
            paths: paths.clone(),
            file,
            displaced: Vec::new(),
        }
    }

    /// `None` only if there is certainly no config: one that cannot be read is an error.
    pub fn load(&self) -> Result<Option<Config>, ConfigError> {
        let at = |path: &PathBuf| {
            let path = path.clone();
            move |problem| ConfigError { path, problem }
        };
        let path = self.paths.stored_config();
        let is_absent = matches!(disk::optional(fs::symlink_metadata(&path)), Ok(None));
        let stored = (!is_absent)
            .then(|| config::read_bytes(&path))
            .transpose()
            .map_err(at(&path))?;
        let Some(file) = &self.file else {
            return stored
                .map(|text| Config::parse(&text).map_err(at(&path)))
                .transpose();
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
        disk::replace_durably(
            &self.paths.stored_config(),
            &[text, &self.current_mark().unwrap_or_default()].concat(),
        )
    }

    /// Once the file has changed, the config that superseded it must not come back if the file is changed back.
    pub fn move_displaced_aside(&mut self) {
        if self.is_stored_displaced()
            && let Err(error) = self.move_stored_aside()
        {
            tracing::warn!(
                cause = error.to_string(),
                "an outdated config is still stored"
            );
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
        let (Ok(stored), Some(mark)) = (
            config::read_bytes(&self.paths.stored_config()),
            self.current_mark(),
        ) else {
            return false;
        };
        String::from_utf8_lossy(&stored).contains(MARK) && !stored.ends_with(&mark)
    }

    fn move_stored_aside(&self) -> Result<(), DiskError> {
        let stored = self.paths.stored_config();
        let folder = self.paths.displaced_configs();
        disk::make_dir(&folder, 0o700)?;
        let number_of = |path: &PathBuf| path.file_stem()?.to_str()?.parse::<u32>().ok();
        let last = disk::entries(&folder)?
            .iter()
            .filter_map(number_of)
            .max()
            .unwrap_or(0);
        let kept = folder.join(format!("{:04}.yaml", u64::from(last) + 1));
        fs::rename(&stored, &kept).at("move", &stored)?;
        disk::sync_parent(&kept)?;
        disk::sync_parent(&stored)
    }

    fn current_mark(&self) -> Option<Vec<u8>> {
        config::read_bytes(self.file.as_ref()?)
            .ok()
            .map(|text| mark(&text))
    }
}

/// The last line of a stored config that supersedes a file with this text.
fn mark(superseded: &[u8]) -> Vec<u8> {
    format!(
        "{MARK}{}\n",
        BASE64_STANDARD.encode(digest(&SHA256, superseded))
    )
    .into()
}
