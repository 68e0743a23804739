//! Calls that go straight to this node's etcd, since none of them changes who votes or pauses a member.

use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use tonic::{Request, Status};

use crate::{
    agent::Handle,
    api::Messages,
    backup::Snapshot,
    etcd::admin,
    model::{Release, Version},
    rpc::proto::{
        etcd::{self as pb, alarm_request, downgrade_request::Action},
        machine::{
            Data, EtcdAlarms, EtcdDowngrade, EtcdMembers, EtcdStatus, Name, etcd_alarms,
            etcd_members, etcd_status,
        },
    },
};

async fn ask<R: Message + Default + 'static>(
    handle: &Handle,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<R, Status> {
    admin::ask(&handle.etcd().await?, method, Request::new(request)).await
}

/// A learner, a spare and a member without quorum answer from what the agent knows.
pub async fn members(handle: &Handle) -> Result<EtcdMembers, Status> {
    let known: Vec<pb::Member> = handle
        .status
        .borrow()
        .members
        .iter()
        .map(|it| pb::Member::from(&it.member))
        .collect();
    let listed = match ask::<pb::MemberListResponse>(
        handle,
        "/etcdserverpb.Cluster/MemberList",
        pb::Ignored {},
    )
    .await
    {
        Ok(list) => list.members,
        Err(status) if known.is_empty() => return Err(status),
        Err(_) => known,
    };
    let member = |pb::Member {
                      id,
                      name,
                      peer_urls,
                      client_urls,
                      is_learner,
                  }| etcd_members::Member {
        id,
        hostname: name,
        peer_urls,
        client_urls,
        is_learner,
    };
    Ok(EtcdMembers {
        names: listed.iter().map(|it| it.name.clone()).collect(),
        members: listed.into_iter().map(member).collect(),
    })
}

impl From<&crate::model::Member> for pb::Member {
    fn from(member: &crate::model::Member) -> pb::Member {
        let [peer_urls, client_urls] = [&member.peer_urls, &member.client_urls]
            .map(|urls| urls.iter().map(|url| url.0.clone()).collect());
        pb::Member {
            id: member.id.0,
            name: member.name.clone(),
            peer_urls,
            client_urls,
            is_learner: member.learner,
        }
    }
}

pub async fn status(handle: &Handle) -> Result<EtcdStatus, Status> {
    let status = admin::status(&handle.etcd().await?).await?;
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
    Ok(EtcdStatus {
        member_status: Some(member),
    })
}

pub async fn alarms(handle: &Handle, disarms: bool) -> Result<EtcdAlarms, Status> {
    let (etcd, mut member_alarms) = (handle.etcd().await?, Vec::new());
    for alarm in admin::alarms(&etcd).await? {
        if disarms {
            admin::change_alarm(&etcd, alarm_request::Action::Deactivate, alarm).await?;
        }
        member_alarms.push(etcd_alarms::Alarm {
            member_id: alarm.member_id,
            alarm: alarm.alarm,
        });
    }
    Ok(EtcdAlarms { member_alarms })
}

pub async fn downgrade(
    handle: &Handle,
    action: Action,
    version: String,
) -> Result<EtcdDowngrade, Status> {
    let release = Version::parse(&format!("{version}.0"))
        .map(|it| it.release)
        .filter(|it| it.to_string() == version);
    if action != Action::Cancel && release.is_none_or(|release| release < Release::v3(5)) {
        return Err(Status::invalid_argument(
            "the version must be MAJOR.MINOR, and 3.5 or later",
        ));
    }
    let reply = admin::downgrade(&handle.etcd().await?, action, version).await?;
    Ok(EtcdDowngrade {
        cluster_version: Some(Name {
            name: reply.version,
        }),
    })
}

/// Passed on piece by piece, at the caller's pace. etcd ends it with the hash.
pub async fn snapshot(handle: &Handle) -> Result<Messages, Status> {
    let pieces = Snapshot::take(&handle.etcd().await?).await?.pieces;
    Ok(pieces
        .map_ok(|bytes| {
            Data {
                bytes: bytes.into(),
            }
            .encode_to_vec()
            .into()
        })
        .err_into()
        .boxed())
}
