//! What a bundle says of itself, and whether a node may take it. Pure.

use std::env::consts::ARCH;

use serde::{Deserialize, Deserializer, de::Error};

use super::BundleError;
use crate::{
    model::{Image, Token, Version},
    pki::PublicKey,
    text::{printable, shortened},
};

pub const FORMAT: u32 = 1;
pub const LAYOUT: u32 = 2;
/// This build's architecture, by the name that Debian and Talos give it.
pub const ARCHITECTURE: &str = match ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    _ => ARCH,
};

/// The manifest as it was signed, and the signature. That is empty until the bundle is signed.
#[derive(Clone)]
pub struct Head {
    pub manifest: Vec<u8>,
    pub signature: Vec<u8>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Manifest {
    pub image: Description,
    /// The size and the hash, in hex, of the slot's content.
    pub size: u64,
    pub sha256: String,
}

/// An image, as its manifest and its slot both describe it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub id: Token,
    /// A name for people. Two images may share it.
    pub version: String,
    pub architecture: String,
    pub layout: u32,
    #[serde(deserialize_with = "etcd_version")]
    pub etcd: Version,
    pub state_format: u32,
}

fn etcd_version<'de, D: Deserializer<'de>>(input: D) -> Result<Version, D::Error> {
    Version::parse(&String::deserialize(input)?).ok_or_else(|| D::Error::custom("no version"))
}

impl Description {
    pub fn image(&self) -> Image {
        Image {
            id: self.id,
            etcd: self.etcd,
            state_format: self.state_format,
        }
    }
}

impl Head {
    /// The manifest, which nothing vouches for.
    pub fn unverified(&self) -> Result<Manifest, BundleError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let unreadable = |_| BundleError::UnreadableManifest;
        let Versioned { format } = serde_json::from_slice(&self.manifest).map_err(unreadable)?;
        if format != FORMAT {
            return Err(BundleError::OtherFormat(format));
        }
        serde_json::from_slice(&self.manifest).map_err(unreadable)
    }

    /// The manifest, if one of the keys has signed it and its image suits a slot of `room` bytes on
    /// this machine.
    pub fn accept(&self, keys: &[PublicKey], room: u64) -> Result<Manifest, BundleError> {
        self.check_signature(keys)?;
        let manifest = self.unverified()?;
        let image = &manifest.image;
        if image.architecture != ARCHITECTURE {
            return Err(BundleError::OtherArchitecture {
                theirs: printable(&shortened(&image.architecture, 16)),
                ours: ARCHITECTURE,
            });
        }
        if image.layout != LAYOUT {
            return Err(BundleError::OtherLayout(image.layout));
        }
        let size = manifest.size;
        if size > room {
            return Err(BundleError::TooLarge { size, room });
        }
        Ok(manifest)
    }

    fn check_signature(&self, keys: &[PublicKey]) -> Result<(), BundleError> {
        if keys.is_empty() {
            return Err(BundleError::NoKeys);
        }
        if self.signature.is_empty() {
            return Err(BundleError::Unsigned);
        }
        let has_signed = |key: &PublicKey| key.has_signed(&self.manifest, &self.signature);
        if !keys.iter().any(has_signed) {
            return Err(BundleError::Untrusted);
        }
        Ok(())
    }
}
