//! Programs that run as another user and outlive the agent: etcd, and those of Kubernetes.

mod detach;
pub mod executable;
mod log;
mod pidfd;

pub use detach::{adopt, boot_id, detach, watch_or_kill};
pub use log::Log;
pub use pidfd::Pidfd;
