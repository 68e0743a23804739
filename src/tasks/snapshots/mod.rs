//! Scheduled snapshots. Each voter keeps its own on disk, and one member uploads for each interval.
//!
//! The two duties run beside the agent's loop and beside each other, so a slow or failing store holds up nothing.

mod upload;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use upload::Uploads;

use crate::{
    agent::Handle,
    backup::{BackupError, Folder, Lineage, Name, Snapshot, interval, reserve},
    config::Snapshots,
    etcd::{DataDir, admin},
    model::{ClusterId, Revision},
    rpc::Channel,
    status::{SnapshotStore, Status, StoreStatus},
};

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What one round of either duty goes by.
struct Round<'a> {
    pub handle: &'a Handle,
    pub settings: &'a Snapshots,
    pub every: Duration,
    pub status: Arc<Status>,
    cluster: ClusterId,
    /// The time in seconds since 1970, and the number of the interval that it is in.
    now: u64,
    pub interval: u64,
}

pub async fn schedule(handle: Arc<Handle>) {
    let local_done = Notify::new();
    tokio::join!(
        duty(&handle, SnapshotStore::Local, &local_done),
        duty(&handle, SnapshotStore::S3, &local_done)
    );
}

async fn duty(handle: &Handle, store: SnapshotStore, local_done: &Notify) {
    let (started, mut configs, mut uploads) = (
        Instant::now(),
        handle.config.subscribe(),
        Uploads::default(),
    );
    let mut known = None;
    loop {
        let settings = configs
            .borrow_and_update()
            .as_ref()
            .map(|config| config.quorum.snapshots.clone());
        let active = settings
            .as_ref()
            .filter(|it| store == SnapshotStore::Local || it.s3.is_some())
            .and_then(|it| Some((it, it.every?)));
        // What is known is about one cluster under one config.
        let subject = (settings.clone(), handle.status.borrow().member_id);
        let has_changed = known
            .replace(subject.clone())
            .is_some_and(|known| known != subject);
        handle.snapshots.send_modify(|stores| {
            stores.retain(|it, _| *it != store || (active.is_some() && !has_changed));
            active.inspect(|_| _ = stores.entry(store).or_default());
        });
        if has_changed {
            uploads = Uploads::default();
        }
        // A node that has just started has better things to do.
        let is_settled =
            |(_, every): &(_, Duration)| started.elapsed() >= LONGEST_PAUSE.min(*every);
        if let Some(round) = active
            .filter(is_settled)
            .and_then(|(settings, every)| Round::begin(handle, settings, every))
        {
            let result = match store {
                SnapshotStore::Local => round.keep_local().await,
                SnapshotStore::S3 => round.keep_uploaded(&mut uploads).await,
            };
            if let Err(error) = result {
                handle.counters.snapshot_failed(store);
                round.note(store, |it| it.problem = Some(error.to_string()));
            }
        }
        if store == SnapshotStore::Local {
            local_done.notify_one();
        }
        tokio::select! {
            () = sleep(active.map_or(LONGEST_PAUSE, |(_, every)| pause(every))) => {}
            () = local_done.notified(), if store == SnapshotStore::S3 => {}
            _ = configs.changed() => {}
        }
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Until the next interval begins, or until it is time to try again.
fn pause(every: Duration) -> Duration {
    let next = Duration::from_secs((interval(since_1970().as_secs(), every) + 1) * every.as_secs());
    next.saturating_sub(since_1970())
        .min(every / 4)
        .min(LONGEST_PAUSE)
}

impl<'a> Round<'a> {
    fn begin(handle: &'a Handle, settings: &'a Snapshots, every: Duration) -> Option<Round<'a>> {
        let (status, now) = (handle.status.borrow().clone(), since_1970().as_secs());
        let cluster = status.cluster_id.filter(|_| status.member_id.is_some())?;
        Some(Round {
            handle,
            settings,
            every,
            status,
            cluster,
            now,
            interval: interval(now, every),
        })
    }

    /// Only a voter within a quorum knows that its data is current.
    pub fn is_serving(&self) -> Result<bool, BackupError> {
        if self
            .status
            .alarms
            .iter()
            .any(|alarm| alarm == Status::CORRUPT)
        {
            return Err(BackupError::Unusable(
                "none is taken under the CORRUPT alarm, so that the good ones stay".to_owned(),
            ));
        }
        let own = self
            .status
            .members
            .iter()
            .find(|it| Some(it.member.id) == self.status.member_id);
        Ok(own.is_some_and(|own| own.healthy && !own.member.learner))
    }

    pub fn lineage(&self, files: &[(String, u64)]) -> Lineage {
        Lineage::of(files, self.cluster, &self.status.supersedes)
    }

    pub fn note(&self, store: SnapshotStore, change: impl FnOnce(&mut StoreStatus)) {
        self.handle
            .snapshots
            .send_modify(|stores| change(stores.entry(store).or_default()));
    }

    pub fn note_newest(&self, store: SnapshotStore, name: Option<Name>) {
        self.note(store, |it| {
            (it.newest, it.taken_at) = (name.map(|it| it.to_string()), name.map(|it| it.taken))
        });
    }

    pub async fn take(&self, etcd: &Channel) -> Result<(Name, Snapshot), BackupError> {
        let header = admin::status(etcd).await?.header.unwrap_or_default();
        let name = Name {
            taken: self.now,
            cluster: ClusterId(header.cluster_id),
            revision: Revision(header.revision),
        };
        Ok((name, Snapshot::take(etcd).await?))
    }

    async fn keep_local(&self) -> Result<(), BackupError> {
        let folder = Folder::new(&self.handle.paths);
        let (lineage, database) = (
            self.lineage(&folder.list()?),
            DataDir::new(&self.handle.paths).database(),
        );
        let size = database.metadata().map_or(0, |file| file.len());
        self.note_newest(SnapshotStore::Local, lineage.newest());
        if !self.is_serving()? {
            return Ok(());
        }
        folder.delete_drafts()?;
        let has_taken = self
            .handle
            .snapshots
            .borrow()
            .get(&SnapshotStore::Local)
            .and_then(|it| it.last_interval)
            == Some(self.interval);
        if has_taken || lineage.taken_in(self.interval, self.every).is_some() {
            // etcd may have grown into what was left for it.
            return Ok(folder.make_room(&lineage, reserve(size)).map(drop)?);
        }
        let deleted = folder
            .make_room(&lineage, size.saturating_add(reserve(size)))?
            .ok_or(BackupError::NoRoom(reserve(size)))?;
        let (name, snapshot) = self.take(&self.handle.etcd().await?).await?;
        folder.add(name, snapshot).await?;
        tracing::info!(%name, "took a snapshot");

        let lineage = self.lineage(&folder.list()?);
        let surplus = lineage.beyond(self.settings.keep);
        let is_short = deleted > 0 && lineage.beyond(self.settings.keep - 1).is_empty();
        self.note_newest(SnapshotStore::Local, Some(name));
        self.note(SnapshotStore::Local, |it| {
            it.last_interval = Some(self.interval);
            it.problem =
                is_short.then(|| "the disk has room for fewer than snapshots.keep".to_owned());
        });
        Ok(surplus
            .iter()
            .filter(|old| **old != name)
            .try_for_each(|old| folder.delete(*old))?)
    }
}
