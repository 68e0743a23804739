//! Calls that go straight to this node's etcd, since none of them changes who votes.

use std::time::Duration;

use futures_util::StreamExt;
use prost::Message;
use tonic::{Request, Status};

use crate::{
    agent::{Handle, OWN_ETCD},
    api::{Messages, decode},
    model::{CLIENT_PORT, Release, Version},
    rpc::{
        Channel, Target,
        proto::{
            etcd::{self as pb, alarm_request, downgrade_request::Action},
            machine::{
                Data, EtcdAlarms, EtcdDowngrade, EtcdMembers, EtcdStatus, Name, Nothing, etcd_alarms, etcd_members,
                etcd_status,
            },
        },
    },
};

/// etcd gives up by itself after 7 s.
const TIMEOUT: Duration = Duration::from_secs(10);

async fn connect(handle: &Handle) -> Result<Channel, Status> {
    let unavailable = |cause: String| {
        let blocker = handle.status.borrow().blocker.as_ref().map(|blocker| blocker.message.clone());
        Status::unavailable(format!("etcd does not serve on this node: {}", blocker.unwrap_or(cause)))
    };
    let credentials = handle.credentials.borrow().clone().ok_or_else(|| unavailable(String::new()))?;
    let target = Target { socket: (OWN_ETCD, CLIENT_PORT).into(), names: Vec::new() };
    Channel::connect(&target, &credentials.etcd_client, None).await.map_err(|failure| unavailable(failure.to_string()))
}

async fn ask<R: Message + Default + 'static>(
    handle: &Handle,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<R, Status> {
    let answer = tokio::time::timeout(TIMEOUT, connect(handle).await?.call(method, Request::new(request))).await;
    answer.map_err(|_| Status::deadline_exceeded("etcd gave no answer in 10 s"))?
}

/// A learner, a spare and a member without quorum answer from what the agent knows.
pub async fn members(handle: &Handle) -> Result<EtcdMembers, Status> {
    let known: Vec<pb::Member> = handle.status.borrow().members.iter().map(|it| pb::Member::from(&it.member)).collect();
    let listed = match ask::<pb::MemberListResponse>(handle, "/etcdserverpb.Cluster/MemberList", pb::Ignored {}).await {
        Ok(list) => list.members,
        Err(status) if known.is_empty() => return Err(status),
        Err(_) => known,
    };
    let member = |pb::Member { id, name, peer_urls, client_urls, is_learner }| etcd_members::Member {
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
        let [peer_urls, client_urls] =
            [&member.peer_urls, &member.client_urls].map(|urls| urls.iter().map(|url| url.0.clone()).collect());
        pb::Member { id: member.id.0, name: member.name.clone(), peer_urls, client_urls, is_learner: member.learner }
    }
}

pub async fn status(handle: &Handle) -> Result<EtcdStatus, Status> {
    let status: pb::StatusResponse = ask(handle, "/etcdserverpb.Maintenance/Status", pb::Ignored {}).await?;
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
    Ok(EtcdStatus { member_status: Some(member) })
}

pub async fn alarms(handle: &Handle, disarms: bool) -> Result<EtcdAlarms, Status> {
    const METHOD: &str = "/etcdserverpb.Maintenance/Alarm";
    let mut member_alarms = Vec::new();
    for pb::alarm_response::Alarm { member_id, alarm } in
        ask::<pb::AlarmResponse>(handle, METHOD, pb::AlarmRequest::default()).await?.alarms
    {
        if disarms {
            let action = alarm_request::Action::Deactivate.into();
            ask::<pb::Ignored>(handle, METHOD, pb::AlarmRequest { action, member_id, alarm }).await?;
        }
        member_alarms.push(etcd_alarms::Alarm { member_id, alarm });
    }
    Ok(EtcdAlarms { member_alarms })
}

/// It takes as long as the database needs.
pub async fn defragment(handle: &Handle) -> Result<Nothing, Status> {
    let request = Request::new(pb::Ignored {});
    connect(handle).await?.call("/etcdserverpb.Maintenance/Defragment", request).await.map(|pb::Ignored {}| Nothing {})
}

pub async fn downgrade(handle: &Handle, action: Action, version: String) -> Result<EtcdDowngrade, Status> {
    let release = Version::parse(&format!("{version}.0")).map(|it| it.release).filter(|it| it.to_string() == version);
    if action != Action::Cancel && release.is_none_or(|release| release < Release::v3(5)) {
        return Err(Status::invalid_argument("the version must be MAJOR.MINOR, and 3.5 or later"));
    }
    let request = pb::DowngradeRequest { action: action.into(), version };
    let reply: pb::DowngradeResponse = ask(handle, "/etcdserverpb.Maintenance/Downgrade", request).await?;
    Ok(EtcdDowngrade { cluster_version: Some(Name { name: reply.version }) })
}

/// Passed on piece by piece, at the caller's pace. etcd ends it with the hash.
pub async fn snapshot(handle: &Handle) -> Result<Messages, Status> {
    let pieces =
        connect(handle).await?.stream("/etcdserverpb.Maintenance/Snapshot", Request::new(Default::default())).await?;
    Ok(pieces
        .map(|piece| Ok(Data { bytes: decode::<pb::SnapshotResponse>(piece?)?.blob }.encode_to_vec().into()))
        .boxed())
}
