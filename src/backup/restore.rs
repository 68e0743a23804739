//! Builds the data of a recovered cluster. It writes only below the staging folder.

use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    BackupError, Bucket, ByteStream, Snapshot, file,
    packing::{Packing, SIGNATURE_LENGTH},
    start_of, succession,
    unpack::unpacked,
    verified,
};
use crate::{
    cloud::Cloud,
    config::S3,
    disk::{self, At},
    etcd::{
        Backend, Binary, DataDir, ROOM_TO_START, admin,
        offline::{Membership, OfflineEtcd},
    },
    model::{ClusterId, Data, Revision, Staging},
    rpc::{Channel, proto::etcd::downgrade_request},
};

/// 1 January 2026, since 1970.
const CLOCK_ORIGIN: Duration = Duration::from_secs(1_767_225_600);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

/// What a recovery starts from.
pub enum RestoreSource {
    OwnData,
    Upload {
        /// It has no name any more, so its room is free once it is closed. A dry run has none.
        file: Option<File>,
        skips_hash: bool,
    },
    Object {
        url: String,
        skips_hash: bool,
    },
}

pub struct Restoration {
    pub offline_etcd: OfflineEtcd,
    pub data_dir: DataDir,
    pub s3: Option<S3>,
    pub cloud: Arc<Cloud>,
    pub supersedes: Vec<ClusterId>,
    pub revision_ceiling: Option<Revision>,
}

/// What a snapshot's database says of itself.
pub(super) struct Summary {
    last_revision: Option<Revision>,
    is_downgrading: bool,
}

impl Restoration {
    /// Returns `Staging::Done` once the data is complete and synced.
    pub async fn run(
        self,
        origin: RestoreSource,
        tell: impl Fn(&str),
    ) -> Result<Staging, BackupError> {
        let folder = &self.offline_etcd.folder;
        self.offline_etcd.make_folder()?;
        let snapshot = folder.join("snapshot.db");
        let restored = folder.join("restored");

        match self.open(origin).await? {
            Some(pieces) => {
                tell("reading the snapshot");
                file::save(pieces, &snapshot, ROOM_TO_START).await?;
            }
            None => {
                tell("replaying a copy of this member's log");
                self.replay(&snapshot).await?;
            }
        }
        let summary = check(&snapshot, &self.offline_etcd.binary)?;

        tell("restoring the data");
        let bump = revision_bump(
            summary.last_revision,
            self.revision_ceiling,
            SystemTime::now(),
        );
        self.offline_etcd
            .restore(&snapshot, &restored, Some(bump))
            .await?;
        fs::remove_file(&snapshot).at("delete", &snapshot)?;

        tell("trying the restored data");
        let supersedes = self.try_out(&restored, &summary).await?;

        self.stage(&restored).await?;
        let Data::Member { cluster, member } = self.data_dir.staged() else {
            return Err(BackupError::NoWal);
        };
        Ok(Staging::Done {
            cluster,
            member,
            supersedes,
        })
    }

    /// The snapshot's bytes. `None` for the member's own data, of which there is no snapshot yet.
    async fn open(&self, origin: RestoreSource) -> Result<Option<ByteStream>, BackupError> {
        let (snapshot, skips_hash) = match origin {
            RestoreSource::OwnData => return Ok(None),
            RestoreSource::Upload { file, skips_hash } => {
                let file = file.ok_or(BackupError::NotUploaded)?;
                (self.read(file).await?, skips_hash)
            }
            RestoreSource::Object { url, skips_hash } => (self.fetch(&url).await?, skips_hash),
        };
        if skips_hash {
            return Ok(Some(snapshot.pieces));
        }
        Ok(Some(verified(snapshot.pieces)))
    }

    /// The snapshot in a file, which may be packed.
    async fn read(&self, mut file: File) -> Result<Snapshot, BackupError> {
        let folder = &self.offline_etcd.folder;
        let Some(packing) = Packing::of(&start_of(&mut file).at("read", folder)?)? else {
            return Snapshot::in_file(file, folder);
        };
        // The packed file gives its room back before the restored data needs any.
        let returned = file.metadata().at("read", folder)?.len();
        let snapshot = unpacked(file, packing).await?;
        check_room(folder, snapshot.size, returned)?;
        Ok(snapshot)
    }

    /// The snapshot in a store's object. A packed one is downloaded first, since an archive cannot
    /// be read as it arrives.
    async fn fetch(&self, url: &str) -> Result<Snapshot, BackupError> {
        let object = Bucket::fetch(self.s3.as_ref(), url, &self.cloud).await?;
        let path = self.offline_etcd.folder.join("download");
        check_room(&path, object.size, 0)?;

        let (packing, object) = peek(object).await?;
        if packing.is_none() {
            return Ok(object);
        }

        file::save(object.pieces, &path, ROOM_TO_START).await?;
        let file = File::open(&path).at("open", &path)?;
        fs::remove_file(&path).at("delete", &path)?;
        self.read(file).await
    }

    /// etcd's database file lags behind its log, and only etcd can apply the rest. So an etcd is
    /// run on a copy of the data, and asked for a snapshot.
    async fn replay(&self, snapshot: &Path) -> Result<(), BackupError> {
        let copy = self.offline_etcd.folder.join("copy");
        for original in self.data_dir.files()? {
            let path = copy.join(&original.relative);
            disk::make_dir(path.parent().unwrap_or(&copy), 0o700)?;
            file::save(Snapshot::open(&original.path)?.pieces, &path, ROOM_TO_START).await?;
        }

        let etcd = self.offline_etcd.serve(&copy, Membership::ForceNew).await?;
        let pieces: ByteStream = admin::snapshot(&etcd.channel).await?.err_into().boxed();
        file::save(verified(pieces), snapshot, ROOM_TO_START).await?;
        etcd.stop().await.at("stop etcd in", &copy)?;
        Ok(disk::remove_tree(&copy)?)
    }

    /// Runs etcd on the restored data, and records in it the clusters that it supersedes.
    async fn try_out(
        &self,
        restored: &Path,
        summary: &Summary,
    ) -> Result<Vec<ClusterId>, BackupError> {
        let etcd = self.offline_etcd.serve(restored, Membership::Keep).await?;
        let supersedes = succession::record(&etcd.channel, self.supersedes.clone()).await?;
        // No member could join the new cluster during a downgrade.
        if summary.is_downgrading {
            cancel_downgrade(&etcd.channel).await?;
        }
        etcd.stop().await.at("stop etcd in", restored)?;
        Ok(supersedes)
    }

    /// Syncs the restored data, and only then moves it to where the agent looks for it.
    async fn stage(&self, restored: &Path) -> Result<(), disk::DiskError> {
        let to_sync = restored.to_owned();
        let synced = tokio::task::spawn_blocking(move || sync_tree(&to_sync)).await;
        synced
            .map_err(std::io::Error::other)
            .at("sync", restored)??;

        let staged = self.data_dir.staged_path();
        fs::rename(restored, &staged).at("move", restored)?;
        disk::sync_parent(&staged)
    }
}

/// How an object is packed, by its first bytes, and the whole object again. It fails for one that a
/// node cannot unpack.
pub async fn peek(mut object: Snapshot) -> Result<(Option<Packing>, Snapshot), BackupError> {
    let mut start = Vec::new();
    while start.len() < SIGNATURE_LENGTH
        && let Some(piece) = object.pieces.try_next().await?
    {
        start.extend_from_slice(&piece);
    }
    let packing = Packing::of(&start)?;
    object.pieces = stream::iter([Ok(start.into())])
        .chain(object.pieces)
        .boxed();
    Ok((packing, object))
}

/// Checks that this etcd can run the snapshot, and that the disk has room for it.
pub(super) fn check(snapshot: &Path, etcd: &Binary) -> Result<Summary, BackupError> {
    let file = File::open(snapshot).at("open", snapshot)?;
    let backend = Backend::of(&file).ok_or(BackupError::NotADatabase)?;
    if let Some(cluster_release) = backend.cluster_release() {
        let installed = etcd.version.release;
        installed
            .check_against(cluster_release)
            .map_err(BackupError::WrongRelease)?;
    }

    // The snapshot has its room already.
    check_room(snapshot, backend.length, backend.length)?;
    Ok(Summary {
        last_revision: backend.last_revision(),
        is_downgrading: backend.is_downgrading(),
    })
}

/// A restore holds the snapshot and the restored data at once. `returned` is room that is in use
/// now, and will be free by then.
pub fn check_room(staging: &Path, snapshot_size: u64, returned: u64) -> Result<(), BackupError> {
    let both = snapshot_size.saturating_mul(2).saturating_sub(returned);
    let needed = both.max(snapshot_size).saturating_add(ROOM_TO_START);
    match needed.checked_sub(disk::free_bytes(staging)) {
        Some(lacking) if lacking > 0 => Err(BackupError::NoRoomToRestore(lacking)),
        _ => Ok(()),
    }
}

/// By how much to raise the data's revision, so that no client sees it fall.
///
/// An earlier recovery may have raised the revision far beyond this data's, and every node that
/// knew the `ceiling` may be lost. So the clock sets a floor too: it counts a million revisions a
/// second, and no cluster writes as many.
fn revision_bump(last: Option<Revision>, ceiling: Option<Revision>, now: SystemTime) -> i64 {
    let elapsed = now
        .duration_since(SystemTime::UNIX_EPOCH + CLOCK_ORIGIN)
        .unwrap_or_default();
    let by_clock = i64::try_from(elapsed.as_micros()).unwrap_or(0);
    let floor = ceiling.map_or(by_clock, |ceiling| ceiling.0.max(by_clock));
    let behind = floor.saturating_sub(last.map_or(0, |last| last.0)).max(0);
    behind.saturating_add(Revision::BUMP)
}

async fn cancel_downgrade(etcd: &Channel) -> Result<(), BackupError> {
    let cancel = admin::downgrade(etcd, downgrade_request::Action::Cancel, String::new());
    // etcd 3.5 carries the call out and never answers it. A lone member may also have ended the
    // downgrade by itself.
    match tokio::time::timeout(CANCEL_TIMEOUT, cancel).await {
        Ok(Err(status)) if !status.message().contains("no inflight downgrade") => {
            Err(status.into())
        }
        _ => Ok(()),
    }
}

fn sync_tree(path: &Path) -> Result<(), disk::DiskError> {
    if path.is_dir() {
        for entry in disk::entries(path)? {
            sync_tree(&entry)?;
        }
    }
    File::open(path)
        .and_then(|file| file.sync_all())
        .at("sync", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_recovery_from_older_data_ends_higher_by_the_clock_or_without_one() {
        let recover =
            |last: i64, ceiling, now| last + revision_bump(Some(Revision(last)), ceiling, now);
        let today = SystemTime::UNIX_EPOCH + CLOCK_ORIGIN + Duration::from_secs(1 << 25);
        let first = recover(500, None, today);
        assert!(recover(7, None, today + Duration::from_secs(1)) > first);
        assert!(
            recover(7, Some(Revision(first).ceiling()), SystemTime::UNIX_EPOCH)
                > first + Revision::BUMP
        );
        assert_eq!(recover(first, None, today), first + Revision::BUMP);
        assert_eq!(recover(7, None, SystemTime::UNIX_EPOCH), 7 + Revision::BUMP);
    }
}
