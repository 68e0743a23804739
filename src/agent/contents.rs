//! Reads from a member's files what decides which etcd may open them, and only while that is in question.

use std::time::Duration;

use tokio::task::JoinSet;

use super::Agent;
use crate::model::{Contents, Data, Moment, Release};

/// How many entries before its last snapshot etcd keeps for members that are behind.
const CATCH_UP_ENTRIES: u64 = 5000;
const RESCAN: Duration = Duration::from_secs(10);

/// Finds the last v2 request in one member's log. That reads the whole log, so it runs beside the loop.
pub struct LogScan {
    data: Data,
    /// Gives the entry, and whether the member had caught up, so that no such entry can follow.
    task: JoinSet<(Option<u64>, bool)>,
    /// A log that has yet to be read, or cannot be, may hold one anywhere.
    last_v2_entry: Option<u64>,
    next_at: Option<Moment>,
}

impl LogScan {
    fn of(data: Data) -> LogScan {
        LogScan {
            data,
            task: JoinSet::new(),
            last_v2_entry: Some(u64::MAX),
            next_at: Some(Moment::default()),
        }
    }
}

impl Agent {
    /// The version of the data: from its files while etcd is stopped, and otherwise as a quorum last gave it.
    fn data_release(&self) -> Option<Release> {
        self.stopped_release()
            .or(self.store.stored().cluster_release)
    }

    fn stopped_release(&self) -> Option<Release> {
        if self.etcd.launch().is_some() {
            None
        } else {
            self.data_dir.release()
        }
    }

    pub(super) fn scan_log(&mut self, now: Moment) {
        if !matches!(self.data, Data::Member { .. }) || self.data_release() != Some(Release::v3(6))
        {
            return self.log_scan = None;
        }
        let is_serving = self
            .handle
            .report
            .borrow()
            .as_ref()
            .is_some_and(|report| report.serving);
        let is_wanted = is_serving || self.installed_release() > Some(Release::v3(6));
        self.log_scan.take_if(|scan| scan.data != self.data);
        let scan = self
            .log_scan
            .get_or_insert_with(|| LogScan::of(self.data.clone()));
        if let Some(Ok((last_v2_entry, is_final))) = scan.task.try_join_next() {
            scan.last_v2_entry = last_v2_entry;
            scan.next_at = (!is_final).then(|| now + RESCAN);
        }
        if is_wanted && scan.task.is_empty() && scan.next_at.is_some_and(|at| at <= now) {
            let data_dir = self.data_dir.clone();
            scan.task
                .spawn_blocking(move || match data_dir.last_v2_entry() {
                    Ok(last) => (last, is_serving),
                    Err(_) => (Some(u64::MAX), false),
                });
        }
    }

    fn installed_release(&self) -> Option<Release> {
        self.binaries
            .installed
            .as_ref()
            .ok()
            .map(|binary| binary.version.release)
    }

    pub(super) fn contents(&self) -> Contents {
        let goes_to_3_6 = self.installed_release() == Some(Release::v3(6))
            && self.data_release() == Some(Release::v3(5));
        let last_v2_entry = self.log_scan.as_ref().and_then(|scan| scan.last_v2_entry);
        let against_snapshot = last_v2_entry.map(|entry| (entry, self.data_dir.snapshot_index()));
        Contents {
            release: self.stopped_release(),
            learners: if goes_to_3_6 {
                self.data_dir.listed_learners()
            } else {
                Vec::new()
            },
            replays_v2_entries: against_snapshot.is_some_and(|(entry, snapshot)| entry > snapshot),
            keeps_v2_entries: against_snapshot
                .is_some_and(|(entry, snapshot)| entry > snapshot.saturating_sub(CATCH_UP_ENTRIES)),
            database_bytes: self.data_dir.database_bytes(),
        }
    }
}
