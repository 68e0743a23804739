//! This node's etcd: its process, its relay, and the latest look at its files.

mod contents;
mod look;
mod setups;
mod start;

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

pub use look::{Brief, Sight};
use look::{Looker, Subject};
use setups::Setups;
pub use start::StartOrder;

use super::{channels::Wake, clock::Clock, relay::Relay};
use crate::{
    errand::Errand,
    etcd::{Binary, Supervisor},
    model::{Moment, Report},
    paths::Paths,
    plan::Route,
};

/// etcd takes about a second to close its connections, and up to seven if it is looking for a
/// leader.
pub const VOTER_GRACE: Duration = Duration::from_secs(10);
/// For an etcd that does not serve, and so has no client to finish with.
pub const STALLED_GRACE: Duration = Duration::from_secs(2);
/// How long the loop waits for the disk before it goes round without it.
pub const DISK_PATIENCE: Duration = Duration::from_secs(1);
/// After a first launch serves, its binary is left alone for this long, since the other founders
/// may need the CPU.
const HASH_DELAY: Duration = Duration::from_secs(1);

pub struct LocalEtcd {
    pub process: Supervisor,
    /// `None` until the first look has ended.
    pub sight: Option<Sight>,
    /// It is here between two looks, and otherwise with the errand.
    looker: Option<Box<Looker>>,
    look: Option<Errand<Looked>>,
    /// The running etcd's binary, until its hash is known.
    unhashed: Option<Binary>,
    /// When a node with nothing kept has reason to hash its binary.
    hash_at: Option<Moment>,
    relay: Option<Relay>,
    paths: Paths,
}

/// What a look brings back.
struct Looked {
    looker: Box<Looker>,
    sight: Sight,
    subject: Option<Subject>,
    /// When the etcd started that ran as the look began.
    since: Option<Moment>,
}

impl LocalEtcd {
    /// Adopts the etcd that an earlier agent left running, if there is one.
    pub fn new(binary: PathBuf, paths: &Paths, wake: Wake, clock: Clock) -> LocalEtcd {
        LocalEtcd {
            process: Supervisor::new(paths),
            sight: None,
            looker: Some(Box::new(Looker::new(binary, paths, wake, clock))),
            look: None,
            unhashed: None,
            hash_at: None,
            relay: None,
            paths: paths.clone(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.process.launch().is_some()
    }

    pub fn setups(&self) -> Option<&Setups> {
        Some(&self.sight.as_ref()?.setups)
    }

    pub fn installed(&self) -> Option<&Binary> {
        self.setups()?.installed()
    }

    pub fn runs_on_expired_ca(&self) -> bool {
        let running = self.process.particulars();
        let ca_expires = running.and_then(|running| running.ca_expires);
        ca_expires.is_some_and(|end| end < SystemTime::now())
    }

    /// For how long the look has been under way, if one is.
    pub fn look_age(&self) -> Option<Duration> {
        self.look.as_ref().map(Errand::age)
    }

    /// Does nothing while a look is under way.
    pub fn begin_look(&mut self, brief: Brief, now: Moment) {
        let Some(mut looker) = self.looker.take() else {
            return;
        };
        let running = self.process.record().zip(self.process.pidfd());
        let mut subject = running.map(|(record, pidfd)| Subject {
            pid: pidfd.pid,
            record: record.clone(),
            unhashed: self.unhashed.clone(),
        });
        let since = self.process.since();
        let is_hash_due = self.hash_at.is_some_and(|at| at <= now);
        self.look = Some(Errand::start(async move {
            let sight = looker.look(&brief, subject.as_mut(), is_hash_due).await;
            Looked {
                looker,
                sight,
                subject,
                since,
            }
        }));
    }

    /// Takes the result of the look. Returns false if that is overdue.
    pub async fn finish_look(&mut self) -> bool {
        let Some(look) = &mut self.look else {
            return true;
        };
        let Some(looked) = look.within(DISK_PATIENCE).await else {
            return false;
        };
        self.look = None;
        self.looker = Some(looked.looker);
        self.sight = Some(looked.sight);
        if let Some(subject) = looked.subject
            && looked.since == self.process.since()
        {
            self.process.amend(subject.record);
            self.unhashed = subject.unhashed;
        }
        true
    }

    /// Returns when etcd has ended, or an overdue look has.
    pub async fn news(&mut self) {
        let Some(look) = &mut self.look else {
            return self.process.ended().await;
        };
        tokio::select! {
            () = self.process.ended() => {}
            () = look.ended() => {}
        }
    }

    /// Learns from this node's own report how its etcd is doing.
    pub fn notice(&mut self, own: &Report, now: Moment) {
        if own.serving || (own.etcd_answers && self.process.is_stable(now)) {
            self.process.last_failure = None;
        }
        if !own.marks.is_empty() {
            self.hash_at = Some(now);
        } else if own.serving || own.rebuff.is_some() {
            self.hash_at.get_or_insert(now + HASH_DELAY);
        }
    }

    /// The relay lives exactly as long as the etcd that was told to use it, including one that was
    /// adopted.
    pub async fn tend_relay(&mut self, routes: &[Route]) {
        match (self.process.relay_port(), &self.relay) {
            (None, _) => self.relay = None,
            (Some(_), Some(relay)) => {
                relay.routes.send_replace(routes.to_vec());
            }
            (Some(port), None) => self.relay = Relay::open(port, routes.to_vec()).await.ok(),
        }
    }
}
