//! The methods that talosctl and the Terraform provider call. A unary reply is a list of items, of
//! which a handler gives the one for its own node.

pub mod clock;
pub mod config;
pub mod etcd;
pub mod events;
pub mod health;
pub mod kernel;
pub mod kubeconfig;
pub mod logs;
pub mod machine;
pub mod member;
pub mod resources;
