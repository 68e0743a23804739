//! This node's names, links and addresses, which of the addresses etcd uses, and the network that a
//! config asks for.

mod condition;
mod firewall;
mod host;
mod merge;
mod naming;
mod nic;
mod proxy;
mod select;
mod settings;
mod watch;

pub use condition::{Condition, Property};
pub use firewall::{Firewall, Protocol, Rule};
pub use host::{Host, HostNames};
pub use merge::{Device, Merged, MergedLink, merge};
#[cfg(test)]
pub use nic::Pci;
pub use nic::{BOND_MODES, Nic, NicKind};
pub use proxy::Proxies;
pub use select::{Address, AddressRules, Flaw, SubnetRule, is_link_local, is_unicast};
pub use settings::{Bond, Dhcp, Duid, Link, Network, Route, Selector, Vlan, is_named_by};
pub use watch::{assigned, uplinks, watch, watch_nics};
