//! Accepts connections, within limits, and finds out who made them.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    future::pending,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::{net::sockopt::set_ipv6_v6only, process::geteuid};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::body::Body;

use super::{access::Caller, node::Node, revocation::Revocation, router};
use crate::{
    agent::channels::Latest,
    disk::{At, DiskError, optional},
    listen::{ACCEPT_RETRY, NewestTasks, accept, bind_when_free},
    paths::Paths,
    pki,
    rpc::AGENT_PORT,
    warnings::Warnings,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 128;
const MAX_CONNECTIONS: usize = 256;
/// Other agents are few, and must get through however many operators' clients hang.
const MAX_CONNECTIONS_WITH_NODES: usize = 2 * MAX_CONNECTIONS;
const MAX_STREAMS: u32 = 32;
/// How much of what a refused client has sent is read before its connection is closed.
const MAX_UNREAD: u64 = 64 << 10;
/// A client that stops answering pings loses its connection.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// For the answers to the calls that a revoked connection had made, such as the one that dropped its
/// own CA. It gets no new call, and no more of a stream.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

/// Serves until the result is dropped.
pub fn serve(
    node: Node,
    server_tls: Latest<ServerConfig>,
    warnings: Warnings,
) -> Result<JoinSet<()>, DiskError> {
    let local = bind_local(&node.machine.paths)?;
    let node = Arc::new(node);

    let mut tasks = JoinSet::new();
    tasks.spawn(accept_local(local, node.clone()));
    tasks.spawn(accept_remote(node, server_tls, warnings));
    Ok(tasks)
}

fn bind_local(paths: &Paths) -> Result<UnixListener, DiskError> {
    let path = paths.socket();
    optional(fs::remove_file(&path)).at("remove", &path)?;
    let (_directory, short_path) = paths.short_socket().at("open", &paths.run())?;
    let listener = UnixListener::bind(short_path).at("listen on", &path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).at("protect", &path)?;
    Ok(listener)
}

async fn accept_local(listener: UnixListener, node: Arc<Node>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        if is_from_owner(&stream) && count_open(&mut connections) < MAX_CONNECTIONS {
            connections.spawn(converse(stream, node.clone(), Caller::local(), pending()));
        }
    }
}

/// The socket's mode says the same, except for a moment after it is bound.
fn is_from_owner(stream: &UnixStream) -> bool {
    let owners = [0, geteuid().as_raw()];
    stream
        .peer_cred()
        .is_ok_and(|peer| owners.contains(&peer.uid()))
}

async fn accept_remote(node: Arc<Node>, mut server_tls: Latest<ServerConfig>, warnings: Warnings) {
    // Until there is a certificate to show, a refused connection is the honest answer.
    server_tls.wait_for(Option::is_some).await.ok();
    let listener = bind_when_free("the API on port 50000", &warnings, bind_remote).await;

    let mut handshakes = NewestTasks::new(MAX_HANDSHAKES);
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = accept(&listener) => handshakes.spawn(shake_hands(stream, server_tls.clone())),
            greeted = handshakes.next_result() => {
                if let Some((stream, caller)) = greeted
                    && count_open(&mut connections) < connection_limit(&caller)
                {
                    connections.spawn(converse_while_trusted(stream, node.clone(), caller));
                }
            }
        }
    }
}

fn connection_limit(caller: &Caller) -> usize {
    if caller.is_node() {
        MAX_CONNECTIONS_WITH_NODES
    } else {
        MAX_CONNECTIONS
    }
}

/// Forgets the connections that have ended, and counts the rest.
fn count_open(connections: &mut JoinSet<()>) -> usize {
    while connections.try_join_next().is_some() {}
    connections.len()
}

/// Listens on every address, present and future, of both families where the kernel has IPv6.
fn bind_remote() -> io::Result<TcpListener> {
    let (socket, any) = match TcpSocket::new_v6() {
        Ok(socket) if set_ipv6_v6only(&socket, false).is_ok() => {
            (socket, Ipv6Addr::UNSPECIFIED.into())
        }
        _ => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::new(any, AGENT_PORT))?;
    socket.listen(1024)
}

async fn shake_hands(
    stream: TcpStream,
    server_tls: Latest<ServerConfig>,
) -> Option<(TlsStream<TcpStream>, Caller)> {
    stream.set_nodelay(true).ok()?;
    let reached = stream.local_addr().ok()?.ip().to_canonical();
    let source = stream.peer_addr().ok()?.ip().to_canonical();
    let is_on_this_machine = source.is_loopback() || source == reached;
    let acceptor = TlsAcceptor::from(server_tls.borrow().clone()?);
    let handshake = accept_tls(acceptor, stream);
    let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()??;

    let (_, session) = stream.get_ref();
    let leaf = session.peer_certificates().and_then(<[_]>::first);
    let caller = Caller {
        roles: leaf.map(pki::organizations),
        reached: Some(reached),
        source: (!is_on_this_machine).then_some(source),
        revocation: Revocation::default(),
    };
    Some((stream, caller))
}

async fn accept_tls(acceptor: TlsAcceptor, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
    match acceptor.accept(stream).into_fallible().await {
        Ok(stream) => Some(stream),
        Err((_, mut refused)) => {
            // Closing over unread data would reset the connection, and lose the alert that says
            // why it was refused.
            refused.shutdown().await.ok()?;
            let mut unread = refused.take(MAX_UNREAD);
            tokio::io::copy(&mut unread, &mut tokio::io::sink())
                .await
                .ok();
            None
        }
    }
}

async fn converse_while_trusted(stream: TlsStream<TcpStream>, node: Arc<Node>, caller: Caller) {
    let (_, session) = stream.get_ref();
    let chain = session.peer_certificates().unwrap_or_default().to_vec();
    let revocation = caller.revocation.clone();
    let revoked = revocation.watch(&chain, node.view.config.clone());
    converse(stream, node, caller, revoked).await;
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    node: Arc<Node>,
    caller: Caller,
    revoked: impl Future<Output = ()>,
) {
    let service = service_fn(move |request: http::Request<Incoming>| {
        let response = router::route(node.clone(), caller.clone(), request.map(Body::new));
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut server = http2::Builder::new(TokioExecutor::new());
    server
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .keep_alive_interval(KEEP_ALIVE);
    let mut connection = pin!(server.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        () = revoked => {}
        // However a connection ends, that is the client's business.
        _ = &mut connection => return,
    }
    connection.as_mut().graceful_shutdown();
    timeout(LAST_ANSWERS, connection).await.ok();
}
