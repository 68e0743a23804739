//! A snapshot that the command reads itself: a file here, or one that it has downloaded.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    time::SystemTime,
};

use futures_util::TryStreamExt;

use super::{error::CliError, output::complain, progress::metered};
use crate::{
    backup::{BackupError, Identities, Snapshot, is_encrypted, read_file, start_of, time_in},
    disk::At,
    fleet::Connection,
    rpc::proto::quorumd::snapshot_request::Source,
};

pub struct BackupFile {
    /// As the operator has given it.
    pub name: PathBuf,
    file: File,
    /// `None` for a download.
    modified: Option<SystemTime>,
    /// Only for a file that is encrypted.
    identities: Option<Identities>,
}

pub fn read_identities(path: Option<&Path>) -> Result<Option<Identities>, CliError> {
    let Some(path) = path else {
        return Ok(None);
    };
    let identities = Identities::read(path).map_err(|cause| CliError::Identity {
        path: path.to_owned(),
        cause,
    })?;
    Ok(Some(identities))
}

impl BackupFile {
    pub fn local(path: &Path, identities: Option<Identities>) -> Result<BackupFile, CliError> {
        let file = File::open(path).at("open", path)?;
        let modified = file.metadata().and_then(|file| file.modified()).ok();
        BackupFile::new(path.to_owned(), file, modified, identities)
    }

    /// Keeps a stored snapshot, as it is stored, in a temporary file that has no name.
    pub async fn download(
        agent: &Connection,
        name: &str,
        identities: Option<Identities>,
    ) -> Result<BackupFile, CliError> {
        let source = Some(Source::Stored(name.to_owned()));
        let snapshot = agent.snapshot(source).await?;

        let folder = std::env::temp_dir();
        let mut file = tempfile::tempfile_in(&folder).at("create a file in", &folder)?;
        let mut pieces = metered("downloading", snapshot);
        while let Some(piece) = pieces.try_next().await? {
            file.write_all(&piece).at("write a file in", &folder)?;
        }
        drop(pieces);
        BackupFile::new(name.into(), file, None, identities)
    }

    fn new(
        name: PathBuf,
        mut file: File,
        modified: Option<SystemTime>,
        mut identities: Option<Identities>,
    ) -> Result<BackupFile, CliError> {
        let start = start_of(&mut file).at("read", &name)?;
        if !is_encrypted(&start) && identities.take().is_some() {
            let name = name.display();
            complain(&format!(
                "{name} is not encrypted, so the identity is not used"
            ));
        }
        Ok(BackupFile {
            name,
            file,
            modified,
            identities,
        })
    }

    /// From its start. It is decrypted and unpacked here, so that an agent of any release can take
    /// it.
    pub async fn read(&self) -> Result<Snapshot, CliError> {
        let file = self.file.try_clone().at("open", &self.name)?;
        let snapshot = read_file(file, &self.name, self.identities.as_ref()).await;
        snapshot.map_err(|cause| self.blame(cause))
    }

    pub fn blame(&self, cause: BackupError) -> CliError {
        CliError::CheckSnapshot {
            path: self.name.clone(),
            cause: Box::new(cause),
        }
    }

    /// When it was taken, and how that is known. A snapshot does not hold its own time.
    pub fn taken(&self) -> Option<(SystemTime, &'static str)> {
        let file_name = self.name.file_name()?.to_string_lossy();
        match time_in(&file_name) {
            Some(time) => Some((time, "by its name")),
            None => Some((self.modified?, "by the file's time")),
        }
    }
}
