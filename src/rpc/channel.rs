//! gRPC and plain HTTP over a connection that is already verified. A channel never redials or balances.

use std::{
    error::Error,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::{Request, Response, Uri, uri::PathAndQuery};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite};
use tonic::{Status, Streaming, body::Body, client::Grpc};
use tonic_prost::ProstCodec;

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
        if let Some(role) = role {
            let leaf = stream
                .get_ref()
                .1
                .peer_certificates()
                .and_then(<[_]>::first);
            if !leaf.is_some_and(|leaf| pki::organizations(leaf).iter().any(|it| it == role)) {
                return Err(Failure::from_listener(
                    Cause::Protocol,
                    "its certificate is not a quorumd node's",
                ));
            }
        }
        // In TLS 1.3 a server refuses our certificate after the handshake. Reading first keeps its reason.
        answered("HTTP/2", async {
            stream
                .fill_buf()
                .await
                .map(drop)
                .map_err(|error| broken(&error))
        })
        .await?;
        Channel::over(stream, &format!("https://{}", target.socket)).await
    }

    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        origin: &str,
    ) -> Result<Channel, Failure> {
        let mut client = http2::Builder::new(TokioExecutor::new());
        // Pings end a call that has no deadline, such as a forwarded stream, when its peer goes silent.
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

    async fn grpc(&self) -> Result<Grpc<Channel>, Status> {
        let mut grpc = Grpc::with_origin(self.clone(), self.origin.clone());
        grpc.ready()
            .await
            .map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    pub async fn call<Q, R>(
        &self,
        method: &'static str,
        request: tonic::Request<Q>,
    ) -> Result<R, Status>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        let path = PathAndQuery::from_static(method);
        Ok(self
            .grpc()
            .await?
            .unary(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }

    /// Any call with one request, whether its reply is one message or a stream of them.
    pub async fn stream(
        &self,
        method: &'static str,
        request: tonic::Request<Bytes>,
    ) -> Result<Streaming<Bytes>, Status> {
        self.exchange(
            method,
            request.map(|message| stream::iter([message]).boxed()),
        )
        .await
    }

    /// Any call at all.
    pub async fn exchange(
        &self,
        method: &'static str,
        requests: tonic::Request<BoxStream<'static, Bytes>>,
    ) -> Result<Streaming<Bytes>, Status> {
        Ok(self
            .grpc()
            .await?
            .streaming(requests, PathAndQuery::from_static(method), Raw)
            .await?
            .into_inner())
    }

    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, Failure> {
        let request = Request::get(format!("{}{}", self.origin, path.trim_start_matches('/')))
            .body(Body::empty());
        answered(
            path,
            read_page(
                self.sender
                    .clone()
                    .send_request(request.map_err(|error| broken(&error))?),
            ),
        )
        .await
    }
}

impl tower::Service<Request<Body>> for Channel {
    type Response = Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Response<Incoming>>>;

    /// A generated client would turn an error from here into text. One from `call` keeps its cause.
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

/// The cause behind a failed call: the connection's own error if it broke, else what the server said.
pub fn failure_of(status: Status) -> Failure {
    match status.source() {
        Some(source) => broken(source),
        None if status.message().contains("no leader") => {
            Failure::from_listener(Cause::NoLeader, "it has no leader")
        }
        None => {
            let detail = format!("{:?}: {}", status.code(), shortened(status.message(), 400));
            Failure::from_listener(Cause::Protocol, detail)
        }
    }
}
