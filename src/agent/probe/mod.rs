//! Asks every known host what its agent and its etcd have to say, and keeps the latest answers.

mod pace;
mod set;
mod task;

pub use pace::{Pace, end_of_pause};
pub use set::Probes;
pub use task::ProbeLinks;
