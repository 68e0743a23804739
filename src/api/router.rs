//! Checks a call's roles, and hands it to its method.

use std::sync::Arc;

use http::{Request, Response};
use tonic::{Status, body::Body, server::Grpc};
use tonic_prost::ProstCodec;

use super::access::{self, Caller};
use crate::{
    agent::Handle,
    model::Ask,
    plan::Answer,
    rpc::proto::quorumd::{self, BootstrapRequest, LeaveRequest, Outcome, StatusReply, StatusRequest},
};

const MAX_REQUEST: usize = 64 << 10;

pub async fn route(handle: Arc<Handle>, caller: Caller, request: Request<Body>) -> Response<Body> {
    let method = request.uri().path().to_owned();
    let Some(roles) = access::allowed(&method) else {
        return Status::unimplemented("this is quorumd, which manages etcd and has no such method").into_http();
    };
    if !caller.has_any(roles) {
        return Status::permission_denied(format!("this needs one of the roles {}", roles.join(", "))).into_http();
    }
    let handle = &*handle;
    match method.as_str() {
        quorumd::DESCRIBE => {
            let starting = || Status::unavailable("the agent is starting");
            unary(request, async |asked| handle.describe(&asked).ok_or_else(starting)).await
        }
        quorumd::STATUS => {
            let json = serde_json::to_string(&**handle.status.borrow()).map_err(|it| Status::internal(it.to_string()));
            unary(request, async |StatusRequest {}| Ok(StatusReply { json: json? })).await
        }
        quorumd::BOOTSTRAP => unary(request, async |BootstrapRequest {}| order(handle, Ask::Bootstrap).await).await,
        quorumd::LEAVE => unary(request, async |LeaveRequest {}| order(handle, Ask::Leave).await).await,
        _ => Status::internal("this method has roles and no handler").into_http(),
    }
}

async fn order(handle: &Handle, ask: Ask) -> Result<Outcome, Status> {
    match handle.order(ask).await {
        Some(Answer::Done(message)) => Ok(Outcome { message }),
        Some(Answer::AlreadyExists(message)) => Err(Status::already_exists(message)),
        Some(Answer::Refused(message)) => Err(Status::failed_precondition(message)),
        None => Err(Status::unavailable("the agent is stopping")),
    }
}

async fn unary<Q, R, F>(request: Request<Body>, method: impl FnOnce(Q) -> F) -> Response<Body>
where
    Q: prost::Message + Default + 'static,
    R: prost::Message + 'static,
    F: Future<Output = Result<R, Status>>,
{
    let mut method = Some(method);
    let service = tower::service_fn(move |request: tonic::Request<Q>| {
        let reply = method.take().map(|method| method(request.into_inner()));
        async { reply.ok_or_else(|| Status::internal("called twice"))?.await.map(tonic::Response::new) }
    });
    Grpc::new(ProstCodec::<R, Q>::default()).max_decoding_message_size(MAX_REQUEST).unary(service, request).await
}
