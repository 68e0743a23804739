//! Calls that go straight to this node's etcd, since none of them changes who votes or pauses a
//! member.

use futures_util::{StreamExt, TryStreamExt};
use tonic::Status;

use crate::{
    api::{backup, messages::Messages, method::Call, node::Node},
    etcd::admin,
    model::{Member, Release, Version},
    rpc::proto::{
        etcd::{self as pb, alarm_request, downgrade_request::Action},
        machine::{
            Data, Empty, EtcdAlarm, EtcdAlarmResponse, EtcdClusterDowngrade, EtcdDowngrade,
            EtcdDowngradeRequest, EtcdDowngradeResponse, EtcdMemberListResponse, EtcdMembers,
            EtcdStatus, EtcdStatusResponse, etcd_alarm, etcd_members, etcd_status,
        },
    },
};

/// A learner, a spare and a member without quorum answer from what the agent knows.
pub async fn members(call: Call, _: Empty) -> Result<EtcdMemberListResponse, Status> {
    let known = &call.node.view.status().members;
    let members = match ask_for_members(&call.node).await {
        Ok(members) => members,
        Err(failure) if known.is_empty() => return Err(failure),
        Err(_) => known.iter().map(|row| as_known(&row.member)).collect(),
    };
    let names = members.iter().map(|member| member.hostname.clone());
    let list = EtcdMembers {
        names: names.collect(),
        members,
    };
    Ok(EtcdMemberListResponse {
        messages: vec![list],
    })
}

async fn ask_for_members(node: &Node) -> Result<Vec<etcd_members::Member>, Status> {
    let listed = admin::members(&node.etcd.connect().await?).await?;
    let members = listed.into_iter().map(|member| etcd_members::Member {
        id: member.id,
        hostname: member.name,
        peer_urls: member.peer_urls,
        client_urls: member.client_urls,
        is_learner: member.is_learner,
    });
    Ok(members.collect())
}

fn as_known(member: &Member) -> etcd_members::Member {
    etcd_members::Member {
        id: member.id.0,
        hostname: member.name.clone(),
        peer_urls: member.peer_urls.iter().map(|url| url.0.clone()).collect(),
        client_urls: member.client_urls.iter().map(|url| url.0.clone()).collect(),
        is_learner: member.learner,
    }
}

pub async fn status(call: Call, _: Empty) -> Result<EtcdStatusResponse, Status> {
    let status = admin::status(&call.node.etcd.connect().await?).await?;
    let member = etcd_status::Member {
        member_id: status.header.unwrap_or_default().member_id,
        protocol_version: status.version,
        db_size: status.db_size,
        db_size_in_use: status.db_size_in_use,
        leader: status.leader,
        raft_index: status.raft_index,
        raft_term: status.raft_term,
        raft_applied_index: status.raft_applied_index,
        errors: status.errors,
        is_learner: status.is_learner,
        storage_version: status.storage_version,
    };
    Ok(EtcdStatusResponse {
        messages: vec![EtcdStatus {
            member_status: Some(member),
        }],
    })
}

pub async fn list_alarms(call: Call, _: Empty) -> Result<EtcdAlarmResponse, Status> {
    let etcd = call.node.etcd.connect().await?;
    Ok(alarm_response(&admin::alarms(&etcd).await?))
}

/// Answers with the alarms that were raised.
pub async fn disarm_alarms(call: Call, _: Empty) -> Result<EtcdAlarmResponse, Status> {
    let etcd = call.node.etcd.connect().await?;
    let alarms = admin::alarms(&etcd).await?;
    for alarm in &alarms {
        admin::change_alarm(&etcd, alarm_request::Action::Deactivate, *alarm).await?;
    }
    Ok(alarm_response(&alarms))
}

fn alarm_response(alarms: &[pb::alarm_response::Alarm]) -> EtcdAlarmResponse {
    let alarms = alarms.iter().map(|raised| etcd_alarm::Alarm {
        member_id: raised.member_id,
        alarm: raised.alarm,
    });
    EtcdAlarmResponse {
        messages: vec![EtcdAlarm {
            member_alarms: alarms.collect(),
        }],
    }
}

pub async fn validate_downgrade(
    call: Call,
    request: EtcdDowngradeRequest,
) -> Result<EtcdDowngradeResponse, Status> {
    check_downgrade_target(&request.version)?;
    downgrade(&call.node, Action::Validate, request.version).await
}

pub async fn enable_downgrade(
    call: Call,
    request: EtcdDowngradeRequest,
) -> Result<EtcdDowngradeResponse, Status> {
    check_downgrade_target(&request.version)?;
    downgrade(&call.node, Action::Enable, request.version).await
}

pub async fn cancel_downgrade(call: Call, _: Empty) -> Result<EtcdDowngradeResponse, Status> {
    downgrade(&call.node, Action::Cancel, String::new()).await
}

fn check_downgrade_target(text: &str) -> Result<(), Status> {
    if let Some(Version { release, .. }) = Version::parse(&format!("{text}.0"))
        && release.to_string() == text
        && release >= Release::v3(5)
    {
        return Ok(());
    }
    Err(Status::invalid_argument(
        "the version must be MAJOR.MINOR, and 3.5 or later",
    ))
}

async fn downgrade(
    node: &Node,
    action: Action,
    version: String,
) -> Result<EtcdDowngradeResponse, Status> {
    let reply = admin::downgrade(&node.etcd.connect().await?, action, version).await?;
    let cluster = EtcdClusterDowngrade {
        cluster_version: reply.version,
    };
    Ok(EtcdDowngradeResponse {
        messages: vec![EtcdDowngrade {
            cluster_downgrade: Some(cluster),
        }],
    })
}

/// Passes the snapshot on piece by piece, at the caller's pace. etcd ends it with the hash.
pub async fn snapshot(call: Call, _: Empty) -> Result<Messages<Data>, Status> {
    let snapshot = backup::take(&call.node).await?;
    let pieces = snapshot.pieces.map_ok(|bytes| Data {
        bytes: bytes.into(),
    });
    Ok(pieces.err_into().boxed())
}
