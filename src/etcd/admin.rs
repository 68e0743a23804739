//! Calls to one etcd that change nothing about who votes.

use std::{str::FromStr, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{KEY_PREFIX, KEYS_END, ORIGIN_KEY, needing_leader};
use crate::{
    model::{ClusterId, Revision},
    rpc::{
        Channel,
        proto::etcd::{
            self as pb, alarm_request::Action, alarm_response::Alarm,
            cluster_client::ClusterClient, kv_client::KvClient,
            maintenance_client::MaintenanceClient, request_op::Request as Op,
        },
    },
};

/// etcd's number for the NOSPACE alarm.
pub const NO_SPACE: i32 = 1;
/// etcd gives up by itself after 7 s.
const TIMEOUT: Duration = Duration::from_secs(10);
const NOTE_ORIGIN_TIMEOUT: Duration = Duration::from_secs(2);

async fn in_time<R>(call: impl Future<Output = Result<Response<R>, Status>>) -> Result<R, Status> {
    match timeout(TIMEOUT, call).await {
        Ok(answer) => answer.map(Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded("etcd gave no answer in 10 s")),
    }
}

pub async fn status(channel: &Channel) -> Result<pb::StatusResponse, Status> {
    let mut client = channel.client(MaintenanceClient::with_origin);
    in_time(client.status(pb::StatusRequest {})).await
}

/// The members as this etcd knows them. It is a local read, which needs no leader.
pub async fn members(channel: &Channel) -> Result<Vec<pb::Member>, Status> {
    let mut client = channel.client(ClusterClient::with_origin);
    let reply = in_time(client.member_list(pb::MemberListRequest {})).await?;
    Ok(reply.members)
}

pub async fn alarms(channel: &Channel) -> Result<Vec<Alarm>, Status> {
    change_alarm(channel, Action::Get, Alarm::default()).await
}

pub async fn change_alarm(
    channel: &Channel,
    action: Action,
    Alarm { member_id, alarm }: Alarm,
) -> Result<Vec<Alarm>, Status> {
    let request = pb::AlarmRequest {
        action: action.into(),
        member_id,
        alarm,
    };
    let mut client = channel.client(MaintenanceClient::with_origin);
    let reply = in_time(client.alarm(request)).await?;
    Ok(reply.alarms)
}

/// Has no timeout: it takes as long as the database needs.
pub async fn defragment(channel: &Channel) -> Result<(), Status> {
    let mut client = channel.client(MaintenanceClient::with_origin);
    client.defragment(pb::DefragmentRequest {}).await?;
    Ok(())
}

pub async fn downgrade(
    channel: &Channel,
    action: pb::downgrade_request::Action,
    version: String,
) -> Result<pb::DowngradeResponse, Status> {
    let request = pb::DowngradeRequest {
        action: action.into(),
        version,
    };
    let mut client = channel.client(MaintenanceClient::with_origin);
    in_time(client.downgrade(request)).await
}

/// The database, piece by piece at the reader's pace, and then its SHA-256.
pub async fn snapshot(
    channel: &Channel,
) -> Result<impl Stream<Item = Result<Bytes, Status>> + use<>, Status> {
    let mut client = channel.client(MaintenanceClient::with_origin);
    let replies = client.snapshot(pb::SnapshotRequest {}).await?.into_inner();
    Ok(replies.map_ok(|reply| Bytes::from(reply.blob)))
}

/// The current revision, and how many keys there are at it.
pub async fn count_keys(channel: &Channel) -> Result<(Revision, i64), Status> {
    let every_key = pb::RangeRequest {
        key: vec![0],
        range_end: vec![0],
        count_only: true,
    };
    let mut client = channel.client(KvClient::with_origin);
    let reply = in_time(client.range(every_key)).await?;
    let revision = Revision(reply.header.unwrap_or_default().revision);
    Ok((revision, reply.count))
}

/// The agents' keys, by a linearizable read.
pub struct Keys(pub Vec<pb::KeyValue>);

impl Keys {
    pub fn request() -> Request<pb::RangeRequest> {
        needing_leader(pb::RangeRequest {
            key: KEY_PREFIX.into(),
            range_end: KEYS_END.into(),
            count_only: false,
        })
    }

    pub async fn read(channel: &Channel) -> Result<Keys, Status> {
        let mut client = channel.client(KvClient::with_origin);
        let reply = in_time(client.range(Keys::request())).await?;
        Ok(Keys(reply.kvs))
    }

    pub fn find(&self, key: &str) -> Option<&pb::KeyValue> {
        self.0.iter().find(|pair| pair.key == key.as_bytes())
    }

    /// A key's value and the revision of its last write. A missing key is empty, at revision 0.
    pub fn get(&self, key: &str) -> (&str, Revision) {
        let Some(pair) = self.find(key) else {
            return ("", Revision(0));
        };
        let value = str::from_utf8(&pair.value).unwrap_or_default();
        (value, Revision(pair.mod_revision))
    }

    /// The IDs that follow the prefix in keys, each with its key's value.
    pub fn below<T: FromStr>(&self, prefix: &str) -> impl Iterator<Item = (T, &[u8])> {
        self.0.iter().filter_map(move |pair| {
            let key = str::from_utf8(&pair.key).ok()?;
            let id: T = key.strip_prefix(prefix)?.parse().ok()?;
            Some((id, &pair.value[..]))
        })
    }
}

pub fn put(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Op {
    Op::Put(pb::PutRequest {
        key: key.into(),
        value: value.into(),
    })
}

pub fn delete(key: impl Into<Vec<u8>>) -> Op {
    Op::Delete(pb::DeleteRangeRequest { key: key.into() })
}

/// Makes the changes if the key was last written at this revision, and returns whether it was.
pub async fn if_unchanged(
    channel: &Channel,
    key: &str,
    revision: Revision,
    then: Vec<Op>,
) -> Result<bool, Status> {
    let unchanged = pb::Compare {
        target: pb::compare::Target::Mod.into(),
        key: key.into(),
        mod_revision: Some(revision.0),
    };
    let request = needing_leader(pb::TxnRequest {
        compare: vec![unchanged],
        success: then
            .into_iter()
            .map(|op| pb::RequestOp { request: Some(op) })
            .collect(),
    });

    let mut client = channel.client(KvClient::with_origin);
    let reply = in_time(client.txn(request)).await?;
    Ok(reply.succeeded)
}

/// Writes the cluster's ID into its data, where it can. A snapshot without it is still a snapshot.
pub async fn note_origin(channel: &Channel, cluster: ClusterId) {
    timeout(NOTE_ORIGIN_TIMEOUT, write_origin(channel, cluster))
        .await
        .ok();
}

async fn write_origin(channel: &Channel, cluster: ClusterId) -> Result<(), Status> {
    let id = cluster.to_string();
    let keys = Keys::read(channel).await?;
    let (noted, revision) = keys.get(ORIGIN_KEY);
    if noted != id {
        if_unchanged(channel, ORIGIN_KEY, revision, vec![put(ORIGIN_KEY, id)]).await?;
    }
    Ok(())
}
