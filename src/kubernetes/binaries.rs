//! The installed binaries of the three programs, and copies of those that a node may go back to.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, timeout};

use crate::{
    disk::{self, At, DiskError, Stamp},
    model::{Token, kubernetes::Program},
    paths::Paths,
    process::executable::{self, Access, hash_file, locate},
};

/// A copy is a convenience, and the disk is etcd's.
const RESERVE: u64 = 512 << 20;
const COPY_RETRY: Duration = Duration::from_secs(60);
const VERSION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum BinaryError {
    #[error("there is no {program} in {place}")]
    Missing { program: Program, place: String },
    #[error(transparent)]
    Disk(#[from] DiskError),
}

pub struct Binary {
    pub path: PathBuf,
    pub hash: Token,
    /// Still the file that was hashed, after another has taken its path.
    file: File,
}

impl Binary {
    fn open(path: &Path) -> Result<Binary, DiskError> {
        let file = File::open(path).at("read", path)?;
        Ok(Binary {
            path: fs::canonicalize(path).at("read", path)?,
            hash: hash_file(&file).at("read", path)?,
            file,
        })
    }

    /// The program's user may have no way through the folders above the binary's own.
    pub fn command(&self, user: Option<u32>) -> io::Result<Command> {
        executable::command(&self.path, user, Access::ByDescriptor)
    }

    /// The programs parse all their flags before they print their version.
    pub async fn ask_version(&self, user: Option<u32>, arguments: &[String]) -> io::Result<Output> {
        let mut command = tokio::process::Command::from(self.command(user)?);
        command.args(arguments).arg("--version").kill_on_drop(true);
        timeout(VERSION_TIMEOUT, command.output()).await?
    }
}

pub struct Binaries {
    /// Where the programs are installed. `None` for `PATH`.
    folder: Option<PathBuf>,
    /// Holds `HASH/NAME` for each copy.
    copies: PathBuf,
    installed: BTreeMap<Program, (Stamp, Arc<Binary>)>,
    /// Those that are in use, and have yet to be copied.
    uncopied: BTreeMap<(Program, Token), Arc<Binary>>,
    in_use: Option<Vec<(Program, Token)>>,
    copy_again_at: Instant,
    /// Why the last copy failed.
    pub copy_error: Option<DiskError>,
}

impl Binaries {
    pub fn new(folder: Option<PathBuf>, paths: &Paths) -> Binaries {
        Binaries {
            folder,
            copies: paths.kubernetes_state().join("binaries"),
            installed: BTreeMap::new(),
            uncopied: BTreeMap::new(),
            in_use: None,
            copy_again_at: Instant::now(),
            copy_error: None,
        }
    }

    /// Hashes the file again only when it has changed.
    pub fn installed(&mut self, program: Program) -> Result<Arc<Binary>, BinaryError> {
        let folder = self.folder.clone().unwrap_or_default();
        let last = self.installed.remove(&program);
        let Some(stamp) = locate(&folder.join(program.to_string())) else {
            let place = self
                .folder
                .as_ref()
                .map(|folder| folder.display().to_string());
            let place = place.unwrap_or_else(|| "PATH".to_owned());
            return Err(BinaryError::Missing { program, place });
        };
        let binary = match last {
            Some((known, binary)) if known == stamp => binary,
            _ => Arc::new(Binary::open(&stamp.path)?),
        };
        self.installed.insert(program, (stamp, binary.clone()));
        Ok(binary)
    }

    fn installed_as(&self, program: Program, hash: Token) -> Option<&Arc<Binary>> {
        let (_, binary) = self.installed.get(&program)?;
        (binary.hash == hash).then_some(binary)
    }

    fn path_of_copy(&self, program: Program, hash: Token) -> PathBuf {
        self.copies.join(hash.to_string()).join(program.to_string())
    }

    pub fn is_lost(&self, program: Program, hash: Token) -> bool {
        self.installed_as(program, hash).is_none() && !self.path_of_copy(program, hash).exists()
    }

    /// The installed binary if it has this hash, and otherwise the copy.
    pub fn find(&mut self, program: Program, hash: Token) -> Result<Arc<Binary>, BinaryError> {
        let path = self.path_of_copy(program, hash);
        match self.installed(program) {
            Ok(installed) if installed.hash == hash => return Ok(installed),
            Err(error) if !path.exists() => return Err(error),
            _ => {}
        }
        let copy = Binary::open(&path)?;
        if copy.hash != hash {
            // It then counts as lost, and the installed binary takes its place.
            fs::remove_file(&path).at("delete", &path)?;
            Err(io::Error::other("the copy is damaged")).at("run", &path)?;
        }
        Ok(Arc::new(copy))
    }

    /// Holds on to these binaries, and deletes the copies of all others.
    pub fn keep_only(&mut self, in_use: Vec<(Program, Token)>) {
        if self.in_use.as_ref() == Some(&in_use) {
            return;
        }
        self.uncopied.retain(|key, _| in_use.contains(key));
        for (program, hash) in in_use.iter().copied() {
            if let Some(binary) = self.installed_as(program, hash) {
                self.uncopied.insert((program, hash), binary.clone());
            }
        }
        for folder in disk::entries(&self.copies).unwrap_or_default() {
            if !in_use
                .iter()
                .any(|(_, hash)| folder.ends_with(hash.to_string()))
            {
                // A copy that cannot be deleted only takes room.
                disk::remove_tree(&folder).ok();
            }
        }
        self.in_use = Some(in_use);
    }

    /// Copying would slow a start down, so unless `is_calm` it is only for what is no longer
    /// installed.
    pub fn make_copies(&mut self, is_calm: bool) {
        if Instant::now() < self.copy_again_at {
            return;
        }
        self.copy_error = None;
        for ((program, hash), binary) in self.uncopied.clone() {
            if !is_calm && self.installed_as(program, hash).is_some() {
                continue;
            }
            let path = self.path_of_copy(program, hash);
            if let Err(error) = executable::copy(&binary.file, &path, RESERVE) {
                self.copy_error = Some(error);
                self.copy_again_at = Instant::now() + COPY_RETRY;
                return;
            }
            self.uncopied.remove(&(program, hash));
        }
    }
}
