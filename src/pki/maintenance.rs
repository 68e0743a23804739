//! The TLS settings of a node in maintenance mode, which has no CA yet.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, PublicKeyData};
use rustls::{ServerConfig, server::WebPkiClientVerifier};

use super::{Identity, PkiError, authority::new_key, verifier::MAINTENANCE_NAME};

/// A server that asks for no certificate, and the fingerprint by which talosctl can pin it.
pub fn open_server() -> Result<(Arc<ServerConfig>, String), PkiError> {
    let key = new_key()?;
    let certificate = CertificateParams::new([MAINTENANCE_NAME.to_owned()])?.self_signed(&key)?;
    let identity = Identity::new(vec![certificate.into()], &key);

    let server = identity.server_with(WebPkiClientVerifier::no_client_auth())?;
    let fingerprint = BASE64_STANDARD.encode(digest(&SHA256, &key.subject_public_key_info()));
    Ok((server, fingerprint))
}
