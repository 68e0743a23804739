//! Accepts connections, within limits, and finds out who made them.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    io,
    net::{Ipv4Addr, Ipv6Addr},
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::Duration,
};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::process::geteuid;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream, UnixListener},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;

use super::{
    access::{ADMIN, Caller},
    router,
};
use crate::{
    agent::Handle,
    disk::{At, DiskError, optional},
    paths::Paths,
    pki,
    rpc::AGENT_PORT,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The oldest unfinished handshake makes way for a new one, so idle sockets cannot lock an operator out.
const MAX_HANDSHAKES: usize = 128;
const MAX_CONNECTIONS: usize = 256;
const MAX_STREAMS: u32 = 32;
/// A client that stops answering pings loses its connection.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const AFTER_AN_ERROR: Duration = Duration::from_millis(100);

/// Serves until the result is dropped.
pub fn serve(paths: &Paths, handle: &Arc<Handle>) -> Result<JoinSet<()>, DiskError> {
    let path = paths.socket();
    optional(fs::remove_file(&path)).at("remove", &path)?;
    let (_directory, short) = paths.short_socket().at("open", &paths.run())?;
    let local = UnixListener::bind(short).at("listen on", &path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).at("protect", &path)?;

    let mut tasks = JoinSet::new();
    tasks.spawn(accept_local(local, handle.clone()));
    tasks.spawn(accept_remote(handle.clone()));
    Ok(tasks)
}

async fn accept_local(listener: UnixListener, handle: Arc<Handle>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(AFTER_AN_ERROR).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        // The socket's mode says the same, except for a moment after it is bound.
        let is_owner = stream
            .peer_cred()
            .is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()));
        if is_owner && connections.len() < MAX_CONNECTIONS {
            connections.spawn(converse(
                stream,
                handle.clone(),
                Caller {
                    roles: Some(vec![ADMIN.to_owned()]),
                    reached: None,
                },
            ));
        }
    }
}

async fn accept_remote(handle: Arc<Handle>) {
    // Until there is a certificate to show, a refusal is the honest answer.
    handle
        .server_tls
        .subscribe()
        .wait_for(Option::is_some)
        .await
        .ok();
    let listener = handle.listen("the API on port 50000", bind).await;
    let (mut handshakes, mut connections) = (JoinSet::new(), JoinSet::new());
    let mut oldest_first = std::collections::VecDeque::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    oldest_first.push_back(handshakes.spawn(shake_hands(stream, handle.clone())));
                    oldest_first.retain(|handshake| !handshake.is_finished());
                    oldest_first.drain(..oldest_first.len().saturating_sub(MAX_HANDSHAKES)).for_each(|it| it.abort());
                }
                Err(_) => sleep(AFTER_AN_ERROR).await,
            },
            Some(done) = handshakes.join_next() => {
                while connections.try_join_next().is_some() {}
                // Other agents are few, and must get through however many operators' clients hang.
                let has_room = |caller: &Caller| connections.len() < MAX_CONNECTIONS * (1 + usize::from(caller.is_node()));
                if let Some((stream, caller)) = done.ok().flatten().filter(|(_, caller)| has_room(caller)) {
                    connections.spawn(converse(stream, handle.clone(), caller));
                }
            }
        }
    }
}

/// On every address, present and future, of both families where the kernel has IPv6.
fn bind() -> io::Result<TcpListener> {
    let (socket, any) = match TcpSocket::new_v6() {
        Ok(socket) if rustix::net::sockopt::set_ipv6_v6only(&socket, false).is_ok() => {
            (socket, Ipv6Addr::UNSPECIFIED.into())
        }
        _ => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuseaddr(true)?;
    socket.bind(std::net::SocketAddr::new(any, AGENT_PORT))?;
    socket.listen(1024)
}

async fn shake_hands(
    stream: TcpStream,
    handle: Arc<Handle>,
) -> Option<(tokio_rustls::server::TlsStream<TcpStream>, Caller)> {
    stream.set_nodelay(true).ok()?;
    let reached = stream
        .local_addr()
        .ok()
        .map(|socket| socket.ip().to_canonical());
    let acceptor = TlsAcceptor::from(handle.server_tls.borrow().clone()?);
    let handshake = async {
        match acceptor.accept(stream).into_fallible().await {
            Ok(stream) => Some(stream),
            // Closing over unread data would reset the connection, and lose the alert that says why it was refused.
            Err((_, mut refused)) => {
                refused.shutdown().await.ok()?;
                tokio::io::copy(
                    &mut tokio::io::AsyncReadExt::take(refused, 64 << 10),
                    &mut tokio::io::sink(),
                )
                .await
                .ok();
                None
            }
        }
    };
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()??;
    let leaf = stream
        .get_ref()
        .1
        .peer_certificates()
        .and_then(<[_]>::first);
    let caller = Caller {
        roles: leaf.map(pki::organizations),
        reached,
    };
    Some((stream, caller))
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    handle: Arc<Handle>,
    caller: Caller,
) {
    let service = service_fn(move |request: http::Request<Incoming>| {
        let response = router::route(handle.clone(), caller.clone(), request.map(Body::new));
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .keep_alive_interval(KEEP_ALIVE);
    // However a connection ends, that is the client's business.
    server
        .serve_connection(TokioIo::new(stream), service)
        .await
        .ok();
}
