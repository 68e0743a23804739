//! Connections that belong to one endpoint each, and say exactly why they failed.

mod channel;
mod dial;
mod page;
mod path;
pub mod proto;
mod raw;
mod signature;
mod unread;

pub use channel::{Channel, failure_of};
pub use dial::{Target, answered};
pub use page::{Pages, fetch};
pub use path::loses_large_packets;
pub use raw::Raw;
pub use signature::{Signature, StreamOf};

/// The TCP port of the agent's API.
pub const AGENT_PORT: u16 = 50000;
pub use unread::while_read;
