//! Names one process for certain, even after its PID is reused or the agent has restarted.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::Path,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use tokio::io::{Interest, unix::AsyncFd};

/// A descriptor of one process, which becomes readable when the process ends.
pub struct Pidfd {
    pub pid: Pid,
    watched: AsyncFd<OwnedFd>,
}

impl Pidfd {
    pub fn open(pid: Pid) -> io::Result<Pidfd> {
        let descriptor = pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives, and the `AsyncFd`
        // owns it.
        let watched = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Pidfd { pid, watched })
    }

    pub fn has_ended(&self) -> bool {
        let mut descriptors = [PollFd::new(self.watched.get_ref(), PollFlags::IN)];
        let no_wait = Timespec::default();
        poll(&mut descriptors, Some(&no_wait)) == Ok(1)
    }

    pub async fn ended(&self) {
        self.watched.readable().await.ok();
    }

    pub fn signal(&self, signal: Signal) {
        // Sending fails only if the process has already ended.
        pidfd_send_signal(self.watched.get_ref(), signal).ok();
    }
}

/// Tells a process from every other of the same boot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    pub pid: Pid,
    start_time: u64,
}

impl Identity {
    /// Reads `/proc/PID/stat`, or a copy of it.
    pub fn read(path: &Path) -> Option<Identity> {
        let stat = fs::read_to_string(path).ok()?;
        let pid: i32 = stat.split(' ').next()?.parse().ok()?;
        if pid <= 0 {
            return None;
        }

        // The name comes second, in parentheses, and may hold anything.
        let (_, after_name) = stat.rsplit_once(") ")?;
        Some(Identity {
            pid: Pid::from_raw(pid)?,
            start_time: after_name.split(' ').nth(19)?.parse().ok()?,
        })
    }

    /// `None` if the process is gone, or another has taken its PID.
    pub fn open(self) -> Option<Pidfd> {
        let pidfd = Pidfd::open(self.pid).ok()?;
        // The comparison comes after the opening, so that the PID cannot be reused in between.
        let stat_path = format!("/proc/{}/stat", self.pid);
        if Identity::read(Path::new(&stat_path))? != self {
            return None;
        }
        Some(pidfd)
    }
}

/// Writes the calling process's identity for [`Identity::read`]. It runs between fork and exec, so
/// it must neither allocate nor take a lock.
pub fn write_own_identity(file: &File) -> io::Result<()> {
    let own_stat = rustix::fs::open(c"/proc/self/stat", OFlags::CLOEXEC, Mode::empty())?;
    let mut stat = [0; 2048];
    let length = rustix::io::read(own_stat, &mut stat)?;
    rustix::io::write(file, &stat[..length])?;
    Ok(())
}
