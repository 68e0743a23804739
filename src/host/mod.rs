//! The machine around the agent. systemd does the work: quorumd only tells it what is wanted.

pub mod install;
mod units;

use std::{ffi::OsStr, path::Path, process::Stdio, time::Duration};

pub use units::{MARK, RESOLVER, TIME, render};

use crate::text::shortened;

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Runs one of systemd's programs, and returns what it printed.
pub async fn run(program: &str, arguments: &[&OsStr]) -> Result<Vec<u8>, String> {
    let mut command = tokio::process::Command::new(program);
    command
        .args(arguments)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(TIME_LIMIT, command.output())
        .await
        .map_err(|_| format!("{program} did not end"))?;
    let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(output.stdout),
        false => Err(format!(
            "{program} failed: {}",
            shortened(
                complaint
                    .trim()
                    .lines()
                    .last()
                    .unwrap_or("it gave no reason"),
                300
            )
        )),
    }
}

/// Returns once udev has seen every device that the kernel knows of. Only then does a missing label mean no such volume.
pub async fn settle_devices() -> Result<(), String> {
    if !Path::new("/run/udev/control").exists() {
        return Ok(());
    }
    run("udevadm", &["settle".as_ref()]).await.map(drop)
}
