//! Reads and writes certificates and keys, in PEM and DER form.

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::KeyPair;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::{certificate::X509Certificate, prelude::FromDer};

use super::PkiError;
use crate::model::Token;

/// Every certificate in a PEM file. There is at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PkiError> {
    let blocks = blocks(file).or(Err(PkiError::Certificate))?;
    let found: Vec<CertificateDer> = blocks
        .into_iter()
        .filter(|block| block.tag() == "CERTIFICATE")
        .map(|block| block.into_contents().into())
        .collect();
    if found.is_empty() || found.iter().any(|der| parse(der).is_err()) {
        return Err(PkiError::Certificate);
    }
    Ok(found)
}

/// The first private key in a PEM file. Its format is told from its content, since Talos writes
/// PKCS#8 under a label of its own.
pub fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PkiError> {
    let text = String::from_utf8_lossy(file);
    if text.contains("-BEGIN ENCRYPTED ") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(PkiError::EncryptedKey);
    }
    let blocks = blocks(file).or(Err(PkiError::Key))?;
    let block = blocks
        .into_iter()
        .find(|block| block.tag().ends_with("PRIVATE KEY"))
        .ok_or(PkiError::Key)?;
    PrivateKeyDer::try_from(block.into_contents()).or(Err(PkiError::Key))
}

/// The first private key in a PEM file, under the label that Go knows its format by.
pub fn private_key_pem(file: &[u8]) -> Result<String, PkiError> {
    let key = private_key(file)?;
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    Ok(encode(label, key.secret_der()))
}

/// The public half of a key that Kubernetes can sign tokens with.
pub fn token_verifier_pem(file: &[u8]) -> Result<String, PkiError> {
    let key = KeyPair::try_from(&private_key(file)?).or(Err(PkiError::Key))?;
    if key.algorithm() == &rcgen::PKCS_ED25519 {
        return Err(PkiError::NotForTokens);
    }
    Ok(key.public_key_pem())
}

/// Pasting often adds blank lines. etcd passes over them, and the PEM reader would take what comes
/// before one for a header.
fn blocks(file: &[u8]) -> Result<Vec<pem::Pem>, pem::PemError> {
    let lines = file.split_inclusive(|byte| *byte == b'\n');
    let filled = lines.filter(|line| !line.trim_ascii().is_empty());
    pem::parse_many(Vec::from_iter(filled.flatten().copied()))
}

pub fn to_pem(certificates: &[CertificateDer]) -> String {
    let blocks = certificates.iter().map(|der| encode("CERTIFICATE", der));
    blocks.collect()
}

pub(super) fn encode(label: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), config)
}

/// The start of the SHA-256 fingerprint that `openssl x509 -fingerprint -sha256` prints.
pub fn fingerprint(certificate: &CertificateDer) -> Token {
    crate::hash::short(digest(&SHA256, certificate))
}

/// Hashes a CA's subject and key, which are all that a renewal has to keep.
pub fn signer_id(certificate: &CertificateDer) -> Token {
    let Ok(ca) = parse(certificate) else {
        return fingerprint(certificate);
    };
    let signer = [ca.subject().as_raw(), ca.public_key().raw].concat();
    crate::hash::short(digest(&SHA256, &signer))
}

/// The `O=` values of a certificate's subject, which are its holder's roles.
pub fn organizations(certificate: &CertificateDer) -> Vec<String> {
    let Ok(parsed) = parse(certificate) else {
        return Vec::new();
    };
    parsed
        .subject()
        .iter_organization()
        .filter_map(|value| value.as_str().ok())
        .map(str::to_owned)
        .collect()
}

pub(super) fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, PkiError> {
    X509Certificate::from_der(der)
        .map(|(_, certificate)| certificate)
        .or(Err(PkiError::Certificate))
}
