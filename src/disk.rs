//! File operations that leave the old state or the new one, whenever power fails.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown},
    path::{Path, PathBuf},
};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, stream};
use rustix::fs::{OFlags, StatVfs, statvfs};
use tokio::io::AsyncReadExt;

/// How much of a large file is held in memory at a time.
pub const PIECE: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct DiskError {
    action: &'static str,
    path: PathBuf,
    pub cause: io::Error,
}

/// Whom a file is given to. `None` leaves it with the agent.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner {
    pub user: Option<u32>,
    pub group: Option<u32>,
}

/// Changes whenever a file is replaced or written to.
#[derive(Clone, PartialEq)]
pub struct Stamp {
    pub path: PathBuf,
    inode: u64,
    pub size: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl Stamp {
    /// `None` unless the path leads to a regular file.
    pub fn of(path: &Path) -> Option<Stamp> {
        let path = std::path::absolute(path).ok()?;
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some(Stamp {
            path,
            inode: file.ino(),
            size: file.size(),
            ctime: file.ctime(),
            ctime_nsec: file.ctime_nsec(),
        })
    }

    /// When the file last changed, in seconds and nanoseconds.
    pub fn changed(&self) -> (i64, i64) {
        (self.ctime, self.ctime_nsec)
    }
}

pub trait At<T> {
    /// Names the action and the path that an I/O error belongs to.
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, DiskError> {
        self.map_err(|cause| DiskError {
            action,
            path: path.to_owned(),
            cause,
        })
    }
}

/// Turns "not found" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Creates a directory with exactly this mode, whatever the umask, below parents that anyone may
/// enter.
pub fn make_dir(path: &Path, mode: u32) -> Result<(), DiskError> {
    create_missing(path, mode, sync_parent)
}

/// `make_dir` without syncing, for a directory whose loss in a power cut does no harm.
pub fn make_passing_dir(path: &Path, mode: u32) -> Result<(), DiskError> {
    create_missing(path, mode, |_| Ok(()))
}

/// Creates the directory and its missing parents, and calls `finish` on each one that it creates.
fn create_missing(
    path: &Path,
    mode: u32,
    finish: fn(&Path) -> Result<(), DiskError>,
) -> Result<(), DiskError> {
    let Some(parent) = path.parent() else {
        return Ok(());
    };
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }

    create_missing(parent, 0o755, finish)?;
    fs::create_dir(path).at("create", path)?;
    fs::set_permissions(path, Permissions::from_mode(mode)).at("create", path)?;
    finish(path)
}

/// Deletes a directory and all that it holds, if it exists.
pub fn remove_tree(path: &Path) -> Result<(), DiskError> {
    optional(fs::remove_dir_all(path)).at("delete", path)?;
    Ok(())
}

/// Gives a file, if it exists, to a user and the group with the same ID. No link is followed.
pub fn give(path: &Path, owner: u32) -> Result<(), DiskError> {
    let metadata = optional(fs::symlink_metadata(path)).at("inspect", path)?;
    if metadata.is_some_and(|metadata| metadata.uid() != owner) {
        lchown(path, Some(owner), Some(owner)).at("change the owner of", path)?;
    }
    Ok(())
}

/// The same for a directory and all that it holds.
pub fn give_tree(top: &Path, owner: u32) -> Result<(), DiskError> {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        if fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_dir()) {
            pending.extend(entries(&path)?);
        }
        give(&path, owner)?;
    }
    Ok(())
}

/// The directory's entries, sorted. A directory that does not exist has none.
pub fn entries(directory: &Path) -> Result<Vec<PathBuf>, DiskError> {
    let Some(listing) = optional(fs::read_dir(directory)).at("list", directory)? else {
        return Ok(Vec::new());
    };

    let mut paths = Vec::new();
    for entry in listing {
        paths.push(entry.at("list", directory)?.path());
    }
    paths.sort();
    Ok(paths)
}

/// Up to `limit` bytes, from the file's current position. The path is only for errors.
pub fn pieces(
    file: File,
    path: &Path,
    limit: u64,
) -> impl Stream<Item = Result<Bytes, DiskError>> + use<> {
    let file = tokio::fs::File::from_std(file).take(limit);
    stream::try_unfold((file, path.to_owned()), async |(mut file, path)| {
        let mut piece = BytesMut::with_capacity(PIECE);
        let length = file.read_buf(&mut piece).await.at("read", &path)?;
        if length == 0 {
            return Ok(None);
        }
        Ok(Some((piece.freeze(), (file, path))))
    })
}

/// The kernel refuses this for a block device that is mounted, or is below one that is.
pub fn open_unused(device: &Path) -> io::Result<File> {
    let exclusive = OFlags::EXCL.bits().cast_signed();
    let mut options = File::options();
    options.read(true).write(true).custom_flags(exclusive);
    options.open(device)
}

/// The file system that a path is on, or would be on once it is created.
pub fn file_system(path: &Path) -> Option<StatVfs> {
    path.ancestors()
        .chain([Path::new(".")])
        .find_map(|path| statvfs(path).ok())
}

/// The bytes that a user other than root, such as etcd's, can still write there.
pub fn free_bytes(path: &Path) -> u64 {
    file_system(path).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Makes the creation, renaming or deletion of this path survive a power cut.
pub fn sync_parent(path: &Path) -> Result<(), DiskError> {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    File::open(parent)
        .and_then(|directory| directory.sync_all())
        .at("sync", parent)
}

/// Replaces a file that only its owner may read, and returns once that would survive a power cut.
pub fn replace_durably(path: &Path, content: &[u8]) -> Result<(), DiskError> {
    swap_in(path, content, 0o600, File::sync_all).at("write", path)?;
    sync_parent(path)
}

/// Replaces a file that is of no use after a power cut. A reader sees the old content or the new.
pub fn replace(
    path: &Path,
    content: &[u8],
    mode: u32,
    Owner { user, group }: Owner,
) -> Result<(), DiskError> {
    swap_in(path, content, mode, |file| {
        if user.is_none() && group.is_none() {
            return Ok(());
        }
        fchown(file, user, group)
    })
    .at("write", path)
}

/// Writes a draft beside the path, calls `finish` on it, and renames it into place.
fn swap_in(
    path: &Path,
    content: &[u8],
    mode: u32,
    finish: impl Fn(&File) -> io::Result<()>,
) -> io::Result<()> {
    // Some of these files are in an operator's folder, where a plainer name may be taken.
    let draft = path.with_added_extension("quorumd-draft");
    optional(fs::remove_file(&draft))?;

    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(content)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    finish(&file)?;

    fs::rename(&draft, path)
}
