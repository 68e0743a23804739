//! One etcd binary: its version, its hash, and how to run it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{flags::shared_arguments, log::fatal_line};
use crate::{
    config::without_flag_secrets,
    errand::Errand,
    model::{Blocker, Code, ExtraArgs, Release, Setup, Token, Version},
    process::executable::{Access, command, hash_file},
    text::shortened,
};

/// How long a question to a binary holds up anything else. Its answer is taken whenever it comes.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);
const VERSION_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a binary cannot be used. Outcomes are cached, so I/O errors are shared to make it `Clone`.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BinaryError {
    #[error("no etcd binary at {}", .0.display())]
    Missing(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    #[error("{} --version: {cause}", path.display())]
    AskVersion { path: PathBuf, cause: VersionError },
    #[error("waiting for {} --version", .0.display())]
    Unanswered(PathBuf),
    #[error("{} is etcd {version}, whose flags this release does not know", path.display())]
    UnknownRelease { path: PathBuf, version: Version },
    /// The binary was never hashed, so there is no copy to go back to.
    #[error("the etcd binary was replaced")]
    Replaced,
    #[error("{} is damaged, or runs another etcd than it did", .0.display())]
    DamagedCopy(PathBuf),
}

impl BinaryError {
    fn read(path: &Path, cause: io::Error) -> BinaryError {
        BinaryError::Read {
            path: path.to_owned(),
            cause: Arc::new(cause),
        }
    }

    pub fn into_blocker(self) -> Blocker {
        let message = self.to_string();
        if matches!(self, BinaryError::Unanswered(_)) {
            let hint = "If this lasts, the binary hangs. Install another.";
            return Blocker::new(Code::Starting, message, hint);
        }
        if matches!(self, BinaryError::UnknownRelease { .. }) {
            return Blocker::new(Code::EtcdVersion, message, "Use etcd 3.4 to 3.7.");
        }
        let hint = "Install etcd, or give its path with --etcd.";
        Blocker::new(Code::EtcdBinary, message, hint)
    }
}

/// Why `etcd --version` gave no version.
#[derive(Clone, Debug, thiserror::Error)]
pub enum VersionError {
    #[error("{0}")]
    Run(Arc<io::Error>),
    #[error("no answer in {} s", VERSION_TIMEOUT.as_secs())]
    Timeout,
    #[error("it names no etcd version: {output}")]
    NotNamed { output: String },
}

impl From<io::Error> for VersionError {
    fn from(error: io::Error) -> VersionError {
        VersionError::Run(Arc::new(error))
    }
}

#[derive(Clone, Debug)]
pub struct Binary {
    pub path: PathBuf,
    pub version: Version,
    /// `None` when etcd has to run as the agent's own user.
    pub user: Option<u32>,
    access: Access,
    content: Arc<Content>,
}

#[derive(Debug)]
struct Content {
    /// Still the file that was inspected, after another has taken its path.
    file: File,
    hash: OnceLock<Result<Token, BinaryError>>,
}

impl Binary {
    /// Unless its version is noted beside it, asks the binary: as `user` if that works, and
    /// otherwise as the agent's own.
    pub(super) async fn inspect(
        path: &Path,
        mut user: Option<u32>,
        access: Access,
    ) -> Result<Binary, BinaryError> {
        let file = File::open(path).map_err(|error| BinaryError::read(path, error))?;

        let mut answer = match noted_version(path, &file) {
            Some(version) => Ok(version),
            None => ask_version(path, user, access).await,
        };
        // The user may not be mapped in this namespace, or may not be allowed to reach the binary.
        let has_failed = !matches!(answer, Ok(_) | Err(VersionError::Timeout));
        if has_failed && user.is_some() {
            user = None;
            answer = ask_version(path, user, access).await;
        }

        let path = path.to_owned();
        let version = match answer {
            Ok(version) => version,
            Err(cause) => return Err(BinaryError::AskVersion { path, cause }),
        };
        if !(Release::OLDEST..=Release::NEWEST).contains(&version.release) {
            return Err(BinaryError::UnknownRelease { path, version });
        }

        let content = Arc::new(Content {
            file,
            hash: OnceLock::new(),
        });
        Ok(Binary {
            path,
            version,
            user,
            access,
            content,
        })
    }

    pub fn is_same_file(&self, other: &Binary) -> bool {
        Arc::ptr_eq(&self.content, &other.content)
    }

    pub fn belongs_to(&self, setup: &Setup) -> bool {
        self.hash() == setup.binary && Some(self.version) == setup.version
    }

    pub fn file(&self) -> &File {
        &self.content.file
    }

    /// `None` until it has been [read](Binary::read_hash).
    pub fn hash(&self) -> Option<Token> {
        self.content.hash.get()?.as_ref().ok().copied()
    }

    /// The hash of its content. Only the first call reads the file.
    pub async fn read_hash(&self) -> Result<Token, BinaryError> {
        if let Some(known) = self.content.hash.get() {
            return known.clone();
        }

        let content = self.content.clone();
        let hashed = tokio::task::spawn_blocking(move || hash_file(&content.file)).await;
        let hash = hashed
            .map_err(io::Error::other)
            .flatten()
            .map_err(|error| BinaryError::read(&self.path, error));
        self.content.hash.get_or_init(|| hash).clone()
    }

    pub fn command(&self) -> io::Result<Command> {
        command(&self.path, self.user, self.access)
    }

    /// The answer is etcd's own words if it does not take these flags.
    pub fn ask_about(&self, extra_args: &ExtraArgs) -> Errand<Option<String>> {
        let (binary, extra_args) = (self.clone(), extra_args.clone());
        Errand::start(async move { binary.refusal_of(&extra_args).await })
    }

    /// etcd parses all its flags before it prints its version.
    async fn refusal_of(&self, extra_args: &ExtraArgs) -> Option<String> {
        // A check that cannot be made, or that a signal ends, refuses nothing: the trial still
        // stands between the flags and the cluster.
        let mut command = self.command().ok()?;
        command.args(shared_arguments(self.version.release, extra_args));
        let output = run_with_version_flag(command).await.ok()?;
        if output.status.code()? == 0 {
            return None;
        }

        let stderr = String::from_utf8_lossy(&output.stderr);
        let reason = fatal_line(&stderr)
            .or_else(|| stderr.lines().next().map(str::to_owned))
            .unwrap_or_else(|| output.status.to_string());
        Some(shortened(&without_flag_secrets(&reason, extra_args), 400))
    }
}

/// What an image's build found out, which saves a start of Go at each boot. The note holds the
/// version, and the size and the time of the file that it is about.
fn noted_version(path: &Path, binary: &File) -> Option<Version> {
    let note = fs::read_to_string(path.with_added_extension("version")).ok()?;
    let (version, stamp) = note.trim().split_once(' ')?;
    let metadata = binary.metadata().ok()?;
    if stamp != format!("{} {}", metadata.size(), metadata.mtime()) {
        return None;
    }
    Version::parse(version)
}

async fn run_with_version_flag(command: Command) -> Result<Output, VersionError> {
    let mut command = tokio::process::Command::from(command);
    command.arg("--version").kill_on_drop(true);
    // This halves the CPU that Go spends on starting up.
    command.envs([("GOMAXPROCS", "1"), ("GOGC", "off")]);
    match tokio::time::timeout(VERSION_TIMEOUT, command.output()).await {
        Ok(output) => Ok(output?),
        Err(_) => Err(VersionError::Timeout),
    }
}

async fn ask_version(
    path: &Path,
    user: Option<u32>,
    access: Access,
) -> Result<Version, VersionError> {
    let command = command(path, user, access)?;
    let output = run_with_version_flag(command).await?;
    let printed = if output.stdout.is_empty() {
        &output.stderr
    } else {
        &output.stdout
    };

    let text = String::from_utf8_lossy(printed);
    let version = text
        .lines()
        .find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?));
    version.ok_or_else(|| VersionError::NotNamed {
        output: shortened(text.trim(), 200),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_noted_version_holds_only_for_the_file_that_it_is_about() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("etcd");
        fs::write(&path, "it cannot be run").unwrap();
        let metadata = fs::metadata(&path).unwrap();
        let note = format!("3.5.7 {} {}\n", metadata.size(), metadata.mtime());
        fs::write(folder.path().join("etcd.version"), note).unwrap();
        let binary = Binary::inspect(&path, None, Access::ByPath).await.unwrap();
        assert_eq!(binary.version.to_string(), "3.5.7");

        fs::write(&path, "nor can its successor").unwrap();
        let asked = Binary::inspect(&path, None, Access::ByPath).await;
        assert!(matches!(asked, Err(BinaryError::AskVersion { .. })));
    }
}
