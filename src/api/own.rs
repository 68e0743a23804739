//! quorumd's own methods.

use bytes::Bytes;
use tonic::Status;

use super::{Messages, access::Method, decode, single, stopping};
use crate::{
    agent::Handle,
    model::Ask,
    plan::Answer,
    rpc::proto::quorumd::{Outcome, StatusReply},
};

pub async fn serve(handle: &Handle, method: Method, request: Bytes) -> Result<Messages, Status> {
    Ok(match method {
        Method::Describe => {
            single(handle.describe(&decode(request)?).ok_or_else(|| Status::unavailable("the agent is starting"))?)
        }
        Method::Found => single(Outcome { message: order(handle, Ask::Bootstrap).await? }),
        Method::Leave => single(Outcome { message: order(handle, Ask::Leave).await? }),
        _ => {
            let json = serde_json::to_string(&**handle.status.borrow());
            single(StatusReply { json: json.map_err(|error| Status::internal(error.to_string()))? })
        }
    })
}

/// Has the planner carry out an operator's command.
pub async fn order(handle: &Handle, ask: Ask) -> Result<String, Status> {
    match handle.order(ask).await.ok_or_else(stopping)? {
        Answer::Done(message) => Ok(message),
        Answer::AlreadyExists(message) => Err(Status::already_exists(message)),
        Answer::NotFound(message) => Err(Status::not_found(message)),
        Answer::Refused(message) => Err(Status::failed_precondition(message)),
    }
}
