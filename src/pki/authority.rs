//! CAs: making a new one, loading one from a config, and issuing certificates with it.

use std::{
    fmt, fs,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType, SerialNumber,
};
use rustls::pki_types::CertificateDer;

use super::{
    Identity, PkiError,
    encoding::{certificates, parse, private_key, to_pem},
};
use crate::net::Host;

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

/// What goes into a certificate that a CA issues.
pub struct Leaf<'a> {
    pub common_name: Option<&'a str>,
    /// The subject's `O=` values, which are the holder's roles. At most two.
    pub organizations: &'a [&'a str],
    /// The subject alternative names: the hosts that the certificate is valid for.
    pub sans: &'a [Host],
    /// Every leaf may be a client's. This lets it be a server's too.
    pub serves: bool,
    pub lifetime: Duration,
}

/// A certificate and its private key, both in PEM form.
pub struct PemPair {
    pub certificate: String,
    pub key: String,
}

/// The kind of key that a new CA gets.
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
    /// Loads a CA. The first certificate in the file has to be the key's own.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Authority, PkiError> {
        let trusted = certificates(certificate)?;
        let key = KeyPair::try_from(&private_key(key)?).or(Err(PkiError::Key))?;

        let own = parse(&trusted[0])?;
        if !own.is_ca() {
            return Err(PkiError::NotCa);
        }
        if *own.public_key().subject_public_key.data != *key.public_key_raw() {
            return Err(PkiError::Mismatch);
        }

        let issuer = Issuer::from_ca_cert_der(&trusted[0], key).or(Err(PkiError::Subject))?;
        let authority = Authority {
            trusted: trusted.clone(),
            not_before: own.validity().not_before.to_datetime().into(),
            not_after: own.validity().not_after.to_datetime().into(),
            issuer: Arc::new(issuer),
        };
        authority.check_issuer_name(own.subject().as_raw())?;
        Ok(authority)
    }

    /// TLS matches names byte for byte, and rcgen writes the issuer's name anew. So this issues a
    /// sample certificate, to see that the name comes out as the CA's own subject.
    fn check_issuer_name(&self, subject: &[u8]) -> Result<(), PkiError> {
        let leaf = Leaf::client(&["trial"], BACKDATE);
        let sample = self.issue(&leaf, &new_key()?, SystemTime::UNIX_EPOCH)?;
        if parse(sample.der())?.issuer().as_raw() != subject {
            return Err(PkiError::Subject);
        }
        Ok(())
    }

    pub fn trusted_pem(&self) -> String {
        to_pem(&self.trusted)
    }

    /// Signs a certificate for this key.
    pub fn issue(
        &self,
        leaf: &Leaf,
        key: &KeyPair,
        now: SystemTime,
    ) -> Result<Certificate, PkiError> {
        let mut params = base_params(now, leaf.lifetime);

        // rcgen keeps one value for each attribute type, and does not notice that these two are the
        // same type.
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
        params.extended_key_usages = if leaf.serves {
            vec![
                ExtendedKeyUsagePurpose::ServerAuth,
                ExtendedKeyUsagePurpose::ClientAuth,
            ]
        } else {
            vec![ExtendedKeyUsagePurpose::ClientAuth]
        };
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?)
    }

    /// Issues a certificate for a new key, to be used from memory.
    pub fn new_identity(&self, leaf: &Leaf, now: SystemTime) -> Result<Identity, PkiError> {
        let key = new_key()?;
        let certificate = self.issue(leaf, &key, now)?;
        Ok(Identity::new(&certificate, &key))
    }

    /// Issues a certificate for a new key, to be saved or handed out.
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

/// A P-256 key, which every leaf has. etcd signs each handshake with its key, and P-384 would cost
/// it ten times as much.
pub fn new_key() -> Result<KeyPair, PkiError> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// The key in this file, or a new one if the file holds none. A new key is not saved.
pub fn kept_or_new_key(path: &Path) -> Result<KeyPair, PkiError> {
    if let Ok(pem) = fs::read_to_string(path)
        && let Ok(key) = KeyPair::from_pem(&pem)
    {
        return Ok(key);
    }
    new_key()
}

/// Makes a self-signed CA.
pub fn new_ca(
    organization: &str,
    algorithm: Algorithm,
    now: SystemTime,
) -> Result<PemPair, PkiError> {
    let key = KeyPair::generate_for(match algorithm {
        Algorithm::P256 => &rcgen::PKCS_ECDSA_P256_SHA256,
        Algorithm::Ed25519 => &rcgen::PKCS_ED25519,
    })?;

    let mut params = base_params(now, CA_LIFETIME);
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

/// What every certificate starts from: its validity, a serial number and an empty subject.
fn base_params(now: SystemTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.not_before = (now - BACKDATE).into();
    params.not_after = (now + lifetime).into();

    // rcgen's default serial number comes from the key, which a renewal keeps. The top two bits are
    // fixed, so that the number is positive and always eight bytes long.
    let serial = (crate::random::token().0 >> 1) | (1 << 62);
    params.serial_number = Some(SerialNumber::from(serial));
    params
}
