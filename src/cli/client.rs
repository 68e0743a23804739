//! The calls that commands make to an agent.

use std::error::Error;

use futures_util::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, metadata::errors::InvalidMetadataValue};

use crate::{
    net::Host,
    rpc::{
        Channel, failure_of,
        proto::{
            machine::{Data, machine_service_client::MachineServiceClient},
            quorumd::{
                BootstrapRequest, LeaveRequest, ListSnapshotsRequest, Outcome, RebootRequest,
                RecoverRequest, SnapshotList, SnapshotPiece, SnapshotRequest, StatusReply,
                StatusRequest, SupportFile, SupportRequest, agent_client::AgentClient,
            },
        },
    },
};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The node's name cannot be put in a header.
    #[error(transparent)]
    NodeHeader(#[from] InvalidMetadataValue),
    /// The agent refused, or the connection broke.
    #[error("{}", .0.message())]
    Failed(Status),
}

impl CallError {
    pub fn is_for_lack_of_room(&self) -> bool {
        matches!(self, CallError::Failed(status) if status.code() == tonic::Code::ResourceExhausted)
    }
}

/// The replies of a call that streams them.
pub type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

pub struct Connection {
    channel: Channel,
    /// The node that the other end is to pass calls on to.
    forward_to: Option<Host>,
}

impl Connection {
    pub fn direct(channel: Channel) -> Connection {
        Connection {
            channel,
            forward_to: None,
        }
    }

    pub fn forwarded(channel: Channel, node: Host) -> Connection {
        Connection {
            channel,
            forward_to: Some(node),
        }
    }

    pub async fn status(&self, request: StatusRequest) -> Result<StatusReply, CallError> {
        let request = self.addressed(request)?;
        reply(self.agent().status(request).await)
    }

    pub async fn bootstrap(&self) -> Result<Outcome, CallError> {
        let request = self.addressed(BootstrapRequest {})?;
        reply(self.agent().bootstrap(request).await)
    }

    pub async fn leave(&self) -> Result<Outcome, CallError> {
        let request = self.addressed(LeaveRequest {})?;
        reply(self.agent().leave(request).await)
    }

    pub async fn reboot(&self) -> Result<Outcome, CallError> {
        let request = self.addressed(RebootRequest {})?;
        reply(self.agent().reboot(request).await)
    }

    pub async fn recover(&self, request: RecoverRequest) -> Result<Outcome, CallError> {
        let request = self.addressed(request)?;
        reply(self.agent().recover(request).await)
    }

    pub async fn list_snapshots(&self) -> Result<SnapshotList, CallError> {
        let request = self.addressed(ListSnapshotsRequest {})?;
        reply(self.agent().list_snapshots(request).await)
    }

    pub async fn snapshot(
        &self,
        request: SnapshotRequest,
    ) -> Result<ReplyStream<SnapshotPiece>, CallError> {
        let request = self.addressed(request)?;
        reply_stream(self.agent().snapshot(request).await)
    }

    pub async fn support(&self) -> Result<ReplyStream<SupportFile>, CallError> {
        let request = self.addressed(SupportRequest {})?;
        reply_stream(self.agent().support(request).await)
    }

    /// Sends the snapshot that the next recovery is to use.
    pub async fn upload_snapshot(
        &self,
        pieces: impl Stream<Item = Data> + Send + 'static,
    ) -> Result<(), CallError> {
        let request = self.addressed(pieces)?;
        let mut machine = self.channel.client(MachineServiceClient::with_origin);
        reply(machine.etcd_recover(request).await)?;
        Ok(())
    }

    fn agent(&self) -> AgentClient<Channel> {
        self.channel.client(AgentClient::with_origin)
    }

    /// A request that names the node, if the other end has to forward it.
    fn addressed<T>(&self, message: T) -> Result<Request<T>, CallError> {
        let mut request = Request::new(message);
        if let Some(node) = &self.forward_to {
            request
                .metadata_mut()
                .insert("node", node.to_string().parse()?);
        }
        Ok(request)
    }
}

fn reply<T>(result: Result<Response<T>, Status>) -> Result<T, CallError> {
    match result {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(CallError::Failed(explained(status))),
    }
}

fn reply_stream<T: Send + 'static>(
    result: Result<Response<Streaming<T>>, Status>,
) -> Result<ReplyStream<T>, CallError> {
    let replies = reply(result)?;
    Ok(replies.map_err(explained).boxed())
}

/// Gives a broken connection a message that says why. Only such a status has a source.
fn explained(status: Status) -> Status {
    if status.source().is_none() {
        return status;
    }
    let detail = failure_of(status).detail;
    Status::unavailable(format!("the connection to the agent broke: {detail}"))
}
