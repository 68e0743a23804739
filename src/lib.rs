//! quorumd forms and heals an etcd cluster. Its interfaces are the command line, the config and the
//! gRPC API: this library exports only the program's entry point.

mod agent;
mod api;
mod backoff;
mod backup;
mod bundle;
mod cli;
mod cloud;
mod config;
mod counters;
mod daemon;
mod discovery;
mod disk;
mod errand;
mod etcd;
mod fleet;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod hash;
mod host;
mod kubernetes;
mod listen;
mod net;
mod paths;
mod pki;
mod platform;
mod process;
mod random;
mod ring;
mod rpc;
mod slots;
mod status;
mod support;
mod tasks;
mod text;
mod volume;
mod warnings;

pub use cli::main;
use quorumd_core::{model, plan};
