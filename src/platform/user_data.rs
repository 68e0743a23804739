//! What a platform hands over: a config or a pointer to one, perhaps gzipped, perhaps in base64.
//! Pure.

use std::io::{self, Read};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::MultiGzDecoder;

use crate::config::MAX_BYTES;

const POINTER: &str = "#include";
const HASH: &str = "sha256:";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

#[derive(Debug, thiserror::Error)]
pub enum UserDataError {
    #[error("its gzip is damaged: {0}")]
    Gzip(#[source] io::Error),
    #[error("{} takes one URL, and then optionally {}HEX", POINTER, HASH)]
    PointerSyntax,
    #[error("the hash must be {} and 64 hex digits", HASH)]
    InvalidHash,
    #[error("the config's URL must be https:// or s3://, or http:// with a hash")]
    UnsafeUrl,
}

#[derive(Debug, PartialEq, Eq)]
pub enum UserData {
    Nothing,
    /// What a hypervisor writes when nobody gave it anything.
    ForCloudInit(Vec<u8>),
    Config(Vec<u8>),
    Pointer(Pointer),
}

/// Says where the config is, in place of holding it.
#[derive(Debug, PartialEq, Eq)]
pub struct Pointer {
    pub url: String,
    /// In hex, of the file as it is served.
    pub sha256: Option<String>,
}

/// In lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    crate::hash::hex(digest(&SHA256, bytes))
}

/// Undoes base64 and then gzip, where they were used. A config always has a colon, so it is never
/// valid base64 itself.
pub fn unpack(bytes: Vec<u8>) -> Result<Vec<u8>, UserDataError> {
    let joined: Vec<u8> = bytes
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace())
        .collect();
    let bytes = BASE64_STANDARD.decode(joined).unwrap_or(bytes);
    if !bytes.starts_with(&GZIP_MAGIC) {
        return Ok(bytes);
    }

    let mut text = Vec::new();
    // One byte more than a config may have is enough to refuse it.
    MultiGzDecoder::new(&bytes[..])
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut text)
        .map_err(UserDataError::Gzip)?;
    Ok(text)
}

impl UserData {
    pub fn parse(bytes: Vec<u8>) -> Result<UserData, UserDataError> {
        if bytes.trim_ascii().is_empty() {
            return Ok(UserData::Nothing);
        }

        let bytes = unpack(bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let mut words = text.trim_start_matches('\u{feff}').split_ascii_whitespace();
        match words.next() {
            // A Talos config that starts with `#cloud-config` is still a Talos config.
            Some("#cloud-config") if !text.lines().any(|line| line.starts_with("machine:")) => {
                Ok(UserData::ForCloudInit(bytes.clone()))
            }
            Some(POINTER) => {
                let arguments: Vec<&str> = words.collect();
                Pointer::parse(&arguments).map(UserData::Pointer)
            }
            _ => Ok(UserData::Config(bytes.clone())),
        }
    }
}

impl Pointer {
    /// Refuses a URL whose content could be changed on the way without notice.
    pub fn new(url: &str, sha256: Option<&str>) -> Result<Pointer, UserDataError> {
        if sha256.is_some_and(|hash| !is_sha256(hash)) {
            return Err(UserDataError::InvalidHash);
        }
        let is_safe = url.starts_with("https://")
            || url.starts_with("s3://")
            || (url.starts_with("http://") && sha256.is_some());
        if !is_safe || url.contains(char::is_whitespace) {
            return Err(UserDataError::UnsafeUrl);
        }
        Ok(Pointer {
            url: url.to_owned(),
            sha256: sha256.map(str::to_ascii_lowercase),
        })
    }

    /// From the words after `#include`.
    fn parse(arguments: &[&str]) -> Result<Pointer, UserDataError> {
        match *arguments {
            [url] => Pointer::new(url, None),
            [url, hash] => {
                let hex = hash.strip_prefix(HASH).ok_or(UserDataError::InvalidHash)?;
                Pointer::new(url, Some(hex))
            }
            _ => Err(UserDataError::PointerSyntax),
        }
    }

    /// The pointer as user data.
    pub fn text(&self) -> String {
        let url = &self.url;
        match &self.sha256 {
            Some(hash) => format!("{POINTER}\n{url}\n{HASH}{hash}\n"),
            None => format!("{POINTER}\n{url}\n"),
        }
    }
}

fn is_sha256(hex: &str) -> bool {
    hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn parsed(bytes: &[u8]) -> UserData {
        UserData::parse(bytes.to_vec()).unwrap()
    }

    #[test]
    fn every_packing_gives_the_same_config_and_damage_is_never_no_config() {
        let config = b"machine: {}\n".to_vec();
        let base64 = |bytes: &[u8]| (BASE64_STANDARD.encode(bytes) + "\n").into_bytes();
        for packed in [
            config.clone(),
            gzip(&config),
            base64(&config),
            base64(&gzip(&config)),
        ] {
            assert_eq!(parsed(&packed), UserData::Config(config.clone()));
        }

        assert_eq!(parsed(b" \n"), UserData::Nothing);
        assert!(matches!(
            parsed(b"#cloud-config\nusers: []"),
            UserData::ForCloudInit(_)
        ));
        assert_eq!(parsed(&gzip(b"")), UserData::Config(Vec::new()));
        assert!(UserData::parse(gzip(&config)[..20].into()).is_err());
        assert_eq!(
            unpack(gzip(&vec![b'#'; 3 * MAX_BYTES])).unwrap().len(),
            MAX_BYTES + 1
        );
    }

    #[test]
    fn a_pointer_needs_tls_or_a_hash() {
        let pointer = Pointer::new("http://a/b", Some(&sha256(b""))).unwrap();
        let text = pointer.text();
        assert_eq!(parsed(text.as_bytes()), UserData::Pointer(pointer));

        for bad in [
            "",
            "http://a/b",
            "file:///etc/x",
            "https://a sha256:12",
            "https://a https://b",
            "s3://a/b x y",
        ] {
            assert!(
                UserData::parse(format!("#include\n{bad}").into()).is_err(),
                "{bad}"
            );
        }
    }
}
