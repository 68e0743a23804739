//! This node's names and addresses, which of the addresses etcd uses, and the network that a config
//! asks for.

mod host;
mod proxy;
mod select;
mod settings;
mod watch;

pub use host::{Host, HostNames};
pub use proxy::Proxies;
pub use select::{Address, AddressRules, Flaw, SubnetRule, is_link_local, is_unicast};
pub use settings::{Bond, Device, Link, Network, Route, Selector, Trait};
pub use watch::watch;
