//! CAs: making a new one, loading one from a config, and issuing certificates with it.

use std::{
    cmp::Reverse,
    fmt, fs,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SanType, SerialNumber,
};
use rustls::pki_types::CertificateDer;
use x509_parser::{certificate::X509Certificate, x509::X509Version};

use super::{
    Identity, PkiError, chain,
    constraints::{Constraints, Unfit, unfitness},
    encoding::{certificates, parse, private_key, signer_id, to_pem},
    signer::Signer,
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
    /// Why this CA cannot be etcd's.
    pub unfit: Option<Unfit>,
    /// What is sent after a leaf: the CA's own certificate and those above it, short of the root.
    intermediates: Vec<CertificateDer<'static>>,
    constraints: Constraints,
    /// Those of the whole chain. They bind only a client that trusts nothing but the root.
    inherited: Vec<Constraints>,
    signer: Arc<Signer>,
}

/// What goes into a certificate that a CA issues.
pub struct Leaf<'a> {
    pub common_name: Option<&'a str>,
    /// The subject's `O=` values, which are the holder's roles. At most two.
    pub organizations: &'a [&'a str],
    /// The subject alternative names: the hosts that the certificate is valid for. Those that the
    /// CA may not issue for are left out.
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
    /// Loads a CA. Its certificate may be anywhere in the file.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Authority, PkiError> {
        let file = certificates(certificate)?;
        let key = KeyPair::try_from(&private_key(key)?).or(Err(PkiError::Key))?;
        let parsed: Vec<_> = file.iter().map(parse).collect::<Result<_, _>>()?;

        let first = parsed.iter().position(|ca| has_key(ca, &key));
        let first = first.ok_or(PkiError::Mismatch)?;
        // A file may have both the renewed certificate and the old one.
        let mut versions: Vec<usize> = (first..parsed.len())
            .filter(|index| signer_id(&file[*index]) == signer_id(&file[first]))
            .collect();
        versions.sort_by_key(|index| Reverse(parsed[*index].validity().not_after));
        let latest = &parsed[versions[0]];
        // Version 1 has no way to say that a certificate is a CA's, and etcd takes it for one.
        if !latest.is_ca() && latest.version() != X509Version::V1 {
            return Err(PkiError::NotCa);
        }

        let starts = versions
            .iter()
            .map(|index| parsed[*index].validity().not_before);
        let start = starts.fold(latest.validity().not_before, Ord::min);
        let path = chain::with_issuers(versions, &parsed);
        let intermediates = path
            .iter()
            .filter(|index| !chain::is_root(&parsed[**index]));
        let mut trusted = file.clone();
        trusted[..=first].rotate_right(1);
        Ok(Authority {
            trusted,
            not_before: start.to_datetime().into(),
            not_after: latest.validity().not_after.to_datetime().into(),
            unfit: unfitness(latest),
            intermediates: intermediates.map(|index| file[*index].clone()).collect(),
            constraints: Constraints::of(latest),
            inherited: path
                .iter()
                .map(|index| Constraints::of(&parsed[*index]))
                .collect(),
            signer: Arc::new(Signer::new(latest, key)),
        })
    }

    pub fn is_valid_at(&self, now: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&now)
    }

    /// Whether the CA's name constraints allow a certificate for this host.
    pub fn may_issue_for(&self, host: &Host) -> bool {
        match host {
            // The nodes need their addresses, and trust this CA itself.
            Host::Address(_) => self.constraints.permit(host),
            Host::Name(_) => self.inherited.iter().all(|ca| ca.permit(host)),
        }
    }

    pub fn trusted_pem(&self) -> String {
        to_pem(&self.trusted)
    }

    /// Signs a certificate for this key. It comes with the chain that leads to the CA's root.
    pub fn issue(&self, leaf: &Leaf, key: &KeyPair, now: SystemTime) -> Result<Identity, PkiError> {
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
        for san in leaf.sans.iter().filter(|san| self.may_issue_for(san)) {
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

        let mut chain = vec![self.signer.sign(params, key)?];
        chain.extend(self.intermediates.iter().cloned());
        Ok(Identity::new(chain, key))
    }

    /// Issues a certificate for a new key, to be used from memory.
    pub fn new_identity(&self, leaf: &Leaf, now: SystemTime) -> Result<Identity, PkiError> {
        self.issue(leaf, &new_key()?, now)
    }

    /// Issues a certificate for a new key, to be saved or handed out.
    pub fn issue_with_new_key(&self, leaf: &Leaf, now: SystemTime) -> Result<PemPair, PkiError> {
        let key = new_key()?;
        Ok(PemPair {
            certificate: to_pem(&self.issue(leaf, &key, now)?.chain),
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

fn has_key(certificate: &X509Certificate, key: &KeyPair) -> bool {
    *certificate.public_key().subject_public_key.data == *key.public_key_raw()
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
