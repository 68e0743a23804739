//! One snapshot for each interval on this voter's own disk.

use tokio::sync::watch;

use super::round::{Outgoing, Round};
use crate::{
    backup::{BackupError, Name, Proof, reserve},
    config::Snapshots,
    etcd::DataDir,
    status::SnapshotStore,
};

/// The snapshot that this agent saved last. A node cannot decrypt it, so only the proof shows that
/// its file is still whole.
#[derive(Clone)]
pub struct Saved {
    pub name: Name,
    pub proof: Proof,
    pub settings: Snapshots,
}

pub type LastSaved = watch::Sender<Option<Saved>>;

pub async fn keep_snapshot(round: &Round<'_>, saved: &LastSaved) -> Result<(), BackupError> {
    // Neither of the two is held up by the other's failure.
    let taken = take_if_due(round, saved).await;
    let encrypted = encrypt_earlier(round).await;
    taken.and(encrypted)
}

/// Snapshots from before there were recipients are kept, though not in the clear.
async fn encrypt_earlier(round: &Round<'_>) -> Result<(), BackupError> {
    let recipients = &round.settings.recipients;
    if recipients.is_empty() {
        return Ok(());
    }
    let folder = round.folder();
    let for_etcd = reserve(DataDir::new(&round.scheduler.paths).database_bytes());
    for name in round.lineage(&folder.list()?).unencrypted() {
        folder.encrypt(name, recipients, for_etcd).await?;
        tracing::info!(%name, "encrypted an earlier snapshot");
    }
    let newest = round.lineage(&folder.list()?).newest();
    round.note_newest(SnapshotStore::Local, newest);
    Ok(())
}

async fn take_if_due(round: &Round<'_>, saved: &LastSaved) -> Result<(), BackupError> {
    let folder = round.folder();
    let lineage = round.lineage(&folder.list()?);
    round.note_newest(SnapshotStore::Local, lineage.newest());
    if !round.is_serving()? {
        return Ok(());
    }
    folder.delete_drafts()?;

    let size = DataDir::new(&round.scheduler.paths).database_bytes();
    let for_etcd = reserve(size);
    let has_taken = round.status_of(SnapshotStore::Local).last_interval == Some(round.interval);
    if has_taken || lineage.taken_in(round.interval, round.every).is_some() {
        // etcd may have grown into what was left for it.
        folder.make_room(&lineage, for_etcd)?;
        return Ok(());
    }
    match folder.make_room(&lineage, size.saturating_add(for_etcd))? {
        Some(deleted) => add_snapshot(round, saved, deleted).await,
        None => Err(BackupError::NoRoom(for_etcd)),
    }
}

/// `deleted_early` counts the snapshots that had to make room for this one.
async fn add_snapshot(
    round: &Round<'_>,
    saved: &LastSaved,
    deleted_early: usize,
) -> Result<(), BackupError> {
    let folder = round.folder();
    let etcd = round.scheduler.etcd.connect().await?;
    let Outgoing {
        name,
        snapshot,
        proof,
    } = round.take(&etcd).await?;
    folder.add(name, snapshot).await?;
    tracing::info!(%name, "took a snapshot");
    let settings = round.settings.clone();
    saved.send_replace(Some(Saved {
        name,
        proof,
        settings,
    }));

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
