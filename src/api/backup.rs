//! Snapshots on their way from and to an operator, and recovery.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::{sync::Semaphore, time::timeout};
use tonic::Status;

use super::{Messages, decode, own::outcome, router::REQUEST_TIMEOUT};
use crate::{
    agent::Handle,
    backup::{BackupError, Bucket, Folder, RestoreSource, Snapshot, copy_database, file},
    config::S3,
    disk::{self, At},
    etcd::{DataDir, ROOM_TO_START},
    model::Recovery,
    rpc::proto::{
        machine::{Data, Nothing},
        quorumd::{
            RecoverRequest, SnapshotList, SnapshotPiece, SnapshotRequest, recover_request,
            snapshot_list::Stored, snapshot_request::Source,
        },
    },
};

static UPLOAD: Semaphore = Semaphore::const_new(1);

impl From<BackupError> for Status {
    fn from(error: BackupError) -> Status {
        match error {
            // Without its source, which would pass for a failure of the caller's own connection.
            BackupError::Call(status) => Status::new(status.code(), status.message()),
            other => Status::failed_precondition(other.to_string()),
        }
    }
}

fn store(handle: &Handle) -> Option<S3> {
    handle.config.borrow().as_ref()?.quorum.snapshots.s3.clone()
}

pub async fn send(handle: &Handle, request: SnapshotRequest) -> Result<Messages, Status> {
    let Snapshot { size, pieces } = match request.source {
        Some(Source::Database(true)) => copy_database(&DataDir::new(&handle.paths).database())?,
        Some(Source::Stored(name)) if name.starts_with("s3://") => {
            // The store's credentials may reach further than this caller should.
            let bucket = Bucket::open(
                &store(handle)
                    .ok_or_else(|| Status::not_found("snapshots.s3 is not configured"))?,
                &handle.cloud,
            )
            .await?;
            let listed = bucket
                .list("")
                .await?
                .into_iter()
                .find(|(file, _)| bucket.url(file) == name);
            bucket
                .get(
                    &listed
                        .ok_or_else(|| Status::not_found("the store has no snapshot of that name"))?
                        .0,
                )
                .await?
        }
        Some(Source::Stored(name)) => Folder::new(&handle.paths).open(&name)?,
        None | Some(Source::Database(false)) => {
            let advise = |error: BackupError| {
                Status::unavailable(format!(
                    "{error}. With --database, its file is copied instead; --list shows stored snapshots."
                ))
            };
            async { Snapshot::take(&handle.etcd().await?).await }
                .await
                .map_err(advise)?
        }
    };
    Ok(pieces
        .map_ok(move |bytes| {
            SnapshotPiece {
                bytes: bytes.into(),
                size,
            }
            .encode_to_vec()
            .into()
        })
        .err_into()
        .boxed())
}

pub async fn list(handle: &Handle) -> SnapshotList {
    let mut listings = vec![Folder::new(&handle.paths).list().map_err(BackupError::from)];
    if let Some(s3) = store(handle) {
        let objects = async {
            let bucket = Bucket::open(&s3, &handle.cloud).await?;
            Ok(bucket
                .list("")
                .await?
                .into_iter()
                .map(|(file, size)| (bucket.url(&file), size))
                .collect())
        };
        listings.push(objects.await);
    }
    let mut list = SnapshotList::default();
    for listing in listings {
        match listing {
            Ok(files) => list
                .snapshots
                .extend(files.into_iter().map(|(name, size)| Stored { name, size })),
            Err(error) => list.problems.push(error.to_string()),
        }
    }
    list
}

/// Keeps a snapshot for the recovery that is asked for next. That checks it.
pub async fn receive(handle: &Handle, messages: Messages) -> Result<Nothing, Status> {
    let _only = UPLOAD
        .try_acquire()
        .map_err(|_| Status::resource_exhausted("another snapshot is being uploaded"))?;
    let pieces = stream::try_unfold(messages, async |mut messages| {
        let late = |_| Status::deadline_exceeded("the upload stalled for 30 s");
        let Some(message) = timeout(REQUEST_TIMEOUT, messages.try_next())
            .await
            .map_err(late)??
        else {
            return Ok(None);
        };
        Ok(Some((decode::<Data>(message)?.bytes.into(), messages)))
    });
    let save = async {
        let path = handle.paths.upload();
        disk::remove_tree(&path.with_file_name(""))?;
        disk::make_dir(&path.with_file_name(""), 0o700)?;
        file::save(pieces.boxed(), &path, ROOM_TO_START).await
    };
    Ok(save.await.map(|_| Nothing {})?)
}

/// Takes the uploaded file out of the directory, so that it serves one recovery and then frees its space.
fn take_upload(handle: &Handle, ending: &[u8]) -> Result<Snapshot, BackupError> {
    let (path, unusable) = (handle.paths.upload(), |why: &str| {
        BackupError::Unusable(why.to_owned())
    });
    let file = disk::optional(File::open(&path))
        .at("open", &path)?
        .ok_or_else(|| unusable("no snapshot has been uploaded"))?;
    let mut found = vec![0; ending.len()];
    let start = file
        .metadata()
        .at("read", &path)?
        .len()
        .saturating_sub(ending.len() as u64);
    if file.read_exact_at(&mut found, start).is_err() || found != ending {
        return Err(unusable(
            "the uploaded snapshot is not the one that was sent; try again",
        ));
    }
    fs::remove_file(&path).at("delete", &path)?;
    Snapshot::in_file(file, &path)
}

pub async fn recover(handle: &Handle, request: RecoverRequest) -> Result<String, Status> {
    let skips_hash = request.skip_hash_check;
    let origin = match request.source {
        None => RestoreSource::OwnData,
        Some(recover_request::Source::Uploaded(_)) if request.dry_run => RestoreSource::Upload {
            snapshot: Snapshot {
                size: 0,
                pieces: stream::empty().boxed(),
            },
            skips_hash,
        },
        Some(recover_request::Source::Uploaded(ending)) => RestoreSource::Upload {
            snapshot: take_upload(handle, &ending)?,
            skips_hash,
        },
        Some(recover_request::Source::Url(url)) => {
            // Before the operator confirms, it is known that the object can be read.
            if request.dry_run {
                Bucket::fetch(store(handle).as_ref(), &url, &handle.cloud).await?;
            }
            RestoreSource::Object { url, skips_hash }
        }
    };
    let from_snapshot = !matches!(origin, RestoreSource::OwnData);
    let recovery = Recovery {
        from_snapshot,
        is_dry_run: request.dry_run,
        is_forced: request.force,
    };
    outcome(handle.recover(origin, recovery).await)
}
