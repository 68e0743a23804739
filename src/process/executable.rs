//! A program's binary: finding it, hashing it, keeping a copy, and running it as another user.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek},
    os::unix::{
        fs::{FileExt, MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::Path,
    process::{Command, Stdio},
};

use aws_lc_rs::digest::{Context, SHA256};
use rustix::{
    fs::StatVfsMountFlags,
    io::{FdFlags, fcntl_setfd},
};

use crate::{
    disk::{self, At, DiskError, Stamp},
    model::Token,
    paths,
};

/// How a program's user gets to a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ByPath,
    /// Through a descriptor of its folder, since only the agent may enter the folders above that.
    ByDescriptor,
}

pub fn hash_file(file: &File) -> io::Result<Token> {
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 64 << 10];
    let mut offset = 0;
    loop {
        let length = file.read_at(&mut buffer, offset)?;
        if length == 0 {
            return Ok(crate::hash::short(context.finish()));
        }
        context.update(&buffer[..length]);
        offset += length as u64;
    }
}

/// A command with no environment and no input.
pub fn command(path: &Path, user: Option<u32>, access: Access) -> io::Result<Command> {
    let mut command = match (access, path.parent()) {
        (Access::ByDescriptor, Some(folder)) => command_by_descriptor(folder, path)?,
        _ => Command::new(path),
    };
    command.env_clear().current_dir("/").stdin(Stdio::null());
    if let Some(user) = user {
        command.uid(user).gid(user);
    }
    Ok(command)
}

fn command_by_descriptor(folder: &Path, path: &Path) -> io::Result<Command> {
    let name = path.file_name().unwrap_or_default();
    let (descriptor, program) = paths::shortened(folder, &name.to_string_lossy())?;
    let mut command = Command::new(program);
    command.arg0(path);
    // A script's interpreter opens the path again, so the descriptor has to outlast the exec.
    // SAFETY: the closure makes one system call, and neither takes a lock nor allocates.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&descriptor, FdFlags::empty())?)) };
    Ok(command)
}

/// Whether this user may search each directory on the way that exists already.
pub fn can_enter(user: u32, directory: &Path) -> bool {
    const OWNER_MAY_SEARCH: u32 = 0o100;
    const OTHERS_MAY_SEARCH: u32 = 0o001;

    let mut existing = directory
        .ancestors()
        .filter_map(|ancestor| fs::metadata(ancestor).ok());
    existing.all(|metadata| {
        let needed = if metadata.uid() == user {
            OWNER_MAY_SEARCH
        } else {
            OTHERS_MAY_SEARCH
        };
        metadata.mode() & needed != 0
    })
}

/// In a user namespace, even root has only the groups that are mapped there.
pub fn is_mapped(group: u32) -> bool {
    let Ok(map) = fs::read_to_string("/proc/self/gid_map") else {
        return true;
    };
    let numbers: Vec<u64> = map
        .split_whitespace()
        .filter_map(|number| number.parse().ok())
        .collect();

    // A range is its first ID inside the namespace, its first ID outside, and its length.
    let (ranges, _) = numbers.as_chunks::<3>();
    ranges
        .iter()
        .any(|&[first, _, count]| (first..first + count).contains(&u64::from(group)))
}

/// Finds a path, or a bare name in `PATH`.
pub fn locate(wanted: &Path) -> Option<Stamp> {
    let is_bare_name = wanted.components().count() == 1;
    if is_bare_name && let Some(search_path) = env::var_os("PATH") {
        return env::split_paths(&search_path).find_map(|folder| Stamp::of(&folder.join(wanted)));
    }
    Stamp::of(wanted)
}

/// Keeps a copy of a binary, if that leaves `reserve` bytes of the disk free.
pub fn copy(original: &File, path: &Path, reserve: u64) -> Result<(), DiskError> {
    // Where nothing may be run, as on the image, a copy would be of no use.
    let is_noexec =
        disk::file_system(path).is_some_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC));
    if is_noexec || path.exists() {
        return Ok(());
    }

    let size = original.metadata().at("copy to", path)?.len();
    if disk::free_bytes(path) < size + reserve {
        return Err(io::Error::from(io::ErrorKind::StorageFull)).at("copy to", path);
    }

    let folder = path.parent().unwrap_or(path);
    disk::make_dir(folder, 0o755)?;
    write_executable(original, path).at("write", path)?;
    disk::sync_parent(path)
}

/// The copy gets its name only once it is whole and synced.
fn write_executable(mut original: &File, path: &Path) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut copy = File::create(&draft)?;
    original.rewind()?;
    io::copy(&mut original, &mut copy)?;
    copy.set_permissions(fs::Permissions::from_mode(0o755))?;
    copy.sync_all()?;
    fs::rename(&draft, path)
}
