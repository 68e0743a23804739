//! `GET` over HTTP/1.1, which is all that etcd's peer port speaks.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tonic::body::Body;

use super::dial::{Target, answered, broken};
use crate::model::{Cause, Failure};

const MAX_PAGE: usize = 1 << 20;

/// Keeps its connection to one target for as long as that answers, since a handshake costs both
/// ends far more than a page.
#[derive(Default)]
pub struct Pages {
    kept: Option<http1::SendRequest<Body>>,
}

impl Pages {
    pub async fn get(
        &mut self,
        target: &Target,
        tls: &Arc<ClientConfig>,
        path: &str,
    ) -> Result<Response<Bytes>, Failure> {
        // An error on the kept connection is not reported. Only a new connection shows why the
        // host does not answer, and whether anything still listens there.
        if let Some(sender) = self.kept.take()
            && let Ok(page) = self.ask(sender, target, path).await
        {
            return Ok(page);
        }

        let stream = TokioIo::new(target.dial(tls).await?);
        let (sender, connection) = http1::handshake(stream)
            .await
            .map_err(|error| broken(&error))?;
        tokio::spawn(connection);
        self.ask(sender, target, path).await
    }

    /// Keeps the connection if the page arrives.
    async fn ask(
        &mut self,
        mut sender: http1::SendRequest<Body>,
        target: &Target,
        path: &str,
    ) -> Result<Response<Bytes>, Failure> {
        let request = Request::get(path)
            .header(header::HOST, target.socket.to_string())
            .body(Body::empty())
            .map_err(|error| broken(&error))?;

        let response = async {
            sender.ready().await?;
            sender.send_request(request).await
        };
        let page = answered(path, read_page(response)).await?;

        self.kept = Some(sender);
        Ok(page)
    }
}

/// One `GET`, on a connection of its own.
pub async fn fetch(
    target: &Target,
    tls: &Arc<ClientConfig>,
    path: &str,
) -> Result<Response<Bytes>, Failure> {
    Pages::default().get(target, tls, path).await
}

/// Reads the whole body of a successful response, up to `MAX_PAGE`.
pub(super) async fn read_page(
    response: impl Future<Output = hyper::Result<Response<Incoming>>>,
) -> Result<Response<Bytes>, Failure> {
    let (head, body) = response.await.map_err(|error| broken(&error))?.into_parts();
    if !head.status.is_success() {
        return Err(Failure::from_listener(
            Cause::Protocol,
            format!("it answered HTTP {}", head.status),
        ));
    }

    let body = Limited::new(body, MAX_PAGE)
        .collect()
        .await
        .map_err(|error| broken(&*error))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}
