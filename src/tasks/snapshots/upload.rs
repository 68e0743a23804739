//! One upload for each interval, by whichever member claims it first.
//!
//! The claim is a key in etcd: the interval, the member, and `verified` once the object has been read back. An object
//! counts only then, so one that a member left unverified is read back by the next.

use std::time::Duration;

use tokio::time::Instant;

use super::Round;
use crate::{
    backup::{BackupError, Bucket, Folder, Name},
    etcd::{
        UPLOAD_KEY,
        admin::{self, Keys},
    },
    model::{MemberId, Revision},
    rpc::Channel,
    status::{SnapshotStore, Status},
};

/// No claim is taken over sooner while its holder's etcd serves, however short the interval.
const TIME_TO_UPLOAD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Uploads {
    /// The interval that the store is known to have a verified snapshot for.
    covered: Option<u64>,
    /// A transfer that fails costs more than a listing, so it is tried less often.
    retry_at: Option<Instant>,
    /// Another member's claim, and since when it has stood.
    awaited: Option<(Revision, Instant)>,
}

struct UploadClaim {
    interval: u64,
    holder: MemberId,
    is_verified: bool,
}

impl UploadClaim {
    fn parse(text: &str) -> Option<UploadClaim> {
        let mut words = text.split(' ');
        Some(UploadClaim {
            interval: words.next()?.parse().ok()?,
            holder: words.next()?.parse().ok()?,
            is_verified: words.next().is_some(),
        })
    }
}

impl Round<'_> {
    pub async fn keep_uploaded(&self, uploads: &mut Uploads) -> Result<(), BackupError> {
        let is_waiting = uploads.covered == Some(self.interval)
            || uploads.retry_at.is_some_and(|at| at > Instant::now());
        let Some(s3) = self.settings.s3.as_ref().filter(|_| !is_waiting) else {
            return Ok(());
        };
        if !self.is_serving()? {
            return Ok(());
        }
        let (bucket, etcd) = (
            Bucket::open(s3, &self.handle.cloud).await?,
            self.handle.etcd().await?,
        );
        // The key comes first, so that the listing has whatever it vouches for.
        let keys = Keys::read(&etcd).await?;
        let stored = self
            .lineage(&bucket.list(Name::PREFIX).await?)
            .taken_in(self.interval, self.every);
        let (claim, revision) = keys.get(UPLOAD_KEY);
        // A claim to the next interval is from a clock that is a little ahead. One that is further off blocks nobody.
        let claim = UploadClaim::parse(claim)
            .filter(|it| it.interval == self.interval || it.interval == self.interval + 1);
        match claim {
            Some(UploadClaim {
                is_verified: true, ..
            }) if stored.is_some() => {
                self.note_newest(SnapshotStore::S3, stored);
                uploads.covered = Some(self.interval);
            }
            Some(claim)
                if claim.interval > self.interval
                    || (!claim.is_verified && self.is_alive(&claim, revision, uploads)) =>
            {
                return Ok(());
            }
            _ if stored.is_none() && self.on_disk().is_none() && !self.disk_fails() => {
                return Ok(());
            }
            _ if !self.write_claim(&etcd, revision, Some("")).await? => return Ok(()),
            _ => {
                let result = self.upload(&bucket, &etcd, stored).await;
                // Without a claim, another member tries.
                self.settle_claim(&etcd, result.is_ok().then_some(" verified"))
                    .await
                    .ok();
                let name = result
                    .inspect_err(|_| uploads.retry_at = Some(Instant::now() + self.every / 4))?;
                tracing::info!(url = bucket.url(&name.to_string()), "uploaded a snapshot");
                self.note_newest(SnapshotStore::S3, Some(name));
                uploads.covered = Some(self.interval);
                for old in self
                    .lineage(&bucket.list(Name::PREFIX).await?)
                    .beyond(self.settings.keep)
                    .iter()
                    .filter(|old| **old != name)
                {
                    bucket.delete(&old.to_string()).await?;
                }
            }
        }
        self.note(SnapshotStore::S3, |it| it.problem = None);
        Ok(())
    }

    /// Whether another member may still be at work under its claim.
    fn is_alive(&self, claim: &UploadClaim, revision: Revision, uploads: &mut Uploads) -> bool {
        let (_, since) = *uploads.awaited.insert(
            uploads
                .awaited
                .filter(|it| it.0 == revision)
                .unwrap_or((revision, Instant::now())),
        );
        let serves = self
            .status
            .members
            .iter()
            .any(|it| it.member.id == claim.holder && it.healthy);
        serves
            && Some(claim.holder) != self.status.member_id
            && since.elapsed() < TIME_TO_UPLOAD.max(self.every / 4)
    }

    fn on_disk(&self) -> Option<Name> {
        self.lineage(&Folder::new(&self.handle.paths).list().ok()?)
            .taken_in(self.interval, self.every)
    }

    fn disk_fails(&self) -> bool {
        self.handle
            .snapshots
            .borrow()
            .get(&SnapshotStore::Local)
            .is_some_and(|it| it.problem.is_some())
    }

    async fn upload(
        &self,
        bucket: &Bucket,
        etcd: &Channel,
        stored: Option<Name>,
    ) -> Result<Name, BackupError> {
        let name = match stored {
            Some(name) => name,
            None => {
                // A slow store would keep etcd from reusing its pages, so the copy on disk is the better source.
                let (name, snapshot) = match self.on_disk() {
                    Some(name) => (
                        name,
                        Folder::new(&self.handle.paths).open(&name.to_string())?,
                    ),
                    None => self.take(etcd).await?,
                };
                bucket
                    .add(&name.to_string(), snapshot.pieces)
                    .await
                    .map(|()| name)?
            }
        };
        bucket.verify(&name.to_string()).await.map(|()| name)
    }

    fn own_claim(&self) -> String {
        format!(
            "{} {}",
            self.interval,
            self.status.member_id.unwrap_or_default()
        )
    }

    /// Writes this member's claim with a suffix, or deletes the key. Under NOSPACE no key can be written, and the leader acts.
    async fn write_claim(
        &self,
        etcd: &Channel,
        revision: Revision,
        suffix: Option<&str>,
    ) -> Result<bool, tonic::Status> {
        if self
            .status
            .alarms
            .iter()
            .any(|alarm| alarm == Status::NO_SPACE)
        {
            return Ok(self.status.leader == self.status.member_id);
        }
        let change = suffix.map_or_else(
            || admin::delete(UPLOAD_KEY),
            |suffix| admin::put(UPLOAD_KEY, self.own_claim() + suffix),
        );
        admin::if_unchanged(etcd, UPLOAD_KEY, revision, vec![change]).await
    }

    async fn settle_claim(
        &self,
        etcd: &Channel,
        suffix: Option<&str>,
    ) -> Result<bool, tonic::Status> {
        let keys = Keys::read(etcd).await?;
        let (claim, revision) = keys.get(UPLOAD_KEY);
        Ok(claim == self.own_claim() && self.write_claim(etcd, revision, suffix).await?)
    }
}
