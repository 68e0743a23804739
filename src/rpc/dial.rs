//! TCP and TLS to one endpoint, verified against that endpoint's own address or name.

use std::{error::Error, io, net::SocketAddr, sync::Arc, time::Duration};

use rustls::{AlertDescription, CertificateError, ClientConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    model::{Cause, Failure},
    pki::InMaintenance,
    text::{shortened, with_causes},
};

/// How long a silent host is waited for. It is asked again later, so a lost packet only costs time.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// For a handshake or a read, once something has accepted the connection.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// One address and port to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub socket: SocketAddr,
    /// The DNS names that led to the address. The certificate may cover one of them instead.
    pub names: Vec<String>,
}

impl Target {
    /// Verifies the certificate against the address, and after a mismatch against each name.
    pub async fn dial(&self, tls: &Arc<ClientConfig>) -> Result<TlsStream<TcpStream>, Failure> {
        let mut result = self.dial_as(ServerName::from(self.socket.ip()), tls).await;
        for name in &self.names {
            let is_mismatch =
                matches!(&result, Err(failure) if failure.cause == Cause::NameMismatch);
            if !is_mismatch {
                break;
            }
            if let Ok(name) = ServerName::try_from(name.clone()) {
                result = self.dial_as(name, tls).await;
            }
        }
        result
    }

    async fn dial_as(
        &self,
        name: ServerName<'static>,
        tls: &Arc<ClientConfig>,
    ) -> Result<TlsStream<TcpStream>, Failure> {
        let stream = self.connect_tcp().await?;
        let handshake = TlsConnector::from(tls.clone()).connect(name, stream);
        answered("the TLS handshake", async {
            handshake.await.map_err(|error| broken(&error))
        })
        .await
    }

    async fn connect_tcp(&self) -> Result<TcpStream, Failure> {
        let Ok(connected) = timeout(CONNECT_TIMEOUT, TcpStream::connect(self.socket)).await else {
            return Err(Failure::silent(
                Cause::Timeout,
                "no answer to the connection request in 1 s",
            ));
        };
        let stream = connected.map_err(|error| unconnected(&error))?;

        // The kernel can pick the port that is being dialled as the source, and then connects the
        // socket to itself.
        if stream.local_addr().is_ok_and(|local| local == self.socket) {
            return Err(Failure::silent(Cause::Refused, "nothing listens there"));
        }
        stream.set_nodelay(true).map_err(|error| broken(&error))?;
        Ok(stream)
    }
}

/// Bounds the wait for something that has accepted the connection.
pub async fn answered<T>(
    what: &str,
    answer: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    match timeout(ANSWER_TIMEOUT, answer).await {
        Ok(result) => result,
        Err(_) => Err(Failure::from_listener(
            Cause::Timeout,
            format!("connected, but {what} got no answer in 2 s"),
        )),
    }
}

/// Why no TCP connection was made.
fn unconnected(error: &io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            Failure::silent(Cause::Refused, "nothing listens there")
        }
        io::ErrorKind::TimedOut => Failure::silent(Cause::Timeout, error.to_string()),
        _ => Failure::silent(Cause::Unreachable, error.to_string()),
    }
}

/// Why a connection that was accepted came to nothing.
pub fn broken(error: &(dyn Error + 'static)) -> Failure {
    let mut causes = std::iter::successors(Some(error), |error| (*error).source());
    let tls_error = causes.find_map(|cause| {
        cause
            .downcast_ref::<io::Error>()?
            .get_ref()?
            .downcast_ref::<rustls::Error>()
    });

    let (cause, detail) = match tls_error {
        Some(tls_error) => explain_tls(tls_error),
        None => (Cause::Closed, with_causes(error)),
    };
    Failure::from_listener(cause, shortened(&detail, 400))
}

fn explain_tls(error: &rustls::Error) -> (Cause, String) {
    use {AlertDescription as Alert, CertificateError as Bad};
    match error {
        // Every Talos cluster's CA has the same subject, so another cluster's certificate shows
        // as a bad signature.
        rustls::Error::InvalidCertificate(
            Bad::UnknownIssuer
            | Bad::BadSignature
            | Bad::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => (
            Cause::UnknownCa,
            "its certificate is not signed by the CA in this node's config".to_owned(),
        ),
        rustls::Error::InvalidCertificate(Bad::Other(other)) if other.0.is::<InMaintenance>() => {
            (Cause::Maintenance, InMaintenance.to_string())
        }
        rustls::Error::InvalidCertificate(bad) => {
            let cause = match bad {
                Bad::NotValidForName | Bad::NotValidForNameContext { .. } => Cause::NameMismatch,
                Bad::Expired | Bad::ExpiredContext { .. } => Cause::Expired,
                Bad::NotValidYet | Bad::NotValidYetContext { .. } => Cause::NotYetValid,
                _ => Cause::Tls,
            };
            (cause, bad.to_string())
        }
        rustls::Error::AlertReceived(
            alert @ (Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::CertificateRequired
            | Alert::UnknownCA
            | Alert::DecryptError
            | Alert::AccessDenied),
        ) => (
            Cause::CertificateRejected,
            format!("it refused this node's certificate: {alert:?}"),
        ),
        other => (Cause::Tls, other.to_string()),
    }
}
