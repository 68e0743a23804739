//! The gRPC API, on the local socket and on TCP port 50000.

mod access;
mod listen;
mod router;

pub use listen::serve;
