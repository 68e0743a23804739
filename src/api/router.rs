//! Checks a call's roles and limits, and sends it to its method here or on other nodes.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use tonic::{Status, Streaming, body::Body, metadata::MetadataMap, server::Grpc};

use super::{
    Input, Messages,
    access::{Caller, Method},
    backup, forward, own, talos,
};
use crate::{agent::Handle, config, rpc::Raw};

const MAX_REQUEST: usize = 64 << 10;
/// For each message of a snapshot that is uploaded.
const MAX_PIECE: usize = 1 << 20;
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Operators' calls in progress, streams included. Other agents' calls are not counted, so they always get through.
static CALLS: Semaphore = Semaphore::const_new(256);
/// Configs in progress, of up to 4 MiB each: from operators, and from nodes. A call that is forwarded holds one of each.
static UPLOADS: [Semaphore; 2] = [const { Semaphore::const_new(2) }; 2];

/// The call counts until the result is dropped.
pub fn count_call() -> Result<SemaphorePermit<'static>, Status> {
    CALLS.try_acquire().map_err(|_| busy())
}

fn busy() -> Status {
    Status::resource_exhausted("too many calls are in progress; try again")
}

pub async fn route(handle: Arc<Handle>, caller: Caller, request: Request<Body>) -> Response<Body> {
    admit(handle, caller, request)
        .await
        .unwrap_or_else(Status::into_http)
}

async fn admit(
    handle: Arc<Handle>,
    caller: Caller,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let unknown = || {
        Status::unimplemented(
            "this node runs quorumd, not Talos: it manages etcd, and has no such method",
        )
    };
    let method = Method::at(request.uri().path()).ok_or_else(unknown)?;
    let is_forwarded = caller.is_node();
    let caller = caller.acting_for(&MetadataMap::from_headers(request.headers().clone()));
    caller
        .may_call(method, handle.in_maintenance())
        .map_err(Status::permission_denied)?;

    // The local socket is the way in when everything else is taken.
    let mut call = (method != Method::Describe && caller.reached.is_some())
        .then(count_call)
        .transpose()?;
    if method == Method::EtcdRecover {
        let service = tower::service_fn(move |request: tonic::Request<Streaming<Bytes>>| {
            let (metadata, _, messages) = request.into_parts();
            let input = Input::Stream(Arc::new(Mutex::new(Some(messages.boxed()))));
            answer(
                handle.clone(),
                caller.clone(),
                method,
                metadata,
                input,
                call.take(),
            )
        });
        return Ok(Grpc::new(Raw)
            .max_decoding_message_size(MAX_PIECE)
            .streaming(service, request)
            .await);
    }
    let is_upload = method == Method::ApplyConfiguration;
    let turn = timeout(
        REQUEST_TIMEOUT,
        UPLOADS[usize::from(is_forwarded)].acquire(),
    );
    let _upload = if is_upload {
        Some(turn.await.map_err(|_| busy())?)
    } else {
        None
    };
    let limit = MAX_REQUEST + if is_upload { config::MAX_BYTES } else { 0 };

    let (head, body) = request.into_parts();
    let body = timeout(REQUEST_TIMEOUT, Limited::new(body, limit).collect()).await;
    let body =
        body.map_err(|_| Status::deadline_exceeded("the request did not arrive within 30 s"))?;
    let body = body.map_err(|_| {
        Status::invalid_argument(format!(
            "the request broke off, or is over {} KiB",
            limit >> 10
        ))
    })?;

    let service = tower::service_fn(move |request: tonic::Request<Bytes>| {
        let (metadata, _, request) = request.into_parts();
        answer(
            handle.clone(),
            caller.clone(),
            method,
            metadata,
            Input::One(request),
            call.take(),
        )
    });
    let request = Request::from_parts(head, Full::new(body.to_bytes()));
    Ok(Grpc::new(Raw)
        .max_decoding_message_size(limit)
        .server_streaming(service, request)
        .await)
}

async fn answer(
    handle: Arc<Handle>,
    caller: Caller,
    method: Method,
    metadata: MetadataMap,
    input: Input,
    call: Option<SemaphorePermit<'static>>,
) -> Result<tonic::Response<Messages>, Status> {
    let messages = forward::dispatch(handle, caller, method, &metadata, input).await?;
    Ok(tonic::Response::new(
        messages.inspect(move |_| _ = &call).boxed(),
    ))
}

/// For a call whose roles have been checked.
pub async fn serve_here(
    handle: Arc<Handle>,
    caller: &Caller,
    method: Method,
    input: Input,
) -> Result<Messages, Status> {
    let Input::One(request) = input else {
        return backup::receive(&handle, input.into_messages()?)
            .await
            .map(talos::item);
    };
    match method.is_talos() {
        true => talos::serve(handle, caller, method, request).await,
        false => own::serve(&handle, method, request).await,
    }
}
