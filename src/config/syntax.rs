//! How the values that several keys share are written: flags, names, URLs and PEM files.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Url;

use crate::net::Host;

// What a message says that a wrong value is not.
pub const FLAG: &str = "true or false";
pub const DNS_NAME: &str = "a DNS name";
pub const HOST: &str = "an IP address or a DNS name";
pub const SUBNET: &str = "a subnet such as 10.0.1.0/24";
pub const IP_ADDRESS: &str = "an IP address";

/// Talos's YAML reader takes the older spellings too.
pub fn flag(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

pub fn ip_address(text: &str) -> Option<IpAddr> {
    text.parse().ok()
}

pub fn dns_name(text: &str) -> Option<String> {
    Host::parse(text)?.into_name()
}

/// The name of a bucket, a region or a group.
pub fn identifier(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
    (is_plain && starts_well && text.len() <= 63).then(|| text.to_owned())
}

/// A region's name, which becomes part of a host's name.
pub fn region(text: &str) -> Option<String> {
    let name = identifier(text)?;
    Url::parse(&format!("https://s3.{name}.amazonaws.com")).ok()?;
    Some(name)
}

#[derive(Debug, thiserror::Error)]
#[error("must be a URL such as https://example.org, with no user name and no query")]
pub struct BaseUrlError;

/// An API's address. It is shown in messages, so it may hold no password.
pub fn parse_base_url(text: &str) -> Result<String, BaseUrlError> {
    let url = Url::parse(text).map_err(|_| BaseUrlError)?;
    let is_usable = ["http", "https"].contains(&url.scheme())
        && text.len() <= 512
        && !text.contains(['@', '?', '#'])
        && url.as_str().parse::<http::Uri>().is_ok();
    if !is_usable {
        return Err(BaseUrlError);
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// It does not hold the decoder's error, which quotes a byte of what may be a key.
#[derive(Debug, thiserror::Error)]
#[error("is not base64; it must be the base64 of a PEM file")]
pub struct PemError;

/// Talos writes the base64 of a PEM file, or in its newer documents the file itself.
pub fn pem(text: &str) -> Result<Vec<u8>, PemError> {
    if text.contains("-----BEGIN ") {
        return Ok(text.into());
    }
    let joined: String = text.split_ascii_whitespace().collect();
    BASE64_STANDARD.decode(joined).map_err(|_| PemError)
}
