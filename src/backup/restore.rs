//! Builds the data of a recovered cluster. It writes only below the staging folder.

use std::{
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt};

use super::{BackupError, Bucket, ByteStream, Snapshot, file, verified};
use crate::{
    cloud::Cloud,
    config::S3,
    disk::{self, At},
    etcd::{
        Backend, DataDir, ORIGIN_KEY, ROOM_TO_START, SUPERSEDED_PREFIX,
        admin::{self, Keys},
        offline::{Membership, OfflineEtcd},
    },
    model::{ClusterId, Data, Revision, Staging, readable_size},
    rpc::{
        Channel,
        proto::etcd::{alarm_request::Action, downgrade_request},
    },
};

/// 1 January 2026, since 1970.
const CLOCK_ORIGIN: Duration = Duration::from_secs(1_767_225_600);

/// What a recovery starts from.
pub enum RestoreSource {
    OwnData,
    Upload {
        snapshot: Snapshot,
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
struct Summary {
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
        disk::make_dir(folder.parent().unwrap_or(folder), 0o700)?;
        disk::make_dir(folder, 0o700)?;
        let (snapshot, restored) = (folder.join("snapshot.db"), folder.join("restored"));
        let (source, skips_hash) = match origin {
            RestoreSource::OwnData => (None, false),
            RestoreSource::Upload {
                snapshot,
                skips_hash,
            } => (Some(snapshot), skips_hash),
            RestoreSource::Object { url, skips_hash } => (
                Some(Bucket::fetch(self.s3.as_ref(), &url, &self.cloud).await?),
                skips_hash,
            ),
        };
        match source {
            Some(Snapshot { pieces, .. }) => {
                tell("reading the snapshot");
                file::save(
                    if skips_hash { pieces } else { verified(pieces) },
                    &snapshot,
                    ROOM_TO_START,
                )
                .await?;
            }
            None => {
                tell("replaying a copy of this member's log");
                self.replay(&snapshot).await?;
            }
        }
        let summary = self.check(&snapshot)?;

        tell("restoring the data");
        let bump = revision_bump(
            summary.last_revision,
            self.revision_ceiling,
            SystemTime::now(),
        );
        self.offline_etcd
            .restore(&snapshot, &restored, bump)
            .await?;
        fs::remove_file(&snapshot).at("delete", &snapshot)?;
        tell("trying the restored data");
        let etcd = self.offline_etcd.serve(&restored, Membership::Keep).await?;
        let supersedes = record_succession(&etcd.channel, self.supersedes.clone()).await?;
        // No member could join the new cluster meanwhile.
        if summary.is_downgrading {
            cancel_downgrade(&etcd.channel).await?;
        }
        etcd.stop().await.at("stop etcd in", &restored)?;

        let staged = self.data_dir.staged_path();
        let to_sync = restored.clone();
        tokio::task::spawn_blocking(move || sync_tree(&to_sync))
            .await
            .map_err(std::io::Error::other)
            .at("sync", &restored)??;
        fs::rename(&restored, &staged).at("move", &restored)?;
        disk::sync_parent(&staged)?;
        match self.data_dir.staged() {
            Data::Member { cluster, member } => Ok(Staging::Done {
                cluster,
                member,
                supersedes,
            }),
            _ => Err(BackupError::Unusable(
                "the restored data has no WAL that can be read".to_owned(),
            )),
        }
    }

    /// etcd's database file lags behind its log. Only etcd can apply the rest, so it does, on a copy.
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

    fn check(&self, snapshot: &Path) -> Result<Summary, BackupError> {
        let file = File::open(snapshot).at("open", snapshot)?;
        let backend = Backend::of(&file).ok_or(BackupError::NotADatabase)?;
        if let Some(Err(blocker)) = backend
            .cluster_release()
            .map(|it| self.offline_etcd.binary.version.release.check_against(it))
        {
            return Err(BackupError::Unusable(format!(
                "in this data {}",
                blocker.message
            )));
        }
        let needed = backend.length + ROOM_TO_START;
        if disk::free_bytes(snapshot) < needed {
            return Err(BackupError::Unusable(format!(
                "restoring needs {} more on etcd's disk",
                readable_size(needed - disk::free_bytes(snapshot))
            )));
        }
        Ok(Summary {
            last_revision: backend.last_revision(),
            is_downgrading: backend.is_downgrading(),
        })
    }
}

/// By how much to raise the data's revision, so that no client sees it fall. An earlier recovery may have raised it far
/// beyond this data's. Where every node that knew of that is lost, the clock tells: it gives a million revisions a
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
    // etcd 3.5 carries the call out and never answers it. A lone member may also have ended the downgrade by itself.
    match tokio::time::timeout(Duration::from_secs(3), cancel).await {
        Ok(Err(status)) if !status.message().contains("no inflight downgrade") => {
            Err(status.into())
        }
        _ => Ok(()),
    }
}

/// Writes into the new cluster which ones it supersedes: those given, the data's own, and all that that one did.
async fn record_succession(
    etcd: &Channel,
    mut supersedes: Vec<ClusterId>,
) -> Result<Vec<ClusterId>, BackupError> {
    let cluster = ClusterId(
        admin::status(etcd)
            .await?
            .header
            .unwrap_or_default()
            .cluster_id,
    )
    .to_string();
    let keys = Keys::read(etcd).await?;
    let (origin, revision) = keys.get(ORIGIN_KEY);
    supersedes.extend(
        keys.below::<ClusterId>(SUPERSEDED_PREFIX)
            .map(|(cluster, _)| cluster)
            .chain(origin.parse()),
    );
    supersedes.sort();
    supersedes.dedup();

    // An alarm forbids these writes. etcd raises NOSPACE again if it still holds, and any other is put back as it was.
    let alarms = admin::alarms(etcd).await?;
    for alarm in &alarms {
        admin::change_alarm(etcd, Action::Deactivate, *alarm).await?;
    }
    // One at a time, since etcd limits the size of a transaction. The key that they all compare comes last.
    for key in supersedes
        .iter()
        .map(|old| format!("{SUPERSEDED_PREFIX}{old}"))
        .chain([ORIGIN_KEY.to_owned()])
    {
        if !admin::if_unchanged(
            etcd,
            ORIGIN_KEY,
            revision,
            vec![admin::put(key, cluster.clone())],
        )
        .await?
        {
            return Err(BackupError::Unusable(format!(
                "{ORIGIN_KEY} changed during the recovery"
            )));
        }
    }
    for alarm in alarms.into_iter().filter(|it| it.alarm != admin::NO_SPACE) {
        admin::change_alarm(etcd, Action::Activate, alarm).await?;
    }
    Ok(supersedes)
}

fn sync_tree(path: &Path) -> Result<(), disk::DiskError> {
    if path.is_dir() {
        disk::entries(path)?
            .iter()
            .try_for_each(|entry| sync_tree(entry))?;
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
