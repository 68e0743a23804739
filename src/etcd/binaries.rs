//! The installed etcd binary, and copies of those that a member may have to go back to.

use std::{
    fs::{self, File},
    io::{self, Seek},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::StatVfsMountFlags;
use tokio::time::Instant;

use super::{Binary, BinaryCache, ROOM_TO_START, binary::unusable};
use crate::{
    disk::{self, At, DiskError},
    model::{Blocker, Code, ExtraArgs, Setup, Token},
    paths::Paths,
};

const COPY_RETRY: Duration = Duration::from_secs(60);

pub struct Binaries {
    pub installed: Result<Binary, Blocker>,
    cache: BinaryCache,
    /// Holds `HASH/etcd` for each copy.
    folder: PathBuf,
    /// For the copy that was last asked for.
    copy_inspector: Option<(Token, BinaryCache)>,
    last_copy: Option<Attempt>,
    /// The hashes that the last pruning spared.
    spared: Vec<Token>,
    flag_check: Option<FlagCheck>,
}

struct Attempt {
    hash: Token,
    at: Instant,
    result: Result<(), DiskError>,
}

struct FlagCheck {
    binary: Binary,
    flags: ExtraArgs,
    refusal: Option<String>,
}

impl Binaries {
    pub fn new(wanted: PathBuf, paths: &Paths) -> Binaries {
        let directories = [paths.pki(), paths.etcd_data()].map(|path| path.with_file_name(""));
        Binaries {
            installed: Err(Blocker::passing(
                Code::Starting,
                "etcd has yet to be inspected",
            )),
            cache: BinaryCache::new(wanted, directories.into()),
            folder: paths.binaries(),
            copy_inspector: None,
            last_copy: None,
            spared: Vec::new(),
            flag_check: None,
        }
    }

    pub async fn look_at_installed(&mut self) {
        self.installed = self.cache.current().await;
    }

    /// Hashes the installed binary and copies it, unless that is done.
    pub async fn secure_installed(&mut self) {
        if let Ok(binary) = self.installed.clone()
            && let Err(cause) = self.secure(&binary).await
        {
            self.installed = Err(unusable(cause));
        }
    }

    /// Returns the binary's hash. A copy that fails is only a [warning](Binaries::warning).
    pub async fn secure(&mut self, binary: &Binary) -> Result<Token, String> {
        let hash = binary.read_hash().await?;
        let is_settled =
            |attempt: &Attempt| attempt.result.is_ok() || attempt.at.elapsed() < COPY_RETRY;
        if !self
            .last_copy
            .as_ref()
            .is_some_and(|attempt| attempt.hash == hash && is_settled(attempt))
        {
            let (binary, path) = (binary.clone(), self.path_of(hash));
            let copied = tokio::task::spawn_blocking(move || copy(binary.file(), &path)).await;
            let result = copied
                .map_err(io::Error::other)
                .at("write", &self.folder)
                .flatten();
            self.last_copy = Some(Attempt {
                hash,
                at: Instant::now(),
                result,
            });
        }
        Ok(hash)
    }

    pub fn warning(&self) -> Option<String> {
        let error = self.last_copy.as_ref()?.result.as_ref().err()?;
        Some(format!(
            "no copy of the etcd binary is kept, so there is no way back from the next one: {error}"
        ))
    }

    fn path_of(&self, hash: Token) -> PathBuf {
        self.folder.join(hash.to_string()).join("etcd")
    }

    /// The installed binary if it is the setup's, and otherwise the copy.
    pub async fn find(&mut self, setup: &Setup) -> Result<Binary, String> {
        let fits = |binary: &Binary| {
            (binary.hash(), Some(binary.version)) == (setup.binary, setup.version)
        };
        if let Some(installed) = self
            .installed
            .as_ref()
            .ok()
            .filter(|installed| fits(installed))
        {
            return Ok(installed.clone());
        }
        let hash = setup.binary.ok_or("the etcd binary was replaced")?;
        let path = self.path_of(hash);
        self.copy_inspector.take_if(|(known, _)| *known != hash);
        let (_, cache) = self
            .copy_inspector
            .get_or_insert_with(|| (hash, self.cache.of_copy(path)));
        let copy = cache.current().await.map_err(|blocker| blocker.message)?;
        copy.read_hash().await?;
        if !fits(&copy) {
            return Err(format!(
                "{} is damaged, or runs another etcd than it did",
                copy.path.display()
            ));
        }
        Ok(copy)
    }

    /// Deletes every copy but those of the installed binary and of these.
    pub fn prune(&mut self, in_use: impl IntoIterator<Item = Token>) {
        let installed = self.installed.as_ref().ok().and_then(Binary::hash);
        let spared: Vec<Token> = in_use.into_iter().chain(installed).collect();
        if spared == self.spared {
            return;
        }
        for folder in disk::entries(&self.folder).unwrap_or_default() {
            if !spared.iter().any(|hash| folder.ends_with(hash.to_string())) {
                // What cannot be deleted only takes room.
                disk::remove_tree(&folder).ok();
            }
        }
        self.last_copy
            .take_if(|attempt| !spared.contains(&attempt.hash));
        self.spared = spared;
    }

    /// What the installed binary has against these flags. It is asked once.
    pub async fn refusal_of(&mut self, flags: &ExtraArgs) -> Option<String> {
        let binary = self.installed.as_ref().ok()?;
        if !self
            .flag_check
            .as_ref()
            .is_some_and(|check| check.binary.is_same_file(binary) && check.flags == *flags)
        {
            let refusal = binary.refusal_of(flags).await;
            self.flag_check = Some(FlagCheck {
                binary: binary.clone(),
                flags: flags.clone(),
                refusal,
            });
        }
        self.flag_check.as_ref()?.refusal.clone()
    }
}

/// The copy gets its name only once it is whole and synced.
fn copy(mut original: &File, path: &Path) -> Result<(), DiskError> {
    // Where nothing may be run, as on the image, a copy would be of no use.
    let is_noexec =
        disk::file_system(path).is_some_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC));
    if is_noexec || path.exists() {
        return Ok(());
    }
    let size = original.metadata().at("copy to", path)?.len();
    if disk::free_bytes(path) < size + ROOM_TO_START {
        return Err(io::Error::from(io::ErrorKind::StorageFull)).at("copy to", path);
    }
    let folder = path.parent().unwrap_or(path);
    disk::make_dir(folder, 0o755)?;
    let draft = path.with_added_extension("new");
    let mut write = || {
        let mut copy = File::create(&draft)?;
        original.rewind()?;
        io::copy(&mut original, &mut copy)?;
        copy.set_permissions(fs::Permissions::from_mode(0o755))?;
        copy.sync_all()?;
        fs::rename(&draft, path)
    };
    write().at("write", path)?;
    disk::sync_parent(path)
}
