//! CAs, the certificates that they issue, and the TLS settings made from those.

mod authority;
mod chain;
mod constraints;
mod encoding;
mod maintenance;
mod recipient;
mod signer;
mod signing;
#[cfg(test)]
mod tests;
mod tls;
mod verifier;

pub use authority::{Algorithm, Authority, Leaf, PemPair, kept_or_new_key, new_ca, new_key};
pub use encoding::{
    certificates, fingerprint, organizations, private_key, private_key_pem, signer_id, to_pem,
    token_verifier_pem,
};
pub use maintenance::open_server;
pub use recipient::Recipient;
pub use signing::{PublicKey, SigningKey};
pub use tls::{Credentials, Identity, trusted_until};
pub use verifier::InMaintenance;

/// The file, in the folder of certificates, that holds the etcd CAs of the current config.
pub const CA_FILE: &str = "ca.crt";

/// The `O=` that marks a certificate as a node's own. Only those take part in founding.
pub const NODE_ROLE: &str = "quorumd:node";

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("the certificate is not an X.509 certificate in PEM form")]
    Certificate,
    #[error(
        "the key is not in PEM form, or is none of P-256, P-384, P-521, Ed25519 and RSA of 2048 to 8192 bits"
    )]
    Key,
    #[error("the key is encrypted; decrypt it with `openssl pkey`")]
    EncryptedKey,
    #[error("the key is not an Ed25519 key, such as `quorumd gen signing-key` makes")]
    NotEd25519,
    #[error("Kubernetes signs tokens only with an RSA or an ECDSA key")]
    NotForTokens,
    #[error("the key does not belong to the certificate")]
    Mismatch,
    #[error("the certificate is not a CA's")]
    NotCa,
    #[error("cannot sign a certificate: {0}")]
    Sign(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Disk(#[from] crate::disk::DiskError),
}
