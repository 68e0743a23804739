//! What a platform hands over: a config or a pointer to one, perhaps gzipped, perhaps in base64. Pure.

use std::io::Read;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::MultiGzDecoder;

use crate::config::MAX_BYTES;

const POINTER: &str = "#include";
const HASH: &str = "sha256:";

#[derive(Debug, PartialEq, Eq)]
pub enum UserData {
    Nothing,
    /// What a hypervisor writes when nobody gave it anything.
    ForCloudInit,
    Config(Vec<u8>),
    Pointer(Pointer),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pointer {
    pub url: String,
    /// In hex, of the file as it is served.
    pub sha256: Option<String>,
}

pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// A config always has a colon, so it is never base64 itself.
pub fn unpack(bytes: Vec<u8>) -> Result<Vec<u8>, String> {
    let joined: Vec<u8> = bytes
        .iter()
        .copied()
        .filter(|byte| !byte.is_ascii_whitespace())
        .collect();
    let bytes = BASE64_STANDARD.decode(joined).unwrap_or(bytes);
    if !bytes.starts_with(&[0x1f, 0x8b]) {
        return Ok(bytes);
    }
    let mut text = Vec::new();
    // One byte more than a config may have is enough to refuse it.
    MultiGzDecoder::new(&bytes[..])
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut text)
        .map_err(|it| format!("its gzip is damaged: {it}"))?;
    Ok(text)
}

impl UserData {
    pub fn parse(bytes: Vec<u8>) -> Result<UserData, String> {
        let is_blank = bytes.trim_ascii().is_empty();
        let bytes = unpack(bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let mut words = text.trim_start_matches('\u{feff}').split_ascii_whitespace();
        match words.next() {
            _ if is_blank => Ok(UserData::Nothing),
            // A Talos config with that first line is still one.
            Some("#cloud-config") if !text.lines().any(|line| line.starts_with("machine:")) => {
                Ok(UserData::ForCloudInit)
            }
            Some(POINTER) => match words.collect::<Vec<_>>()[..] {
                [url] => Pointer::new(url, None),
                [url, hash] => Pointer::new(url, Some(hash.strip_prefix(HASH).unwrap_or_default())),
                _ => Err(format!(
                    "{POINTER} takes one URL, and then optionally {HASH}HEX"
                )),
            }
            .map(UserData::Pointer),
            _ => Ok(UserData::Config(bytes.clone())),
        }
    }
}

impl Pointer {
    pub fn new(url: &str, sha256: Option<&str>) -> Result<Pointer, String> {
        if sha256.is_some_and(|hash| {
            hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit())
        }) {
            return Err(format!("the hash must be {HASH} and 64 hex digits"));
        }
        let is_safe = url.starts_with("https://")
            || url.starts_with("s3://")
            || (url.starts_with("http://") && sha256.is_some());
        if !is_safe || url.contains(char::is_whitespace) {
            return Err(
                "the config's URL must be https:// or s3://, or http:// with a hash".to_owned(),
            );
        }
        Ok(Pointer {
            url: url.to_owned(),
            sha256: sha256.map(str::to_ascii_lowercase),
        })
    }

    pub fn text(&self) -> String {
        format!(
            "{POINTER}\n{}\n{}",
            self.url,
            self.sha256
                .as_ref()
                .map(|hash| format!("{HASH}{hash}\n"))
                .unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder
            .write_all(bytes)
            .and_then(|()| encoder.finish())
            .unwrap()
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
            assert_eq!(
                UserData::parse(packed),
                Ok(UserData::Config(config.clone()))
            );
        }
        assert_eq!(UserData::parse(b" \n".into()), Ok(UserData::Nothing));
        assert_eq!(
            UserData::parse(b"#cloud-config\nusers: []".into()),
            Ok(UserData::ForCloudInit)
        );
        assert_eq!(UserData::parse(gzip(b"")), Ok(UserData::Config(Vec::new())));
        assert!(UserData::parse(gzip(&config)[..20].into()).is_err());
        assert_eq!(
            unpack(gzip(&vec![b'#'; 3 * MAX_BYTES])).unwrap().len(),
            MAX_BYTES + 1
        );
    }

    #[test]
    fn a_pointer_needs_tls_or_a_hash() {
        let pointer = Pointer::new("http://a/b", Some(&sha256(b""))).unwrap();
        assert_eq!(
            UserData::parse(pointer.text().into()),
            Ok(UserData::Pointer(pointer))
        );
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
