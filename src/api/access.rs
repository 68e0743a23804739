//! The roles, and what a connection has proved about its caller.

use std::net::IpAddr;

use tonic::metadata::MetadataMap;

use super::revocation::Revocation;
use crate::pki::NODE_ROLE;

pub const ADMIN: &str = "os:admin";
pub const OPERATOR: &str = "os:operator";
pub const READER: &str = "os:reader";
pub const BACKUP: &str = "os:etcd:backup";
/// The roles that an operator's certificate may carry.
pub const GRANTABLE: [&str; 4] = [ADMIN, OPERATOR, READER, BACKUP];
/// Carries the first caller's roles on a forwarded call.
pub const FORWARDED_ROLES: &str = "talos-role";

#[derive(Clone, Debug)]
pub struct Caller {
    /// `None` without a certificate, which only maintenance mode lets in.
    pub roles: Option<Vec<String>>,
    /// The address of this node that the caller connected to. `None` on the local socket.
    pub reached: Option<IpAddr>,
    /// The address that it connected from. `None` for a caller on this machine.
    pub source: Option<IpAddr>,
    pub revocation: Revocation,
}

impl Caller {
    /// Whoever may open the local socket.
    pub fn local() -> Caller {
        Caller {
            roles: Some(vec![ADMIN.to_owned()]),
            reached: None,
            source: None,
            revocation: Revocation::default(),
        }
    }

    pub fn is_local(&self) -> bool {
        self.reached.is_none()
    }

    pub fn is_anonymous(&self) -> bool {
        self.roles.is_none()
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.roles.iter().flatten().any(|held| held == role)
    }

    pub fn is_node(&self) -> bool {
        self.has_role(NODE_ROLE)
    }

    /// A node that forwards a call acts with its caller's roles and no others. Nobody but a node is
    /// believed about roles.
    pub fn acting_for(mut self, metadata: &MetadataMap) -> Caller {
        if self.is_node() && metadata.contains_key(FORWARDED_ROLES) {
            let claimed = metadata.get_all(FORWARDED_ROLES);
            let roles = claimed
                .iter()
                .filter_map(|role| role.to_str().ok())
                .filter(|role| GRANTABLE.contains(role))
                .map(str::to_owned);
            self.roles = Some(roles.collect());
        }
        self
    }
}
