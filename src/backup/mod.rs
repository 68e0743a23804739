//! Snapshots: taking, checking, keeping and restoring them. They are always streamed, and never held whole.

pub mod file;
mod hash;
mod local;
mod name;
mod restore;
mod s3;
mod source;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
pub use hash::verified;
pub use local::{Folder, reserve};
pub use name::{Lineage, Name, interval};
pub use restore::{Restoration, RestoreSource};
pub use s3::Bucket;
pub use source::{Snapshot, copy_database, is_streaming};

use crate::{
    cloud::Cloud,
    config::S3,
    disk::DiskError,
    etcd::offline::OfflineError,
    model::{Blocker, Code, readable_size},
};

pub type ByteStream = BoxStream<'static, Result<Bytes, BackupError>>;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("the snapshot is damaged or cut short: it does not match the hash at its end")]
    WrongHash,
    #[error(
        "the snapshot is cut short, or has no hash at its end; a copy of etcd's own file needs the hash check skipped"
    )]
    NoHash,
    #[error("this is not a whole etcd database")]
    NotADatabase,
    #[error("the database changed during the copy, so etcd is working: take a snapshot instead")]
    Changed,
    #[error("the disk has too little room: {} must stay free for etcd", readable_size(*.0))]
    NoRoom(u64),
    #[error("{0}")]
    Unusable(String),
    /// From etcd, or from the agent or the operator at the other end of a stream.
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    #[error("cannot {action} {place}: {cause}")]
    Store {
        action: &'static str,
        place: String,
        cause: String,
    },
    #[error(transparent)]
    Offline(#[from] OfflineError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

/// A snapshot is proof that a cluster has existed, and a store that cannot be read may hold one.
pub async fn veto(folder: &Folder, s3: Option<&S3>, cloud: &Arc<Cloud>) -> Option<Blocker> {
    let find = async {
        let mut found = folder
            .list()?
            .pop()
            .map(|(file, _)| folder.path.join(file).display().to_string());
        if let (None, Some(s3)) = (&found, s3) {
            let bucket = Bucket::open(s3, cloud).await?;
            found = bucket
                .list("")
                .await?
                .pop()
                .map(|(file, _)| bucket.url(&file));
        }
        Ok::<_, BackupError>(found)
    };
    let (message, hint) = match find.await {
        Ok(found) => (
            format!("the snapshot {} shows that a cluster has existed", found?),
            "Restore it with `quorumd recover --from`, or start an empty cluster with `quorumd bootstrap`.",
        ),
        Err(error) => (
            format!("a snapshot may show that a cluster has existed: {error}"),
            "Nothing is founded until the store answers. `quorumd bootstrap` overrides this.",
        ),
    };
    Some(Blocker::new(Code::SnapshotExists, message, hint))
}
