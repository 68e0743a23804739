//! What quorumd knows, and what it decides.
//!
//! This crate has no runtime, does no I/O and reads no clock. The agent, the simulator and the
//! model checker all run this same code. It is internal to quorumd, and its items may change in any
//! release.

pub mod model;
pub mod plan;
