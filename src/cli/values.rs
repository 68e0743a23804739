//! Parses the values of flags, for clap.

use crate::{config::Endpoint, net::Host};

#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("not a node's IP address or DNS name (give no port)")]
    Node,
    #[error("not a host, with or without a port")]
    Endpoint,
    #[error("give KEY=VALUE")]
    Tag,
    #[error("give 1 to 64 ASCII characters, without spaces")]
    ClientName,
}

pub fn node(text: &str) -> Result<Host, ValueError> {
    Host::parse_node(text.trim()).ok_or(ValueError::Node)
}

pub fn endpoint(text: &str) -> Result<Endpoint, ValueError> {
    Endpoint::parse_agent(text).ok_or(ValueError::Endpoint)
}

/// An EC2 tag's key and value.
pub fn tag(text: &str) -> Result<(String, String), ValueError> {
    let (key, value) = text.split_once('=').ok_or(ValueError::Tag)?;
    Ok((key.to_owned(), value.to_owned()))
}

/// The common name of a client's certificate.
pub fn client_name(text: &str) -> Result<String, ValueError> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_plain || !(1..=64).contains(&text.len()) {
        return Err(ValueError::ClientName);
    }
    Ok(text.to_owned())
}
