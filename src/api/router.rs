//! Checks a call's roles and limits, reads its request, and hands it to the forwarder.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use tokio::time::timeout;
use tonic::{Status, Streaming, body::Body, metadata::MetadataMap, server::Grpc};

use super::{
    access::Caller,
    forward,
    limits::{self, MAX_PIECE, MAX_REQUEST, Permit, REQUEST_TIMEOUT},
    messages::{Encoded, Input, holding},
    method::{Call, Method, Shape, Traffic},
    node::Node,
    revocation::Revocation,
    table,
};
use crate::{
    config,
    rpc::{Raw, while_read},
};

pub async fn route(node: Arc<Node>, caller: Caller, request: Request<Body>) -> Response<Body> {
    admit(node, caller, request)
        .await
        .unwrap_or_else(Status::into_http)
}

async fn admit(
    node: Arc<Node>,
    caller: Caller,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let Some(method) = table::method_at(request.uri().path()) else {
        return Err(Status::unimplemented(
            "this node runs quorumd, not Talos: it manages etcd, and has no such method",
        ));
    };
    let is_from_node = caller.is_node();
    let caller = caller.acting_for(&MetadataMap::from_headers(request.headers().clone()));
    method.check_access(&caller, node.view.in_maintenance())?;

    // The local socket is not counted, since it is the way in when everything else is taken.
    let is_counted = method.traffic != Traffic::Peer && !caller.is_local();
    let permit = if is_counted {
        Some(Arc::new(limits::count_call()?))
    } else {
        None
    };
    let admitted = Admitted {
        method,
        call: Call { node, caller },
        permit,
    };

    if method.shape == Shape::Upload {
        return Ok(admitted.answer_stream(request).await);
    }
    if method.traffic == Traffic::Config {
        let _permit = limits::count_config(is_from_node).await?;
        let limit = MAX_REQUEST + config::MAX_BYTES;
        return admitted.answer_one(request, limit).await;
    }
    admitted.answer_one(request, MAX_REQUEST).await
}

/// A call that may go ahead.
#[derive(Clone)]
struct Admitted {
    method: &'static Method,
    call: Call,
    /// Held until the last message of the reply has gone. It is shared because tonic wants a
    /// service that could be called again.
    permit: Option<Arc<Permit>>,
}

impl Admitted {
    /// For a request of one message, of up to `limit` bytes.
    async fn answer_one(
        self,
        request: Request<Body>,
        limit: usize,
    ) -> Result<Response<Body>, Status> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, Full::new(read_body(body, limit).await?));

        let service = tower::service_fn(move |request: tonic::Request<Bytes>| {
            self.clone().answer(request.map(Input::One))
        });
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(limit);
        Ok(grpc.server_streaming(service, request).await)
    }

    async fn answer_stream(self, request: Request<Body>) -> Response<Body> {
        let service = tower::service_fn(move |request: tonic::Request<Streaming<Bytes>>| {
            let revocation = self.call.caller.revocation.clone();
            let request =
                request.map(|messages| Input::stream(unless_revoked(messages.boxed(), revocation)));
            self.clone().answer(request)
        });
        let mut grpc = Grpc::new(Raw).max_decoding_message_size(MAX_PIECE);
        grpc.streaming(service, request).await
    }

    async fn answer(
        self,
        request: tonic::Request<Input>,
    ) -> Result<tonic::Response<Encoded>, Status> {
        // This comes after the request has been read, which a caller can put off.
        let revocation = self.call.caller.revocation.clone();
        revocation.check()?;

        let (metadata, _, input) = request.into_parts();
        let reply = forward::dispatch(self.method, self.call, &metadata, input).await?;
        let mut reply = holding(reply, self.permit);
        if self.method.shape == Shape::Download {
            reply = while_read(reply, limits::UNREAD_TIMEOUT);
            reply = unless_revoked(reply, revocation);
        }
        Ok(tonic::Response::new(reply))
    }
}

fn unless_revoked(messages: Encoded, revocation: Revocation) -> Encoded {
    let checked = move |message| revocation.check().and(message);
    messages.map(checked).boxed()
}

async fn read_body(body: Body, limit: usize) -> Result<Bytes, Status> {
    match timeout(REQUEST_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(_)) => Err(Status::invalid_argument(format!(
            "the request broke off, or is over {} KiB",
            limit >> 10
        ))),
        Err(_) => Err(Status::deadline_exceeded(
            "the request did not arrive within 30 s",
        )),
    }
}
