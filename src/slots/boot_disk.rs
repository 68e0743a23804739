//! The disk that this machine booted from. Only the agent changes it, so what it holds is read once.

use std::{
    fs,
    io::Seek,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{Mutex, watch};

use super::{
    NoSlots, SlotError,
    devices::{Devices, running_slot},
    environment::{Environment, Name, Stage},
    slot,
};
use crate::{
    bundle::{Bundle, BundleError, Description, Head, Manifest},
    disk::{self, At, DiskError},
    etcd::ROOM_TO_START,
    model::{Boot, Moment, Slots, Token},
    paths::Paths,
    pki::PublicKey,
    plan::SlotStep,
    platform::Cmdline,
    status::{FellBack, ImageStatus, SlotsStatus},
    text::shortened,
};

/// The most that the kernel's watchdog counts.
const LONGEST_TRIAL: Duration = Duration::from_secs(65_535);

pub type MaybeBootDisk = Result<Arc<BootDisk>, NoSlots>;

pub struct BootDisk {
    paths: Paths,
    devices: Devices,
    running: Name,
    image: Description,
    idle_size: u64,
    state: watch::Sender<State>,
    /// Held from a bundle's first byte until its slot is whole.
    writer: Mutex<()>,
}

#[derive(Clone)]
struct State {
    environment: Environment,
    idle: Option<Description>,
    note: String,
    /// When the watchdog resets the machine. `None` while it is stopped.
    reset_at: Option<Instant>,
    /// talosctl will wait for the next trial.
    is_next_awaited: bool,
}

impl BootDisk {
    /// Also records that the agent of a slot on trial has started.
    pub fn open(paths: &Paths) -> MaybeBootDisk {
        if !paths.boot_devices().exists() {
            return Err(NoSlots::OtherSystem);
        }
        let cmdline = Cmdline::parse(&fs::read_to_string(paths.cmdline()).unwrap_or_default());
        let running = running_slot(&cmdline).ok_or(NoSlots::Network)?;
        if !paths.boot_devices().join("boot").exists() {
            return Err(NoSlots::Layout1);
        }

        let is_trial_boot = cmdline.get(&["quorumd.trial"]).is_some();
        let opened = BootDisk::read(paths, running).and_then(|disk| {
            disk.note_boot(is_trial_boot)?;
            Ok(Arc::new(disk))
        });
        opened.map_err(|error| NoSlots::Unreadable(error.to_string()))
    }

    fn read(paths: &Paths, running: Name) -> Result<BootDisk, SlotError> {
        let devices = Devices(paths.clone());
        let sight = devices.look()?;
        let state = State {
            environment: Environment::parse(&sight.environment),
            idle: slot::parse(&sight.idle),
            note: sight.note,
            reset_at: None,
            is_next_awaited: false,
        };
        Ok(BootDisk {
            paths: paths.clone(),
            devices,
            running,
            image: slot::parse(&sight.running).ok_or(SlotError::Undescribed)?,
            idle_size: sight.idle_size,
            state: watch::Sender::new(state),
            writer: Mutex::new(()),
        })
    }

    fn note_boot(&self, is_trial_boot: bool) -> Result<(), SlotError> {
        let mut environment = self.environment();
        let is_good = environment.good == Some(self.running);
        match (is_trial_boot, is_good) {
            (false, true) => Ok(()),
            // The last agent may have died between its two steps.
            (true, true) => Ok(self.stop_watchdog()?),
            // GRUB found no good slot that it could load, so this one is all that there is.
            (false, false) => self.store(Environment {
                stage: environment.good.map(|_| Stage::Unloadable),
                ..Environment::with_only(self.running)
            }),
            (true, false) => {
                self.note_reset_in(environment.limit.saturating_sub(self.uptime()));
                if environment.stage != Some(Stage::Booting) {
                    return Ok(());
                }
                environment.stage = Some(Stage::Running);
                self.store(environment)
            }
        }
    }

    /// The watchdog was started a little after the kernel, so this errs on the safe side.
    fn uptime(&self) -> Duration {
        let text = fs::read_to_string(self.paths.uptime()).unwrap_or_default();
        let seconds = text.split('.').next().and_then(|whole| whole.parse().ok());
        seconds.map_or(Duration::MAX, Duration::from_secs)
    }

    fn environment(&self) -> Environment {
        self.state.borrow().environment.clone()
    }

    fn store(&self, environment: Environment) -> Result<(), SlotError> {
        self.devices.store_environment(environment.to_block())?;
        self.state
            .send_modify(|state| state.environment = environment);
        Ok(())
    }

    fn store_note(&self, note: &str) -> Result<(), SlotError> {
        let note = shortened(note, 500);
        self.devices.store_note(note.clone())?;
        self.state.send_modify(|state| state.note = note);
        Ok(())
    }

    /// The letter V stops a watchdog when its file is closed, and any other starts its time again.
    fn tell_watchdog(&self, letter: &str) -> Result<(), DiskError> {
        let path = self.paths.boot_devices().join("watchdog");
        fs::write(&path, letter).at("write", &path)
    }

    fn stop_watchdog(&self) -> Result<(), DiskError> {
        self.tell_watchdog("V")?;
        self.state.send_modify(|state| state.reset_at = None);
        Ok(())
    }

    fn note_reset_in(&self, left: Duration) {
        let reset_at = Instant::now() + left.min(LONGEST_TRIAL);
        self.state
            .send_modify(|state| state.reset_at = Some(reset_at));
    }
}

/// What the planner and people are told.
impl BootDisk {
    pub fn observe(&self, now: Moment) -> Slots {
        let state = self.state.borrow();
        let left = |at: Instant| at.saturating_duration_since(Instant::now());
        let boot = match state.reset_at.map(|at| now + left(at)) {
            Some(deadline) if state.environment.stage == Some(Stage::Rejected) => {
                Boot::Rejected { deadline }
            }
            Some(deadline) => Boot::OnTrial { deadline },
            None if state.environment.trial.is_some() => Boot::Armed,
            None => Boot::Good,
        };
        // No etcd is stopped for an image that is about to be overwritten.
        let is_settled = boot != Boot::Good || self.writer.try_lock().is_ok();
        let idle = state.idle.as_ref().filter(|_| is_settled);
        Slots {
            running: self.image.image(),
            idle: idle.map(Description::image),
            boot,
        }
    }

    pub fn status(&self) -> SlotsStatus {
        let state = self.state.borrow();
        let of = |image: &Description| ImageStatus {
            id: image.id,
            version: image.version.clone(),
            etcd_version: image.etcd.to_string(),
        };
        SlotsStatus {
            slot: self.running.to_string(),
            running: of(&self.image),
            idle: state.idle.as_ref().map(of),
            armed: state.environment.trial.is_some(),
            on_trial: state.reset_at.is_some(),
            fell_back: state.fell_back(),
        }
    }

    /// The image that was the good one before this one.
    pub fn previous(&self) -> Result<Token, SlotError> {
        let state = self.state.borrow();
        let has_served = state.environment.previous == Some(self.running.other());
        match &state.idle {
            Some(idle) if has_served => Ok(idle.id),
            _ => Err(SlotError::NoPrevious),
        }
    }
}

impl State {
    fn is_in_use(&self) -> bool {
        self.reset_at.is_some() || self.environment.trial.is_some()
    }

    fn fell_back(&self) -> Option<FellBack> {
        if self.is_in_use() {
            return None;
        }
        Some(FellBack {
            image: self.idle.as_ref().map(|idle| idle.id),
            reason: self.environment.stage?.explain(&self.note),
        })
    }
}

/// The changes.
impl BootDisk {
    /// The manifest, if this machine may take the bundle.
    pub fn accept(&self, head: &Head, keys: &[PublicKey]) -> Result<Manifest, SlotError> {
        let manifest = head.accept(keys, self.idle_size)?;
        let needed = manifest.size + ROOM_TO_START;
        if disk::free_bytes(&self.paths.state()) < needed {
            return Err(SlotError::NoRoom(needed));
        }
        Ok(manifest)
    }

    /// Writes the idle slot. It keeps its old image until the whole bundle has come and is checked.
    pub async fn write(&self, bundle: Bundle, keys: &[PublicKey]) -> Result<(), SlotError> {
        let _writing = self.writer.try_lock().or(Err(SlotError::Busy))?;
        if self.state.borrow().is_in_use() {
            return Err(SlotError::InUse);
        }
        let manifest = self.accept(&bundle.head, keys)?;

        // The file has no name, so no crash leaves it behind.
        let folder = self.paths.state();
        let mut content = tempfile::tempfile_in(&folder).at("write in", &folder)?;
        bundle.unpack(&manifest, &mut content).await?;
        let described = slot::describe_at(&content, 0).unwrap_or_default();
        if described.as_ref() != Some(&manifest.image) {
            return Err(BundleError::Damaged.into());
        }

        self.store(Environment::with_only(self.running))?;
        self.state.send_modify(|state| state.idle = None);
        content.rewind().at("read in", &folder)?;
        self.devices.write_idle(content, &manifest)?;
        self.state.send_modify(|state| state.idle = described);
        Ok(())
    }

    pub fn set_next_awaited(&self, is_awaited: bool) {
        self.state
            .send_modify(|state| state.is_next_awaited = is_awaited);
    }

    /// The failure of a trial that talosctl waits for. It is given out once: after a later boot it
    /// would fail whichever command waits then.
    pub fn take_awaited_failure(&self) -> Option<FellBack> {
        let fell_back = self.state.borrow().fell_back()?;
        let mut environment = self.environment();
        if !mem::take(&mut environment.is_awaited) {
            return None;
        }
        self.store(environment).ok();
        Some(fell_back)
    }

    /// Leaves the reason for which the agent cannot run, if this slot is on trial.
    pub fn note_failure(&self, reason: &str) {
        if self.state.borrow().reset_at.is_some() {
            // The watchdog ends the trial with or without it.
            self.store_note(reason).ok();
        }
    }

    pub fn carry_out(&self, step: &SlotStep) -> Result<(), SlotError> {
        let mut environment = self.environment();
        match step {
            SlotStep::Arm { image, limit } => self.arm(*image, *limit)?,
            SlotStep::Disarm => {
                environment.trial = None;
                self.store(environment)?;
            }
            SlotStep::Confirm => {
                self.store(Environment {
                    previous: Some(self.running.other()),
                    ..Environment::with_only(self.running)
                })?;
                self.stop_watchdog()?;
            }
            SlotStep::Reject(reason) => {
                self.store_note(reason)?;
                environment.stage = Some(Stage::Rejected);
                self.store(environment)?;
            }
            SlotStep::Extend => {
                self.tell_watchdog(".")?;
                self.note_reset_in(environment.limit);
            }
        }
        Ok(())
    }

    fn arm(&self, image: Token, limit: Duration) -> Result<(), SlotError> {
        let _writing = self.writer.try_lock().or(Err(SlotError::Busy))?;
        let state = self.state.borrow().clone();
        if state.idle.map(|idle| idle.id) != Some(image) {
            return Err(SlotError::NotWritten(image));
        }
        self.store_note("")?;
        self.store(Environment {
            trial: Some(self.running.other()),
            limit: limit.min(LONGEST_TRIAL),
            stage: Some(Stage::Armed),
            is_awaited: state.is_next_awaited,
            ..state.environment
        })
    }
}
