//! Carries out the planner's calls, and sorts their errors by what they say about the outcome.

use std::time::Duration;

use tonic::{Code, Status};

use super::{INTENT_KEY, REPLACED_PREFIX, TRIAL_KEY, admin, is_denial, needing_leader};
use crate::{
    model::{Change, MemberId, Revision, Url},
    plan::{Call, CallError, Reply},
    rpc::{
        Channel,
        proto::etcd::{self as pb, request_op::Request as Op},
    },
    text::shortened,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The size of a trial's write: that of an ordinary Kubernetes object.
const TRIAL_WRITE: usize = 4 << 10;

pub async fn perform(channel: &Channel, call: &Call) -> Result<Reply, CallError> {
    match tokio::time::timeout(CALL_TIMEOUT, send(channel, call)).await {
        Ok(result) => result.map_err(|status| classify(&status)),
        Err(_) => Err(CallError::InDoubt(format!(
            "etcd took over {CALL_TIMEOUT:?}"
        ))),
    }
}

async fn send(channel: &Channel, call: &Call) -> Result<Reply, Status> {
    let texts = |urls: &[Url]| urls.iter().map(Url::to_string).collect();
    let mark = |member: MemberId| format!("{REPLACED_PREFIX}{member}").into_bytes();
    let on_member = async |method, member: MemberId| {
        channel
            .call::<_, pb::Ignored>(method, needing_leader(pb::MemberRequest { id: member.0 }))
            .await
            .map(drop)
    };
    match call {
        Call::AddLearner(urls) => {
            let request = needing_leader(pb::MemberAddRequest {
                peer_urls: texts(urls),
                is_learner: true,
            });
            let reply: pb::MemberAddResponse = channel
                .call("/etcdserverpb.Cluster/MemberAdd", request)
                .await?;
            let added = reply
                .member
                .ok_or_else(|| Status::internal("the reply names no member"))?;
            return Ok(Reply::Added(MemberId(added.id)));
        }
        Call::TakeIntent(claim) => {
            let value = serde_json::to_vec(claim)
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
            let mut puts = vec![admin::put(INTENT_KEY, value.clone())];
            if let Change::Replace { member } = claim.change {
                puts.push(admin::put(mark(member), value));
            }
            if_intent_is(channel, Revision(0), puts).await?;
        }
        Call::DropIntent { revision, unmark } => {
            let keys = std::iter::once(INTENT_KEY.into()).chain(unmark.map(mark));
            if_intent_is(channel, *revision, keys.map(admin::delete).collect()).await?;
        }
        Call::HandOver(member) => {
            on_member("/etcdserverpb.Maintenance/MoveLeader", *member).await?
        }
        Call::TryWrite => {
            // The size is in the key that is compared, which never exists, so that the database stays small.
            let absent = format!("{TRIAL_KEY:.<TRIAL_WRITE$}");
            admin::if_unchanged(
                channel,
                &absent,
                Revision(0),
                vec![admin::put(TRIAL_KEY, "")],
            )
            .await?;
        }
        Call::Disarm => {
            for alarm in admin::alarms(channel)
                .await?
                .into_iter()
                .filter(|it| it.alarm == admin::NO_SPACE)
            {
                admin::change_alarm(channel, pb::alarm_request::Action::Deactivate, alarm).await?;
            }
        }
        Call::Apply(checked) => match checked.change() {
            Change::Promote { member } => {
                on_member("/etcdserverpb.Cluster/MemberPromote", *member).await?
            }
            Change::Replace { member } | Change::Leave { member } => {
                on_member("/etcdserverpb.Cluster/MemberRemove", *member).await?;
            }
            Change::Move { member, urls } => {
                let request = needing_leader(pb::MemberUpdateRequest {
                    id: member.0,
                    peer_urls: texts(urls),
                });
                channel
                    .call::<_, pb::Ignored>("/etcdserverpb.Cluster/MemberUpdate", request)
                    .await?;
            }
            Change::Restart { .. } | Change::Defragment { .. } => {
                return Err(Status::invalid_argument("it changes no membership"));
            }
        },
    }
    Ok(Reply::Done)
}

async fn if_intent_is(channel: &Channel, revision: Revision, then: Vec<Op>) -> Result<(), Status> {
    let was_first = admin::if_unchanged(channel, INTENT_KEY, revision, then).await?;
    was_first
        .then_some(())
        .ok_or_else(|| Status::failed_precondition("another node was first"))
}

fn classify(status: &Status) -> CallError {
    let message = shortened(status.message().trim_start_matches("etcdserver: "), 400);
    match status.code() {
        _ if message == "unhealthy cluster" || message.ends_with("not enough started members") => {
            CallError::Unhealthy
        }
        _ if is_denial(status) => CallError::Denied(message),
        Code::InvalidArgument => CallError::Invalid(message),
        Code::FailedPrecondition | Code::NotFound => CallError::Refused(message),
        _ => CallError::InDoubt(message),
    }
}
