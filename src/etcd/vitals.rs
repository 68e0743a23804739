//! Watches an etcd that does not serve, through its files and `/proc`: how far it has come, and
//! whether it does any work.

use std::{fs, path::Path, time::Duration};

use rustix::process::Pid;

use super::data_dir::DataDir;
use crate::{
    disk::{self, Stamp},
    model::{Moment, Progress, Vitals},
};

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// An etcd that only waits uses a fraction of this share of one processor.
const BUSY_SHARE: f64 = 0.1;

#[derive(Default)]
pub struct Monitor {
    last: Option<Sample>,
    vitals: Vitals,
}

struct Sample {
    at: Moment,
    pid: Pid,
    files: Vec<Stamp>,
    usage: Usage,
}

/// What a process has used since it started.
#[derive(Default)]
struct Usage {
    cpu: Duration,
    /// The pages that it has had to read from disk. That is how etcd reads its database.
    major_faults: u64,
}

impl Monitor {
    /// `pid` is the etcd to watch, if there is one.
    pub fn observe(&mut self, pid: Option<Pid>, data_dir: &DataDir, now: Moment) -> Vitals {
        let Some(pid) = pid else {
            *self = Monitor::default();
            return self.vitals;
        };
        self.last.take_if(|last| last.pid != pid);
        if let Some(last) = &self.last
            && now.since(last.at) < SAMPLE_EVERY
        {
            return self.vitals;
        }

        let sample = Sample {
            at: now,
            pid,
            files: data_dir.stamps(),
            usage: usage_of(pid).unwrap_or_default(),
        };
        let has_worked = self
            .last
            .as_ref()
            .is_none_or(|last| sample.shows_work_since(last));
        if has_worked || waits_for_disk(pid) {
            self.vitals.last_active = now;
        }
        self.vitals.progress = Progress {
            index: data_dir.applied_index().unwrap_or(0),
            snapshot_bytes: data_dir.incoming_snapshot_bytes(),
        };
        self.last = Some(sample);
        self.vitals
    }
}

impl Sample {
    fn shows_work_since(&self, earlier: &Sample) -> bool {
        let cpu = self.usage.cpu.saturating_sub(earlier.usage.cpu);
        self.files != earlier.files
            || self.usage.major_faults > earlier.usage.major_faults
            || cpu > self.at.since(earlier.at).mul_f64(BUSY_SHARE)
    }
}

/// The fields of a `stat` file in `/proc`, from the third on. The second is a name in parentheses,
/// which may hold anything.
fn stat_fields(path: &Path) -> Option<Vec<String>> {
    let stat = fs::read_to_string(path).ok()?;
    let (_, after_name) = stat.rsplit_once(") ")?;
    Some(after_name.split(' ').map(str::to_owned).collect())
}

fn usage_of(pid: Pid) -> Option<Usage> {
    const MAJOR_FAULTS: usize = 9;
    const USER_TICKS: usize = 11;
    const SYSTEM_TICKS: usize = 12;
    /// `/proc` counts in hundredths of a second, whatever the kernel's own rate.
    const MILLIS_PER_TICK: u64 = 10;

    let fields = stat_fields(Path::new(&format!("/proc/{pid}/stat")))?;
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let ticks = number(USER_TICKS)? + number(SYSTEM_TICKS)?;
    Some(Usage {
        cpu: Duration::from_millis(ticks * MILLIS_PER_TICK),
        major_faults: number(MAJOR_FAULTS)?,
    })
}

/// Whether any thread is in the state `D`. No signal would end that wait.
fn waits_for_disk(pid: Pid) -> bool {
    let threads = disk::entries(Path::new(&format!("/proc/{pid}/task"))).unwrap_or_default();
    threads
        .iter()
        .filter_map(|thread| stat_fields(&thread.join("stat")))
        .any(|fields| fields[0] == "D")
}
