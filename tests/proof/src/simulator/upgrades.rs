//! Upgrades of the operating system: the operator who asks for them, the watchdog, and what a trial
//! boot must not do.

use std::time::Duration;

use super::{Event, Simulation, verdict::LONG_ENOUGH};
use crate::{
    model::*,
    plan::{SlotStep, Step},
    world::{Broken, Flaw, Slot},
};

impl Simulation {
    /// The operator asks several nodes at once, and leaves it to them to take turns.
    pub(super) fn upgrade(&mut self, hosts: &[usize], id: u64, flaw: Option<Flaw>) {
        for host in hosts {
            let slot = Slot::new(id, None, flaw);
            self.world.hosts[*host].write_idle_slot(slot);
            self.ask(*host, Operation::BootIdle(slot.image.id));
        }
    }

    pub(super) fn run_watchdog(&mut self, host: usize) -> Result<(), Broken> {
        let disk = self.world.hosts[host].disk.as_mut();
        if !disk.is_some_and(|disk| disk.is_reset_due(self.now)) {
            return Ok(());
        }
        self.trace(format_args!("  the watchdog resets {host}"));
        let is_undisturbed = self.now - self.history.last_failure() > 2 * LONG_ENOUGH;
        let guarded = self.guarded_cluster(host);
        let was_working = is_undisturbed && self.has_been_flawless(host);

        self.agents[host] = None;
        self.world.hosts[host].lose_power();
        self.back_at[host] = Some(self.now + Duration::from_secs(1));
        self.history.last_fault = self.now;
        self.events.insert(Event::WatchdogReset);
        self.world.elect()?;
        self.note_health();
        if was_working && guarded.is_some_and(|id| !self.world.has_quorum(id)) {
            return Err("no step costs quorum: a watchdog reset a voter that was needed");
        }
        Ok(())
    }

    pub(super) fn judge_upgrade(&mut self, host: usize, step: &Step) -> Result<(), Broken> {
        let own = &self.world.hosts[host];
        match step {
            Step::Slot(SlotStep::Confirm) => self.judge_confirmation(host)?,
            Step::Slot(SlotStep::Reject(_)) => {
                self.events.insert(Event::ImageRejected);
            }
            // No agent can tell an image's flaw from that of a setup that it tries on that image.
            Step::StartEtcd { launch, .. } if own.flaw().is_some() => {
                self.trials.excused.push(launch.setup.clone());
            }
            _ => {}
        }
        Ok(())
    }

    fn judge_confirmation(&mut self, host: usize) -> Result<(), Broken> {
        let own = &mut self.world.hosts[host];
        // Kubernetes has no say once the time is up, if the member cannot go back.
        let is_excused = own.flaw() == Some(Flaw::KubernetesDies)
            && own
                .disk
                .is_some_and(|disk| disk.time_left(self.now) <= Duration::from_secs(30));
        if own.flaw().is_some() && own.stored.role.membership().is_some() && !is_excused {
            return Err("every change is a trial: a bad image passed");
        }
        // A node with no member runs no etcd, so its trial cannot show such a flaw. That is a stated
        // limit, and here the flaw goes away.
        if let Some(disk) = &mut own.disk {
            disk.running.flaw = None;
        }
        self.events.insert(Event::ImagePassed);
        Ok(())
    }

    /// For a voter that is about to stop in order to boot this image.
    pub(super) fn judge_second_boot(&self, host: usize, image: Token) -> Result<(), Broken> {
        let is_rival = |other: usize| {
            self.world.hosts[other].image_on_trial() == Some(image)
                && self.served_cluster(other) == self.served_cluster(host)
                && self.has_been_told(host, other)
        };
        if self.has_long_served(host) && (0..self.agents.len()).any(is_rival) {
            return Err("every change is a trial: an image went to a second voter too early");
        }
        Ok(())
    }
}
