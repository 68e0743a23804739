//! Which etcd will run, and as which user.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{process::Command, time::Instant};

use crate::{
    model::{Blocker, Code, Release, Version},
    text::shortened,
};

/// The user and group that Talos runs etcd as, so a data directory can move between the two.
const ETCD_USER: u32 = 60;
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binary {
    pub path: PathBuf,
    pub version: Version,
    /// `None` when etcd has to run as the agent's own user.
    pub user: Option<u32>,
}

/// Asks the binary for its version, and again whenever the file is replaced.
pub struct Inspector {
    wanted: PathBuf,
    /// etcd's user must be able to enter these.
    directories: Vec<PathBuf>,
    known: Option<(Option<Stamp>, Instant, Result<Binary, Blocker>)>,
}

type Stamp = (PathBuf, [i64; 4]);

impl Inspector {
    pub fn new(wanted: PathBuf, directories: Vec<PathBuf>) -> Inspector {
        Inspector { wanted, directories, known: None }
    }

    pub async fn current(&mut self) -> Result<Binary, Blocker> {
        let stamp = stamp(&self.wanted);
        match &self.known {
            Some((known, at, result)) if *known == stamp && (result.is_ok() || at.elapsed() < RETRY) => result.clone(),
            _ => {
                let result = match &stamp {
                    Some((path, _)) => self.inspect(path).await,
                    None => Err(unusable(format!("no etcd binary at {}", self.wanted.display()))),
                };
                self.known.insert((stamp, Instant::now(), result)).2.clone()
            }
        }
    }

    async fn inspect(&self, path: &Path) -> Result<Binary, Blocker> {
        let can_enter = |directory: &PathBuf| {
            let mut existing = directory.ancestors().filter_map(|ancestor| fs::metadata(ancestor).ok());
            existing.all(|it| it.mode() & if it.uid() == ETCD_USER { 0o100 } else { 0o001 } != 0)
        };
        let mut user = Some(ETCD_USER).filter(|_| rustix::process::geteuid().is_root());
        user = user.filter(|_| self.directories.iter().all(can_enter));
        let mut answer = ask_version(path, user).await;
        // The user may not be mapped in this namespace, or may not be allowed to reach the binary.
        if answer.is_err() && user.take().is_some() {
            answer = ask_version(path, None).await;
        }
        let version = answer.map_err(|cause| unusable(format!("{} --version: {cause}", path.display())))?;
        if !(Release::OLDEST..=Release::NEWEST).contains(&version.release) {
            let message = format!("{} is etcd {version}, whose flags this release does not know", path.display());
            return Err(Blocker::new(Code::EtcdVersion, message, "Use etcd 3.4 to 3.7."));
        }
        Ok(Binary { path: path.to_owned(), version, user })
    }
}

fn stamp(wanted: &Path) -> Option<Stamp> {
    let search = env::var_os("PATH").filter(|_| wanted.components().count() == 1);
    let places: Vec<PathBuf> = search.map_or_else(|| vec![PathBuf::new()], |path| env::split_paths(&path).collect());
    places.iter().find_map(|place| {
        let path = std::path::absolute(place.join(wanted)).ok()?;
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((path, [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()]))
    })
}

async fn ask_version(path: &Path, user: Option<u32>) -> Result<Version, String> {
    let mut command = Command::new(path);
    command.arg("--version").env_clear().current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    // This halves the CPU that Go spends on starting up.
    command.envs([("GOMAXPROCS", "1"), ("GOGC", "off")]);
    if let Some(user) = user {
        command.uid(user).gid(user);
    }
    let output = tokio::time::timeout(Duration::from_secs(30), command.output()).await;
    let output = output.map_err(|_| "no answer in 30 s")?.map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(if output.stdout.is_empty() { &output.stderr } else { &output.stdout });
    let version = text.lines().find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?));
    version.ok_or_else(|| format!("it names no etcd version: {}", shortened(text.trim(), 200)))
}

fn unusable(message: String) -> Blocker {
    Blocker::new(Code::EtcdBinary, message, "Install etcd, or give its path with --etcd.")
}
