//! rustls settings. Every client here uses rustls's own verifier: there is no way to skip
//! verification.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::KeyPair;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{Resumption, WebPkiServerVerifier},
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, UnixTime},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{
    PkiError, constraints::has_optional_subject_limit, encoding::parse, verifier::ServerVerifier,
};

/// Everything that this node needs to prove itself and to verify others.
pub struct Credentials {
    /// For etcd's client port.
    pub etcd_client: Arc<ClientConfig>,
    /// For etcd's peer port, which speaks only HTTP/1.1.
    pub etcd_peer: Arc<ClientConfig>,
    /// For calls to other agents.
    pub node_client: Arc<ClientConfig>,
    /// For this agent's own API.
    pub node_server: Arc<ServerConfig>,
    /// When all of these, and the certificates on disk, end.
    pub expires: SystemTime,
}

/// A certificate chain and its private key: what one end of a connection proves itself with.
pub struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl Identity {
    pub fn new(chain: Vec<CertificateDer<'static>>, key: &KeyPair) -> Identity {
        Identity {
            chain,
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        }
    }

    /// The settings of a client that trusts these CAs, and offers this one protocol by ALPN.
    pub fn client(
        &self,
        trusted: &[CertificateDer<'static>],
        protocol: &str,
    ) -> Result<Arc<ClientConfig>, PkiError> {
        let verifier = WebPkiServerVerifier::builder_with_provider(roots(trusted)?, provider())
            .build()
            .or(Err(PkiError::Certificate))?;

        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ServerVerifier(verifier)))
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![protocol.into()];
        // A resumed session would not look at the endpoint's certificate again.
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }

    /// The settings of an HTTP/2 server that demands a client certificate from one of these CAs.
    pub fn server(
        &self,
        trusted: &[CertificateDer<'static>],
    ) -> Result<Arc<ServerConfig>, PkiError> {
        self.server_with(client_verifier(trusted)?)
    }

    pub(super) fn server_with(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, PkiError> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

fn client_verifier(
    trusted: &[CertificateDer<'static>],
) -> Result<Arc<dyn ClientCertVerifier>, PkiError> {
    WebPkiClientVerifier::builder_with_provider(roots(trusted)?, provider())
        .build()
        .or(Err(PkiError::Certificate))
}

/// `None` if a handshake would refuse this client's chain now. Otherwise the moment at which the
/// next of its certificates will have expired.
pub fn trusted_until(
    chain: &[CertificateDer],
    trusted: &[CertificateDer<'static>],
    now: SystemTime,
) -> Option<SystemTime> {
    let (leaf, intermediates) = chain.split_first()?;
    let time = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).ok()?);
    let verifier = client_verifier(trusted).ok()?;
    verifier
        .verify_client_cert(leaf, intermediates, time)
        .ok()?;

    // A certificate is valid throughout its last second. One that has expired already is not needed.
    let parsed = chain.iter().filter_map(|der| parse(der).ok());
    let last_seconds = parsed.map(|certificate| certificate.validity().not_after.to_datetime());
    let ends = last_seconds.map(|second| SystemTime::from(second) + Duration::from_secs(1));
    ends.filter(|end| *end > now).min()
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn roots(trusted: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>, PkiError> {
    let mut roots = RootCertStore::empty();
    for certificate in trusted {
        roots.add(certificate.clone())?;
        // etcd passes over such a limit, and rustls would refuse every certificate under it.
        if has_optional_subject_limit(&parse(certificate)?)
            && let Some(anchor) = roots.roots.last_mut()
        {
            anchor.name_constraints = None;
        }
    }
    Ok(Arc::new(roots))
}
