//! The operator's side of the API: reaching agents, finding all of a cluster's, and jobs on them.
//!
//! A job keeps no state. It goes by what the nodes report, so run again it goes on from where the
//! cluster stands. Whether a step is safe is for each node's planner to say.

mod client;
mod destination;
mod job;
mod leads;
pub mod rollback;
pub mod rollout;
pub mod rotation;
mod survey;
pub mod upgrade;
mod verdict;

pub use client::{CallError, Connection, Reply};
pub use destination::{ConnectError, Destination};
pub use job::{JobError, Progress};
pub use survey::{Fleet, Node, Silent, Survey};
pub use verdict::{Verdict, second_cluster};
