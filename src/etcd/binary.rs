//! Which etcd will run, and as which user.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::{
        fs::{FileExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::{Arc, OnceLock},
    time::Duration,
};

use aws_lc_rs::digest::{Context, SHA256};
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::time::Instant;

use super::{flags::shared_arguments, log::fatal_line};
use crate::{
    config::without_flag_secrets,
    model::{Blocker, Code, ExtraArgs, Release, Token, Version},
    paths,
    text::shortened,
};

/// The user and group that Talos runs etcd as, so a data directory can move between the two.
const ETCD_USER: u32 = 60;
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Binary {
    pub path: PathBuf,
    pub version: Version,
    /// `None` when etcd has to run as the agent's own user.
    pub user: Option<u32>,
    /// Only the agent may enter the folders above its own.
    is_private: bool,
    content: Arc<Content>,
}

#[derive(Debug)]
struct Content {
    /// Still the file that was inspected, after another has taken its path.
    file: File,
    hash: OnceLock<Result<Token, String>>,
}

impl Binary {
    pub fn is_same_file(&self, other: &Binary) -> bool {
        Arc::ptr_eq(&self.content, &other.content)
    }

    pub fn file(&self) -> &File {
        &self.content.file
    }

    /// `None` until it has been [read](Binary::read_hash).
    pub fn hash(&self) -> Option<Token> {
        self.content.hash.get()?.clone().ok()
    }

    /// The hash of its content. Only the first call reads the file.
    pub async fn read_hash(&self) -> Result<Token, String> {
        if let Some(known) = self.content.hash.get() {
            return known.clone();
        }
        let content = self.content.clone();
        let read = tokio::task::spawn_blocking(move || hash_file(&content.file)).await;
        let hash = read.map_err(io::Error::other).flatten();
        let hash = hash.map_err(|error| format!("cannot read {}: {error}", self.path.display()));
        self.content.hash.get_or_init(|| hash).clone()
    }

    pub fn command(&self) -> io::Result<Command> {
        command(&self.path, self.user, self.is_private)
    }

    /// Its own words if it does not take these flags. etcd parses them all before it prints its version.
    pub async fn refusal_of(&self, extra_args: &ExtraArgs) -> Option<String> {
        let mut command = self.command().ok()?;
        command.args(shared_arguments(self.version.release, extra_args));
        // A check that could not be made refuses nothing: the trial still stands between the flags and the cluster.
        let output = run_with_version_flag(command).await.ok()?;
        output.status.code().filter(|code| *code != 0)?;
        let text = String::from_utf8_lossy(&output.stderr);
        let reason = fatal_line(&text).or_else(|| text.lines().next().map(str::to_owned));
        let reason = reason.unwrap_or_else(|| output.status.to_string());
        Some(shortened(&without_flag_secrets(&reason, extra_args), 400))
    }
}

fn hash_file(file: &File) -> io::Result<Token> {
    let (mut context, mut buffer, mut offset) = (Context::new(&SHA256), vec![0; 64 << 10], 0);
    loop {
        let length = file.read_at(&mut buffer, offset)?;
        if length == 0 {
            return Ok(crate::hash::short(context.finish()));
        }
        context.update(&buffer[..length]);
        offset += length as u64;
    }
}

/// With no environment and no input. A private binary is reached through a descriptor of its folder.
fn command(path: &Path, user: Option<u32>, is_private: bool) -> io::Result<Command> {
    let mut command = Command::new(path);
    if let Some(folder) = path.parent()
        && is_private
    {
        let (folder, way_in) = paths::shortened(folder, "etcd")?;
        command = Command::new(way_in);
        // A script's interpreter opens the path again, so the descriptor has to outlast the exec.
        // SAFETY: the closure makes one system call, and neither takes a lock nor allocates.
        unsafe {
            command
                .arg0(path)
                .pre_exec(move || Ok(fcntl_setfd(&folder, FdFlags::empty())?))
        };
    }
    command.env_clear().current_dir("/").stdin(Stdio::null());
    if let Some(user) = user {
        command.uid(user).gid(user);
    }
    Ok(command)
}

/// Asks the binary for its version, and again whenever the file is replaced.
pub struct BinaryCache {
    wanted: PathBuf,
    /// etcd's user must be able to enter these.
    directories: Vec<PathBuf>,
    is_private: bool,
    known: Option<(Option<Stamp>, Instant, Result<Binary, Blocker>)>,
}

type Stamp = (PathBuf, [i64; 4]);

impl BinaryCache {
    pub fn new(wanted: PathBuf, directories: Vec<PathBuf>) -> BinaryCache {
        BinaryCache {
            wanted,
            directories,
            is_private: false,
            known: None,
        }
    }

    /// One for a copy that the agent keeps.
    pub fn of_copy(&self, path: PathBuf) -> BinaryCache {
        BinaryCache {
            is_private: true,
            ..BinaryCache::new(path, self.directories.clone())
        }
    }

    pub async fn current(&mut self) -> Result<Binary, Blocker> {
        let stamp = stamp(&self.wanted);
        match &self.known {
            Some((known, at, result))
                if *known == stamp && (result.is_ok() || at.elapsed() < RETRY) =>
            {
                result.clone()
            }
            _ => {
                let result = match &stamp {
                    Some((path, _)) => self.inspect(path).await,
                    None => Err(unusable(format!(
                        "no etcd binary at {}",
                        self.wanted.display()
                    ))),
                };
                self.known.insert((stamp, Instant::now(), result)).2.clone()
            }
        }
    }

    async fn inspect(&self, path: &Path) -> Result<Binary, Blocker> {
        let can_enter = |directory: &PathBuf| {
            let mut existing = directory
                .ancestors()
                .filter_map(|ancestor| fs::metadata(ancestor).ok());
            existing.all(|it| it.mode() & if it.uid() == ETCD_USER { 0o100 } else { 0o001 } != 0)
        };
        let mut user = Some(ETCD_USER).filter(|_| rustix::process::geteuid().is_root());
        user = user.filter(|_| self.directories.iter().all(can_enter));
        let file = File::open(path)
            .map_err(|error| unusable(format!("cannot read {}: {error}", path.display())))?;
        let mut answer = ask_version(path, user, self.is_private).await;
        // The user may not be mapped in this namespace, or may not be allowed to reach the binary.
        if answer.is_err() && user.take().is_some() {
            answer = ask_version(path, None, self.is_private).await;
        }
        let version =
            answer.map_err(|cause| unusable(format!("{} --version: {cause}", path.display())))?;
        if !(Release::OLDEST..=Release::NEWEST).contains(&version.release) {
            let message = format!(
                "{} is etcd {version}, whose flags this release does not know",
                path.display()
            );
            return Err(Blocker::new(
                Code::EtcdVersion,
                message,
                "Use etcd 3.4 to 3.7.",
            ));
        }
        let content = Arc::new(Content {
            file,
            hash: OnceLock::new(),
        });
        Ok(Binary {
            path: path.to_owned(),
            version,
            user,
            is_private: self.is_private,
            content,
        })
    }
}

fn stamp(wanted: &Path) -> Option<Stamp> {
    let search = env::var_os("PATH").filter(|_| wanted.components().count() == 1);
    let places: Vec<PathBuf> = search.map_or_else(
        || vec![PathBuf::new()],
        |path| env::split_paths(&path).collect(),
    );
    places.iter().find_map(|place| {
        let path = std::path::absolute(place.join(wanted)).ok()?;
        let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((
            path,
            [
                file.ino() as i64,
                file.size() as i64,
                file.ctime(),
                file.ctime_nsec(),
            ],
        ))
    })
}

async fn run_with_version_flag(command: Command) -> Result<Output, String> {
    let mut command = tokio::process::Command::from(command);
    command.arg("--version").kill_on_drop(true);
    // This halves the CPU that Go spends on starting up.
    command.envs([("GOMAXPROCS", "1"), ("GOGC", "off")]);
    let output = tokio::time::timeout(Duration::from_secs(30), command.output()).await;
    output
        .map_err(|_| "no answer in 30 s")?
        .map_err(|error| error.to_string())
}

async fn ask_version(path: &Path, user: Option<u32>, is_private: bool) -> Result<Version, String> {
    let output =
        run_with_version_flag(command(path, user, is_private).map_err(|error| error.to_string())?)
            .await?;
    let text = String::from_utf8_lossy(if output.stdout.is_empty() {
        &output.stderr
    } else {
        &output.stdout
    });
    let version = text
        .lines()
        .find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?));
    version.ok_or_else(|| format!("it names no etcd version: {}", shortened(text.trim(), 200)))
}

pub(super) fn unusable(message: String) -> Blocker {
    Blocker::new(
        Code::EtcdBinary,
        message,
        "Install etcd, or give its path with --etcd.",
    )
}
