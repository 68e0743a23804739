//! The Ed25519 keys that sign bundles.

use std::fmt;

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::{PkiError, encoding};

const PREFIX: &str = "ed25519:";
/// Keeps a signature of anything else by the same key from passing for a bundle's.
const PURPOSE: &[u8] = b"quorumd bundle\n";

pub struct SigningKey(Ed25519KeyPair);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey([u8; 32]);

impl SigningKey {
    /// A new key, as PKCS#8 in PEM.
    pub fn generate() -> Result<String, PkiError> {
        let pair = Ed25519KeyPair::generate().or(Err(PkiError::Key))?;
        let der = pair.to_pkcs8v1().or(Err(PkiError::Key))?;
        Ok(encoding::encode("PRIVATE KEY", der.as_ref()))
    }

    pub fn parse(file: &[u8]) -> Result<SigningKey, PkiError> {
        let der = encoding::private_key(file).map_err(|error| match error {
            PkiError::EncryptedKey => error,
            _ => PkiError::NotEd25519,
        })?;
        let pair = Ed25519KeyPair::from_pkcs8(der.secret_der());
        pair.map(SigningKey).or(Err(PkiError::NotEd25519))
    }

    pub fn public(&self) -> PublicKey {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(self.0.public_key().as_ref());
        PublicKey(bytes)
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.0.sign(&[PURPOSE, message].concat()).as_ref().to_vec()
    }
}

impl PublicKey {
    pub fn parse(text: &str) -> Option<PublicKey> {
        let encoded = text.trim().strip_prefix(PREFIX)?;
        let bytes = BASE64_STANDARD.decode(encoded).ok()?;
        bytes.try_into().ok().map(PublicKey)
    }

    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        key.verify(&[PURPOSE, message].concat(), signature).is_ok()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_STANDARD.encode(self.0))
    }
}
