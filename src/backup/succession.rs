//! Writes into a recovered cluster which clusters it supersedes.

use super::BackupError;
use crate::{
    etcd::{
        ORIGIN_KEY, SUPERSEDED_PREFIX,
        admin::{self, Keys},
    },
    model::{ClusterId, Revision},
    rpc::{Channel, proto::etcd::alarm_request::Action},
};

/// Records and returns the superseded clusters: those given, the one that the data came from, and
/// all that that one superseded.
pub async fn record(
    etcd: &Channel,
    mut supersedes: Vec<ClusterId>,
) -> Result<Vec<ClusterId>, BackupError> {
    let status = admin::status(etcd).await?;
    let successor = ClusterId(status.header.unwrap_or_default().cluster_id);

    let keys = Keys::read(etcd).await?;
    let (origin, origin_revision) = keys.get(ORIGIN_KEY);
    supersedes.extend(
        keys.below::<ClusterId>(SUPERSEDED_PREFIX)
            .map(|(cluster, _)| cluster),
    );
    supersedes.extend(origin.parse::<ClusterId>().ok());
    supersedes.sort();
    supersedes.dedup();

    // An alarm forbids writes, so all of them are lifted meanwhile.
    let alarms = admin::alarms(etcd).await?;
    for alarm in &alarms {
        admin::change_alarm(etcd, Action::Deactivate, *alarm).await?;
    }
    write_keys(etcd, successor, &supersedes, origin_revision).await?;
    for alarm in alarms {
        // etcd raises NOSPACE again by itself, if it still holds.
        if alarm.alarm != admin::NO_SPACE {
            admin::change_alarm(etcd, Action::Activate, alarm).await?;
        }
    }
    Ok(supersedes)
}

/// Writes one key at a time, since etcd limits the size of a transaction.
async fn write_keys(
    etcd: &Channel,
    successor: ClusterId,
    supersedes: &[ClusterId],
    origin_revision: Revision,
) -> Result<(), BackupError> {
    let mut keys: Vec<String> = supersedes
        .iter()
        .map(|old| format!("{SUPERSEDED_PREFIX}{old}"))
        .collect();
    // Every write compares the origin's revision, so the origin is written last.
    keys.push(ORIGIN_KEY.to_owned());

    for key in keys {
        let puts = vec![admin::put(key, successor.to_string())];
        if !admin::if_unchanged(etcd, ORIGIN_KEY, origin_revision, puts).await? {
            return Err(BackupError::OriginChanged);
        }
    }
    Ok(())
}
