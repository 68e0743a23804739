//! Calls to one etcd that change nothing about who votes.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use prost::Message;
use tonic::{Request, Status};

use super::{KEY_PREFIX, KEYS_END, ORIGIN_KEY, needing_leader};
use crate::{
    model::{ClusterId, Revision},
    rpc::{
        Channel,
        proto::etcd::{
            self as pb, alarm_request::Action, alarm_response::Alarm, request_op::Request as Op,
        },
    },
};

pub const NO_SPACE: i32 = 1;
/// etcd gives up by itself after 7 s.
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn ask<R: Message + Default + 'static>(
    channel: &Channel,
    method: &'static str,
    request: Request<impl Message + 'static>,
) -> Result<R, Status> {
    let answer = tokio::time::timeout(TIMEOUT, channel.call(method, request)).await;
    answer.map_err(|_| Status::deadline_exceeded("etcd gave no answer in 10 s"))?
}

pub async fn status(channel: &Channel) -> Result<pb::StatusResponse, Status> {
    ask(
        channel,
        "/etcdserverpb.Maintenance/Status",
        Request::new(pb::Ignored {}),
    )
    .await
}

pub async fn alarms(channel: &Channel) -> Result<Vec<Alarm>, Status> {
    change_alarm(channel, Action::Get, Alarm::default()).await
}

pub async fn change_alarm(
    channel: &Channel,
    action: Action,
    Alarm { member_id, alarm }: Alarm,
) -> Result<Vec<Alarm>, Status> {
    let request = Request::new(pb::AlarmRequest {
        action: action.into(),
        member_id,
        alarm,
    });
    ask(channel, "/etcdserverpb.Maintenance/Alarm", request)
        .await
        .map(|reply: pb::AlarmResponse| reply.alarms)
}

/// It takes as long as the database needs.
pub async fn defragment(channel: &Channel) -> Result<(), Status> {
    channel
        .call(
            "/etcdserverpb.Maintenance/Defragment",
            Request::new(pb::Ignored {}),
        )
        .await
        .map(|pb::Ignored {}| ())
}

pub async fn downgrade(
    channel: &Channel,
    action: pb::downgrade_request::Action,
    version: String,
) -> Result<pb::DowngradeResponse, Status> {
    let request = Request::new(pb::DowngradeRequest {
        action: action.into(),
        version,
    });
    ask(channel, "/etcdserverpb.Maintenance/Downgrade", request).await
}

/// The agents' keys, by a linearizable read.
pub struct Keys(pub Vec<pb::KeyValue>);

impl Keys {
    pub fn request() -> Request<pb::RangeRequest> {
        needing_leader(pb::RangeRequest {
            key: KEY_PREFIX.into(),
            range_end: KEYS_END.into(),
        })
    }

    pub async fn read(channel: &Channel) -> Result<Keys, Status> {
        ask(channel, "/etcdserverpb.KV/Range", Keys::request())
            .await
            .map(|reply: pb::RangeResponse| Keys(reply.kvs))
    }

    /// Empty, at revision 0, if there is no such key.
    pub fn get(&self, key: &str) -> (&str, Revision) {
        let pair = self.0.iter().find(|pair| pair.key == key.as_bytes());
        pair.map_or(("", Revision(0)), |it| {
            (
                str::from_utf8(&it.value).unwrap_or_default(),
                Revision(it.mod_revision),
            )
        })
    }

    /// The IDs that follow the prefix in keys, each with its key's value.
    pub fn below<T: std::str::FromStr>(&self, prefix: &str) -> impl Iterator<Item = (T, &[u8])> {
        self.0.iter().filter_map(move |pair| {
            Some((
                str::from_utf8(&pair.key)
                    .ok()?
                    .strip_prefix(prefix)?
                    .parse()
                    .ok()?,
                &pair.value[..],
            ))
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
    let target = pb::compare::Target::Mod.into();
    let request = pb::TxnRequest {
        compare: vec![pb::Compare {
            target,
            key: key.into(),
            mod_revision: Some(revision.0),
        }],
        success: then
            .into_iter()
            .map(|op| pb::RequestOp { request: Some(op) })
            .collect(),
    };
    ask(channel, "/etcdserverpb.KV/Txn", needing_leader(request))
        .await
        .map(|reply: pb::TxnResponse| reply.succeeded)
}

/// The database, piece by piece at the reader's pace, and then its SHA-256.
pub async fn snapshot(
    channel: &Channel,
) -> Result<impl Stream<Item = Result<Bytes, Status>> + use<>, Status> {
    let pieces = channel
        .stream(
            "/etcdserverpb.Maintenance/Snapshot",
            Request::new(Bytes::new()),
        )
        .await?;
    let unreadable = |error: prost::DecodeError| Status::data_loss(error.to_string());
    Ok(pieces.map(move |piece| {
        Ok(pb::SnapshotResponse::decode(piece?)
            .map_err(unreadable)?
            .blob
            .into())
    }))
}

/// Writes the cluster's ID into its data, where it can. A snapshot without it is still a snapshot.
pub async fn note_origin(channel: &Channel, cluster: ClusterId) {
    let note = async {
        let (keys, id) = (Keys::read(channel).await?, cluster.to_string());
        match keys.get(ORIGIN_KEY) {
            (noted, _) if noted == id => Ok(true),
            (_, revision) => {
                if_unchanged(channel, ORIGIN_KEY, revision, vec![put(ORIGIN_KEY, id)]).await
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(2), note)
        .await
        .ok();
}
