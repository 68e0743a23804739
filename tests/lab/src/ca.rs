use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    SignatureAlgorithm,
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use x509_parser::extensions::GeneralName;

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Pair {
    pub crt: String,
    pub key: String,
}

#[derive(Clone)]
pub struct Ca(pub Pair);

impl Pair {
    /// `crt: ..., key: ...` as Talos writes them.
    pub fn as_fields(&self) -> String {
        format!(
            "crt: {}, key: {}",
            BASE64_STANDARD.encode(&self.crt),
            BASE64_STANDARD.encode(&self.key)
        )
    }
}

impl Ca {
    pub fn new(organization: &str, algorithm: &'static SignatureAlgorithm) -> Ca {
        Ca::with(organization, algorithm, |_| {})
    }

    pub fn with(
        organization: &str,
        algorithm: &'static SignatureAlgorithm,
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Ca {
        let key = KeyPair::generate_for(algorithm).unwrap();
        Ca::of_key(&key, organization, None, adjust)
    }

    /// A CA that the parent signs, or else its own key. A second one of the same key and
    /// organization is a renewal.
    pub fn of_key(
        key: &KeyPair,
        organization: &str,
        parent: Option<&Ca>,
        adjust: impl FnOnce(&mut CertificateParams),
    ) -> Ca {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::OrganizationName, organization);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        adjust(&mut params);
        let certificate = match parent {
            Some(parent) => params.signed_by(key, &parent.issuer()),
            None => params.self_signed(key),
        };
        Ca(Pair {
            crt: certificate.unwrap().pem(),
            key: key.serialize_pem(),
        })
    }

    pub fn key(&self) -> KeyPair {
        KeyPair::from_pem(&self.0.key).unwrap()
    }

    fn issuer(&self) -> Issuer<'static, KeyPair> {
        Issuer::from_ca_cert_pem(&self.0.crt, self.key()).unwrap()
    }

    pub fn as_yaml(&self) -> String {
        format!("{{{}}}", self.0.as_fields())
    }

    pub fn issue(&self, sans: &[&str], adjust: impl FnOnce(&mut CertificateParams)) -> Pair {
        let mut params =
            CertificateParams::new(sans.iter().map(ToString::to_string).collect::<Vec<_>>())
                .unwrap();
        adjust(&mut params);
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        Pair {
            crt: params.signed_by(&key, &self.issuer()).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn issue_for_role(&self, role: &str) -> Pair {
        self.issue(&[], |params| {
            params
                .distinguished_name
                .push(DnType::OrganizationName, role)
        })
    }

    /// A server with a certificate from this CA.
    pub fn server(&self, name: &str) -> rustls::ServerConfig {
        let Pair { crt, key } = self.issue(&[name], |_| {});
        let builder = rustls::ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let chain = vec![CertificateDer::from_pem_slice(crt.as_bytes()).unwrap()];
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        builder
            .with_single_cert(
                chain,
                PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
            )
            .unwrap()
    }

    /// A client that trusts this CA.
    pub fn client(&self, identity: Option<&Pair>) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            CertificateDer::pem_slice_iter(self.0.crt.as_bytes()).flatten(),
        );
        let builder = ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ));
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let Some(Pair { crt, key }) = identity else {
            return builder.with_no_client_auth();
        };
        let chain = vec![CertificateDer::from_pem_slice(crt.as_bytes()).unwrap()];
        builder
            .with_client_auth_cert(
                chain,
                PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
            )
            .unwrap()
    }
}

pub fn ip_sans(certificate: &[u8]) -> BTreeSet<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).unwrap();
    let address = |name: &GeneralName| match *name {
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|ip| ip.to_string())
        }
        _ => None,
    };
    certificate
        .subject_alternative_name()
        .unwrap()
        .unwrap()
        .value
        .general_names
        .iter()
        .filter_map(address)
        .collect()
}
