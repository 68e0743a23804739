//! The installed etcd binary, and copies of those that a member may have to go back to.

use std::{io, path::PathBuf, task::Poll, time::Duration};

use tokio::time::Instant;

use super::{
    binary::{Binary, BinaryError, PATIENCE},
    binary_cache::BinaryCache,
    data_dir::ROOM_TO_START,
};
use crate::{
    disk::{self, At, DiskError},
    errand::Errand,
    model::{Blocker, Code, ExtraArgs, Setup, Token},
    paths::Paths,
    process::executable::copy,
};

const COPY_RETRY: Duration = Duration::from_secs(60);

pub struct Binaries {
    pub installed: Result<Binary, Blocker>,
    installed_cache: BinaryCache,
    /// Holds `HASH/etcd` for each copy.
    folder: PathBuf,
    /// For the copy that was last asked for.
    copy_cache: Option<CopyCache>,
    last_copy: Option<CopyAttempt>,
    /// The hashes that the last pruning spared.
    spared: Vec<Token>,
    flag_check: Option<FlagCheck>,
}

struct CopyCache {
    hash: Token,
    cache: BinaryCache,
}

struct CopyAttempt {
    hash: Token,
    at: Instant,
    result: Result<(), DiskError>,
}

struct FlagCheck {
    binary: Binary,
    flags: ExtraArgs,
    question: Errand<Option<String>>,
    refusal: Poll<Option<String>>,
}

impl Binaries {
    pub fn new(wanted: PathBuf, paths: &Paths) -> Binaries {
        let parent_directories = vec![
            paths.pki().with_file_name(""),
            paths.etcd_data().with_file_name(""),
        ];
        Binaries {
            installed: Err(Blocker::passing(
                Code::Starting,
                "etcd has yet to be inspected",
            )),
            installed_cache: BinaryCache::new(wanted, parent_directories),
            folder: paths.binaries(),
            copy_cache: None,
            last_copy: None,
            spared: Vec::new(),
            flag_check: None,
        }
    }

    pub async fn look_at_installed(&mut self) {
        let current = self.installed_cache.current().await;
        self.installed = current.map_err(BinaryError::into_blocker);
    }

    /// Hashes the installed binary and copies it, unless that is done.
    pub async fn secure_installed(&mut self) {
        if let Ok(binary) = self.installed.clone()
            && let Err(error) = self.secure(&binary).await
        {
            self.installed = Err(error.into_blocker());
        }
    }

    /// Keeps a copy of the binary, and returns its hash. A copy that fails is only a
    /// [warning](Binaries::warning).
    pub async fn secure(&mut self, binary: &Binary) -> Result<Token, BinaryError> {
        let hash = binary.read_hash().await?;
        if let Some(attempt) = &self.last_copy
            && attempt.hash == hash
            && (attempt.result.is_ok() || attempt.at.elapsed() < COPY_RETRY)
        {
            return Ok(hash);
        }

        let binary = binary.clone();
        let path = self.path_of(hash);
        let copied =
            tokio::task::spawn_blocking(move || copy(binary.file(), &path, ROOM_TO_START)).await;
        let result = copied
            .map_err(io::Error::other)
            .at("write", &self.folder)
            .flatten();
        self.last_copy = Some(CopyAttempt {
            hash,
            at: Instant::now(),
            result,
        });
        Ok(hash)
    }

    pub fn warning(&self) -> Option<String> {
        let attempt = self.last_copy.as_ref()?;
        let error = attempt.result.as_ref().err()?;
        Some(format!(
            "no copy of the etcd binary is kept, so there is no way back from the next one: {error}"
        ))
    }

    fn path_of(&self, hash: Token) -> PathBuf {
        self.folder.join(hash.to_string()).join("etcd")
    }

    /// The installed binary if it is the setup's, and otherwise the copy.
    pub async fn find(&mut self, setup: &Setup) -> Result<Binary, BinaryError> {
        if let Ok(installed) = &self.installed
            && installed.belongs_to(setup)
        {
            return Ok(installed.clone());
        }

        let hash = setup.binary.ok_or(BinaryError::Replaced)?;
        let copy = self.cache_of_copy(hash).current().await?;
        copy.read_hash().await?;
        if !copy.belongs_to(setup) {
            return Err(BinaryError::DamagedCopy(copy.path));
        }
        Ok(copy)
    }

    fn cache_of_copy(&mut self, hash: Token) -> &mut BinaryCache {
        let path = self.path_of(hash);
        self.copy_cache.take_if(|copy| copy.hash != hash);
        let copy = self.copy_cache.get_or_insert_with(|| CopyCache {
            hash,
            cache: self.installed_cache.of_copy(path),
        });
        &mut copy.cache
    }

    /// Deletes every copy but those of the installed binary and of the hashes `in_use`.
    pub fn prune(&mut self, in_use: impl IntoIterator<Item = Token>) {
        let installed = self.installed.as_ref().ok().and_then(Binary::hash);
        let spared: Vec<Token> = in_use.into_iter().chain(installed).collect();
        if spared == self.spared {
            return;
        }

        for folder in disk::entries(&self.folder).unwrap_or_default() {
            if !spared.iter().any(|hash| folder.ends_with(hash.to_string())) {
                // A copy that cannot be deleted only takes room.
                disk::remove_tree(&folder).ok();
            }
        }
        self.last_copy
            .take_if(|attempt| !spared.contains(&attempt.hash));
        self.spared = spared;
    }

    /// What the installed binary has against these flags. It is asked once.
    pub async fn refusal_of(&mut self, flags: &ExtraArgs) -> Poll<Option<String>> {
        let Ok(binary) = &self.installed else {
            return Poll::Ready(None);
        };
        self.flag_check
            .take_if(|check| !check.binary.is_same_file(binary) || check.flags != *flags);
        let check = self.flag_check.get_or_insert_with(|| FlagCheck {
            binary: binary.clone(),
            flags: flags.clone(),
            question: binary.ask_about(flags),
            refusal: Poll::Pending,
        });
        if let Some(refusal) = check.question.within(PATIENCE).await {
            check.refusal = Poll::Ready(refusal);
        }
        check.refusal.clone()
    }
}
