//! Member data that is out of use, kept in folders named `NUMBER-reason`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{
    disk::{self, At, DiskError},
    model::Discard,
};

/// For each reason, so that a run of failed joins cannot push out a replaced member's data.
const KEPT: usize = 3;

/// Numbers order the folders, since the clock may step.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Folder {
    number: u32,
    pub reason: String,
    pub path: PathBuf,
}

impl Folder {
    fn parse(path: PathBuf) -> Option<Folder> {
        let (number, reason) = path.file_name()?.to_str()?.split_once('-')?;
        let number: u32 = number.parse().ok()?;
        // No number could follow this one.
        if number == u32::MAX {
            return None;
        }
        Some(Folder {
            number,
            reason: reason.to_owned(),
            path,
        })
    }
}

/// Oldest first.
pub fn folders(aside: &Path) -> Result<Vec<Folder>, DiskError> {
    let mut folders: Vec<Folder> = disk::entries(aside)?
        .into_iter()
        .filter_map(Folder::parse)
        .collect();
    folders.sort();
    Ok(folders)
}

/// Renames etcd's `member` directory into a new folder below `aside`.
pub fn move_into(aside: &Path, member: &Path, reason: Discard) -> Result<(), DiskError> {
    disk::make_dir(aside, 0o700)?;

    let mut last_number = 0;
    for earlier in folders(aside)? {
        // A move that failed or was cut short leaves an empty folder, which must not count as data
        // that is kept.
        let was_empty = fs::remove_dir(&earlier.path).is_ok();
        if !was_empty {
            last_number = earlier.number;
        }
    }
    let folder = aside.join(format!("{:04}-{reason}", last_number + 1));
    disk::make_dir(&folder, 0o700)?;

    let moved = folder.join("member");
    if let Err(error) = fs::rename(member, &moved).at("move", member) {
        fs::remove_dir(&folder).ok();
        return Err(error);
    }
    disk::sync_parent(&moved)?;
    disk::sync_parent(member)
}

/// Deletes all but the newest folders of one reason.
pub fn prune(aside: &Path, reason: Discard) -> Result<(), DiskError> {
    let kept = match reason {
        Discard::Superseded => usize::MAX,
        // Only of use to find out why a join failed, and as large as the cluster's data.
        Discard::Learner => 1,
        _ => KEPT,
    };
    let reason = reason.to_string();
    let newest_first = folders(aside)?
        .into_iter()
        .rev()
        .filter(|folder| folder.reason == reason);
    for folder in newest_first.skip(kept) {
        fs::remove_dir_all(&folder.path).at("delete", &folder.path)?;
    }
    Ok(())
}
