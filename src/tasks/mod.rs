//! What runs beside the agent's loop. A task is handed the channels that it uses, and nothing else
//! of the agent.

pub mod autoscaling;
pub mod firewall;
pub mod metrics;
pub mod networkd;
pub mod snapshots;
pub mod watchdog;
