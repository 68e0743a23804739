//! Why a snapshot could not be taken, kept or restored.

use std::{io, time::Duration};

use super::{identities::DecryptError, packing::UnpackError};
use crate::{
    cloud::CloudError,
    disk::DiskError,
    etcd::{ORIGIN_KEY, offline::OfflineError},
    model::{Blocker, readable_size},
};

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("the snapshot is damaged or cut short: it does not match the hash at its end")]
    WrongHash,
    #[error(
        "the snapshot is cut short, or has no hash at its end; a copy of etcd's own file needs the hash check skipped"
    )]
    NoHash,
    #[error("the snapshot is damaged or cut short: its bytes are not those that were written")]
    WrongChecksum,
    #[error("the snapshot cannot be compressed or encrypted: {0}")]
    Encode(io::Error),
    #[error("that object is no snapshot; it only marks the store as having some")]
    Marker,
    #[error("this is not a whole etcd database")]
    NotADatabase,
    #[error("the database changed during the copy, so etcd is working: take a snapshot instead")]
    Changed,
    #[error("the disk has too little room: {} must stay free for etcd", readable_size(*.0))]
    NoRoom(u64),
    #[error("none is taken under the CORRUPT alarm, so that the good ones stay")]
    CorruptAlarm,

    #[error("no snapshot has been uploaded")]
    NotUploaded,
    #[error("the uploaded snapshot is not the one that was sent; try again")]
    OtherUpload,
    /// The installed etcd cannot run the data that is to be restored.
    #[error("in this data {}", .0.message)]
    WrongRelease(Blocker),
    /// Holds the number of bytes that are lacking.
    #[error("restoring needs {} more on etcd's disk", readable_size(*.0))]
    NoRoomToRestore(u64),
    #[error("no etcd can restore it: {}", .0.message)]
    NoEtcd(Blocker),
    #[error("{} changed during the recovery", ORIGIN_KEY)]
    OriginChanged,
    #[error("the restored data has no WAL that can be read")]
    NoWal,

    #[error("the URL must be s3://BUCKET/KEY")]
    InvalidUrl,
    #[error("that is not a valid key")]
    InvalidKey,
    #[error("cannot {action} {place}: {cause}")]
    Store {
        action: &'static str,
        place: String,
        cause: StoreError,
    },

    /// From etcd, or from the agent or the operator at the other end of a stream.
    #[error("{}", .0.message())]
    Call(#[from] tonic::Status),
    #[error(transparent)]
    Decrypt(#[from] DecryptError),
    #[error(transparent)]
    Unpack(#[from] UnpackError),
    #[error(transparent)]
    Offline(#[from] OfflineError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

impl BackupError {
    /// Whether the bytes were read, and are certainly not a whole snapshot.
    pub fn is_damage(&self) -> bool {
        use BackupError::{NoHash, WrongChecksum, WrongHash};
        matches!(self, WrongHash | NoHash | WrongChecksum)
    }
}

/// What went wrong with an S3-compatible store.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The instance's metadata service did not name its region.
    #[error(transparent)]
    NoRegion(CloudError),
    #[error("there are no credentials, and the platform is not aws")]
    NoCredentials,
    #[error("the bucket's name and the endpoint do not make a host's name")]
    InvalidHost,
    #[error("that is not a valid path")]
    InvalidPrefix,
    #[error("no answer in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("it holds too many objects; give the cluster a prefix of its own")]
    TooManyObjects,
    #[error("it gave a token that is too long")]
    LongToken,
    /// An object failed the hash check when it was read back.
    #[error("{0}")]
    Damaged(Box<BackupError>),
    /// Only a summary of the client's error is kept, since an error page may repeat credentials.
    #[error("{summary}")]
    Client { summary: String },
}
