//! The methods that talosctl and the Terraform provider call.

mod config;
mod etcd;
mod events;
mod logs;
mod machine;

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use tonic::Status;

use super::{
    Messages,
    access::{Caller, Method},
    backup, decode,
    own::order,
    single,
};
use crate::{
    agent::{Handle, Power},
    model::{MemberId, Operation},
    rpc::proto::{
        etcd::downgrade_request::Action as Downgrade,
        machine::{BootstrapRequest, MemberRequest, Name, Nothing, Replies, Text},
        quorumd::{RecoverRequest, recover_request::Source},
    },
};

pub async fn serve(
    handle: Arc<Handle>,
    caller: &Caller,
    method: Method,
    request: Bytes,
) -> Result<Messages, Status> {
    let name = || decode(request.clone()).map(|Name { name }| name);
    let done = async |operation| order(&handle, operation).await.map(|_| item(Nothing {}));
    Ok(match method {
        Method::Bootstrap => match decode(request.clone())? {
            BootstrapRequest {
                recover_etcd: true,
                recover_skip_hash_check: skip_hash_check,
            } => {
                let request = RecoverRequest {
                    source: Some(Source::Uploaded(Vec::new())),
                    skip_hash_check,
                    ..Default::default()
                };
                backup::recover(&handle, request)
                    .await
                    .map(|_| item(Nothing {}))?
            }
            _ => done(Operation::Bootstrap).await?,
        },
        Method::EtcdLeaveCluster => done(Operation::Leave).await?,
        Method::EtcdRemoveMemberByID => {
            done(Operation::Remove(MemberId(
                decode::<MemberRequest>(request)?.member_id,
            )))
            .await?
        }
        Method::EtcdDefragment => done(Operation::Defragment).await?,
        Method::EtcdForfeitLeadership => item(Text {
            text: order(&handle, Operation::Forfeit).await?,
        }),
        Method::ServiceRestart if name()? == "etcd" => item(Text {
            text: order(&handle, Operation::Restart).await?,
        }),
        Method::ServiceRestart => {
            return Err(Status::invalid_argument(
                "only the service etcd can be restarted",
            ));
        }

        Method::EtcdMemberList => item(etcd::members(&handle).await?),
        Method::EtcdStatus => item(etcd::status(&handle).await?),
        Method::EtcdAlarmList | Method::EtcdAlarmDisarm => {
            item(etcd::alarms(&handle, method == Method::EtcdAlarmDisarm).await?)
        }
        Method::EtcdDowngradeValidate => {
            item(etcd::downgrade(&handle, Downgrade::Validate, name()?).await?)
        }
        Method::EtcdDowngradeEnable => {
            item(etcd::downgrade(&handle, Downgrade::Enable, name()?).await?)
        }
        Method::EtcdDowngradeCancel => {
            item(etcd::downgrade(&handle, Downgrade::Cancel, String::new()).await?)
        }
        Method::EtcdSnapshot => etcd::snapshot(&handle).await?,

        Method::ServiceList => item(events::services(&handle)),
        Method::Events => events::follow(&handle, decode(request)?),
        Method::Logs => logs::read(&handle, decode(request)?)?,
        Method::GenerateClientConfiguration => item(config::new_client(&handle, decode(request)?)?),
        Method::ApplyConfiguration => item(config::apply(&handle, caller, decode(request)?).await?),

        Method::Version => item(machine::version()),
        Method::Disks => item(machine::disks()),
        Method::Read => single(machine::read(&name()?)?),
        Method::Reboot => item(machine::power(handle, Power::Reboot)?),
        Method::Shutdown => item(machine::power(handle, Power::Off)?),
        Method::Reset => item(machine::reset(handle, decode(request)?).await?),
        _ => return Err(Status::internal("not a method of Talos's with one request")),
    })
}

/// A unary reply from one node.
pub fn item(message: impl Message) -> Messages {
    single(Replies {
        messages: vec![message.encode_to_vec()],
    })
}
