//! Proves that a snapshot restores, by restoring it apart from any member and reading from it.

use std::path::{Path, PathBuf};

use super::{BackupError, Snapshot, file, reserve, restore, verified};
use crate::{
    disk,
    etcd::{
        Binaries, DataDir, admin,
        offline::{Membership, OfflineEtcd, restorer},
    },
    model::Url,
    paths::Paths,
    rpc::proto::quorumd::Contents,
};

/// The restored member needs a URL. It neither listens there nor is called.
const NOWHERE: &str = "http://localhost:2380";

/// Deletes the plain copies, however the rehearsal ends.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        disk::remove_tree(&self.0).ok();
    }
}

/// Only one may run at a time below these paths.
pub async fn rehearse(
    snapshot: Snapshot,
    etcd: &Path,
    paths: &Paths,
) -> Result<Contents, BackupError> {
    let mut binaries = Binaries::new(etcd.to_owned(), paths);
    binaries.look_at_installed().await;
    let binary = binaries.installed.map_err(BackupError::NoEtcd)?;
    restorer(&binary)?;
    let offline = OfflineEtcd {
        binary,
        folder: paths.rehearsal(),
        name: "rehearsal".to_owned(),
        peer_urls: vec![Url(NOWHERE.to_owned())],
        client_urls: vec![Url(NOWHERE.to_owned())],
    };

    let folder = &offline.folder;
    disk::remove_tree(folder)?;
    let _scratch = Scratch(folder.clone());
    offline.make_folder()?;

    // A member on this disk keeps its room beside both copies.
    let for_member = reserve(DataDir::new(paths).database_bytes());
    let needed = snapshot.size.saturating_mul(2).saturating_add(for_member);
    let lacking = needed.saturating_sub(disk::free_bytes(folder));
    if lacking > 0 {
        return Err(BackupError::NoRoomToRestore(lacking));
    }
    let (copy, restored) = (folder.join("snapshot.db"), folder.join("restored"));
    let for_both = for_member.saturating_add(snapshot.size);
    file::save(verified(snapshot.pieces), &copy, for_both).await?;

    restore::check(&copy, &offline.binary)?;
    offline.restore(&copy, &restored, None).await?;
    let etcd = offline.serve(&restored, Membership::Keep).await?;
    let (revision, keys) = admin::count_keys(&etcd.channel).await?;
    etcd.stop().await.ok();
    Ok(Contents {
        revision: revision.0,
        keys,
    })
}
