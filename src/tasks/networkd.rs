//! Keeps systemd's network files in step with the config, the platform and the links that are there.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::watch, time::sleep};

use crate::{
    agent::channels::Latest,
    config::{Config, Problem},
    disk::{self, At, DiskError, Owner},
    host::{self, HostError, MARK, RESOLVER, TIME},
    net::{self, Merged, Network, Nic},
    platform::{Facts, Platform},
    text::{printable, shortened},
    warnings::Warnings,
};

const RETRY: Duration = Duration::from_secs(5);
const RESOLVER_CHECK: Duration = Duration::from_secs(60);
const SETUP_SUBJECT: &str = "network";
const SKIPPED_SUBJECT: &str = "network-settings";
const RESOLVER_SUBJECT: &str = "resolver";
/// Where resolved lists the name servers that it has, from DHCP too.
const KNOWN_SERVERS: &str = "resolve/resolv.conf";
const NO_RESOLVER: &str = "no name server is known, so names of time servers, stores and \
    clouds do not resolve; set machine.network.nameservers";

/// Each file's content, by its path below systemd's folder.
type Files = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
enum NetworkError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// Everything that has a say in the network.
pub struct Sources {
    pub config: Latest<Config>,
    /// It stands in for the config's network while there is no config.
    pub interim: watch::Receiver<Network>,
    pub facts: watch::Receiver<Facts>,
    pub platform: Arc<Platform>,
}

/// Never returns. `folder` is systemd's folder under /run.
pub async fn follow(folder: PathBuf, mut sources: Sources, warnings: Warnings) {
    let mut nics = watch_nics(&warnings).await;
    // The files that the services were last told of. They are told once in any case, since the last
    // agent may have died before it told them.
    let mut told: Option<Files> = None;
    loop {
        let (network, skipped) = sources.merge(&nics.borrow_and_update());
        let skipped = printable(&shortened(&skipped.join("; "), 2000));
        warnings.set_if(!skipped.is_empty(), SKIPPED_SUBJECT, &skipped);

        let files = host::render(&network);
        let result = set_up(&folder, &network, &files, told.as_ref()).await;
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
            _ = sources.config.changed() => {}
            _ = sources.interim.changed() => {}
            _ = sources.facts.changed() => {}
            Ok(()) = nics.changed() => {}
            () = sleep(RETRY), if result.is_err() => {}
            () = follow_resolver(&folder, &network, &warnings) => {}
        }
    }
}

async fn watch_nics(warnings: &Warnings) -> watch::Receiver<Vec<Nic>> {
    loop {
        match net::watch_nics().await {
            Ok(nics) => return nics,
            Err(cause) => warnings.set(SETUP_SUBJECT, format!("cannot list the links: {cause}")),
        }
        sleep(RETRY).await;
    }
}

impl Sources {
    /// Also gives a warning for each setting that comes to nothing.
    fn merge(&mut self, nics: &[Nic]) -> (Merged, Vec<String>) {
        let (from_kernel, kernel_problems) = self.platform.kernel_network();
        let (from_platform, platform_problems) = self.facts.borrow_and_update().network();
        let interim = self.interim.borrow_and_update();
        let config = self.config.borrow_and_update();
        let configured = config.as_ref().map_or(&*interim, |config| &config.network);
        let merged = net::merge(&[&from_kernel, &from_platform, configured], nics);

        let about = |source: &'static str| move |problem: &Problem| format!("{source}: {problem}");
        let mut skipped = merged.warnings.clone();
        skipped.extend(
            platform_problems
                .iter()
                .map(about("the platform's network-config")),
        );
        skipped.extend(
            kernel_problems
                .iter()
                .map(about("the kernel's command line")),
        );
        (merged, skipped)
    }
}

/// Warns for as long as nothing has named a name server. Never returns.
async fn follow_resolver(folder: &Path, network: &Merged, warnings: &Warnings) {
    let has_one_by_dhcp = || {
        let known = fs::read_to_string(folder.join(KNOWN_SERVERS)).unwrap_or_default();
        known.lines().any(|line| line.starts_with("nameserver"))
    };
    loop {
        let is_lacking = network.name_servers.is_empty() && !has_one_by_dhcp();
        warnings.set_if(is_lacking, RESOLVER_SUBJECT, NO_RESOLVER);
        // A lease may come or go at any time.
        sleep(if is_lacking { RETRY } else { RESOLVER_CHECK }).await;
    }
}

async fn set_up(
    folder: &Path,
    network: &Merged,
    files: &Files,
    told: Option<&Files>,
) -> Result<(), NetworkError> {
    let has_written = write_changed(folder, files)?;
    let has_deleted = delete_unwanted(folder, files)?;
    let has_never_had_files = told.is_none() && files.is_empty() && !has_written && !has_deleted;
    if !has_never_had_files {
        tell_services(network, files, told).await?;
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
    network: &Merged,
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
        let verb = if network.is_time_off {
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
