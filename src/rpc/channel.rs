//! gRPC and plain HTTP over a connection that is already verified. A channel never redials or
//! balances.

use std::{
    error::Error,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture, stream::BoxStream};
use http::{Request, Response, Uri, uri::PathAndQuery};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;
use tonic::{Status, Streaming, body::Body, client::Grpc};

use super::{
    Raw,
    dial::{Target, answered, broken},
    page::read_page,
};
use crate::{
    model::{Cause, Failure},
    pki,
    text::shortened,
};

const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// How much of a stream may wait in memory for a slow reader.
const WINDOW: u32 = 512 << 10;

#[derive(Clone)]
pub struct Channel {
    sender: http2::SendRequest<Body>,
    origin: Uri,
}

impl Channel {
    /// With a `role`, the server's certificate must also carry it.
    pub async fn connect(
        target: &Target,
        tls: &Arc<ClientConfig>,
        role: Option<&str>,
    ) -> Result<Channel, Failure> {
        let mut stream = target.dial(tls).await?;
        if let Some(role) = role
            && !server_has_role(&stream, role)
        {
            return Err(Failure::from_listener(
                Cause::Protocol,
                "its certificate is not a quorumd node's",
            ));
        }

        // In TLS 1.3 a server refuses our certificate after the handshake. Reading before writing
        // keeps the server's reason.
        let first_bytes = async {
            match stream.fill_buf().await {
                Ok(_) => Ok(()),
                Err(error) => Err(broken(&error)),
            }
        };
        answered("HTTP/2", first_bytes).await?;

        Channel::over(stream, &format!("https://{}", target.socket)).await
    }

    /// Starts HTTP/2 on a stream that is already open.
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        origin: &str,
    ) -> Result<Channel, Failure> {
        let mut client = http2::Builder::new(TokioExecutor::new());
        // Pings end a call that has no deadline, such as a forwarded stream, when its peer goes
        // silent.
        client
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .initial_stream_window_size(WINDOW);
        let (sender, connection) = client
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| broken(&error))?;
        tokio::spawn(connection);

        Ok(Channel {
            sender,
            origin: origin.parse().map_err(|error| broken(&error))?,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    /// A generated client that calls over this connection: `channel.client(KvClient::with_origin)`.
    pub fn client<C>(&self, with_origin: fn(Channel, Uri) -> C) -> C {
        with_origin(self.clone(), self.origin.clone())
    }

    /// Any gRPC call at all, with its messages as bytes.
    pub async fn exchange(
        &self,
        method: &'static str,
        requests: tonic::Request<BoxStream<'static, Bytes>>,
    ) -> Result<Streaming<Bytes>, Status> {
        let mut grpc = self.client(Grpc::with_origin);
        grpc.ready()
            .await
            .map_err(|error| Status::from_error(error.into()))?;

        let path = PathAndQuery::from_static(method);
        let response = grpc.streaming(requests, path, Raw).await?;
        Ok(response.into_inner())
    }

    /// A plain HTTP `GET`.
    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, Failure> {
        let url = format!("{}{}", self.origin, path.trim_start_matches('/'));
        let request = Request::get(url)
            .body(Body::empty())
            .map_err(|error| broken(&error))?;

        let mut sender = self.sender.clone();
        answered(path, read_page(sender.send_request(request))).await
    }
}

/// A role is an organization in the subject of the server's own certificate.
fn server_has_role(stream: &TlsStream<TcpStream>, role: &str) -> bool {
    let (_, session) = stream.get_ref();
    let Some([leaf, ..]) = session.peer_certificates() else {
        return false;
    };
    pki::organizations(leaf)
        .iter()
        .any(|organization| organization == role)
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Response<Incoming>>>;

    /// Always ready: `call` does the waiting. A generated client would turn an error from here
    /// into text, while an error from `call` keeps its cause.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let mut sender = self.sender.clone();
        let send = async move {
            sender.ready().await?;
            sender.send_request(request).await
        };
        send.boxed()
    }
}

/// The cause behind a failed call: the connection's own error if it broke, else what the server
/// said.
pub fn failure_of(status: Status) -> Failure {
    if let Some(source) = status.source() {
        return broken(source);
    }
    if status.message().contains("no leader") {
        return Failure::from_listener(Cause::NoLeader, "it has no leader");
    }
    let detail = format!("{:?}: {}", status.code(), shortened(status.message(), 400));
    Failure::from_listener(Cause::Protocol, detail)
}
