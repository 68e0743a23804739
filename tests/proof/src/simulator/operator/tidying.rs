//! What only an operator can put right, once the network is mended.

use std::time::Duration;

use super::{FULL_DATABASE, Offer, ca_step, is_sound};
use crate::{
    model::*,
    setups::Nature,
    simulator::{Agent, Event, Simulation},
    world::{Broken, Host},
};

/// How long the agents are left to themselves before the operator mends what they cannot.
const PATIENCE: Duration = Duration::from_secs(45);

impl Simulation {
    /// What the operator does on a mended network. A bad setup stays in the config wherever there
    /// is a way back.
    pub(in crate::simulator) fn tidy_up(&mut self, waited: Duration) -> Result<(), Broken> {
        if self.operator.is_idle() {
            return Ok(());
        }
        let all: Vec<usize> = (0..self.agents.len()).collect();
        if self.one_in(12) {
            for cluster in &mut self.world.clusters {
                cluster.denies_agents = false;
            }
        }
        if self.operator.replaces_ca() {
            self.align_cas();
        }
        let has_small_quota = |host: &Host| host.wanted.quota() <= FULL_DATABASE;
        if self.has_alarm() && self.world.hosts.iter().any(has_small_quota) {
            self.raise_quota(&all);
        }
        self.retry_sound_setups();
        if waited < PATIENCE {
            return Ok(());
        }

        // The operator calls off terminations, since the last voter can never leave. To take it
        // away regardless would be a wipe like any other.
        self.operator.is_terminating = [false; 8];
        if self.needs_corrected_config() {
            self.trace(format_args!("The operator corrects the config"));
            self.configure(&all, |setup, serial| Nature::Sound.given_to(setup, serial));
            self.events.insert(Event::ConfigCorrected);
        }
        if self.has_alarm() || all.iter().any(|host| self.world.refuses_writes(*host)) {
            self.remove_lost_voter();
        }
        if waited > 4 * PATIENCE {
            if self.operator.replaces_ca() {
                self.reconsider_ca_step();
            }
            self.reboot_rejected_nodes()?;
        }
        Ok(())
    }

    fn has_alarm(&self) -> bool {
        self.world
            .clusters
            .iter()
            .any(|cluster| cluster.roster.no_space)
    }

    /// A sound setup has a mark if its etcd was killed while on trial.
    fn retry_sound_setups(&mut self) {
        for host in 0..self.agents.len() {
            let wanted = &self.world.hosts[host].wanted;
            let is_marked = |agent: &Agent| agent.has_marked(wanted);
            if is_sound(wanted) && self.agents[host].as_ref().is_some_and(is_marked) {
                self.ask_again(host);
            }
        }
    }

    /// A bad setup must go if it holds up a new quota or CA, or if its host has kept no sound one.
    fn needs_corrected_config(&self) -> bool {
        let is_change_due = self.has_alarm() || self.operator.replaces_ca();
        self.world.hosts.iter().any(|host| {
            let has_way_back = host.stored.rollout.kept.as_ref().is_some_and(is_sound);
            !is_sound(&host.wanted) && (is_change_due || !has_way_back)
        })
    }

    /// An agent that its own etcd rejects cannot tell whether a silent voter makes a quorum with
    /// it, so it restarts nothing. Where that voter is gone for good, only a reboot brings in the
    /// corrected CA.
    fn reboot_rejected_nodes(&mut self) -> Result<(), Broken> {
        for host in 0..self.agents.len() {
            let own = &self.world.hosts[host];
            let Some((cluster, _)) = own.running_as() else {
                continue;
            };
            if own.tls_failure(own).is_some() && self.lost_voter(cluster).is_some() {
                self.trace(format_args!("The operator reboots {host}"));
                self.history.last_fault = self.now;
                self.world.hosts[host].lose_power();
                self.boot(host);
            }
        }
        self.world.elect()
    }

    fn ca_steps_of_voters(&self) -> impl Iterator<Item = usize> {
        let voters = (0..self.agents.len()).filter(|host| self.world.is_voter(*host));
        voters.map(|host| ca_step(&self.world.hosts[host]))
    }

    /// Chooses another CA step for all, where the voters cannot reach the present one.
    fn reconsider_ca_step(&mut self) {
        let steps: Vec<usize> = self.ca_steps_of_voters().collect();
        let (Some(&slowest), Some(&fastest)) = (steps.iter().min(), steps.iter().max()) else {
            return;
        };
        let is_apart = fastest - slowest >= 2;
        let step = if is_apart {
            // The step back is refused while a voter is cut off. They can still meet at the step
            // between, as the refusal tells the operator.
            Some(slowest + 1)
        } else if self.operator.released != 0 {
            // A released agent takes a step out of order. The others may then be unable to follow
            // it, so it has to come back to them.
            self.operator.last_ca_step.min(Some(slowest))
        } else {
            return;
        };
        if step != self.operator.last_ca_step {
            for agent in self.agents.iter_mut().flatten() {
                agent.offer = None;
            }
            self.operator.last_ca_step = step;
        }
    }

    /// Moves each node a step towards where most voters are.
    fn align_cas(&mut self) {
        let median = || {
            let mut steps: Vec<usize> = self.ca_steps_of_voters().collect();
            steps.sort();
            steps.get(steps.len() / 2).copied().unwrap_or(0)
        };
        let target = self.operator.last_ca_step.unwrap_or_else(median);
        let is_first_look = self.operator.last_ca_step.replace(target).is_none();
        for (host, agent) in self.world.hosts.iter().zip(&mut self.agents) {
            let Some(agent) = agent else { continue };
            let current = ca_step(host);
            let step = target.clamp(current.saturating_sub(1), current + 1);
            if is_first_look || agent.offer.is_none() {
                let received = Moment(self.now - agent.booted);
                agent.offer = (step != current).then_some(Offer {
                    step,
                    received,
                    keeps_asking: false,
                });
            }
        }
    }

    /// While no key can be written the agents replace no voter, and the restart that is the cure
    /// needs them all.
    fn remove_lost_voter(&mut self) {
        let host = self.random.usize(..self.agents.len());
        let Some((cluster, _)) = self.world.hosts[host].running_as() else {
            return;
        };
        let Some(member) = self.lost_voter(cluster) else {
            return;
        };
        // A node that still has the member's damaged data retires.
        for other in 0..self.agents.len() {
            self.history.asked_to_leave[other] |=
                self.world.hosts[other].data == Data::Member { cluster, member };
        }
        self.ask(host, Operation::Remove(member));
    }

    /// A voter whose data no host has, or will have.
    fn lost_voter(&self, cluster: ClusterId) -> Option<MemberId> {
        let is_lost = |voter: &&Member| {
            let data = Data::Member {
                cluster,
                member: voter.id,
            };
            let may_yet_start = |host: &Host| {
                host.stored.role.membership().is_none() && host.stored.role.charter().is_some()
            };
            !self.world.hosts.iter().any(|host| {
                (host.data == data && !host.has_damaged_data())
                    || (!voter.has_started() && may_yet_start(host))
            })
        };
        self.world
            .roster(cluster)?
            .voters()
            .find(is_lost)
            .map(|voter| voter.id)
    }
}
