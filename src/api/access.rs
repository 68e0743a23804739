//! Who may call what. A method that is not listed here cannot be called at all.

use crate::{pki::NODE_ROLE, rpc::proto::quorumd};

pub const ADMIN: &str = "os:admin";
pub const OPERATOR: &str = "os:operator";
pub const READER: &str = "os:reader";

/// The roles that may call a method, or `None` if there is no such method.
pub fn allowed(method: &str) -> Option<&'static [&'static str]> {
    Some(match method {
        quorumd::DESCRIBE => &[NODE_ROLE],
        quorumd::STATUS => &[ADMIN, OPERATOR, READER],
        quorumd::BOOTSTRAP | quorumd::LEAVE => &[ADMIN],
        _ => return None,
    })
}

/// What a connection has proved about whoever made it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub roles: Vec<String>,
}

impl Caller {
    pub fn has_any(&self, roles: &[&str]) -> bool {
        self.roles.iter().any(|role| roles.contains(&role.as_str()))
    }
}
