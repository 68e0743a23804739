//! etcd's data directory: what it holds, whether it has room, and putting it out of the way.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::StatVfsMountFlags;

use super::{backend::Backend, set_aside, wal};
use crate::{
    disk::{self, At, DiskError, Stamp, entries, optional},
    model::{Blocker, Code, Data, Discard, MemberId, Release},
    paths::Paths,
};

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

/// One of the files that etcd needs to start.
pub struct DataFile {
    pub path: PathBuf,
    /// The path below the data directory.
    pub relative: PathBuf,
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

    /// The WAL's segments, oldest first.
    fn segments(&self) -> Result<Vec<PathBuf>, DiskError> {
        let mut segments = entries(&self.member().join("wal"))?;
        segments.retain(|path| has_extension(path, "wal"));
        Ok(segments)
    }

    /// Every file that etcd needs to start.
    pub fn files(&self) -> Result<Vec<DataFile>, DiskError> {
        let mut paths = entries(&self.member().join("snap"))?;
        paths.retain(|path| {
            has_extension(path, "snap") || has_extension(path, "db") || *path == self.database()
        });
        paths.extend(self.segments()?);

        let files = paths.into_iter().filter_map(|path| {
            let relative = path.strip_prefix(&self.path).ok()?.to_owned();
            Some(DataFile { path, relative })
        });
        Ok(files.collect())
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
        if fs::symlink_metadata(&self.staging).is_err() {
            return Data::Empty;
        }
        match self.staged_dir().inspect() {
            Data::Empty => Data::Partial,
            data => data,
        }
    }

    pub fn install_staged(&self) -> Result<(), DiskError> {
        let staged = self.staged_dir().member();
        fs::rename(&staged, self.member()).at("move", &staged)?;
        disk::sync_parent(&self.member())
    }

    /// Deletes all that a recovery has left. A rename comes first, so that a deletion that is cut
    /// short leaves nothing that looks like damaged data.
    pub fn drop_staged(&self) -> Result<(), DiskError> {
        let staged = self.staged_path();
        let name = format!("dropped-{}", crate::random::token());
        let dropped = self.staging.join(name);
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
            Some(wal::Identity { cluster, member }) if segment.has_state || segments.len() > 1 => {
                // What was just read may be only in the page cache, and the agent is about to rely
                // on it. A read-only file system has nothing to sync, and some refuse to.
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

    /// `None` if there is no whole database, or if it does not answer the question.
    fn ask_database<T>(&self, question: impl FnOnce(&Backend) -> Option<T>) -> Option<T> {
        let file = File::open(self.database()).ok()?;
        let backend = Backend::of(&file)?;
        question(&backend)
    }

    /// The cluster's version or the storage's, whichever is higher. Only while etcd is stopped.
    pub fn release(&self) -> Option<Release> {
        self.ask_database(|backend| backend.cluster_release().max(backend.storage_release()))
    }

    pub fn listed_learners(&self) -> Vec<MemberId> {
        self.ask_database(|backend| Some(backend.learners()))
            .unwrap_or_default()
    }

    pub fn database_bytes(&self) -> u64 {
        fs::metadata(self.database()).map_or(0, |file| file.len())
    }

    /// The entry from which a start replays the log.
    pub fn snapshot_index(&self) -> u64 {
        let paths = entries(&self.member().join("snap")).unwrap_or_default();
        let indices = paths.iter().filter_map(|path| raft_snapshot_index(path));
        indices.max().unwrap_or(0)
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

    /// The last log entry that the member knows to be committed. etcd does not sync that knowledge
    /// to its WAL at once, so after a power cut the database may be ahead.
    pub fn committed(&self) -> Option<u64> {
        let newest_segment = self.segments().ok()?.pop()?;
        let file = File::open(newest_segment).ok()?;
        let logged = wal::last_commit(file).ok()?;
        logged.max(self.applied_index())
    }

    /// The last log entry that the database has applied.
    pub fn applied_index(&self) -> Option<u64> {
        self.ask_database(|backend| backend.applied_index())
    }

    /// How much has arrived of a snapshot from the leader. etcd renames the file once it is whole.
    pub fn incoming_snapshot_bytes(&self) -> u64 {
        let is_incoming = |path: &&PathBuf| {
            let name = path.file_name().unwrap_or_default();
            name.as_encoded_bytes().starts_with(b"tmp")
        };
        let paths = entries(&self.member().join("snap")).unwrap_or_default();
        let stamps = paths
            .iter()
            .filter(is_incoming)
            .filter_map(|path| Stamp::of(path));
        // A transfer that a crash cut short leaves its file behind.
        let newest = stamps.max_by_key(Stamp::changed);
        newest.map_or(0, |stamp| stamp.size)
    }

    /// These change whenever etcd writes to any of its files.
    pub fn stamps(&self) -> Vec<Stamp> {
        ["snap", "wal"]
            .iter()
            .flat_map(|folder| entries(&self.member().join(folder)).unwrap_or_default())
            .filter_map(|path| Stamp::of(&path))
            .collect()
    }

    /// Changes whenever `committed` may have.
    pub fn last_written(&self) -> Option<SystemTime> {
        let newest_segment = self.segments().ok()?.pop();
        newest_segment
            .into_iter()
            .chain([self.database()])
            .filter_map(|path| fs::metadata(path).ok()?.modified().ok())
            .max()
    }

    pub fn free_bytes(&self) -> u64 {
        disk::free_bytes(&self.path)
    }

    /// The size of the file system.
    pub fn disk_bytes(&self) -> u64 {
        disk::file_system(&self.path).map_or(0, |disk| disk.f_blocks.saturating_mul(disk.f_frsize))
    }

    /// What is wrong with the file system, if anything.
    pub fn fault(&self, has_started: bool) -> Option<Blocker> {
        let file_system = disk::file_system(&self.path)?;
        let path = self.path.display();
        if file_system.f_flag.contains(StatVfsMountFlags::RDONLY) {
            let message = format!("{path} is on a read-only file system");
            let hint = "Mount it writable. If the kernel made it read-only, check the disk.";
            return Some(Blocker::new(Code::Disk, message, hint));
        }

        let needed = if has_started {
            ROOM_TO_RUN
        } else {
            ROOM_TO_START
        };
        if self.free_bytes() < needed {
            let mebibytes = needed >> 20;
            let message = format!("the disk of {path} is full: etcd needs {mebibytes} MiB free");
            let hint = "Free some space, or grow the file system.";
            return Some(Blocker::new(Code::Disk, message, hint));
        }
        None
    }

    /// Makes the directory, and gives all of it to etcd's user.
    pub fn prepare(&self, owner: Option<u32>) -> Result<(), DiskError> {
        disk::make_dir(&self.path, 0o700)?;
        let Some(owner) = owner else { return Ok(()) };

        // The trailing dot follows a symbolic link to the directory. Links below it are not
        // followed.
        disk::give(&self.path.join("."), owner)?;
        disk::give_tree(&self.member(), owner)
    }

    /// One rename takes the data out of etcd's sight, so a power cut leaves all of it in place or
    /// none. Data that is deleted stays in sight until the last of it is gone, so that the next
    /// start finishes the job.
    pub fn discard(&self, reason: Discard) -> Result<(), DiskError> {
        let member = self.member();
        if reason == Discard::Left {
            fs::remove_dir_all(&member).at("delete", &member)?;
            return disk::sync_parent(&member);
        }

        let aside = match set_aside::move_into(&self.aside, &member, reason) {
            Ok(()) => &self.aside,
            Err(error) if error.cause.kind() == io::ErrorKind::CrossesDevices => {
                set_aside::move_into(&self.aside_in_data, &member, reason)?;
                &self.aside_in_data
            }
            Err(error) => return Err(error),
        };
        set_aside::prune(aside, reason)
    }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension == wanted)
}

/// A raft snapshot is named `TERM-INDEX.snap`, in hexadecimal.
fn raft_snapshot_index(path: &Path) -> Option<u64> {
    let name = path.file_name()?.to_str()?;
    let (_term, index) = name.strip_suffix(".snap")?.split_once('-')?;
    u64::from_str_radix(index, 16).ok()
}

#[cfg(test)]
#[path = "data_dir_tests.rs"]
mod tests;
