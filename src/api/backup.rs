//! Snapshots on their way from and to an operator, and recovery.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use futures_util::{StreamExt, TryStreamExt};
use tonic::Status;

use super::{
    access::ADMIN,
    limits::{count_rehearsal, count_snapshot_upload, unless_stalled},
    messages::Messages,
    method::Call,
    node::Node,
    outcome::outcome,
};
use crate::{
    backup::{
        BackupError, Bucket, ByteStream, Folder, RestoreSource, Snapshot, check_room,
        copy_database, file, peek, rehearse,
    },
    config::S3,
    disk::{self, At},
    etcd::{DataDir, ROOM_TO_START},
    model::Recovery,
    rpc::proto::{
        machine::{Data, EtcdRecover, EtcdRecoverResponse},
        quorumd::{
            Contents, ListSnapshotsRequest, Outcome, RecoverRequest, SnapshotList, SnapshotPiece,
            SnapshotRequest, recover_request, snapshot_list::Stored, snapshot_request::Source,
        },
    },
};

fn configured_s3(node: &Node) -> Option<S3> {
    node.view.config()?.quorum.snapshots.s3.clone()
}

pub async fn send(call: Call, request: SnapshotRequest) -> Result<Messages<SnapshotPiece>, Status> {
    let node = &call.node;
    let paths = &node.machine.paths;
    let Snapshot { size, pieces } = match request.source {
        Some(Source::Database(true)) => copy_database(&DataDir::new(paths).database())?,
        Some(Source::Stored(url)) if url.starts_with("s3://") => open_object(&call, &url).await?,
        Some(Source::Stored(name)) => Folder::new(paths).open(&name)?,
        None | Some(Source::Database(false)) => take(node).await.map_err(|error| {
            Status::unavailable(format!(
                "{error}. With --database, its file is copied instead; --list shows stored snapshots."
            ))
        })?,
    };
    let pieces = pieces.map_ok(move |bytes| SnapshotPiece {
        bytes: bytes.into(),
        size,
    });
    Ok(pieces.err_into().boxed())
}

/// A new snapshot from this node's etcd.
pub async fn take(node: &Node) -> Result<Snapshot, BackupError> {
    Snapshot::take(&node.etcd.connect().await?).await
}

/// The store's credentials may reach further than a caller should. So only an administrator, who can
/// read them anyway, gets more than the listing shows.
async fn open_object(call: &Call, url: &str) -> Result<Snapshot, Status> {
    let node = &call.node;
    if call.caller.has_role(ADMIN) {
        return Ok(Bucket::fetch(configured_s3(node).as_ref(), url, &node.machine.cloud).await?);
    }
    let Some(s3) = configured_s3(node) else {
        return Err(Status::not_found("snapshots.s3 is not configured"));
    };
    let bucket = Bucket::open(&s3, &node.machine.cloud).await?;
    let files = bucket.list("").await?;
    let Some((file, _)) = files.iter().find(|(file, _)| bucket.url(file) == url) else {
        return Err(Status::not_found("the store has no snapshot of that name"));
    };
    Ok(bucket.get(file).await?)
}

pub async fn list(call: Call, _: ListSnapshotsRequest) -> Result<SnapshotList, Status> {
    let node = &call.node;
    let mut listings = vec![list_files(node)];
    if let Some(s3) = configured_s3(node) {
        listings.push(list_objects(node, &s3).await);
    }

    let mut list = SnapshotList::default();
    for listing in listings {
        match listing {
            Ok(snapshots) => list.snapshots.extend(snapshots),
            Err(error) => list.problems.push(error.to_string()),
        }
    }
    Ok(list)
}

fn list_files(node: &Node) -> Result<Vec<Stored>, BackupError> {
    let files = Folder::new(&node.machine.paths).list()?;
    let stored = files.into_iter().map(|(name, size)| Stored { name, size });
    Ok(stored.collect())
}

async fn list_objects(node: &Node, s3: &S3) -> Result<Vec<Stored>, BackupError> {
    let bucket = Bucket::open(s3, &node.machine.cloud).await?;
    let files = bucket.list("").await?;
    let stored = files.into_iter().map(|(file, size)| Stored {
        name: bucket.url(&file),
        size,
    });
    Ok(stored.collect())
}

pub async fn verify(call: Call, upload: Messages<SnapshotPiece>) -> Result<Contents, Status> {
    let machine = &call.node.machine;
    let Some(etcd) = &machine.etcd else {
        return Err(Status::failed_precondition("this node has no disk yet"));
    };
    let _permit = count_rehearsal()?;
    let snapshot = Snapshot::received(unless_stalled(upload)).await?;
    Ok(rehearse(snapshot, etcd, &machine.paths).await?)
}

/// Keeps a snapshot for the recovery that is asked for next. The recovery checks it.
pub async fn receive(call: Call, upload: Messages<Data>) -> Result<EtcdRecoverResponse, Status> {
    let _permit = count_snapshot_upload()?;
    let pieces = unless_stalled(upload).map_ok(|data| data.bytes.into());
    save_upload(pieces.err_into().boxed(), &call.node.machine.paths.upload()).await?;
    Ok(EtcdRecoverResponse {
        messages: vec![EtcdRecover {}],
    })
}

async fn save_upload(pieces: ByteStream, path: &Path) -> Result<(), BackupError> {
    let folder = path.with_file_name("");
    disk::remove_tree(&folder)?;
    disk::make_dir(&folder, 0o700)?;
    file::save(pieces, path, ROOM_TO_START).await?;
    Ok(())
}

/// Takes the uploaded file out of its directory, so that it serves one recovery and then frees its
/// space. `ending` tells the caller's upload from another's.
fn take_upload(path: &Path, ending: &[u8]) -> Result<File, BackupError> {
    let file = disk::optional(File::open(path))
        .at("open", path)?
        .ok_or(BackupError::NotUploaded)?;

    let length = file.metadata().at("read", path)?.len();
    let start = length.saturating_sub(ending.len() as u64);
    let mut found = vec![0; ending.len()];
    if file.read_exact_at(&mut found, start).is_err() || found != ending {
        return Err(BackupError::OtherUpload);
    }

    fs::remove_file(path).at("delete", path)?;
    Ok(file)
}

pub async fn recover(call: Call, request: RecoverRequest) -> Result<Outcome, Status> {
    let recovery = Recovery {
        from_snapshot: request.source.is_some(),
        is_dry_run: request.dry_run,
        is_forced: request.force,
        replaces_running: request.replace_running,
    };
    let source = restore_source(&call.node, request).await?;
    let message = outcome(call.node.commands.recover(source, recovery).await?)?;
    Ok(Outcome { message })
}

async fn restore_source(
    node: &Node,
    request: RecoverRequest,
) -> Result<RestoreSource, BackupError> {
    let skips_hash = request.skip_hash_check;
    match request.source {
        None => Ok(RestoreSource::OwnData),
        Some(recover_request::Source::Uploaded(ending)) => {
            // A dry run comes before the upload.
            let paths = &node.machine.paths;
            let file = if request.dry_run {
                if request.size > 0 {
                    check_room(&paths.staging(), request.size, 0)?;
                }
                None
            } else {
                Some(take_upload(&paths.upload(), &ending)?)
            };
            Ok(RestoreSource::Upload { file, skips_hash })
        }
        Some(recover_request::Source::Url(url)) => {
            // A dry run shows that the object can be read, before the operator confirms.
            if request.dry_run {
                let s3 = configured_s3(node);
                peek(Bucket::fetch(s3.as_ref(), &url, &node.machine.cloud).await?).await?;
            }
            Ok(RestoreSource::Object { url, skips_hash })
        }
    }
}
