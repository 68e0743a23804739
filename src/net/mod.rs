//! This node's addresses, as netlink reports them, and which of them etcd uses.

mod host;
mod select;
mod watch;

pub use host::{Host, HostNames};
pub use select::{Address, AddressRules, Flaw, SubnetRule, is_link_local, is_unicast};
pub use watch::watch;
