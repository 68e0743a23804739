//! Signs certificates in a CA's name.
//!
//! TLS matches an issuer's name with the CA's subject byte for byte. rcgen writes names anew, and
//! cannot write one that repeats an attribute, as `DC=org, DC=example` does. So rcgen makes the
//! certificate, the CA's own bytes are put in as the issuer, and the result is signed again.

use rcgen::{CertificateParams, Issuer, KeyIdMethod, KeyPair, SigningKey};
use rustls::pki_types::CertificateDer;
use x509_parser::certificate::X509Certificate;

use super::{PkiError, chain::key_id};

/// The issuer comes after the version, the serial number and the signature's algorithm.
const ISSUER_FIELD: usize = 3;

pub struct Signer {
    issuer: Issuer<'static, KeyPair>,
    /// In DER.
    subject: Vec<u8>,
    has_key_id: bool,
}

impl Signer {
    pub fn new(ca: &X509Certificate, key: KeyPair) -> Signer {
        let key_id = key_id(ca);
        let mut params = CertificateParams::default();
        if let Some(id) = key_id {
            params.key_identifier_method = KeyIdMethod::PreSpecified(id.to_vec());
        }
        Signer {
            issuer: Issuer::new(params, key),
            subject: ca.subject().as_raw().to_vec(),
            has_key_id: key_id.is_some(),
        }
    }

    pub fn sign(
        &self,
        mut params: CertificateParams,
        key: &KeyPair,
    ) -> Result<CertificateDer<'static>, PkiError> {
        params.use_authority_key_identifier_extension = self.has_key_id;
        let draft = params.signed_by(key, &self.issuer)?;
        let Ok([body, algorithm, _signature]) = <[_; 3]>::try_from(split(draft.der())?) else {
            return Err(PkiError::Certificate);
        };

        let mut fields = split(&body)?;
        fields[ISSUER_FIELD].clone_from(&self.subject);
        let body = join(&fields);

        let signature = self.issuer.key().sign(&body)?;
        let signature = yasna::construct_der(|writer| {
            writer.write_bitvec_bytes(&signature, signature.len() * 8);
        });
        Ok(join(&[body, algorithm, signature]).into())
    }
}

/// The items of a DER sequence, each still encoded.
fn split(sequence: &[u8]) -> Result<Vec<Vec<u8>>, PkiError> {
    yasna::parse_der(sequence, |reader| {
        reader.collect_sequence_of(|item| item.read_der())
    })
    .or(Err(PkiError::Certificate))
}

fn join(items: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|sequence| {
            for item in items {
                sequence.next().write_der(item);
            }
        });
    })
}
