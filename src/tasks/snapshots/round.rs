//! What one attempt at either store goes by.

use std::{sync::Arc, time::Duration};

use super::Scheduler;
use crate::{
    backup::{BackupError, Encoding, Folder, Lineage, Name, Proof, Snapshot, encoded, interval},
    config::Snapshots,
    etcd::admin,
    model::{ClusterId, MemberId, Revision},
    rpc::Channel,
    status::{SnapshotStore, Status, StoreStatus},
};

/// A snapshot on its way to a store, in the form that it is stored in.
pub struct Outgoing {
    pub name: Name,
    pub snapshot: Snapshot,
    pub proof: Proof,
}

pub struct Round<'a> {
    pub scheduler: &'a Scheduler,
    pub settings: &'a Snapshots,
    pub every: Duration,
    pub status: Arc<Status>,
    pub member: MemberId,
    /// The number of the interval that the round began in.
    pub interval: u64,
    cluster: ClusterId,
    /// When the round began, in seconds since 1970.
    now: u64,
}

impl<'a> Round<'a> {
    /// `None` on a node that has no member.
    pub fn begin(
        scheduler: &'a Scheduler,
        settings: &'a Snapshots,
        every: Duration,
        now: u64,
    ) -> Option<Round<'a>> {
        let status = scheduler.status.borrow().clone();
        Some(Round {
            scheduler,
            settings,
            every,
            member: status.member_id?,
            interval: interval(now, every),
            cluster: status.cluster_id?,
            status,
            now,
        })
    }

    pub fn has_alarm(&self, name: &str) -> bool {
        self.status.alarms.iter().any(|alarm| alarm == name)
    }

    /// Only a voter within a quorum knows that its data is current.
    pub fn is_serving(&self) -> Result<bool, BackupError> {
        if self.has_alarm(Status::CORRUPT) {
            return Err(BackupError::CorruptAlarm);
        }
        let own = self
            .status
            .members
            .iter()
            .find(|row| row.member.id == self.member);
        Ok(own.is_some_and(|own| own.healthy && !own.member.learner))
    }

    pub fn folder(&self) -> Folder {
        Folder::new(&self.scheduler.paths)
    }

    pub fn lineage(&self, files: &[(String, u64)]) -> Lineage {
        Lineage::of(files, self.cluster, &self.status.supersedes)
    }

    /// The snapshot for this interval among these files.
    pub fn current_among(&self, files: &[(String, u64)]) -> Option<Name> {
        self.lineage(files).taken_in(self.interval, self.every)
    }

    pub fn status_of(&self, store: SnapshotStore) -> StoreStatus {
        let stores = self.scheduler.stores.borrow();
        stores.get(&store).cloned().unwrap_or_default()
    }

    pub fn note(&self, store: SnapshotStore, change: impl FnOnce(&mut StoreStatus)) {
        let stores = &self.scheduler.stores;
        stores.send_modify(|stores| change(stores.entry(store).or_default()));
    }

    pub fn note_newest(&self, store: SnapshotStore, name: Option<Name>) {
        self.note(store, |status| {
            status.newest = name.map(|name| name.to_string());
            status.taken_at = name.map(|name| name.taken);
        });
    }

    pub async fn take(&self, etcd: &Channel) -> Result<Outgoing, BackupError> {
        let header = admin::status(etcd).await?.header.unwrap_or_default();
        let name = Name {
            taken: self.now,
            cluster: ClusterId(header.cluster_id),
            revision: Revision(header.revision),
            encoding: Encoding::of(self.settings),
        };
        let Snapshot { size, pieces } = Snapshot::take(etcd).await?;
        let (pieces, proof) = encoded(pieces, self.settings)?;
        Ok(Outgoing {
            name,
            snapshot: Snapshot { size, pieces },
            proof,
        })
    }
}
