//! Prometheus metrics and health checks, over plain HTTP.

mod page;

use std::{convert::Infallible, future, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::watch,
    time::timeout,
};

use crate::{
    agent::channels::{Latest, Liveness},
    config::Config,
    counters::Counters,
    listen::{self, NewestTasks},
    pki::Credentials,
    status::Status,
    warnings::Warnings,
};

const PURPOSE: &str = "metrics";
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// What the pages are made from.
pub struct Sources {
    pub config: Latest<Config>,
    pub credentials: Latest<Credentials>,
    pub status: watch::Receiver<Arc<Status>>,
    pub liveness: Liveness,
    pub counters: Counters,
}

/// Follows `metrics.listen`, and never returns.
pub async fn serve(sources: Sources, warnings: Warnings) {
    let mut config = sources.config.clone();
    let sources = Arc::new(sources);
    loop {
        let socket = wanted_socket(config.borrow_and_update().as_deref());
        tokio::select! {
            _ = config.wait_for(|config| wanted_socket(config.as_deref()) != socket) => {}
            () = serve_on(socket, &sources, &warnings) => {}
        }
        warnings.clear(PURPOSE);
    }
}

fn wanted_socket(config: Option<&Config>) -> Option<SocketAddr> {
    config?.quorum.metrics.listen
}

async fn serve_on(socket: Option<SocketAddr>, sources: &Arc<Sources>, warnings: &Warnings) {
    let Some(socket) = socket else {
        return future::pending().await;
    };
    let listener = listen::bind_when_free(PURPOSE, warnings, || bind(socket)).await;
    let mut connections = NewestTasks::new(MAX_CONNECTIONS);
    loop {
        tokio::select! {
            stream = listen::accept(&listener) => connections.spawn(converse(stream, sources.clone())),
            () = connections.next_result() => {}
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(128)
}

async fn converse(stream: TcpStream, sources: Arc<Sources>) {
    let service =
        service_fn(|request| future::ready(Ok::<_, Infallible>(respond(&sources, &request))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(stream), service);
    timeout(CONNECTION_LIFETIME, connection).await.ok();
}

fn respond(sources: &Sources, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    let path = request.uri().path();
    let (code, text) = if [Method::GET, Method::HEAD].contains(request.method()) {
        page_at(path, sources)
    } else {
        (StatusCode::METHOD_NOT_ALLOWED, String::new())
    };
    let content_type = match path {
        "/metrics" => OPEN_METRICS,
        _ => PLAIN_TEXT,
    };

    let mut response = Response::new(Full::from(text));
    *response.status_mut() = code;
    let content_type = header::HeaderValue::from_static(content_type);
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, content_type);
    response
}

fn page_at(path: &str, sources: &Sources) -> (StatusCode, String) {
    let status = sources.liveness.as_of_now(&sources.status.borrow());
    match (path, &status.blocker) {
        ("/metrics", _) => (StatusCode::OK, page::render(sources)),
        ("/healthz" | "/readyz", _) if !sources.liveness.is_alive() => (
            StatusCode::SERVICE_UNAVAILABLE,
            "the agent is stuck\n".to_owned(),
        ),
        // Anyone may ask, so the answer has the code and none of the addresses in the message.
        ("/readyz", Some(blocker)) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{}\n", blocker.code),
        ),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok\n".to_owned()),
        _ => (
            StatusCode::NOT_FOUND,
            "the paths are /metrics, /healthz and /readyz\n".to_owned(),
        ),
    }
}
