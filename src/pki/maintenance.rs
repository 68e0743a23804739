//! The certificate of a node in maintenance mode, and telling it from one of a wrong CA.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, PublicKeyData};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, ServerConfig, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::WebPkiClientVerifier,
};
use x509_parser::extensions::GeneralName;

use super::{Identity, PkiError, authority::new_key};

/// The only name in the certificate, which signs itself.
const NAME: &str = "quorumd";

/// A server that asks for no certificate, and the fingerprint by which talosctl can pin it.
pub fn open_server() -> Result<(Arc<ServerConfig>, String), PkiError> {
    let key = new_key()?;
    let identity = Identity::new(
        &CertificateParams::new([NAME.to_owned()])?.self_signed(&key)?,
        &key,
    );
    let fingerprint = BASE64_STANDARD.encode(digest(&SHA256, &key.subject_public_key_info()));
    Ok((
        identity.server_with(WebPkiClientVerifier::no_client_auth())?,
        fingerprint,
    ))
}

#[derive(Debug, thiserror::Error)]
#[error("it is in maintenance mode, and waits for a config")]
pub struct InMaintenance;

/// rustls's own verifier. It accepts nothing more, and only gives one of the refusals a name.
#[derive(Debug)]
pub(super) struct Recognizer(pub Arc<WebPkiServerVerifier>);

fn is_of_maintenance(certificate: &CertificateDer) -> bool {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
        return false;
    };
    let Ok(Some(names)) = parsed.subject_alternative_name() else {
        return false;
    };
    parsed.subject() == parsed.issuer() && names.value.general_names == [GeneralName::DNSName(NAME)]
}

impl ServerCertVerifier for Recognizer {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0
            .verify_server_cert(leaf, intermediates, name, ocsp, now)
            .map_err(|refusal| {
                if is_of_maintenance(leaf) {
                    CertificateError::Other(OtherError(Arc::new(InMaintenance))).into()
                } else {
                    refusal
                }
            })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
