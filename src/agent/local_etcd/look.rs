//! One look at all that etcd has on disk: its binaries, its data and its log. Any of that may hang,
//! so the loop has it done as an errand.

use std::path::PathBuf;

use rustix::process::Pid;

use super::{
    contents::DataReader,
    setups::{BinaryKeeper, InUse, Setups},
};
use crate::{
    agent::{channels::Wake, clock::Clock, settings::Settings},
    etcd::{Binary, DataDir, Monitor, Record, shows_applied_snapshot},
    model::{Blocker, Contents, Data, Moment, Release, Rollout, Vitals},
    paths::Paths,
    process::Log,
};

/// What a look goes by.
pub struct Brief {
    pub settings: Settings,
    pub rollout: Rollout,
    /// The cluster's version, as a quorum last gave it.
    pub cluster_release: Option<Release>,
    pub has_quorum: bool,
    pub is_serving: bool,
    pub is_learner: bool,
}

/// The running etcd. A look adds to what is known of it.
pub struct Subject {
    pub pid: Pid,
    pub record: Record,
    /// Its binary, until the hash of that is known.
    pub unhashed: Option<Binary>,
}

/// What a look found.
pub struct Sight {
    pub setups: Setups,
    pub data: Data,
    pub staged: Data,
    pub contents: Contents,
    /// The last entry that the log on disk knows to be committed. It is measured only while no
    /// quorum answers.
    pub committed: Option<u64>,
    pub vitals: Vitals,
    pub has_applied_snapshot: bool,
    pub disk_fault: Option<Blocker>,
    pub free_bytes: u64,
    pub disk_bytes: u64,
}

/// Keeps from one look to the next whatever is costly to find out.
pub struct Looker {
    binaries: BinaryKeeper,
    data_dir: DataDir,
    data: Data,
    reader: DataReader,
    monitor: Monitor,
    log: Log,
    clock: Clock,
}

impl Looker {
    pub fn new(binary: PathBuf, paths: &Paths, wake: Wake, clock: Clock) -> Looker {
        Looker {
            binaries: BinaryKeeper::new(binary, paths),
            data_dir: DataDir::new(paths),
            data: Data::Empty,
            reader: DataReader::new(DataDir::new(paths), wake),
            monitor: Monitor::default(),
            log: Log(paths.etcd_log()),
            clock,
        }
    }

    pub async fn look(
        &mut self,
        brief: &Brief,
        mut subject: Option<&mut Subject>,
        is_hash_due: bool,
    ) -> Sight {
        let in_use = subject.as_mut().map(|subject| InUse {
            particulars: &mut subject.record.particulars,
            unhashed: &mut subject.unhashed,
        });
        let setups = self
            .binaries
            .refresh(in_use, &brief.settings, &brief.rollout, is_hash_due)
            .await;
        if let Some(subject) = &mut subject
            && self.log.rotate()
        {
            subject.record.log_offset = 0;
        }

        // The time that the binaries took must not count as time without a quorum.
        let now = self.clock.now();
        let installed = setups.installed_release();
        self.read_data(brief, subject.is_some(), installed, now);

        let pid = subject.as_ref().map(|subject| subject.pid);
        let watched = if brief.is_serving { None } else { pid };
        let has_applied_snapshot = brief.is_learner
            && subject.is_some_and(|subject| {
                shows_applied_snapshot(&self.log, subject.record.log_offset)
            });
        Sight {
            setups,
            data: self.data.clone(),
            staged: self.data_dir.staged(),
            contents: self.reader.contents(installed, brief.cluster_release),
            committed: self.reader.committed(),
            vitals: self.monitor.observe(watched, &self.data_dir, now),
            has_applied_snapshot,
            disk_fault: self.data_dir.fault(pid.is_some() || self.has_member_data()),
            free_bytes: self.data_dir.free_bytes(),
            disk_bytes: self.data_dir.disk_bytes(),
        }
    }

    fn has_member_data(&self) -> bool {
        matches!(self.data, Data::Member { .. })
    }

    fn read_data(
        &mut self,
        brief: &Brief,
        is_running: bool,
        installed: Option<Release>,
        now: Moment,
    ) {
        // A running member's identity cannot change.
        if !is_running || !self.has_member_data() {
            self.data = self.data_dir.inspect();
        }
        self.reader.read_release(is_running);

        if brief.has_quorum || !self.has_member_data() {
            self.reader.forget_committed(now);
        }
        self.reader.measure_committed(now);

        let release = self.reader.release(brief.cluster_release);
        if self.has_member_data() && release == Some(Release::v3(6)) {
            self.reader
                .scan_log(&self.data, installed, brief.is_serving, now);
        } else {
            self.reader.forget_scan();
        }
    }
}
