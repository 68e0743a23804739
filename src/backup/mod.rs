//! Snapshots: taking, checking, keeping and restoring them. They are always streamed, and never
//! held whole.

mod encoding;
mod error;
pub mod file;
mod hash;
mod identities;
mod local;
mod name;
mod packing;
mod rehearsal;
mod restore;
mod s3;
mod s3_client;
mod s3_transport;
mod source;
mod succession;
mod unpack;
mod veto;

use bytes::Bytes;
pub use encoding::{Encoding, encoded};
pub use error::{BackupError, StoreError};
use futures_util::stream::BoxStream;
pub use hash::{Proof, verified};
pub use identities::{Identities, IdentityError};
pub use local::{Folder, reserve};
pub use name::{Lineage, Name, interval, time_in};
pub use packing::is_encrypted;
pub use rehearsal::rehearse;
pub use restore::{Restoration, RestoreSource, check_room, peek};
pub use s3::Bucket;
pub use source::{Snapshot, copy_database, is_streaming};
pub use unpack::{read_file, start_of};
pub use veto::veto;

pub type ByteStream = BoxStream<'static, Result<Bytes, BackupError>>;
