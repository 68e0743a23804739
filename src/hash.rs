//! Short hashes, which name binaries, settings and CAs in stored state and in reports.

use aws_lc_rs::digest::{Digest, SHA256, digest};

use crate::model::Token;

/// The first 64 bits of a SHA-256.
pub fn short(digest: Digest) -> Token {
    let mut first = [0; 8];
    first.copy_from_slice(&digest.as_ref()[..8]);
    Token(u64::from_be_bytes(first))
}

pub fn hex(digest: Digest) -> String {
    let bytes = digest.as_ref().iter();
    bytes.map(|byte| format!("{byte:02x}")).collect()
}

/// Hashes a value's JSON, which comes out the same in every release.
pub fn of_json(value: &impl serde::Serialize) -> Token {
    let json = serde_json::to_vec(value).unwrap_or_default();
    short(digest(&SHA256, &json))
}
