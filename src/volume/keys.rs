//! What a machine has to offer for each kind of key.

use std::{fs, io};

use crate::{config::Luks, paths::Paths};

/// Talos ends the passphrase with the volume's label.
const LABEL: &str = "STATE";

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("a nodeID key needs the machine's UUID, and the firmware gives none: {0}")]
    NoUuid(io::Error),
    #[error("a nodeID key needs a random UUID, and this machine's is mostly one character")]
    WeakUuid,
    #[error("a tpm key needs a TPM 2.0, and this machine shows none")]
    NoTpm,
}

pub fn check_machine(luks: &Luks, paths: &Paths) -> Result<(), KeyError> {
    if luks.has_node_id_key {
        node_id_passphrase(paths)?;
    }
    if luks.tpm_key.is_some() {
        check_tpm(paths)?;
    }
    Ok(())
}

pub fn check_tpm(paths: &Paths) -> Result<(), KeyError> {
    if !paths.tpm().exists() {
        return Err(KeyError::NoTpm);
    }
    Ok(())
}

pub fn node_id_passphrase(paths: &Paths) -> Result<String, KeyError> {
    let uuid = fs::read_to_string(paths.dmi().join("product_uuid")).map_err(KeyError::NoUuid)?;
    let uuid = uuid.trim().to_lowercase();
    let is_dominant = |character| uuid.matches(character).count() > uuid.len() / 2;
    if uuid.is_empty() || uuid.chars().any(is_dominant) {
        return Err(KeyError::WeakUuid);
    }
    Ok(uuid + LABEL)
}
