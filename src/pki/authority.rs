use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType, SerialNumber,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::{certificate::X509Certificate, prelude::FromDer};

use super::{Identity, PkiError};
use crate::{model::Token, net::Host};

/// A peer whose clock is behind by up to this much still accepts a new certificate.
const BACKDATE: Duration = Duration::from_secs(24 * 3600);
const CA_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A CA whose key is known to match. The key never leaves this value.
#[derive(Clone)]
pub struct Authority {
    /// The CA's own certificate, then any others that its PEM file trusts.
    pub trusted: Vec<CertificateDer<'static>>,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
    issuer: Arc<Issuer<'static, KeyPair>>,
}

pub struct Leaf<'a> {
    pub common_name: Option<&'a str>,
    /// At most two.
    pub organizations: &'a [&'a str],
    pub sans: &'a [Host],
    /// Every leaf may be a client's. This lets it be a server's too.
    pub serves: bool,
    pub lifetime: Duration,
}

pub struct PemPair {
    pub certificate: String,
    pub key: String,
}

#[derive(Clone, Copy)]
pub enum Algorithm {
    P256,
    Ed25519,
}

impl<'a> Leaf<'a> {
    pub fn client(organizations: &'a [&'a str], lifetime: Duration) -> Leaf<'a> {
        Leaf {
            common_name: None,
            organizations,
            sans: &[],
            serves: false,
            lifetime,
        }
    }
}

impl Authority {
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Authority, PkiError> {
        let (trusted, key) = (
            certificates(certificate)?,
            KeyPair::try_from(&private_key(key)?).or(Err(PkiError::Key))?,
        );
        let own = parse(&trusted[0])?;
        if !own.is_ca() {
            return Err(PkiError::NotCa);
        }
        if *own.public_key().subject_public_key.data != *key.public_key_raw() {
            return Err(PkiError::Mismatch);
        }
        let authority = Authority {
            trusted: trusted.clone(),
            not_before: own.validity().not_before.to_datetime().into(),
            not_after: own.validity().not_after.to_datetime().into(),
            issuer: Arc::new(
                Issuer::from_ca_cert_der(&trusted[0], key).or(Err(PkiError::Subject))?,
            ),
        };
        // TLS matches names byte for byte, and rcgen writes the issuer's name anew.
        let trial = authority.issue(
            &Leaf::client(&["trial"], BACKDATE),
            &new_key()?,
            SystemTime::UNIX_EPOCH,
        )?;
        if parse(trial.der())?.issuer().as_raw() != own.subject().as_raw() {
            return Err(PkiError::Subject);
        }
        Ok(authority)
    }

    pub fn trusted_pem(&self) -> String {
        to_pem(&self.trusted)
    }

    pub fn issue(
        &self,
        leaf: &Leaf,
        key: &KeyPair,
        now: SystemTime,
    ) -> Result<Certificate, PkiError> {
        let mut params = blank(now, leaf.lifetime);
        // rcgen keeps one value for each attribute type, and does not notice that these two are the same type.
        let slots = [
            DnType::OrganizationName,
            DnType::CustomDnType(vec![2, 5, 4, 10]),
        ];
        for (slot, organization) in slots.into_iter().zip(leaf.organizations) {
            params.distinguished_name.push(slot, *organization);
        }
        if let Some(name) = leaf.common_name {
            params.distinguished_name.push(DnType::CommonName, name);
        }
        for san in leaf.sans {
            params.subject_alt_names.push(match san {
                Host::Address(address) => SanType::IpAddress(*address),
                Host::Name(name) => SanType::DnsName(name.as_str().try_into()?),
            });
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params
            .extended_key_usages
            .extend(leaf.serves.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        params
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ClientAuth);
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?)
    }

    pub fn new_identity(&self, leaf: &Leaf, now: SystemTime) -> Result<Identity, PkiError> {
        let key = new_key()?;
        Ok(Identity::new(&self.issue(leaf, &key, now)?, &key))
    }

    pub fn issue_with_new_key(&self, leaf: &Leaf, now: SystemTime) -> Result<PemPair, PkiError> {
        let key = new_key()?;
        Ok(PemPair {
            certificate: self.issue(leaf, &key, now)?.pem(),
            key: key.serialize_pem(),
        })
    }
}

impl PartialEq for Authority {
    fn eq(&self, other: &Authority) -> bool {
        self.trusted == other.trusted
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority")
            .field("not_after", &self.not_after)
            .finish_non_exhaustive()
    }
}

/// For every leaf. etcd signs each handshake with its key, and P-384 would cost it ten times as much.
pub fn new_key() -> Result<KeyPair, PkiError> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub fn kept_or_new_key(path: &std::path::Path) -> Result<KeyPair, PkiError> {
    let kept = std::fs::read_to_string(path)
        .ok()
        .and_then(|pem| KeyPair::from_pem(&pem).ok());
    kept.map_or_else(new_key, Ok)
}

/// The start of the SHA-256 fingerprint that `openssl x509 -fingerprint -sha256` prints.
pub fn fingerprint(certificate: &CertificateDer) -> Token {
    crate::hash::short(digest(&SHA256, certificate))
}

pub fn to_pem(certificates: &[CertificateDer]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    certificates
        .iter()
        .map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), config))
        .collect()
}

pub fn new_ca(
    organization: &str,
    algorithm: Algorithm,
    now: SystemTime,
) -> Result<PemPair, PkiError> {
    let key = KeyPair::generate_for(match algorithm {
        Algorithm::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
        Algorithm::Ed25519 => &rcgen::PKCS_ED25519,
    })?;
    let mut params = blank(now, CA_LIFETIME);
    params
        .distinguished_name
        .push(DnType::OrganizationName, organization);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
    ];
    Ok(PemPair {
        certificate: params.self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

fn blank(now: SystemTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.not_before = (now - BACKDATE).into();
    params.not_after = (now + lifetime).into();
    // rcgen's default comes from the key, which a renewal keeps.
    params.serial_number = Some(SerialNumber::from(crate::random::token().0 >> 1 | 1 << 62));
    params
}

/// Every certificate in a PEM file. There is at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PkiError> {
    let blocks = pem::parse_many(file)
        .or(Err(PkiError::Certificate))?
        .into_iter();
    let found: Vec<CertificateDer> = blocks
        .filter(|block| block.tag() == "CERTIFICATE")
        .map(|block| block.into_contents().into())
        .collect();
    if found.is_empty() || found.iter().any(|der| parse(der).is_err()) {
        return Err(PkiError::Certificate);
    }
    Ok(found)
}

/// Goes by the content, since Talos writes PKCS#8 under a label of its own.
pub fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PkiError> {
    let mut blocks = pem::parse_many(file).or(Err(PkiError::Key))?.into_iter();
    let block = blocks
        .find(|block| block.tag().ends_with("PRIVATE KEY"))
        .ok_or(PkiError::Key)?;
    PrivateKeyDer::try_from(block.into_contents()).or(Err(PkiError::Key))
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

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, PkiError> {
    X509Certificate::from_der(der)
        .map(|(_, certificate)| certificate)
        .or(Err(PkiError::Certificate))
}
