//! Starts a process that outlives the agent, and finds one that an earlier agent has started.

use std::{
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command},
};

use rustix::process::Pid;

use super::pidfd::{Identity, Pidfd, write_own_identity};
use crate::paths::BOOT_ID;

/// Has the child take a session of its own, which keeps a terminal's signals from it, and write its
/// own identity to `stat` before the program runs. That way no crash of the agent can leave a
/// process that the next agent does not know of.
pub fn detach(command: &mut Command, stat: File) {
    let in_child = move || -> io::Result<()> {
        rustix::process::setsid()?;
        write_own_identity(&stat)
    };
    // SAFETY: the closure only makes system calls, on a buffer on its stack. It takes no lock and
    // does not allocate.
    unsafe { command.pre_exec(in_child) };
}

/// A child that cannot be watched must not run on unsupervised.
pub fn watch_or_kill(child: &mut Child) -> io::Result<Pidfd> {
    let pidfd = Pidfd::open(Pid::from_child(child));
    if pidfd.is_err() && child.kill().is_ok() {
        child.wait().ok();
    }
    pidfd
}

/// The process that wrote this file in the boot with this ID, if it still runs.
pub fn adopt(stat: &Path, boot: &str) -> Option<Pidfd> {
    let pidfd = Identity::read(stat)?.open()?;
    (boot == boot_id() && !pidfd.has_ended()).then_some(pidfd)
}

pub fn boot_id() -> String {
    fs::read_to_string(BOOT_ID).unwrap_or_default()
}
