//! One snapshot for each interval on this voter's own disk.

use super::round::Round;
use crate::{
    backup::{BackupError, reserve},
    etcd::DataDir,
    status::SnapshotStore,
};

pub async fn keep_snapshot(round: &Round<'_>) -> Result<(), BackupError> {
    let folder = round.folder();
    let lineage = round.lineage(&folder.list()?);
    round.note_newest(SnapshotStore::Local, lineage.newest());
    if !round.is_serving()? {
        return Ok(());
    }
    folder.delete_drafts()?;

    let database = DataDir::new(&round.scheduler.paths).database();
    let size = database.metadata().map_or(0, |file| file.len());
    let for_etcd = reserve(size);
    let has_taken = round.status_of(SnapshotStore::Local).last_interval == Some(round.interval);
    if has_taken || lineage.taken_in(round.interval, round.every).is_some() {
        // etcd may have grown into what was left for it.
        folder.make_room(&lineage, for_etcd)?;
        return Ok(());
    }
    match folder.make_room(&lineage, size.saturating_add(for_etcd))? {
        Some(deleted) => add_snapshot(round, deleted).await,
        None => Err(BackupError::NoRoom(for_etcd)),
    }
}

/// `deleted_early` counts the snapshots that had to make room for this one.
async fn add_snapshot(round: &Round<'_>, deleted_early: usize) -> Result<(), BackupError> {
    let folder = round.folder();
    let etcd = round.scheduler.etcd.connect().await?;
    let (name, snapshot) = round.take(&etcd).await?;
    folder.add(name, snapshot).await?;
    tracing::info!(%name, "took a snapshot");

    let keep = round.settings.keep;
    let lineage = round.lineage(&folder.list()?);
    let is_short = deleted_early > 0 && lineage.beyond(keep - 1).is_empty();
    round.note_newest(SnapshotStore::Local, Some(name));
    round.note(SnapshotStore::Local, |status| {
        status.last_interval = Some(round.interval);
        status.problem =
            is_short.then(|| "the disk has room for fewer than snapshots.keep".to_owned());
    });

    for old in lineage.beyond(keep).iter().filter(|old| **old != name) {
        folder.delete(*old)?;
    }
    Ok(())
}
