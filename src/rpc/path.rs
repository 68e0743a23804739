//! Finds out whether the path to a host drops full-size packets.

use std::{io, sync::Arc, time::Duration};

use rustls::{ClientConfig, pki_types::ServerName};
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::dial::Target;

/// The segment size that every IPv4 path has to carry.
const SMALL_SEGMENTS: u32 = 536;
/// Together these fill more than one jumbo frame.
const PADDING_NAMES: usize = 40;
const PADDING_NAME_LENGTH: usize = 250;
const PATIENCE: Duration = Duration::from_millis(1500);
/// One lost packet, or one slow answer, must not be taken for a fault of the path.
const ROUNDS: usize = 2;

/// Whether a large TLS greeting gets no answer, while the same greeting in small segments does. It
/// is padded with protocol names, so any TLS server will do, and any answer counts.
pub async fn loses_large_packets(target: &Target, tls: &ClientConfig) -> bool {
    let mut padded = tls.clone();
    let padding = vec![vec![b'x'; PADDING_NAME_LENGTH]; PADDING_NAMES];
    padded.alpn_protocols.extend(padding);
    let connector = TlsConnector::from(Arc::new(padded));

    for _ in 0..ROUNDS {
        if is_answered(target, &connector, None).await != Some(false)
            || is_answered(target, &connector, Some(SMALL_SEGMENTS)).await != Some(true)
        {
            return false;
        }
    }
    true
}

/// `None` if no connection comes about.
async fn is_answered(target: &Target, tls: &TlsConnector, segment: Option<u32>) -> Option<bool> {
    let stream = timeout(PATIENCE, connect(target, segment))
        .await
        .ok()?
        .ok()?;
    let handshake = tls.connect(ServerName::from(target.socket.ip()), stream);
    Some(timeout(PATIENCE, handshake).await.is_ok())
}

/// The segment size binds both ends, since it is announced when the connection opens.
async fn connect(target: &Target, segment: Option<u32>) -> io::Result<TcpStream> {
    let socket = if target.socket.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    if let Some(size) = segment {
        SockRef::from(&socket).set_tcp_mss(size)?;
    }
    socket.connect(target.socket).await
}
