//! Verifies servers, and tells a node in maintenance mode from one whose certificate is of a wrong
//! CA.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use x509_parser::extensions::GeneralName;

/// The only name in the self-signed certificate of a node in maintenance mode.
pub(super) const MAINTENANCE_NAME: &str = "quorumd";

/// The refusal of a server that shows the certificate of maintenance mode.
#[derive(Debug, thiserror::Error)]
#[error("it is in maintenance mode, and waits for a config")]
pub struct InMaintenance;

/// Wraps rustls's own verifier. It accepts nothing more, and only turns one of the refusals into
/// [`InMaintenance`].
#[derive(Debug)]
pub(super) struct ServerVerifier(pub Arc<WebPkiServerVerifier>);

fn is_maintenance_certificate(certificate: &CertificateDer) -> bool {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
        return false;
    };
    let Ok(Some(names)) = parsed.subject_alternative_name() else {
        return false;
    };
    let is_self_issued = parsed.subject() == parsed.issuer();
    is_self_issued && names.value.general_names == [GeneralName::DNSName(MAINTENANCE_NAME)]
}

impl ServerCertVerifier for ServerVerifier {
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
                if is_maintenance_certificate(leaf) {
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
