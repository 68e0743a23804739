//! Everything that knows etcd from outside: its API, its flags, its process and its data directory.

pub mod admin;
mod backend;
mod binaries;
mod binary;
mod binary_cache;
mod calls;
mod culprit;
mod data_dir;
mod flags;
mod log;
pub mod offline;
mod process;
#[cfg(test)]
mod real_files_tests;
mod record;
mod set_aside;
mod spawn;
mod view;
mod vitals;
pub mod wal;

pub use backend::{Backend, Head};
pub use binaries::Binaries;
pub use binary::{Binary, BinaryError};
pub use calls::perform;
pub use data_dir::{DataDir, ROOM_TO_START};
pub use flags::{FlagError, Invocation};
pub use log::{logged_flags, shows_applied_snapshot};
pub use process::Supervisor;
pub use record::{Particulars, Record};
pub use spawn::{SpawnError, Spawned};
pub use view::{Reader, raft_view};
pub use vitals::Monitor;

const KEY_PREFIX: &str = "/quorumd/";
/// The first key that sorts after all of those with the prefix.
const KEYS_END: &str = "/quorumd0";
const INTENT_KEY: &str = "/quorumd/intent";
/// Written while a member is on trial, to see that it takes writes.
const TRIAL_KEY: &str = "/quorumd/trial";
/// Followed by a member's ID.
const REPLACED_PREFIX: &str = "/quorumd/replaced/";
/// Followed by a member's ID. The value is its pause.
const PAUSED_PREFIX: &str = "/quorumd/paused/";

/// Followed by the ID of a cluster that was recovered. The value is its successor's ID, so that a
/// cluster which someone else restores from the same data succeeds nothing.
pub const SUPERSEDED_PREFIX: &str = "/quorumd/superseded/";
/// Holds the cluster's own ID, which a snapshot would not otherwise tell.
pub const ORIGIN_KEY: &str = "/quorumd/cluster";
/// Says which member uploads a snapshot, and for which interval.
pub const UPLOAD_KEY: &str = "/quorumd/upload";

/// Where the nodes take turns at restarting Kubernetes's programs.
pub const KUBERNETES_KEY: &str = "/quorumd/kubernetes";

/// Whether etcd's own authentication refused a call.
fn is_denial(status: &tonic::Status) -> bool {
    // These two are told by their text, since other errors have the same codes.
    let about_the_user = [
        "etcdserver: user name is empty",
        "etcdserver: user name not found",
    ];
    matches!(
        status.code(),
        tonic::Code::PermissionDenied | tonic::Code::Unauthenticated
    ) || about_the_user.contains(&status.message())
}

/// Makes etcd refuse at once when it has no leader, instead of holding the request for 7 s.
fn needing_leader<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert(
        "hasleader",
        tonic::metadata::MetadataValue::from_static("true"),
    );
    request
}
