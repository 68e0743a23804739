//! Everything that knows etcd from outside: its API, its flags, its process and its data directory.

mod backend;
mod binary;
mod calls;
mod data_dir;
mod flags;
mod log;
mod process;
mod view;
mod wal;

pub use binary::{Binary, Inspector};
pub use calls::perform;
pub use data_dir::DataDir;
pub use flags::Invocation;
pub use process::Supervisor;
pub use view::{Reader, raft_view};

const KEY_PREFIX: &str = "/quorumd/";
/// The first key that sorts after all of those with the prefix.
const KEYS_END: &str = "/quorumd0";
const INTENT_KEY: &str = "/quorumd/intent";
/// Followed by a member's ID.
const REPLACED_PREFIX: &str = "/quorumd/replaced/";

/// Makes etcd refuse at once when it has no leader, instead of holding the request for 7 s.
fn needing_leader<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("hasleader", tonic::metadata::MetadataValue::from_static("true"));
    request
}
