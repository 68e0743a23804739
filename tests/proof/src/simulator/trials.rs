//! The promises about trials, and the record of what a schedule has exercised.

use std::time::Duration;

use super::{Agent, Simulation, verdict::LONG_ENOUGH};
use crate::{
    model::*,
    plan::Step,
    setups::Nature,
    world::{Broken, Host},
};

/// A trial whose agent is silent holds off the others for at least this long.
const SHORTEST_HOLD: Duration = Duration::from_secs(60);

/// Something that happened at least once in a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    WriteAcknowledged,
    TrialPassed,
    TrialPassedUnderAlarm,
    TrialPassedWhileDenied,
    TrialBesideReleasedAgent,
    MarkedForExit,
    MarkedForLateExit,
    MarkedForHanging,
    MarkedForRefusedWrites,
    MarkedThoughSound,
    TriedAgain,
    CureTried,
    TurnWithoutKey,
    EndedOnKeptSetup,
    ConfigCorrected,
    AlarmCured,
    CaStepRefused,
    CaIssuerChanged,
    RecoveryRefusedInDoubt,
    RecoveryForced,
    UnknownTurn,
    DefragmentedOnRequest,
    Rebooted,
    Vacated,
    Terminated,
    HungEtcdRestarted,
    StalledClientCutOff,
    PinnedPagesFreed,
    DamagedMemberWithdrew,
    RemainsSetAside,
    RunningVoterReplaced,
    StuckLearnerRemoved,
    StateDamaged,
    RelayedPastMissedMove,
    NamedMemberReplaced,
    NeighbourForgotten,
    OnlyVoterReplaced,
    Paused,
    PauseCutShort,
    Rejoined,
    FenceLifted,
    RolledBack,
    ImagePassed,
    ImageRejected,
    WatchdogReset,
}

#[derive(Default)]
pub(super) struct Trials {
    /// When each host's etcd was last started.
    pub started: [Duration; 8],
    /// When the turn began in which each host last stopped for a trial.
    checked: [Duration; 8],
    /// When a member last paused for something that waits for no trial.
    last_urgent_stop: Duration,
    tried: Vec<Setup>,
    marked: Vec<Setup>,
    /// Setups whose etcd was killed while on trial, which no agent can tell from an exit.
    pub excused: Vec<Setup>,
}

impl Simulation {
    pub(super) fn judge_trial(
        &mut self,
        host: usize,
        agent: &Agent,
        step: &Step,
    ) -> Result<(), Broken> {
        match step {
            Step::StopVoter(checked) => {
                if agent.claims_turn() {
                    self.events.insert(Event::TurnWithoutKey);
                }
                if matches!(checked.change(), Change::Restart { urgent: true, .. }) {
                    self.trials.last_urgent_stop = self.now;
                }
                if let Some(Operation::BootIdle(image)) = agent.request.map(|it| it.operation)
                    && matches!(checked.change(), Change::Restart { urgent: false, .. })
                {
                    self.judge_second_boot(host, image)?;
                }
                if checked.permit().is_some() {
                    self.trials.checked[host] = self.turn_began(agent);
                    self.judge_second_trial(host)?;
                }
            }
            Step::StopForCure(_) => self.judge_cure(host)?,
            Step::StartEtcd { launch, .. } => {
                self.trials.started[host] = self.now;
                self.judge_launch(host, agent, launch)?;
            }
            Step::Store(stored)
                if stored.rollout.kept != self.world.hosts[host].stored.rollout.kept =>
            {
                self.judge_kept(host)?
            }
            _ => {}
        }
        Ok(())
    }

    /// The other voters that have this host's wanted setup on trial.
    fn rivals(&self, host: usize) -> impl Iterator<Item = usize> {
        let own = &self.world.hosts[host];
        (0..self.agents.len()).filter(move |other| {
            let theirs = &self.world.hosts[*other];
            let is_fellow = self.world.is_voter(*other)
                && theirs.stored.role.cluster() == own.stored.role.cluster();
            *other != host && is_fellow && theirs.on_trial() == Some(&own.wanted)
        })
    }

    /// Whether one host's agent has had every chance to hear of another's trial.
    pub(super) fn has_been_told(&self, host: usize, other: usize) -> bool {
        let is_awake = self.agents[other]
            .as_ref()
            .is_some_and(|agent| agent.frozen_until < self.now);
        let is_understood = !self.operator.is_released(host) && !self.operator.is_released(other);
        is_awake
            && is_understood
            && self.world.reaches(host, other)
            && self.now - self.history.last_fault > LONG_ENOUGH / 2
    }

    fn judge_second_trial(&self, host: usize) -> Result<(), Broken> {
        let is_held = |other: usize| {
            self.now - self.trials.started[other] < SHORTEST_HOLD || self.has_been_told(host, other)
        };
        // A cure takes no turn, so the report of one that began during this turn may come too late.
        let is_late_cure = |other: usize| {
            let launch = self.world.hosts[other].etcd.as_ref();
            launch.is_some_and(|launch| launch.trial == Some(Trial::AfterCrash))
                && self.trials.started[other] > self.trials.checked[host]
        };
        let mut rivals = self.rivals(host).filter(|other| !is_late_cure(*other));
        if self.has_long_served(host) && rivals.any(is_held) {
            return Err(
                "every change is a trial: a setup went to a second voter before it had passed",
            );
        }
        Ok(())
    }

    fn judge_cure(&mut self, host: usize) -> Result<(), Broken> {
        self.events.insert(Event::CureTried);
        let cluster = self.world.hosts[host]
            .stored
            .role
            .cluster()
            .unwrap_or_default();
        let is_working = self
            .world
            .quorum_of(cluster)
            .any(|(other, _)| self.has_long_served(other) && self.has_been_told(host, other));
        let is_known = |other: usize| {
            self.now - self.trials.started[other] > LONG_ENOUGH / 2
                && self.has_been_told(host, other)
        };
        if is_working && self.rivals(host).any(is_known) {
            return Err(
                "every change is a trial: a cure went to a second voter of a working cluster",
            );
        }
        Ok(())
    }

    fn judge_launch(&mut self, host: usize, agent: &Agent, launch: &Launch) -> Result<(), Broken> {
        let own = &self.world.hosts[host];
        if launch.trial.is_some() && !self.trials.tried.contains(&launch.setup) {
            self.trials.tried.push(launch.setup.clone());
        }
        // A member with nothing kept has nothing else to run.
        let Some(kept) = &own.stored.rollout.kept else {
            return Ok(());
        };
        // Trust does not always go back, so only the binary and the flags are compared.
        if kept.binary == launch.setup.binary && kept.flags == launch.setup.flags {
            return Ok(());
        }
        if agent.has_marked(&launch.setup) {
            return Err("every change is a trial: an agent tried a setup whose mark it held");
        }
        if Nature::of(&launch.setup) == Nature::UnknownFlag {
            return Err("every change is a trial: a flag was tried that etcd had refused");
        }
        if self.trials.marked.contains(&launch.setup) {
            self.events.insert(Event::TriedAgain);
        }
        if (0..self.agents.len())
            .any(|other| self.operator.is_released(other) && self.world.is_voter(other))
        {
            self.events.insert(Event::TrialBesideReleasedAgent);
        }
        match (&own.last_stop, launch.trial) {
            (Some(Stop::Planned(Some(_))), Some(_)) => Ok(()),
            (Some(Stop::Exited(_)), Some(Trial::AfterCrash)) => self.judge_cure(host),
            _ => Err("every change is a trial: a start with no turn did not use what last served"),
        }
    }

    fn judge_kept(&mut self, host: usize) -> Result<(), Broken> {
        let own = &self.world.hosts[host];
        let Some(setup) = own.on_trial() else {
            return Ok(());
        };
        let Some((id, _)) = own.running_as() else {
            return Ok(());
        };
        let is_alarmed = self.world.roster(id).is_some_and(|roster| roster.no_space);
        let is_denied = self.world.denies_agents(id);
        // Only a write shows that a setup refuses writes.
        let is_unnoticeable =
            Nature::of(setup) == Nature::RefusesWrites && self.history.has_barred_writes;
        // A member that has kept a bad setup carries its flaw into the next one.
        let was_kept = own
            .stored
            .rollout
            .kept
            .as_ref()
            .is_some_and(|kept| Nature::of(kept) == Nature::of(setup));
        if Nature::of(setup) != Nature::Sound && !is_unnoticeable && !was_kept {
            return Err("every change is a trial: a bad setup passed");
        }
        self.events.insert(Event::TrialPassed);
        if is_alarmed {
            self.events.insert(Event::TrialPassedUnderAlarm);
        }
        if is_denied {
            self.events.insert(Event::TrialPassedWhileDenied);
        }
        Ok(())
    }

    pub(super) fn judge_marks(&mut self, marks: &Marks) -> Result<(), Broken> {
        for setup in &self.trials.tried {
            let Some(failure) = marks.failure_of(setup) else {
                continue;
            };
            if self.trials.marked.contains(setup) {
                continue;
            }
            self.trace(format_args!("  marked: {failure}"));
            self.events.insert(match Nature::of(setup) {
                Nature::Sound
                    if self.trials.excused.contains(setup) || self.is_cut_off_by_ca(setup) =>
                {
                    Event::MarkedThoughSound
                }
                Nature::Sound => return Err("a blip marks nothing: a sound setup was marked"),
                Nature::Hangs => Event::MarkedForHanging,
                Nature::DiesLate => Event::MarkedForLateExit,
                Nature::RefusesWrites => Event::MarkedForRefusedWrites,
                Nature::DiesAtOnce | Nature::UnknownFlag | Nature::FatalValue => {
                    Event::MarkedForExit
                }
            });
            self.trials.marked.push(setup.clone());
        }
        Ok(())
    }

    /// Beside a released agent a CA step can go in too early. A member that it cuts off does not
    /// serve while the others do, and that fails any trial.
    fn is_cut_off_by_ca(&self, setup: &Setup) -> bool {
        let running = || self.world.hosts.iter().filter(|host| host.etcd.is_some());
        let is_at_odds = |own: &Host| {
            running().any(|other| own.tls_failure(other).or(other.tls_failure(own)).is_some())
        };
        let has_released = (0..self.agents.len()).any(|host| self.operator.is_released(host));
        has_released
            && running()
                .filter(|host| host.on_trial() == Some(setup))
                .any(is_at_odds)
    }

    /// A trial that began in full health must leave a quorum when it ends badly. Any other exit is
    /// a machine's failure.
    pub(super) fn judge_late_death(
        &mut self,
        host: usize,
        guarded: Option<ClusterId>,
    ) -> Result<(), Broken> {
        let Some(Stop::Exited(Launch {
            trial: Some(Trial::InHealth),
            ..
        })) = self.world.hosts[host].last_stop
        else {
            self.history.last_crash = self.now;
            return Ok(());
        };
        // A restart for an address waits for no trial, so this death may come after its check.
        let is_misplaced = |host: &Host| {
            let launch = host.etcd.as_ref();
            launch.is_some_and(|launch| launch.placement != host.placement())
        };
        if self.world.hosts.iter().any(is_misplaced) {
            self.history.last_crash = self.now;
        }
        let is_undisturbed = self
            .history
            .last_failure()
            .max(self.trials.last_urgent_stop)
            < self.trials.checked[host];
        if is_undisturbed && guarded.is_some_and(|id| !self.world.has_quorum(id)) {
            return Err("no agent's own step takes the cluster below quorum: a trial did");
        }
        Ok(())
    }

    /// The only voter has nobody to take a turn with before it ends a trial.
    pub(super) fn goes_back_alone(&self, host: usize) -> bool {
        let own = &self.world.hosts[host];
        let roster = own.running_as().and_then(|(id, _)| self.world.roster(id));
        let is_failing = own
            .on_trial()
            .is_some_and(|setup| self.trials.marked.contains(setup));
        let is_rejected = own.disk.is_some_and(|disk| disk.is_rejected());
        (is_failing || is_rejected) && roster.is_some_and(|roster| roster.voters().count() == 1)
    }

    /// Whether a voter runs a sound setup that it has kept: the wanted one, unless that is bad.
    pub(super) fn has_right_setup(&self, host: usize) -> bool {
        let own = &self.world.hosts[host];
        let Some(launch) = &own.etcd else {
            return false;
        };
        let is_kept = own.stored.rollout.kept.as_ref() == Some(&launch.setup);
        let is_due = Nature::of(&own.wanted) == Nature::Sound && launch.setup != own.wanted;
        is_kept && !is_due && Nature::of(&launch.setup) == Nature::Sound
    }

    pub(super) fn note_ending(&mut self) {
        let has_bad_config =
            |host: usize| Nature::of(&self.world.hosts[host].wanted) != Nature::Sound;
        if (0..self.agents.len()).any(|host| self.world.serves(host) && has_bad_config(host)) {
            self.events.insert(Event::EndedOnKeptSetup);
        }
    }
}
