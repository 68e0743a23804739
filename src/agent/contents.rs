//! Reads from a member's files what decides which etcd may open them, and only while that is in question.

use std::time::Duration;

use super::Agent;
use crate::model::{Contents, Data, Moment, Release};

/// How many entries before its last snapshot etcd keeps for members that are behind.
const CATCH_UP_ENTRIES: u64 = 5000;
const RESCAN: Duration = Duration::from_secs(10);

/// The result of reading the whole log.
pub struct LogScan {
    data: Data,
    last_v2_entry: Option<u64>,
    /// `None` if the member had caught up, so that no such entry can follow.
    repeat_at: Option<Moment>,
}

impl Agent {
    /// The version of the data: from its files while etcd is stopped, and otherwise as a quorum last gave it.
    fn data_release(&self) -> Option<Release> {
        self.stopped_release().or(self.store.stored().cluster_release)
    }

    fn stopped_release(&self) -> Option<Release> {
        if self.etcd.launch().is_some() { None } else { self.data_dir.release() }
    }

    pub(super) async fn scan_log(&mut self) {
        let now = self.clock.now();
        if !matches!(self.data, Data::Member { .. }) || self.data_release() != Some(Release::v3(6)) {
            return self.log_scan = None;
        }
        let is_current = |scan: &LogScan| scan.data == self.data && scan.repeat_at.is_none_or(|at| at > now);
        if self.log_scan.as_ref().is_some_and(is_current) {
            return;
        }
        let is_serving = self.handle.report.borrow().as_ref().is_some_and(|report| report.serving);
        let data_dir = self.data_dir.clone();
        let found = tokio::task::spawn_blocking(move || data_dir.last_v2_entry().ok()).await.ok().flatten();
        let repeat_at = (!is_serving || found.is_none()).then(|| now + RESCAN);
        // A log that cannot be read may hold anything.
        let last_v2_entry = found.unwrap_or(Some(u64::MAX));
        self.log_scan = Some(LogScan { data: self.data.clone(), last_v2_entry, repeat_at });
    }

    pub(super) fn contents(&self) -> Contents {
        let installed = self.binaries.installed.as_ref().ok().map(|binary| binary.version.release);
        let goes_to_3_6 = installed == Some(Release::v3(6)) && self.data_release() == Some(Release::v3(5));
        let last_v2_entry = self.log_scan.as_ref().and_then(|scan| scan.last_v2_entry);
        let against_snapshot = last_v2_entry.map(|entry| (entry, self.data_dir.snapshot_index()));
        Contents {
            release: self.stopped_release(),
            learners: if goes_to_3_6 { self.data_dir.listed_learners() } else { Vec::new() },
            replays_v2_entries: against_snapshot.is_some_and(|(entry, snapshot)| entry > snapshot),
            keeps_v2_entries: against_snapshot
                .is_some_and(|(entry, snapshot)| entry > snapshot.saturating_sub(CATCH_UP_ENTRIES)),
            database_bytes: self.data_dir.database_bytes(),
        }
    }
}
