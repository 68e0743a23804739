//! Snapshots: taking, checking, keeping and restoring them. They are always streamed, and never
//! held whole.

mod error;
pub mod file;
mod hash;
mod local;
mod name;
mod packing;
mod restore;
mod s3;
mod s3_client;
mod s3_transport;
mod source;
mod succession;
mod unpack;
mod veto;

use bytes::Bytes;
pub use error::{BackupError, StoreError};
use futures_util::stream::BoxStream;
pub use hash::verified;
pub use local::{Folder, reserve};
pub use name::{Lineage, Name, interval};
pub use restore::{Restoration, RestoreSource, check_room};
pub use s3::Bucket;
pub use source::{Snapshot, copy_database, is_streaming};
pub use unpack::{packing_of, unpacked};
pub use veto::veto;

pub type ByteStream = BoxStream<'static, Result<Bytes, BackupError>>;
