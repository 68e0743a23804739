//! The calls that commands make to an agent.

use std::{error::Error, future::ready, time::Duration};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming, metadata::errors::InvalidMetadataValue};

use crate::{
    backup::{BackupError, Snapshot},
    bundle::{BundleError, Head, Pieces},
    config::{self, Config, Problem},
    disk::PIECE,
    model::{NodeId, Token},
    net::Host,
    rpc::{
        Channel, failure_of,
        proto::{
            machine::{
                ApplyConfigurationRequest, ApplyMode, Data, Empty, Time,
                machine_service_client::MachineServiceClient,
            },
            quorumd::{
                BootSlotRequest, BootstrapRequest, BundleHead, BundlePiece, ClosedPort,
                ConfigsRequest, Contents, FenceRequest, LeaveRequest, ListSnapshotsRequest,
                Outcome, PauseRequest, RebootRequest, RecoverRequest, RejoinRequest, ResumeRequest,
                SnapshotList, SnapshotPiece, SnapshotRequest, StatusRequest, SupportFile,
                SupportRequest, agent_client::AgentClient, snapshot_request::Source,
            },
        },
    },
    status,
};

const MAX_KUBECONFIG_PIECES: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The node's name cannot be put in a header.
    #[error(transparent)]
    NodeHeader(#[from] InvalidMetadataValue),
    /// The agent refused, or the connection broke.
    #[error("{}", .0.message())]
    Failed(Status),
    #[error("the agent's status cannot be read: {0}")]
    UnreadableStatus(#[from] serde_json::Error),
    #[error("the agent's config cannot be read: {0}")]
    UnreadableConfig(Problem),
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error(transparent)]
    Snapshot(#[from] BackupError),
}

/// One agent's status.
pub struct Reply {
    pub status: status::Status,
    /// The same as the agent sent it, so that a field from a later release is not lost.
    pub json: serde_json::Value,
    pub closed_ports: Vec<ClosedPort>,
}

/// What a node is to do with a config.
#[derive(Clone, Copy)]
pub enum Use {
    Check,
    /// Unless another config follows in that time, the earlier one comes back.
    TryFor(Duration),
    Keep,
}

impl CallError {
    /// The agent has answered, and has done nothing.
    pub fn is_refusal(&self) -> bool {
        matches!(self, CallError::Failed(status) if status.code() == tonic::Code::FailedPrecondition)
    }

    pub fn is_for_lack_of_room(&self) -> bool {
        matches!(self, CallError::Failed(status) if status.code() == tonic::Code::ResourceExhausted)
    }
}

/// The replies of a call that streams them.
pub type ReplyStream<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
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

    pub async fn status(&self, request: StatusRequest) -> Result<Reply, CallError> {
        let request = self.addressed(request)?;
        let reply = reply(self.agent().status(request).await)?;
        Ok(Reply {
            status: serde_json::from_str(&reply.json)?,
            json: serde_json::from_str(&reply.json)?,
            closed_ports: reply.closed_ports,
        })
    }

    pub async fn pause(&self, length: Duration) -> Result<Outcome, CallError> {
        let seconds = length.as_secs();
        let request = self.addressed(PauseRequest { seconds })?;
        reply(self.agent().pause(request).await)
    }

    pub async fn resume(&self) -> Result<Outcome, CallError> {
        let request = self.addressed(ResumeRequest {})?;
        reply(self.agent().resume(request).await)
    }

    pub async fn rejoin(&self) -> Result<Outcome, CallError> {
        let request = self.addressed(RejoinRequest {})?;
        reply(self.agent().rejoin(request).await)
    }

    pub async fn fence(&self, NodeId(restorer): NodeId) -> Result<Outcome, CallError> {
        let request = self.addressed(FenceRequest { restorer })?;
        reply(self.agent().fence(request).await)
    }

    /// The config in force and then, if that has yet to pass, the last one that did.
    pub async fn configs(&self) -> Result<Vec<Config>, CallError> {
        let request = self.addressed(ConfigsRequest {})?;
        let mut agent = self
            .agent()
            .max_decoding_message_size(2 * config::MAX_BYTES);
        let files = reply_stream(agent.configs(request).await)?;
        files
            .take(2)
            .map(|file| {
                let text = file.map_err(CallError::Failed)?.text;
                Config::parse_kept(&text).map_err(CallError::UnreadableConfig)
            })
            .try_collect()
            .await
    }

    pub async fn give(&self, config: &Config, purpose: Use) -> Result<(), CallError> {
        let mut request = ApplyConfigurationRequest {
            data: config.text.expose().to_vec(),
            mode: ApplyMode::NoReboot.into(),
            dry_run: matches!(purpose, Use::Check),
            try_mode_timeout: None,
        };
        if let Use::TryFor(length) = purpose {
            request.set_mode(ApplyMode::Try);
            request.try_mode_timeout = Some(Time {
                seconds: length.as_secs().cast_signed(),
                nanos: 0,
            });
        }
        let request = self.addressed(request)?;
        let mut machine = self.channel.client(MachineServiceClient::with_origin);
        reply(machine.apply_configuration(request).await)?;
        Ok(())
    }

    /// A gzipped tar that has the file.
    pub async fn kubeconfig(&self) -> Result<Vec<u8>, CallError> {
        let request = self.addressed(Empty {})?;
        let mut machine = self.channel.client(MachineServiceClient::with_origin);
        let pieces = reply_stream(machine.kubeconfig(request).await)?;
        let bytes = pieces
            .take(MAX_KUBECONFIG_PIECES)
            .map_ok(|piece| piece.bytes);
        bytes.try_concat().await.map_err(CallError::Failed)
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

    pub async fn snapshot(&self, source: Option<Source>) -> Result<Snapshot, CallError> {
        let request = self.addressed(SnapshotRequest { source })?;
        let pieces = reply_stream(self.agent().snapshot(request).await)?;
        Ok(Snapshot::received(pieces).await?)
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

    pub async fn check_bundle(&self, head: &Head) -> Result<Outcome, CallError> {
        let request = self.addressed(BundleHead {
            manifest: head.manifest.clone(),
            signature: head.signature.clone(),
        })?;
        reply(self.agent().check_bundle(request).await)
    }

    /// If the bundle cannot be read, the node finds it cut short. The error then names the cause.
    pub async fn write_slot(&self, pieces: Pieces) -> Result<Outcome, CallError> {
        let (messages, failure) = until_failure(pieces, |bytes| BundlePiece { bytes });
        let result = reply(self.agent().write_slot(self.addressed(messages)?).await);
        failure.or(result)
    }

    /// If the snapshot cannot be read, the node finds it cut short. The error then names the cause.
    pub async fn verify_snapshot(&self, snapshot: Snapshot) -> Result<Contents, CallError> {
        let Snapshot { size, pieces } = snapshot;
        let (messages, failure) = until_failure(pieces, move |bytes| SnapshotPiece { bytes, size });
        let result = reply(
            self.agent()
                .verify_snapshot(self.addressed(messages)?)
                .await,
        );
        failure.or(result)
    }

    pub async fn boot_slot(&self, Token(image): Token) -> Result<Outcome, CallError> {
        let request = self.addressed(BootSlotRequest { image })?;
        reply(self.agent().boot_slot(request).await)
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

/// What has ended an upload early, if anything has.
struct UploadFailure<E>(mpsc::UnboundedReceiver<E>);

impl<E: Into<CallError>> UploadFailure<E> {
    fn or<T>(mut self, result: Result<T, CallError>) -> Result<T, CallError> {
        match self.0.try_recv() {
            Ok(error) => Err(error.into()),
            Err(_) => result,
        }
    }
}

/// The messages of an upload. gRPC gives a caller no way to end one with an error.
fn until_failure<M: Send + 'static, E: Send + 'static>(
    pieces: BoxStream<'static, Result<Bytes, E>>,
    message: impl Fn(Vec<u8>) -> M + Send + 'static,
) -> (BoxStream<'static, M>, UploadFailure<E>) {
    let (failures, failure) = mpsc::unbounded_channel();
    let good_pieces = pieces.scan(failures, |failures, piece| {
        ready(piece.map_err(|error| failures.send(error)).ok())
    });
    let chunks = good_pieces
        .flat_map(|piece| stream::iter(Vec::from_iter(piece.chunks(PIECE).map(<[u8]>::to_vec))));
    (chunks.map(message).boxed(), UploadFailure(failure))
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

/// Gives a missing method and a broken connection a message that says why. Only the latter has a
/// source.
fn explained(status: Status) -> Status {
    if status.code() == tonic::Code::Unimplemented {
        return Status::unimplemented(
            "its agent is of an earlier release, which cannot do this. Upgrade it first.",
        );
    }
    if status.source().is_none() {
        return status;
    }
    let detail = failure_of(status).detail;
    Status::unavailable(format!("the connection to the agent broke: {detail}"))
}
