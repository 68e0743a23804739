//! The machine around the agent. systemd does the work: quorumd only tells it what is wanted.

pub mod install;
pub mod nftables;
mod units;

use std::{ffi::OsStr, io, path::Path, process::Stdio, time::Duration};

pub use units::{MARK, RESOLVER, TIME, render};

use crate::text::shortened;

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Why one of systemd's programs did not do its job.
#[derive(Debug, thiserror::Error)]
pub enum HostError {
    /// The program could not be started. Trying again seldom helps.
    #[error("cannot run {program}: {source}")]
    Spawn { program: String, source: io::Error },
    /// The program was killed at the time limit, perhaps with its job half done. Another try may
    /// succeed.
    #[error("{program} did not end")]
    TimedOut { program: String },
    /// The program itself reported a failure. `reason` is its last line on standard error.
    #[error("{program} failed: {reason}")]
    Failed { program: String, reason: String },
}

/// Runs one of the system's programs, and returns what it printed.
pub async fn run(program: &str, arguments: &[&OsStr]) -> Result<Vec<u8>, HostError> {
    let mut command = tokio::process::Command::new(program);
    command
        .args(arguments)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .kill_on_drop(true);

    let program = program.to_owned();
    let output = match tokio::time::timeout(TIME_LIMIT, command.output()).await {
        Ok(Ok(output)) => output,
        Ok(Err(source)) => return Err(HostError::Spawn { program, source }),
        Err(_) => return Err(HostError::TimedOut { program }),
    };
    if !output.status.success() {
        let reason = failure_reason(&output.stderr);
        return Err(HostError::Failed { program, reason });
    }
    Ok(output.stdout)
}

fn failure_reason(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let last_line = text.trim().lines().last();
    shortened(last_line.unwrap_or("it gave no reason"), 300)
}

/// Returns once udev has seen every device that the kernel knows of. Only then does a missing label
/// mean that there is no such volume.
pub async fn settle_devices() -> Result<(), HostError> {
    if Path::new("/run/udev/control").exists() {
        run("udevadm", &["settle".as_ref()]).await?;
    }
    Ok(())
}
