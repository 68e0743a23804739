//! Work that takes too long for the loop: building a recovery's data, and defragmenting. The loop starts it, and sees
//! how it stands.

use std::time::{Duration, SystemTime};

use tokio::{sync::watch, task::JoinSet};

use super::Agent;
use crate::{
    backup::{Restoration, RestoreSource},
    etcd::{
        admin,
        offline::{self, OfflineEtcd},
    },
    model::{CLIENT_PORT, ClusterId, Data, Moment, Operation, Revision, Staging, Url},
    plan::Answer,
};

/// A first election takes less, and measuring would only slow it down.
const MEASURE_AFTER: Duration = Duration::from_secs(1);
const DEFRAGMENT_LIMIT: Duration = Duration::from_secs(3600);

/// What belongs to one request to recover. Dropping it ends the work.
pub struct Recovering {
    origin: Option<RestoreSource>,
    pub staging: watch::Sender<Staging>,
    task: JoinSet<()>,
}

impl Recovering {
    pub fn from(origin: RestoreSource) -> Recovering {
        Recovering {
            origin: Some(origin),
            staging: watch::Sender::default(),
            task: JoinSet::new(),
        }
    }
}

/// How far this member's data goes, as last measured.
#[derive(Default)]
pub struct Extent {
    /// When a quorum last answered, or when the data was last measured.
    since: Moment,
    measured: Option<(Option<SystemTime>, Option<u64>)>,
}

impl Agent {
    /// Why this node cannot restore at all. It is known before the operator confirms, or etcd is stopped.
    pub(super) fn lacks_restorer(&self) -> Option<String> {
        offline::restorer(self.binaries.installed.as_ref().ok()?)
            .err()
            .map(|error| error.to_string())
    }

    pub(super) fn stage(
        &mut self,
        peer_urls: &[Url],
        supersedes: &[ClusterId],
        revision_ceiling: Option<Revision>,
    ) {
        let (Some(recovering), Ok(binary)) =
            (&mut self.recovering, self.binaries.installed.clone())
        else {
            return;
        };
        let Some(origin) = recovering.origin.take() else {
            return;
        };
        let offline_etcd = OfflineEtcd {
            binary,
            folder: self.handle.paths.staging(),
            name: self.names.short.clone(),
            peer_urls: peer_urls.to_vec(),
            client_urls: self
                .advertised
                .iter()
                .map(|address| Url::new(*address, CLIENT_PORT))
                .collect(),
        };
        let (data_dir, s3) = (
            self.data_dir.clone(),
            self.config.quorum.snapshots.s3.clone(),
        );
        let restoration = Restoration {
            offline_etcd,
            data_dir,
            s3,
            cloud: self.handle.cloud.clone(),
            supersedes: supersedes.to_vec(),
            revision_ceiling,
        };
        let (staging, wake) = (recovering.staging.clone(), self.handle.wake.clone());
        staging.send_replace(Staging::Working(
            "building the new cluster's data".to_owned(),
        ));
        recovering.task.spawn(async move {
            let result = restoration
                .run(origin, |work| {
                    _ = staging.send_replace(Staging::Working(work.to_owned()))
                })
                .await;
            staging.send_replace(result.unwrap_or_else(|error| Staging::Failed(error.to_string())));
            wake.notify_one();
        });
    }

    /// An operator who asked for it gets the answer from the work itself, so that other commands need not wait for it.
    pub(super) fn defragment(&mut self) {
        let handle = self.handle.clone();
        let asked = self
            .request
            .take_if(|(request, _)| request.operation == Operation::Defragment);
        self.defragmentation.spawn(async move {
            let work = async { admin::defragment(&handle.etcd().await?).await };
            let result = match tokio::time::timeout(DEFRAGMENT_LIMIT, work).await {
                Ok(result) => result.map_err(|status| status.message().to_owned()),
                Err(_) => Err("it took over an hour".to_owned()),
            };
            if let Some((_, reply)) = asked {
                let done = |()| Answer::Done("the database was defragmented".to_owned());
                // The operator may have stopped waiting.
                reply
                    .send(result.clone().map_or_else(Answer::Refused, done))
                    .ok();
            }
            handle.wake.notify_one();
            result
        });
    }

    /// Stays true for one turn after the start, however quick the work was, so that the planner always sees it.
    pub(super) fn is_defragmenting(&mut self) -> bool {
        let was_busy = !self.defragmentation.is_empty();
        if let Some(Ok(result)) = self.defragmentation.try_join_next() {
            tracing::info!(?result, "the defragmentation is over");
            self.handle.counters.acted("defragment", result.is_ok());
            self.defragment_error = result
                .err()
                .map(|cause| format!("the last defragmentation failed: {cause}"));
            self.reprobe();
            self.handle.wake.notify_one();
        }
        was_busy
    }

    /// Reading a WAL segment takes a while, so it is done only while no quorum answers, and after a write.
    pub(super) async fn committed(&mut self, now: Moment) -> Option<u64> {
        if self.outlook.leader.is_some() || !matches!(self.data, Data::Member { .. }) {
            self.extent = Extent {
                since: now,
                measured: None,
            };
        }
        if now.since(self.extent.since) >= MEASURE_AFTER {
            let (written, data_dir) = (self.data_dir.last_written(), self.data_dir.clone());
            if self
                .extent
                .measured
                .is_none_or(|(known, _)| known != written)
            {
                let committed = tokio::task::spawn_blocking(move || data_dir.committed())
                    .await
                    .ok()
                    .flatten();
                self.extent = Extent {
                    since: now,
                    measured: Some((written, committed)),
                };
            }
        }
        self.extent.measured?.1
    }
}
