//! quorumd's own methods, apart from those for snapshots.

use futures_util::{StreamExt, stream};
use tonic::Status;

use super::{messages::Messages, method::Call};
use crate::{
    agent::{
        channels::{PeerCall, REPORT_FORMAT},
        wall_millis,
    },
    model::Operation,
    net::Host,
    rpc::proto::quorumd::{
        BootstrapRequest, DescribeRequest, Description, LeaveRequest, Outcome, RebootRequest,
        StatusReply, StatusRequest, SupportFile, SupportRequest,
    },
    support::{self, AgentState},
};

/// Gives another agent this node's report, and takes its address as a hint for discovery.
pub async fn describe(call: Call, request: DescribeRequest) -> Result<Description, Status> {
    if let Some(Host::Address(address)) = Host::parse_node(&request.address) {
        call.node.callers.note(PeerCall {
            address,
            has_news: request.has_news,
        });
    }
    let report = call.node.view.report.borrow();
    let Some(report) = report.as_ref() else {
        return Err(Status::unavailable("the agent is starting"));
    };
    Ok(Description {
        format: REPORT_FORMAT,
        report: to_json(report)?.into_bytes(),
        clock: wall_millis(),
    })
}

pub async fn status(call: Call, request: StatusRequest) -> Result<StatusReply, Status> {
    let node = &call.node;
    if request.fresh {
        node.view.liveness.wait_for_fresh_status(&node.wake).await;
    }
    let json = to_json(&*node.view.status())?;
    Ok(StatusReply { json })
}

pub async fn bootstrap(call: Call, _: BootstrapRequest) -> Result<Outcome, Status> {
    let message = call.node.operate(Operation::Bootstrap).await?;
    Ok(Outcome { message })
}

pub async fn leave(call: Call, _: LeaveRequest) -> Result<Outcome, Status> {
    let message = call.node.operate(Operation::Leave).await?;
    Ok(Outcome { message })
}

/// Unlike Talos's reboot, this one waits for the cluster's turn.
pub async fn reboot(call: Call, _: RebootRequest) -> Result<Outcome, Status> {
    call.node.machine.check_owned()?;
    let message = call.node.operate(Operation::Reboot).await?;
    Ok(Outcome { message })
}

pub async fn support(call: Call, _: SupportRequest) -> Result<Messages<SupportFile>, Status> {
    let node = &call.node;
    let log = node.view.log.items();
    let agent = AgentState {
        status: node.view.status(),
        config: node.view.config(),
        log: log.into_iter().map(|(_, line)| line).collect(),
        owns_machine: node.machine.is_owned,
    };
    let files = support::collect(&node.machine.paths, Some(agent)).await;
    Ok(stream::iter(files).map(Ok).boxed())
}

fn to_json(value: &impl serde::Serialize) -> Result<String, Status> {
    serde_json::to_string(value).map_err(|error| Status::internal(error.to_string()))
}
