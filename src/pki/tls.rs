//! rustls settings. Every client here uses rustls's own verifier: there is no way to skip verification.

use std::{sync::Arc, time::SystemTime};

use rcgen::{Certificate, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::{Resumption, WebPkiServerVerifier},
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{PkiError, maintenance::Recognizer};

/// Everything that this node needs to prove itself and to verify others.
pub struct Credentials {
    pub etcd_client: Arc<ClientConfig>,
    /// For etcd's peer port, which speaks only HTTP/1.1.
    pub etcd_peer: Arc<ClientConfig>,
    pub node_client: Arc<ClientConfig>,
    pub node_server: Arc<ServerConfig>,
    /// When all of these, and the certificates on disk, end.
    pub expires: SystemTime,
}

pub struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl Identity {
    pub fn new(certificate: &Certificate, key: &KeyPair) -> Identity {
        Identity {
            chain: vec![certificate.der().clone()],
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        }
    }

    pub fn client(
        &self,
        trusted: &[CertificateDer<'static>],
        protocol: &str,
    ) -> Result<Arc<ClientConfig>, PkiError> {
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots(trusted)?, provider()).build();
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Recognizer(
                verifier.or(Err(PkiError::Certificate))?,
            )));
        let mut config = builder.with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![protocol.into()];
        // A resumed session would not look at the endpoint's certificate again.
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }

    pub fn server(
        &self,
        trusted: &[CertificateDer<'static>],
    ) -> Result<Arc<ServerConfig>, PkiError> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots(trusted)?, provider()).build();
        self.server_with(verifier.or(Err(PkiError::Certificate))?)
    }

    pub(super) fn server_with(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
    ) -> Result<Arc<ServerConfig>, PkiError> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let builder = builder.with_client_cert_verifier(verifier);
        let mut config = builder.with_single_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn roots(trusted: &[CertificateDer<'static>]) -> Result<Arc<RootCertStore>, PkiError> {
    let mut roots = RootCertStore::empty();
    trusted
        .iter()
        .try_for_each(|certificate| roots.add(certificate.clone()))?;
    Ok(Arc::new(roots))
}
