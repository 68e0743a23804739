//! Runs kube-apiserver, kube-controller-manager and kube-scheduler, as clients of etcd.
//!
//! This is a loop of its own, on a thread of its own, with a planner of its own in
//! `plan::kubernetes`. The agent's loop publishes a [`Situation`] and reads a [`Summary`], and never
//! waits for it.

mod binaries;
mod board;
mod client;
mod control_plane;
mod encryption;
mod folder;
mod kubeconfig;
mod last_words;
mod objects;
mod recipe;
#[cfg(test)]
mod recipe_tests;
mod situation;
mod store;
mod supervisor;
mod wanted;
mod workers;

pub use control_plane::{ControlPlane, Links};
pub use kubeconfig::for_admin as admin_kubeconfig;
pub use situation::{Place, Situation, Summary};
