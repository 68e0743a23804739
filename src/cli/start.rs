//! `quorumd run` and `quorumd install`, which start the daemon in this process, and the two
//! commands that work on block devices for it.

use std::{
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use super::{error::CliError, logging};
use crate::{
    agent::{self, PowerSwitch},
    daemon::{self, StartError},
    paths::Paths,
    platform, slots, volume,
};

#[derive(clap::Args)]
pub struct RunOptions {
    /// The machine config [default: the stored one, else the platform's, else maintenance mode]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The etcd binary
    #[arg(long, value_name = "PATH", default_value = "etcd")]
    etcd: PathBuf,
    /// The folder with kube-apiserver, kube-controller-manager and kube-scheduler [default: PATH]
    #[arg(long, value_name = "DIR")]
    kubernetes: Option<PathBuf>,
    /// Let operators reboot, shut down and reset this machine through the API
    #[arg(long)]
    owns_machine: bool,
    /// Write the config's network and time settings as files for networkd, resolved and timesyncd
    #[arg(long)]
    networkd: bool,
    /// Have quorumd-firewall.service load the config's firewall rules
    #[arg(long)]
    firewall: bool,
    #[command(flatten)]
    platform: platform::Flags,
}

pub async fn run(paths: Paths, options: RunOptions) -> Result<(), CliError> {
    let failure_file = paths.last_failure();
    let power_switch = if options.owns_machine {
        Some(agent::ask_systemd as PowerSwitch)
    } else {
        None
    };
    let options = daemon::Options {
        paths,
        config: options.config,
        etcd: options.etcd,
        kubernetes: options.kubernetes,
        log: logging::start(),
        power_switch,
        platform: options.platform,
        manages_network: options.networkd,
        manages_firewall: options.firewall,
    };
    record_failure(&failure_file, daemon::run(options)).await
}

pub async fn install(paths: Paths, platform: platform::Flags) -> Result<(), CliError> {
    let failure_file = paths.last_failure();
    let options = daemon::InstallOptions {
        paths,
        log: logging::start(),
        platform,
    };
    record_failure(&failure_file, daemon::install(options)).await
}

pub async fn unlock(paths: Paths) -> Result<(), CliError> {
    logging::start();
    Ok(volume::unlock(&paths).await?)
}

pub fn serve_slots(paths: &Paths) -> Result<(), CliError> {
    let socket = io::stdin().as_fd().try_clone_to_owned();
    let served = socket.and_then(|socket| slots::serve(&socket.into(), paths));
    served.map_err(CliError::ServeSlots)
}

/// Runs the daemon. If it fails, the reason is left in a file that `quorumd console` shows.
async fn record_failure(
    failure_file: &Path,
    work: impl Future<Output = Result<(), StartError>>,
) -> Result<(), CliError> {
    fs::remove_file(failure_file).ok();

    let result = work.await;
    if let Err(error) = &result {
        // Where the file's folder does not exist, nothing shows a console either.
        fs::write(failure_file, format!("the agent has failed: {error}")).ok();
    }
    Ok(result?)
}
