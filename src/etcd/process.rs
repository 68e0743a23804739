//! Watches and stops the etcd process, and remembers how the last one ended.

use std::{process::ExitStatus, sync::Arc, time::Duration};

use rustix::process::Signal;
use tokio::time::timeout;

use super::{
    log::{LastWords, REMOVED, last_words},
    record::{Particulars, Record},
    spawn::{Spawned, Spawner},
};
use crate::{
    backoff::Backoff,
    errand,
    model::{Culprit, Launch, Moment, Permit, Process, Stop},
    paths::Paths,
    process::Pidfd,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A run this long ends the back-off.
const LONG_RUN: Duration = Duration::from_secs(30);
/// A failure at start shows within this time.
const START_WINDOW: Duration = Duration::from_secs(1);
/// A process that outlasts this is waiting for its disk.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
const LOG_TIMEOUT: Duration = Duration::from_secs(3);

struct Running {
    spawned: Spawned,
    since: Moment,
    /// How its end will count, once the agent has asked for it.
    planned_stop: Option<Stop>,
}

impl Running {
    fn has_failed(&self) -> bool {
        self.planned_stop.is_none() && self.spawned.pidfd.has_ended()
    }
}

pub struct Supervisor {
    pub spawner: Spawner,
    running: Option<Running>,
    backoff: Backoff,
    retry_at: Moment,
    pub last_failure: Option<String>,
    /// What the last failure is blamed on.
    pub culprit: Culprit,
    pub last_stop: Option<Stop>,
}

impl Supervisor {
    /// Adopts the etcd that an earlier agent left running, if there is one.
    pub fn new(paths: &Paths) -> Supervisor {
        let mut supervisor = Supervisor {
            spawner: Spawner::new(paths),
            running: None,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
            retry_at: Moment::default(),
            last_failure: None,
            culprit: Culprit::Unknown,
            last_stop: None,
        };
        if let Some(adopted) = supervisor.spawner.adopt() {
            supervisor.watch(adopted, Moment::default());
        }
        supervisor
    }

    pub fn watch(&mut self, spawned: Spawned, since: Moment) {
        self.running = Some(Running {
            spawned,
            since,
            planned_stop: None,
        });
    }

    pub fn state(&self) -> Process {
        match &self.running {
            Some(running) => Process::Running {
                launch: running.spawned.record.particulars.launch.clone(),
                since: running.since,
            },
            None => Process::Stopped {
                retry_at: self.retry_at,
            },
        }
    }

    pub fn launch(&self) -> Option<&Launch> {
        Some(&self.particulars()?.launch)
    }

    pub fn particulars(&self) -> Option<&Particulars> {
        Some(&self.record()?.particulars)
    }

    pub fn record(&self) -> Option<&Record> {
        Some(&self.running.as_ref()?.spawned.record)
    }

    /// When the running etcd started, which tells it from any other.
    pub fn since(&self) -> Option<Moment> {
        Some(self.running.as_ref()?.since)
    }

    pub fn pidfd(&self) -> Option<Arc<Pidfd>> {
        Some(self.running.as_ref()?.spawned.pidfd.clone())
    }

    pub fn relay_port(&self) -> Option<u16> {
        self.record()?.relay_port
    }

    /// Takes what has been found out about the running etcd since it started.
    pub fn amend(&mut self, record: Record) {
        if let Some(running) = &mut self.running
            && running.spawned.record != record
        {
            // If the record cannot be saved, the next agent finds out the same again.
            record.save(&self.spawner.record_path).ok();
            running.spawned.record = record;
        }
    }

    /// Whether this process has outlived the time in which a failure at start shows.
    pub fn is_stable(&self, now: Moment) -> bool {
        self.since()
            .is_some_and(|since| now.since(since) >= START_WINDOW)
    }

    /// Returns when etcd has ended, and never while none runs.
    pub async fn ended(&self) {
        match &self.running {
            Some(running) => running.spawned.pidfd.ended().await,
            None => std::future::pending().await,
        }
    }

    /// Notices that etcd has ended. Returns whether that was an end that nobody asked for.
    pub async fn reap(&mut self, now: Moment) -> bool {
        self.reap_stopped();
        let Some(ended) = self.running.take_if(|running| running.has_failed()) else {
            return false;
        };
        let Spawned { record, child, .. } = ended.spawned;
        let status = child.and_then(|mut child| child.wait().ok());

        let LastWords { reason, culprit } = self.last_words(&record, status).await;
        self.last_stop = Some(if reason.contains(REMOVED) {
            Stop::Removed
        } else {
            Stop::Exited(record.particulars.launch)
        });
        if now.since(ended.since) >= LONG_RUN {
            self.backoff.reset();
        }
        self.back_off(reason, now);
        self.culprit = culprit;
        true
    }

    /// An adopted process gives no `status`.
    async fn last_words(&self, record: &Record, status: Option<ExitStatus>) -> LastWords {
        let log = self.spawner.log.clone();
        let offset = record.log_offset;
        let flags = record.particulars.launch.setup.flags.clone();
        let logged = errand::bounded(LOG_TIMEOUT, move || last_words(&log, offset, &flags)).await;
        logged.flatten().unwrap_or_else(|| LastWords {
            reason: status.map_or_else(
                || "it gave no reason".to_owned(),
                |status| status.to_string(),
            ),
            culprit: Culprit::Unknown,
        })
    }

    /// Counts a failed run, and puts off the next start.
    pub fn back_off(&mut self, reason: String, now: Moment) {
        self.last_failure = Some(reason);
        self.culprit = Culprit::Host;
        self.retry_at = now + self.backoff.next_pause();
    }

    /// Asks etcd to stop, and kills it after `grace`. Its data is safe either way. An etcd that has
    /// outlasted its kill is not waited for again.
    pub async fn stop(&mut self, grace: Duration, permit: Option<Permit>) {
        let Some(running) = &mut self.running else {
            return;
        };
        let was_killed = running
            .planned_stop
            .replace(Stop::Planned(permit))
            .is_some();
        let pidfd = running.spawned.pidfd.clone();
        if !was_killed {
            pidfd.signal(Signal::TERM);
            if timeout(grace, pidfd.ended()).await.is_err() {
                pidfd.signal(Signal::KILL);
                timeout(KILL_TIMEOUT, pidfd.ended()).await.ok();
            }
        }
        self.reap_stopped();
    }

    /// Notices the end of an etcd that the agent has asked to stop.
    fn reap_stopped(&mut self) {
        let has_stopped = |running: &mut Running| {
            running.planned_stop.is_some() && running.spawned.pidfd.has_ended()
        };
        let Some(stopped) = self.running.take_if(has_stopped) else {
            return;
        };
        if let Some(mut child) = stopped.spawned.child {
            child.wait().ok();
        }
        self.last_stop = stopped.planned_stop;
        self.last_failure = None;
        self.backoff.reset();
    }
}
