//! A program's log. It is a file, not a pipe, so that the program outlives the agent.

use std::{
    fs::{self, File, OpenOptions},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::disk::{self, At, DiskError};

const ROTATE_AT: u64 = 8 << 20;
/// How much of the log's end is read: enough for a Go stack dump after a panic.
const SEARCHED: u64 = 256 << 10;

#[derive(Clone)]
pub struct Log(pub PathBuf);

impl Log {
    pub fn open(&self) -> Result<File, DiskError> {
        disk::make_passing_dir(self.0.parent().unwrap_or(Path::new("")), 0o700)?;
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&self.0)
            .at("open", &self.0)
    }

    pub fn size(&self) -> u64 {
        fs::metadata(&self.0).map_or(0, |file| file.len())
    }

    /// Rotates the log if it is due, and returns whether it was. It copies and truncates, since
    /// the program keeps the file open, and truncates even if the disk is too full for the copy.
    pub fn rotate(&self) -> bool {
        if self.size() < ROTATE_AT {
            return false;
        }
        fs::copy(&self.0, self.0.with_added_extension("1")).ok();
        OpenOptions::new()
            .write(true)
            .truncate(true)
            .open(&self.0)
            .ok();
        true
    }

    /// The end of what was written after `offset`.
    pub fn after(&self, offset: u64) -> Option<String> {
        let mut file = File::open(&self.0).ok()?;
        let start = offset.max(self.size().saturating_sub(SEARCHED));
        file.seek(SeekFrom::Start(start)).ok()?;

        let mut bytes = Vec::new();
        file.take(SEARCHED).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn rotation_keeps_one_old_log_and_the_open_file() {
        let directory = tempfile::tempdir().unwrap();
        let log = Log(directory.path().join("log/etcd.log"));
        let mut file = log.open().unwrap();
        assert!(!log.rotate());

        file.set_len(ROTATE_AT).unwrap();
        assert!(log.rotate());
        file.write_all(b"panic: later\n").unwrap();
        assert_eq!(log.after(0).unwrap(), "panic: later\n");
        assert_eq!(
            Log(directory.path().join("log/etcd.log.1")).size(),
            ROTATE_AT
        );
    }
}
