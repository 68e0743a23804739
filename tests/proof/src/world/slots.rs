//! A disk with two slots: its bootloader, its watchdog, and what can be wrong with an image.

use std::time::Duration;

use super::{Broken, Host};
use crate::{model::*, plan::SlotStep};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flaw {
    /// No agent starts on the image.
    DoesNotBoot,
    EtcdHangs,
    EtcdDies,
    KubernetesDies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub image: Image,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Disk {
    pub running: Slot,
    pub idle: Slot,
    /// Its deadline means nothing: an agent is told `reset_at`, by its own clock.
    boot: Boot,
    limit: Duration,
    /// When the watchdog resets the machine, by the world's clock.
    reset_at: Option<Duration>,
}

impl Slot {
    pub fn new(id: u64, etcd: Option<Version>, flaw: Option<Flaw>) -> Slot {
        let any = Version {
            release: Release::v3(5),
            patch: 30,
        };
        let image = Image {
            id: Token(id),
            etcd: etcd.unwrap_or(any),
            state_format: Stored::NEWEST_FORMAT,
        };
        Slot { image, flaw }
    }
}

impl Disk {
    pub fn is_on_trial(&self) -> bool {
        self.boot.deadline().is_some()
    }

    pub fn is_good(&self) -> bool {
        self.boot == Boot::Good
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self.boot, Boot::Rejected { .. })
    }

    /// The first call after a trial boot, or after an extension, starts the watchdog.
    pub fn is_reset_due(&mut self, now: Duration) -> bool {
        self.is_on_trial() && now >= *self.reset_at.get_or_insert(now + self.limit)
    }

    /// Until the watchdog resets the machine.
    pub fn time_left(&self, now: Duration) -> Duration {
        self.reset_at
            .map_or(self.limit, |at| at.saturating_sub(now))
    }

    /// What an agent sees whose own clock shows `own`.
    pub fn as_seen(&self, now: Duration, own: Moment) -> Slots {
        let deadline = own + self.time_left(now);
        Slots {
            running: self.running.image,
            idle: Some(self.idle.image),
            boot: match self.boot {
                Boot::OnTrial { .. } => Boot::OnTrial { deadline },
                Boot::Rejected { .. } => Boot::Rejected { deadline },
                settled => settled,
            },
        }
    }
}

impl Host {
    /// Does nothing unless the running slot is good. A host's first image has the ID 0.
    pub fn write_idle_slot(&mut self, idle: Slot) {
        let disk = self.disk.get_or_insert(Disk {
            running: Slot::new(0, self.wanted.version, None),
            idle,
            boot: Boot::Good,
            limit: Duration::ZERO,
            reset_at: None,
        });
        if disk.is_good() {
            disk.idle = idle;
        }
    }

    pub fn flaw(&self) -> Option<Flaw> {
        self.disk?.running.flaw
    }

    pub fn image_on_trial(&self) -> Option<Token> {
        let disk = self.disk.filter(Disk::is_on_trial)?;
        Some(disk.running.image.id)
    }

    /// What the bootloader does at the next start.
    pub(super) fn choose_slot(&mut self) {
        let Some(disk) = self.disk.as_mut().filter(|disk| !disk.is_good()) else {
            return;
        };
        std::mem::swap(&mut disk.running, &mut disk.idle);
        disk.reset_at = None;
        disk.boot = match disk.boot {
            Boot::Armed => Boot::OnTrial {
                deadline: Moment::default(),
            },
            _ => Boot::Good,
        };
        if disk.running.image.etcd != disk.idle.image.etcd {
            self.wanted = crate::setups::with_version(&self.wanted, disk.running.image.etcd);
        }
    }

    /// An image keeps no copy of another image's etcd.
    pub(super) fn kept_problem(&self) -> Option<String> {
        let kept = self.stored.rollout.kept.as_ref()?;
        let is_gone = self.disk.is_some() && kept.version != self.wanted.version;
        is_gone.then(|| "it is in the other slot".to_owned())
    }

    pub(super) fn change_slots(&mut self, step: &SlotStep) -> Result<(), Broken> {
        let disk = self.disk.as_mut().unwrap();
        match step {
            SlotStep::Arm { .. } if self.etcd.is_some() => {
                return Err("one change at a time: a power cut could have begun a trial boot");
            }
            SlotStep::Arm { image, limit } => {
                if disk.is_on_trial() || disk.idle.image.id != *image {
                    return Err("every change is a trial: the wrong slot was armed");
                }
                disk.boot = Boot::Armed;
                disk.limit = *limit;
            }
            SlotStep::Disarm | SlotStep::Confirm => disk.boot = Boot::Good,
            SlotStep::Reject(_) => {
                disk.boot = Boot::Rejected {
                    deadline: Moment::default(),
                };
            }
            SlotStep::Extend => disk.reset_at = None,
        }
        Ok(())
    }
}
