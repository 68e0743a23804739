//! Keeps systemd's network files in step with the config and the platform.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;

use crate::{
    agent::channels::Latest,
    config::Config,
    disk::{self, At, DiskError, Owner},
    host::{self, HostError, MARK, RESOLVER, TIME},
    net::Network,
    platform::Facts,
    warnings::Warnings,
};

const RETRY: Duration = Duration::from_secs(5);
const SETUP_SUBJECT: &str = "network";
const PLATFORM_SUBJECT: &str = "network-config";

/// Each file's content, by its path below systemd's folder.
type Files = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
enum NetworkError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// Never returns. `folder` is systemd's folder under /run.
pub async fn follow(
    folder: PathBuf,
    mut config: Latest<Config>,
    mut facts: watch::Receiver<Facts>,
    warnings: Warnings,
) {
    // The files that the services were last told of. They are told once in any case, since the last
    // agent may have died before it told them.
    let mut told: Option<Files> = None;
    loop {
        let configured = match config.borrow_and_update().as_ref() {
            Some(config) => config.network.clone(),
            None => Network::default(),
        };
        let from_platform = platform_network(&facts.borrow_and_update(), &warnings);
        let files = host::render(&configured, &from_platform);

        let result = set_up(&folder, &configured, &files, told.as_ref()).await;
        match &result {
            Ok(()) => {
                told = Some(files);
                warnings.clear(SETUP_SUBJECT);
            }
            Err(cause) => {
                warnings.set(SETUP_SUBJECT, format!("the network is not set up: {cause}"))
            }
        }
        tokio::select! {
            _ = config.changed() => {}
            _ = facts.changed() => {}
            () = tokio::time::sleep(RETRY), if result.is_err() => {}
        }
    }
}

fn platform_network(facts: &Facts, warnings: &Warnings) -> Network {
    match facts.network() {
        Ok(network) => {
            warnings.clear(PLATFORM_SUBJECT);
            network
        }
        Err(problem) => {
            let warning = format!("the platform's network-config is skipped: {problem}");
            warnings.set(PLATFORM_SUBJECT, warning);
            Network::default()
        }
    }
}

async fn set_up(
    folder: &Path,
    configured: &Network,
    files: &Files,
    told: Option<&Files>,
) -> Result<(), NetworkError> {
    let has_written = write_changed(folder, files)?;
    let has_deleted = delete_unwanted(folder, files)?;
    let has_never_had_files = told.is_none() && files.is_empty() && !has_written && !has_deleted;
    if !has_never_had_files {
        tell_services(configured, files, told).await?;
    }
    Ok(())
}

/// Returns whether anything changed. A file that is the same is not touched, since networkd would
/// set its link up anew.
fn write_changed(folder: &Path, files: &Files) -> Result<bool, DiskError> {
    let mut has_changed = false;
    for (name, content) in files {
        let path = folder.join(name);
        if fs::read_to_string(&path).ok().as_ref() != Some(content) {
            disk::make_dir(path.parent().unwrap_or(folder), 0o755)?;
            disk::replace(&path, content.as_bytes(), 0o644, Owner::default())?;
            has_changed = true;
        }
    }
    Ok(has_changed)
}

/// Deletes the files that quorumd wrote and no longer wants. Returns whether there were any.
fn delete_unwanted(folder: &Path, files: &Files) -> Result<bool, DiskError> {
    let mut paths = disk::entries(&folder.join("network"))?;
    paths.extend([folder.join(RESOLVER), folder.join(TIME)]);

    let mut has_changed = false;
    for path in paths {
        let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy();
        if name.contains(MARK) && !files.contains_key(&*name) {
            let deleted = disk::optional(fs::remove_file(&path)).at("delete", &path)?;
            has_changed |= deleted.is_some();
        }
    }
    Ok(has_changed)
}

async fn tell_services(
    configured: &Network,
    files: &Files,
    told: Option<&Files>,
) -> Result<(), HostError> {
    let differs = |name| told.is_none_or(|told| told.get(name) != files.get(name));
    if told != Some(files) {
        host::run("networkctl", &["reload".as_ref()]).await?;
    }
    if differs(RESOLVER) {
        systemctl("try-restart", "systemd-resolved.service").await?;
    }
    if differs(TIME) {
        let verb = if configured.is_time_off {
            "stop"
        } else {
            "restart"
        };
        systemctl(verb, "systemd-timesyncd.service").await?;
    }
    Ok(())
}

async fn systemctl(verb: &str, unit: &str) -> Result<(), HostError> {
    host::run("systemctl", &["--no-block", verb, unit].map(OsStr::new)).await?;
    Ok(())
}
