//! What the agent knows of the state partition, and what it asks for.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::keys::{self, KeyError};
use crate::{
    config::{DiskEncryption, Luks, Problem},
    disk::{self, DiskError, Owner},
    paths::Paths,
};

const TO_CONVERT: &str = "To convert it, give its platform this config, and then run \
    `talosctl reset --reboot` on one node at a time";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// `None` for a plain partition.
    pub encryption: Option<Luks>,
    /// The request that has failed since the machine booted, and why.
    pub failure: Option<(Luks, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub luks: Luks,
    /// The partition has held secrets in the clear, which its free blocks may still hold.
    pub overwrites: bool,
}

/// Why a new disk does not take a config.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the disk cannot be encrypted: {0}")]
    Settings(Problem),
    #[error("the disk cannot be encrypted: {0}")]
    Machine(#[from] KeyError),
    #[error("the disk could not be encrypted, and that is tried again only after a reboot: {0}")]
    Failed(String),
}

impl Record {
    /// `None` on a system other than quorumd's image.
    pub fn read(paths: &Paths) -> Option<Record> {
        read_json(&paths.partition_record())
    }

    pub(super) fn write(&self, paths: &Paths) -> Result<(), DiskError> {
        write_json(&paths.partition_record(), self)
    }

    /// What to ask for, before a config with these settings is stored on a partition that holds
    /// nothing. A partition that is encrypted is never made plain.
    pub fn request_for(
        &self,
        wanted: &DiskEncryption,
        paths: &Paths,
    ) -> Result<Option<Request>, Refusal> {
        let luks = match wanted.clone().map_err(Refusal::Settings)? {
            Some(luks) if self.encryption.as_ref() != Some(&luks) => luks,
            _ => return Ok(None),
        };
        keys::check_machine(&luks, paths)?;
        if let Some((failed, reason)) = &self.failure
            && *failed == luks
        {
            return Err(Refusal::Failed(reason.clone()));
        }
        let overwrites = self.encryption.is_none() && paths.reset_mark().exists();
        Ok(Some(Request { luks, overwrites }))
    }
}

impl Request {
    pub fn leave(&self, paths: &Paths) -> Result<(), DiskError> {
        write_json(&paths.partition_request(), self)
    }

    pub(super) fn read(paths: &Paths) -> Option<Request> {
        read_json(&paths.partition_request())
    }
}

/// For a node that runs on its disk as that is. Settings that cannot be followed have a warning of
/// the config's too.
pub fn warning(record: Option<&Record>, wanted: &DiskEncryption) -> Option<String> {
    let is_asked_for = !matches!(wanted, Ok(None));
    let Some(record) = record else {
        let warning = "the config asks for disk encryption, which quorumd sets up only in its own \
                       image; encrypt this host's /var yourself, or replace the node";
        return is_asked_for.then(|| warning.to_owned());
    };
    match (&record.encryption, wanted) {
        (None, _) if is_asked_for => Some(format!(
            "the config asks for disk encryption, and this node's disk is plain. {TO_CONVERT}"
        )),
        (Some(present), Ok(Some(luks))) if present != luks => Some(format!(
            "this node's disk keeps the encryption that it was made with, which is not the config's. {TO_CONVERT}"
        )),
        _ => None,
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<(), DiskError> {
    let json = serde_json::to_vec(value).unwrap_or_default();
    disk::replace(path, &json, 0o600, Owner::default())
}
