//! One upload for each interval, by whichever member claims it first.
//!
//! The claim is a key in etcd: the interval, the member, and `verified` once the object has been
//! read back. An object counts only then, so one that a member left unverified is read back by the
//! next. Only its sender can check an encoded one, so the next member sends its own in its place.

use std::{fmt, time::Duration};

use tokio::time::Instant;

use super::{
    local::LastSaved,
    round::{Outgoing, Round},
};
use crate::{
    backup::{BackupError, Bucket, Encoding, Name, Proof},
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

#[derive(Clone, Copy, PartialEq)]
struct UploadClaim {
    interval: u64,
    holder: MemberId,
    is_verified: bool,
}

impl UploadClaim {
    fn own(round: &Round) -> UploadClaim {
        UploadClaim {
            interval: round.interval,
            holder: round.member,
            is_verified: false,
        }
    }

    fn parse(text: &str) -> Option<UploadClaim> {
        let mut words = text.split(' ');
        Some(UploadClaim {
            interval: words.next()?.parse().ok()?,
            holder: words.next()?.parse().ok()?,
            is_verified: words.next().is_some(),
        })
    }

    /// A claim to the next interval is from a clock that is a little ahead. One that is further off
    /// blocks nobody.
    fn is_current(&self, round: &Round) -> bool {
        self.interval == round.interval || self.interval == round.interval + 1
    }
}

impl fmt::Display for UploadClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.is_verified { " verified" } else { "" };
        write!(f, "{} {}{suffix}", self.interval, self.holder)
    }
}

/// Another member's claim, and since when this node has seen it stand.
#[derive(Clone, Copy)]
struct Awaited {
    revision: Revision,
    since: Instant,
}

#[derive(Default)]
pub struct Uploads {
    /// The interval that the store is known to have a verified snapshot for.
    covered: Option<u64>,
    /// A transfer that fails costs more than a listing, so it is tried less often.
    retry_at: Option<Instant>,
    awaited: Option<Awaited>,
}

impl Uploads {
    pub async fn keep_uploaded(
        &mut self,
        round: &Round<'_>,
        saved: &LastSaved,
    ) -> Result<(), BackupError> {
        let Some(s3) = &round.settings.s3 else {
            return Ok(());
        };
        let is_resting = self.retry_at.is_some_and(|at| at > Instant::now());
        if self.covered == Some(round.interval) || is_resting || !round.is_serving()? {
            return Ok(());
        }
        let bucket = Bucket::open(s3, &round.scheduler.cloud).await?;
        let etcd = round.scheduler.etcd.connect().await?;

        // The key comes first, so that the listing has whatever it vouches for.
        let keys = Keys::read(&etcd).await?;
        let mut objects = bucket.list(Name::PREFIX).await?;
        let stored = round.current_among(&objects);
        let (claim, revision) = keys.get(UPLOAD_KEY);
        let claim = UploadClaim::parse(claim).filter(|claim| claim.is_current(round));

        if stored.is_some() && claim.is_some_and(|claim| claim.is_verified) {
            self.note_covered(round, stored);
        } else {
            let must_wait = claim.is_some_and(|claim| self.must_wait_for(claim, revision, round));
            if must_wait || (stored.is_none() && awaits_local_snapshot(round)) {
                return Ok(());
            }
            let own_claim = Some(UploadClaim::own(round));
            let has_claimed = write_claim(round, &etcd, revision, own_claim).await?;
            if !has_claimed {
                return Ok(());
            }
            let name = self
                .upload_under_claim(round, &bucket, &etcd, stored, saved)
                .await?;
            objects = delete_surplus(round, &bucket, name).await?;
        }
        let problem = left_in_the_clear(round, &objects);
        round.note(SnapshotStore::S3, |status| status.problem = problem);
        Ok(())
    }

    fn note_covered(&mut self, round: &Round, name: Option<Name>) {
        round.note_newest(SnapshotStore::S3, name);
        self.covered = Some(round.interval);
    }

    /// Whether another member may still be at work under its claim.
    fn must_wait_for(&mut self, claim: UploadClaim, revision: Revision, round: &Round) -> bool {
        if claim.interval > round.interval {
            return true;
        }
        if claim.is_verified {
            return false;
        }
        self.awaited.take_if(|awaited| awaited.revision != revision);
        let since = Instant::now();
        let awaited = self.awaited.get_or_insert(Awaited { revision, since });

        let mut members = round.status.members.iter();
        let holder_serves = members.any(|row| row.member.id == claim.holder && row.healthy);
        let has_time_left = awaited.since.elapsed() < TIME_TO_UPLOAD.max(round.every / 4);
        claim.holder != round.member && holder_serves && has_time_left
    }

    async fn upload_under_claim(
        &mut self,
        round: &Round<'_>,
        bucket: &Bucket,
        etcd: &Channel,
        stored: Option<Name>,
        saved: &LastSaved,
    ) -> Result<Name, BackupError> {
        let result = upload_and_verify(round, bucket, etcd, stored, saved).await;
        // After a failure the claim is deleted, so that another member tries.
        let verified = result.is_ok().then(|| UploadClaim {
            is_verified: true,
            ..UploadClaim::own(round)
        });
        replace_own_claim(round, etcd, verified).await.ok();

        match &result {
            Ok(name) => {
                tracing::info!(url = bucket.url(&name.to_string()), "uploaded a snapshot");
                self.note_covered(round, Some(*name));
            }
            Err(_) => self.retry_at = Some(Instant::now() + round.every / 4),
        }
        result
    }
}

fn on_disk(round: &Round) -> Option<Name> {
    round.current_among(&round.folder().list().ok()?)
}

/// The local duty has yet to take this interval's snapshot, and has not failed to.
fn awaits_local_snapshot(round: &Round) -> bool {
    on_disk(round).is_none() && round.status_of(SnapshotStore::Local).problem.is_none()
}

/// A plain object that is `stored` already is only read back.
async fn upload_and_verify(
    round: &Round<'_>,
    bucket: &Bucket,
    etcd: &Channel,
    stored: Option<Name>,
    saved: &LastSaved,
) -> Result<Name, BackupError> {
    if let Some(name) = stored
        && name.encoding.is_plain()
    {
        bucket.verify(&name.to_string(), &Proof::OwnHash).await?;
        return Ok(name);
    }

    // A slow store would keep etcd from reusing its pages, so the copy on disk is the better
    // source.
    let Outgoing {
        name,
        snapshot,
        proof,
    } = match from_disk(round, saved)? {
        Some(outgoing) => outgoing,
        None => round.take(etcd).await?,
    };
    if !name.encoding.is_plain() {
        bucket.mark().await?;
    }
    bucket.add(&name.to_string(), snapshot.pieces).await?;
    bucket.verify(&name.to_string(), &proof).await?;
    if let Some(unverified) = stored.filter(|stored| *stored != name) {
        bucket.delete(&unverified.to_string()).await?;
    }
    Ok(name)
}

/// This interval's file, if it can be checked and is encoded as the config says now.
fn from_disk(round: &Round, saved: &LastSaved) -> Result<Option<Outgoing>, BackupError> {
    let Some(name) = on_disk(round) else {
        return Ok(None);
    };
    let proof = match &*saved.borrow() {
        Some(saved) if saved.name == name && saved.settings == *round.settings => {
            saved.proof.clone()
        }
        _ if name.encoding.is_plain() && Encoding::of(round.settings).is_plain() => Proof::OwnHash,
        _ => return Ok(None),
    };
    let mut snapshot = round.folder().open(&name.to_string())?;
    snapshot.pieces = proof.check(snapshot.pieces);
    Ok(Some(Outgoing {
        name,
        snapshot,
        proof,
    }))
}

/// Returns the objects that are left.
async fn delete_surplus(
    round: &Round<'_>,
    bucket: &Bucket,
    newest: Name,
) -> Result<Vec<(String, u64)>, BackupError> {
    let mut objects = bucket.list(Name::PREFIX).await?;
    let surplus = round.lineage(&objects).beyond(round.settings.keep);
    for old in surplus.iter().filter(|old| **old != newest) {
        let doomed = old.to_string();
        bucket.delete(&doomed).await?;
        objects.retain(|(file, _)| *file != doomed);
    }
    Ok(objects)
}

fn left_in_the_clear(round: &Round, objects: &[(String, u64)]) -> Option<String> {
    let count = round.lineage(objects).unencrypted().len();
    if count == 0 || round.settings.recipients.is_empty() {
        return None;
    }
    Some(format!(
        "the store still has {count} from before there were recipients, in the clear; \
         delete those, or wait until they are pruned"
    ))
}

/// Writes a claim, or with `None` deletes the key, if the key is still at `revision`. Returns
/// whether this node was first. Under NOSPACE no key can be written, and the leader counts as
/// first.
async fn write_claim(
    round: &Round<'_>,
    etcd: &Channel,
    revision: Revision,
    claim: Option<UploadClaim>,
) -> Result<bool, tonic::Status> {
    if round.has_alarm(Status::NO_SPACE) {
        return Ok(round.status.leader == Some(round.member));
    }
    let change = match claim {
        Some(claim) => admin::put(UPLOAD_KEY, claim.to_string()),
        None => admin::delete(UPLOAD_KEY),
    };
    admin::if_unchanged(etcd, UPLOAD_KEY, revision, vec![change]).await
}

/// Does nothing if another member has taken the claim over meanwhile.
async fn replace_own_claim(
    round: &Round<'_>,
    etcd: &Channel,
    next: Option<UploadClaim>,
) -> Result<(), tonic::Status> {
    let keys = Keys::read(etcd).await?;
    let (current, revision) = keys.get(UPLOAD_KEY);
    if current == UploadClaim::own(round).to_string() {
        write_claim(round, etcd, revision, next).await?;
    }
    Ok(())
}
