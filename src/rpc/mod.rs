//! Connections that belong to one endpoint each, and say exactly why they failed.

mod channel;
mod dial;
pub mod proto;

pub use channel::{Channel, failure_of, fetch};
pub use dial::{Target, answered};

/// The agent's API.
pub const AGENT_PORT: u16 = 50000;
