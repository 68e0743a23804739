//! The state partition's encryption. `plan::partition` tells how a partition comes to have it.
//!
//! Only `quorumd unlock` touches the device, in a unit of its own. It and the agent talk through
//! two files in `/run`.

mod device;
mod keys;
mod luks;
mod record;
mod unlock;

pub use record::{Record, Refusal, Request, warning};
pub use unlock::unlock;
