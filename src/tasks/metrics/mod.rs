//! Prometheus metrics and health checks, over plain HTTP.

mod page;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpSocket, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::agent::Handle;

const PURPOSE: &str = "metrics";
/// The oldest connection makes way for a new one, so idle sockets cannot lock a scraper out.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Follows `metrics.listen`, and never returns.
pub async fn serve(handle: Arc<Handle>) {
    let mut configs = handle.config.subscribe();
    loop {
        let wanted = |config: &Option<Arc<crate::config::Config>>| config.as_ref()?.quorum.metrics;
        let socket = wanted(&configs.borrow_and_update());
        tokio::select! {
            _ = configs.wait_for(|config| wanted(config) != socket) => {}
            () = accept(&handle, socket) => {}
        }
        handle.note_problem(PURPOSE, None);
    }
}

async fn accept(handle: &Arc<Handle>, socket: Option<SocketAddr>) {
    let Some(socket) = socket else {
        return std::future::pending().await;
    };
    let bind = || {
        let listener = if socket.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        listener.set_reuseaddr(true)?;
        listener.bind(socket).and_then(|()| listener.listen(128))
    };
    let listener = handle.listen(PURPOSE, bind).await;
    let (mut connections, mut oldest_first) = (JoinSet::new(), std::collections::VecDeque::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        oldest_first.push_back(connections.spawn(converse(stream, handle.clone())));
        oldest_first.retain(|connection| !connection.is_finished());
        oldest_first
            .drain(..oldest_first.len().saturating_sub(MAX_CONNECTIONS))
            .for_each(|it| it.abort());
    }
}

async fn converse(stream: TcpStream, handle: Arc<Handle>) {
    let service =
        service_fn(|request| std::future::ready(Ok::<_, Infallible>(respond(&handle, &request))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(stream), service);
    timeout(CONNECTION_LIFETIME, connection).await.ok();
}

fn respond(handle: &Handle, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    // Anyone may ask, so the answer has the code and none of the addresses in the message.
    let blocker = handle
        .status
        .borrow()
        .blocker
        .as_ref()
        .map(|blocker| blocker.code);
    let (code, text) = match (request.uri().path(), blocker) {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, String::new())
        }
        ("/metrics", _) => (StatusCode::OK, page::render(handle)),
        ("/healthz" | "/readyz", _) if !handle.is_alive() => (
            StatusCode::SERVICE_UNAVAILABLE,
            "the agent is stuck\n".to_owned(),
        ),
        ("/readyz", Some(code)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{code}\n")),
        ("/healthz" | "/readyz", _) => (StatusCode::OK, "ok\n".to_owned()),
        _ => (
            StatusCode::NOT_FOUND,
            "the paths are /metrics, /healthz and /readyz\n".to_owned(),
        ),
    };
    let kind = if request.uri().path() == "/metrics" {
        OPEN_METRICS
    } else {
        "text/plain; charset=utf-8"
    };
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}
