//! quorumd's own methods.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use prost::Message;
use tonic::Status;

use super::{Messages, access::Method, backup, decode, single, stopping};
use crate::{
    agent::Handle,
    model::Operation,
    plan::Answer,
    rpc::proto::quorumd::{Outcome, StatusReply, StatusRequest},
    support,
};

pub async fn serve(handle: &Handle, method: Method, request: Bytes) -> Result<Messages, Status> {
    Ok(match method {
        Method::Describe => single(
            handle
                .describe(&decode(request)?)
                .ok_or_else(|| Status::unavailable("the agent is starting"))?,
        ),
        Method::Found => single(Outcome {
            message: order(handle, Operation::Bootstrap).await?,
        }),
        Method::Leave => single(Outcome {
            message: order(handle, Operation::Leave).await?,
        }),
        Method::GuardedReboot => {
            owns_machine(handle)?;
            single(Outcome {
                message: order(handle, Operation::Reboot).await?,
            })
        }
        Method::Snapshot => backup::send(handle, decode(request)?).await?,
        Method::ListSnapshots => single(backup::list(handle).await),
        Method::Recover => single(Outcome {
            message: backup::recover(handle, decode(request)?).await?,
        }),
        Method::Support => {
            let files = support::collect(&handle.paths, Some(handle)).await;
            stream::iter(files)
                .map(|file| Ok(file.encode_to_vec().into()))
                .boxed()
        }
        _ => {
            if decode::<StatusRequest>(request)?.fresh {
                handle.look_again().await;
            }
            let json = serde_json::to_string(&**handle.status.borrow());
            single(StatusReply {
                json: json.map_err(|error| Status::internal(error.to_string()))?,
            })
        }
    })
}

pub fn owns_machine(handle: &Handle) -> Result<(), Status> {
    let refusal = || {
        Status::failed_precondition(
            "this agent was not started with --owns-machine, so it leaves the machine alone",
        )
    };
    handle.owns_machine.then_some(()).ok_or_else(refusal)
}

/// Has the planner carry out an operator's command.
pub async fn order(handle: &Handle, operation: Operation) -> Result<String, Status> {
    outcome(handle.order(operation).await)
}

pub fn outcome(answer: Option<Answer>) -> Result<String, Status> {
    match answer.ok_or_else(stopping)? {
        Answer::Done(message) => Ok(message),
        Answer::AlreadyExists(message) => Err(Status::already_exists(message)),
        Answer::NotFound(message) => Err(Status::not_found(message)),
        Answer::Refused(message) => Err(Status::failed_precondition(message)),
    }
}
