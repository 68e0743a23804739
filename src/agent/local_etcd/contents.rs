//! Reads from a member's files how far they go and which etcd may open them, and only while that is
//! in question.

use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;

use crate::{
    agent::{channels::Wake, job::Job},
    etcd::DataDir,
    model::{Contents, Data, Moment, Release},
};

/// How many entries before its last snapshot etcd keeps for members that are behind.
const CATCH_UP_ENTRIES: u64 = 5000;
const RESCAN: Duration = Duration::from_secs(10);
/// A first election takes less, and measuring would only slow it down.
const MEASURE_AFTER: Duration = Duration::from_secs(1);

pub struct DataReader {
    data_dir: DataDir,
    wake: Wake,
    /// The version that the files give. They are read only while etcd is stopped.
    stopped_release: Option<Release>,
    scan: Option<LogScan>,
    measurement: Option<Measurement>,
    /// When a quorum last answered, or when the log was last measured.
    quiet_since: Moment,
}

/// How far the log went when it was last read.
struct Measurement {
    /// When the log had last been written to.
    written: Option<SystemTime>,
    committed: Option<u64>,
}

/// The search for the last v2 request in one member's log. It reads the whole log, so it runs
/// beside the loop.
struct LogScan {
    data: Data,
    job: Job<Finding>,
    last_v2_entry: Option<u64>,
    /// `None` once the finding is final.
    next_at: Option<Moment>,
}

struct Finding {
    last_v2_entry: Option<u64>,
    /// The member had caught up, so no such entry can follow.
    is_final: bool,
}

impl Finding {
    /// A log that has yet to be read, or cannot be, may hold a v2 request anywhere.
    const UNKNOWN: Finding = Finding {
        last_v2_entry: Some(u64::MAX),
        is_final: false,
    };
}

impl DataReader {
    pub fn new(data_dir: DataDir, wake: Wake) -> DataReader {
        DataReader {
            data_dir,
            wake,
            stopped_release: None,
            scan: None,
            measurement: None,
            quiet_since: Moment::default(),
        }
    }

    pub fn read_release(&mut self, etcd_runs: bool) {
        self.stopped_release = if etcd_runs {
            None
        } else {
            self.data_dir.release()
        };
    }

    /// The version of the data: from its files while etcd is stopped, and otherwise as a quorum
    /// last gave it.
    pub fn release(&self, remembered: Option<Release>) -> Option<Release> {
        self.stopped_release.or(remembered)
    }

    pub fn forget_scan(&mut self) {
        self.scan = None;
    }

    pub fn scan_log(
        &mut self,
        data: &Data,
        installed: Option<Release>,
        is_serving: bool,
        now: Moment,
    ) {
        self.scan.take_if(|scan| scan.data != *data);
        let scan = self.scan.get_or_insert_with(|| LogScan {
            data: data.clone(),
            job: Job::new(self.wake.clone()),
            last_v2_entry: Finding::UNKNOWN.last_v2_entry,
            next_at: Some(Moment::default()),
        });
        if let Some(finding) = scan.job.take_result() {
            scan.last_v2_entry = finding.last_v2_entry;
            scan.next_at = (!finding.is_final).then(|| now + RESCAN);
        }

        let is_wanted = is_serving || installed > Some(Release::v3(6));
        let is_due = scan.next_at.is_some_and(|at| at <= now);
        if is_wanted && is_due && !scan.job.is_busy() {
            scan.job
                .start(find_last_v2_entry(self.data_dir.clone(), is_serving));
        }
    }

    pub fn contents(&self, installed: Option<Release>, remembered: Option<Release>) -> Contents {
        let mut contents = Contents {
            release: self.stopped_release,
            learners: Vec::new(),
            replays_v2_entries: false,
            keeps_v2_entries: false,
            database_bytes: self.data_dir.database_bytes(),
        };
        let goes_to_3_6 =
            installed == Some(Release::v3(6)) && self.release(remembered) == Some(Release::v3(5));
        if goes_to_3_6 {
            contents.learners = self.data_dir.listed_learners();
        }
        if let Some(entry) = self.scan.as_ref().and_then(|scan| scan.last_v2_entry) {
            let snapshot = self.data_dir.snapshot_index();
            contents.replays_v2_entries = entry > snapshot;
            contents.keeps_v2_entries = entry > snapshot.saturating_sub(CATCH_UP_ENTRIES);
        }
        contents
    }

    pub fn committed(&self) -> Option<u64> {
        self.measurement.as_ref()?.committed
    }

    pub fn forget_committed(&mut self, now: Moment) {
        self.measurement = None;
        self.quiet_since = now;
    }

    /// Reading a WAL segment takes a while, so it is done at most once a second, and only after a
    /// write.
    pub fn measure_committed(&mut self, now: Moment) {
        if now.since(self.quiet_since) < MEASURE_AFTER {
            return;
        }
        let written = self.data_dir.last_written();
        let last = self.measurement.as_ref();
        if last.is_some_and(|last| last.written == written) {
            return;
        }
        self.measurement = Some(Measurement {
            written,
            committed: self.data_dir.committed(),
        });
        self.quiet_since = now;
    }
}

async fn find_last_v2_entry(data_dir: DataDir, has_caught_up: bool) -> Finding {
    match spawn_blocking(move || data_dir.last_v2_entry()).await {
        Ok(Ok(last_v2_entry)) => Finding {
            last_v2_entry,
            is_final: has_caught_up,
        },
        _ => Finding::UNKNOWN,
    }
}
