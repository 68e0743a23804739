//! Files that may be absent, such as systemd's credentials.

use std::{env, path::Path};

use super::error::PlatformError;
use crate::{
    config::{self, Problem},
    disk::optional,
};

/// `None` only if there is certainly no such file.
pub fn read_optional(path: &Path) -> Result<Option<Vec<u8>>, Problem> {
    if matches!(optional(path.symlink_metadata()), Ok(None)) {
        return Ok(None);
    }
    config::read_bytes(path).map(Some)
}

/// A credential that systemd has passed to the service.
pub fn credential(name: &str) -> Result<Option<Vec<u8>>, PlatformError> {
    let Some(folder) = env::var_os("CREDENTIALS_DIRECTORY") else {
        return Ok(None);
    };
    read_optional(&Path::new(&folder).join(name)).map_err(|source| PlatformError::ReadCredential {
        name: name.to_owned(),
        source,
    })
}
