//! etcd's data directory: what it holds, whether it has room, and putting it out of the way.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::StatVfsMountFlags;

use super::{Backend, wal};
use crate::{
    disk::{self, At, DiskError, entries, optional},
    model::{Blocker, Code, Data, Discard, MemberId, Release},
    paths::Paths,
};

/// For each reason, so that a run of failed first starts cannot push out a replaced member's data.
const KEPT_ASIDE: usize = 3;
/// A first start allocates two 64 MB WAL segments.
pub const ROOM_TO_START: u64 = 160 << 20;
const ROOM_TO_RUN: u64 = 16 << 20;

#[derive(Clone)]
pub struct DataDir {
    path: PathBuf,
    aside: PathBuf,
    aside_in_data: PathBuf,
    staging: PathBuf,
}

impl DataDir {
    pub fn new(paths: &Paths) -> DataDir {
        DataDir {
            path: paths.etcd_data(),
            aside: paths.set_aside(),
            aside_in_data: paths.set_aside_in_data(),
            staging: paths.staging(),
        }
    }

    /// All that etcd keeps. The rest of the directory, such as `lost+found`, is not ours.
    fn member(&self) -> PathBuf {
        self.path.join("member")
    }

    pub fn database(&self) -> PathBuf {
        self.member().join("snap/db")
    }

    /// Oldest first.
    fn segments(&self) -> Result<Vec<PathBuf>, DiskError> {
        let mut segments = entries(&self.member().join("wal"))?;
        segments.retain(|path| path.extension().is_some_and(|extension| extension == "wal"));
        Ok(segments)
    }

    /// Every file that etcd needs to start, with its path below the data directory.
    pub fn files(&self) -> Result<Vec<(PathBuf, PathBuf)>, DiskError> {
        let mut files = entries(&self.member().join("snap"))?;
        files.retain(|path| {
            path.extension()
                .is_some_and(|it| it == "snap" || it == "db")
                || *path == self.database()
        });
        files.extend(self.segments()?);
        Ok(files
            .into_iter()
            .filter_map(|path| Some((path.strip_prefix(&self.path).ok()?.to_owned(), path)))
            .collect())
    }

    /// The data directory that a recovery renames into being once it is complete and synced.
    pub fn staged_path(&self) -> PathBuf {
        self.staging.join("ready")
    }

    fn staged_dir(&self) -> DataDir {
        DataDir {
            path: self.staged_path(),
            ..self.clone()
        }
    }

    /// `Partial` for anything that a recovery has left, other than its finished data.
    pub fn staged(&self) -> Data {
        match optional(fs::symlink_metadata(&self.staging)) {
            Ok(Some(_)) => Some(self.staged_dir().inspect())
                .filter(|it| *it != Data::Empty)
                .unwrap_or(Data::Partial),
            _ => Data::Empty,
        }
    }

    pub fn install_staged(&self) -> Result<(), DiskError> {
        let staged = self.staged_dir().member();
        fs::rename(&staged, self.member()).at("move", &staged)?;
        disk::sync_parent(&self.member())
    }

    /// The rename comes first, so that a deletion that is cut short leaves nothing that looks like damaged data.
    pub fn drop_staged(&self) -> Result<(), DiskError> {
        let (staged, dropped) = (
            self.staged_path(),
            self.staging
                .join(format!("dropped-{}", crate::random::token())),
        );
        optional(fs::rename(&staged, dropped)).at("move", &staged)?;
        disk::remove_tree(&self.staging)
    }

    pub fn inspect(&self) -> Data {
        self.read()
            .unwrap_or_else(|error| Data::Unreadable(error.to_string()))
    }

    fn read(&self) -> Result<Data, DiskError> {
        if entries(&self.member())?.is_empty() {
            return Ok(Data::Empty);
        }
        let segments = self.segments()?;
        let Some(oldest) = segments.first() else {
            return Ok(Data::Partial);
        };
        let file = File::open(oldest).at("read", oldest)?;
        let segment = wal::scan(&file).at("read", oldest)?;
        match segment.identity {
            Some((cluster, member)) if segment.has_state || segments.len() > 1 => {
                // What was just read may be only in the page cache, and the agent is about to rely on it. A read-only
                // file system has nothing to sync, and some refuse to.
                file.sync_data().ok();
                Ok(Data::Member { cluster, member })
            }
            Some(_) if !segment.is_damaged => Ok(Data::Partial),
            _ => Ok(Data::Unreadable(format!(
                "{} is not a WAL segment that can be read",
                oldest.display()
            ))),
        }
    }

    /// The cluster's version or the storage's, whichever is higher. Only while etcd is stopped.
    pub fn release(&self) -> Option<Release> {
        let file = File::open(self.database()).ok()?;
        let backend = Backend::of(&file)?;
        backend.cluster_release().max(backend.storage_release())
    }

    pub fn listed_learners(&self) -> Vec<MemberId> {
        let file = File::open(self.database()).ok();
        file.as_ref()
            .and_then(Backend::of)
            .map(|backend| backend.learners())
            .unwrap_or_default()
    }

    pub fn database_bytes(&self) -> u64 {
        fs::metadata(self.database()).map_or(0, |file| file.len())
    }

    /// The entry from which a start replays the log. A raft snapshot is named `TERM-INDEX.snap`.
    pub fn snapshot_index(&self) -> u64 {
        let index_of = |path: &PathBuf| {
            let (_, index) = path
                .file_name()?
                .to_str()?
                .strip_suffix(".snap")?
                .split_once('-')?;
            u64::from_str_radix(index, 16).ok()
        };
        entries(&self.member().join("snap"))
            .unwrap_or_default()
            .iter()
            .filter_map(index_of)
            .max()
            .unwrap_or(0)
    }

    /// The index of the last v2 request in the log. It reads every segment.
    pub fn last_v2_entry(&self) -> Result<Option<u64>, DiskError> {
        let mut last = None;
        for segment in self.segments()? {
            // etcd deletes old segments as it goes.
            let found =
                optional(File::open(&segment).and_then(wal::last_v2_entry)).at("read", &segment)?;
            last = last.max(found.flatten());
        }
        Ok(last)
    }

    /// The last log entry that the member knows to be committed. etcd does not sync that knowledge to its WAL at once,
    /// so after a power cut the database may be ahead.
    pub fn committed(&self) -> Option<u64> {
        let logged = wal::last_commit(File::open(self.segments().ok()?.last()?).ok()?).ok()?;
        logged.max(
            File::open(self.database())
                .ok()
                .and_then(|file| Backend::of(&file)?.applied_index()),
        )
    }

    /// Changes whenever `committed` may have.
    pub fn last_written(&self) -> Option<SystemTime> {
        let files = self
            .segments()
            .ok()?
            .pop()
            .into_iter()
            .chain([self.database()]);
        files
            .filter_map(|path| fs::metadata(path).ok()?.modified().ok())
            .max()
    }

    pub fn free_bytes(&self) -> u64 {
        disk::free_bytes(&self.path)
    }

    /// What is wrong with the file system, if anything.
    pub fn fault(&self, has_started: bool) -> Option<Blocker> {
        let (disk, free, path) = (
            disk::file_system(&self.path)?,
            self.free_bytes(),
            self.path.display(),
        );
        let needed = if has_started {
            ROOM_TO_RUN
        } else {
            ROOM_TO_START
        };
        if disk.f_flag.contains(StatVfsMountFlags::RDONLY) {
            let hint = "Mount it writable. If the kernel made it read-only, check the disk.";
            return Some(Blocker::new(
                Code::Disk,
                format!("{path} is on a read-only file system"),
                hint,
            ));
        }
        let message = format!(
            "the disk of {path} is full: etcd needs {} MiB free",
            needed >> 20
        );
        (free < needed).then(|| {
            Blocker::new(
                Code::Disk,
                message,
                "Free some space, or grow the file system.",
            )
        })
    }

    /// Makes the directory, and gives all of it to etcd's user.
    pub fn prepare(&self, owner: Option<u32>) -> Result<(), DiskError> {
        disk::make_dir(&self.path, 0o700)?;
        let Some(owner) = owner else { return Ok(()) };
        // The trailing dot follows a symbolic link to the directory. Links below it are not followed.
        let mut pending = vec![self.path.join("."), self.member()];
        while let Some(path) = pending.pop() {
            let Some(metadata) = optional(fs::symlink_metadata(&path)).at("inspect", &path)? else {
                continue;
            };
            if metadata.is_dir() && path.starts_with(self.member()) {
                pending.extend(entries(&path)?);
            }
            if metadata.uid() != owner {
                lchown(&path, Some(owner), Some(owner)).at("change the owner of", &path)?;
            }
        }
        Ok(())
    }

    /// One rename takes the data out of etcd's sight, so a power cut leaves all of it in place or none. Data that is
    /// deleted stays in sight until the last of it is gone, so that the next start finishes the job.
    pub fn discard(&self, reason: Discard) -> Result<(), DiskError> {
        if reason == Discard::Left {
            fs::remove_dir_all(self.member()).at("delete", &self.member())?;
            return disk::sync_parent(&self.member());
        }
        let moved = match self.move_into(&self.aside, reason) {
            Err(error) if error.cause.kind() == io::ErrorKind::CrossesDevices => {
                self.move_into(&self.aside_in_data, reason)
            }
            moved => moved,
        };
        let same_reason = numbered(moved?)?
            .into_iter()
            .rev()
            .filter(|(_, it, _)| *it == reason.to_string());
        let kept = if reason == Discard::Superseded {
            usize::MAX
        } else {
            KEPT_ASIDE
        };
        same_reason
            .skip(kept)
            .try_for_each(|(_, _, path)| fs::remove_dir_all(&path).at("delete", &path))
    }

    fn move_into(&self, aside: &Path, reason: Discard) -> Result<PathBuf, DiskError> {
        disk::make_dir(aside, 0o700)?;
        // A move that failed or was cut short leaves an empty folder, which must not count as data that is kept.
        let mut earlier = numbered(aside.to_owned())?;
        earlier.retain(|(_, _, path)| fs::remove_dir(path).is_err());
        let folder = aside.join(format!(
            "{:04}-{reason}",
            earlier.last().map_or(1, |(number, _, _)| number + 1)
        ));
        disk::make_dir(&folder, 0o700)?;
        if let Err(error) =
            fs::rename(self.member(), folder.join("member")).at("move", &self.member())
        {
            fs::remove_dir(&folder).ok();
            return Err(error);
        }
        disk::sync_parent(&folder.join("member"))?;
        disk::sync_parent(&self.member())?;
        Ok(aside.to_owned())
    }
}

/// The folders named `NUMBER-reason`, oldest first. Numbers order them, since the clock may step.
fn numbered(aside: PathBuf) -> Result<Vec<(u32, String, PathBuf)>, DiskError> {
    let parse = |path: PathBuf| {
        let (number, reason) = path.file_name()?.to_str()?.split_once('-')?;
        Some((
            number
                .parse::<u32>()
                .ok()
                .filter(|number| *number < u32::MAX)?,
            reason.to_owned(),
            path,
        ))
    };
    let mut folders: Vec<_> = entries(&aside)?.into_iter().filter_map(parse).collect();
    folders.sort();
    Ok(folders)
}

#[cfg(test)]
#[path = "data_dir_tests.rs"]
mod tests;
