//! The gRPC API, on the local socket and on TCP port 50000: quorumd's own services, and a part of
//! Talos's.
//!
//! A call passes through `listen`, `router` and `forward` to the handler that `table` names.

mod access;
mod backup;
mod forward;
mod limits;
mod listen;
mod messages;
mod method;
mod node;
mod outcome;
mod own;
mod ports;
mod revocation;
mod router;
mod table;
mod talos;
#[cfg(test)]
mod tests;
mod upgrade;

pub use listen::serve;
pub use node::{Machine, Node, View};
