//! Calls that change who votes or pause a member. The planner decides each of them.

use tonic::Status;

use crate::{
    api::{backup, method::Call},
    model::{MemberId, Operation},
    rpc::proto::{
        machine::{
            Bootstrap, BootstrapRequest, BootstrapResponse, Empty, EtcdDefragment,
            EtcdDefragmentResponse, EtcdForfeitLeadership, EtcdForfeitLeadershipResponse,
            EtcdLeaveCluster, EtcdLeaveClusterResponse, EtcdRemoveMemberById,
            EtcdRemoveMemberByIdRequest, EtcdRemoveMemberByIdResponse, ServiceRestart,
            ServiceRestartRequest, ServiceRestartResponse,
        },
        quorumd::{RecoverRequest, recover_request::Source},
    },
};

pub async fn bootstrap(call: Call, request: BootstrapRequest) -> Result<BootstrapResponse, Status> {
    if request.recover_etcd {
        // talosctl does not say how its upload ends, so any upload will do.
        let recovery = RecoverRequest {
            source: Some(Source::Uploaded(Vec::new())),
            skip_hash_check: request.recover_skip_hash_check,
            ..Default::default()
        };
        backup::recover(call, recovery).await?;
    } else {
        call.node.operate(Operation::Bootstrap).await?;
    }
    Ok(BootstrapResponse {
        messages: vec![Bootstrap {}],
    })
}

pub async fn leave(call: Call, _: Empty) -> Result<EtcdLeaveClusterResponse, Status> {
    call.node.operate(Operation::Leave).await?;
    Ok(EtcdLeaveClusterResponse {
        messages: vec![EtcdLeaveCluster {}],
    })
}

pub async fn remove(
    call: Call,
    request: EtcdRemoveMemberByIdRequest,
) -> Result<EtcdRemoveMemberByIdResponse, Status> {
    let member = MemberId(request.member_id);
    call.node.operate(Operation::Remove(member)).await?;
    Ok(EtcdRemoveMemberByIdResponse {
        messages: vec![EtcdRemoveMemberById {}],
    })
}

pub async fn forfeit(call: Call, _: Empty) -> Result<EtcdForfeitLeadershipResponse, Status> {
    let new_leader = call.node.operate(Operation::Forfeit).await?;
    Ok(EtcdForfeitLeadershipResponse {
        messages: vec![EtcdForfeitLeadership { member: new_leader }],
    })
}

pub async fn defragment(call: Call, _: Empty) -> Result<EtcdDefragmentResponse, Status> {
    call.node.operate(Operation::Defragment).await?;
    Ok(EtcdDefragmentResponse {
        messages: vec![EtcdDefragment {}],
    })
}

pub async fn restart(
    call: Call,
    request: ServiceRestartRequest,
) -> Result<ServiceRestartResponse, Status> {
    if request.id != "etcd" {
        return Err(Status::invalid_argument(
            "only the service etcd can be restarted",
        ));
    }
    let message = call.node.operate(Operation::Restart).await?;
    Ok(ServiceRestartResponse {
        messages: vec![ServiceRestart { resp: message }],
    })
}
