//! Finds the etcd binary at a path, and inspects it again whenever the file is replaced.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::Instant;

use super::binary::{Access, Binary, BinaryError};
use crate::disk::Stamp;

/// The user and group that Talos runs etcd as, so a data directory can move between the two.
const ETCD_USER: u32 = 60;
/// How long a failed inspection of an unchanged file stands.
const RETRY: Duration = Duration::from_secs(2);

pub struct BinaryCache {
    /// A path, or a bare name to look for in `PATH`.
    wanted: PathBuf,
    /// etcd's user must be able to enter these.
    directories: Vec<PathBuf>,
    access: Access,
    last: Option<Inspection>,
}

struct Inspection {
    /// `None` if there was no file.
    stamp: Option<Stamp>,
    at: Instant,
    result: Result<Binary, BinaryError>,
}

impl BinaryCache {
    pub fn new(wanted: PathBuf, directories: Vec<PathBuf>) -> BinaryCache {
        BinaryCache {
            wanted,
            directories,
            access: Access::ByPath,
            last: None,
        }
    }

    /// A cache for a copy that the agent keeps in its own state directory.
    pub fn of_copy(&self, path: PathBuf) -> BinaryCache {
        BinaryCache {
            access: Access::ByDescriptor,
            ..BinaryCache::new(path, self.directories.clone())
        }
    }

    pub async fn current(&mut self) -> Result<Binary, BinaryError> {
        let stamp = locate(&self.wanted);
        if let Some(last) = &self.last
            && last.stamp == stamp
            && (last.result.is_ok() || last.at.elapsed() < RETRY)
        {
            return last.result.clone();
        }

        let result = match &stamp {
            Some(stamp) => Binary::inspect(&stamp.path, self.preferred_user(), self.access).await,
            None => Err(BinaryError::Missing(self.wanted.clone())),
        };
        self.last = Some(Inspection {
            stamp,
            at: Instant::now(),
            result: result.clone(),
        });
        result
    }

    /// etcd's own user, if the agent may switch to it and it can get to etcd's files.
    fn preferred_user(&self) -> Option<u32> {
        let is_usable = rustix::process::geteuid().is_root()
            && self.directories.iter().all(|path| etcd_can_enter(path));
        is_usable.then_some(ETCD_USER)
    }
}

/// Whether etcd's user may search each directory on the way that exists already.
fn etcd_can_enter(directory: &Path) -> bool {
    const OWNER_MAY_SEARCH: u32 = 0o100;
    const OTHERS_MAY_SEARCH: u32 = 0o001;

    let mut existing = directory
        .ancestors()
        .filter_map(|ancestor| fs::metadata(ancestor).ok());
    existing.all(|metadata| {
        let needed = if metadata.uid() == ETCD_USER {
            OWNER_MAY_SEARCH
        } else {
            OTHERS_MAY_SEARCH
        };
        metadata.mode() & needed != 0
    })
}

fn locate(wanted: &Path) -> Option<Stamp> {
    let is_bare_name = wanted.components().count() == 1;
    if is_bare_name && let Some(search_path) = env::var_os("PATH") {
        return env::split_paths(&search_path).find_map(|folder| Stamp::of(&folder.join(wanted)));
    }
    Stamp::of(wanted)
}
