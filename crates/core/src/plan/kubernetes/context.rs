//! What the rules go by, and the questions that several of them ask.

use std::time::Duration;

use super::memory::Memory;
use crate::model::{
    Blocker, Code,
    kubernetes::{Observation, Process, Program, Setup, Stored},
};

/// How long the programs get to become ready.
pub const PATIENCE: Duration = Duration::from_secs(90);
/// How often the holder of the turn writes the board again.
const TURN_REFRESH: Duration = Duration::from_secs(10);
/// Time for the last of three binaries to be installed.
const WANTED_SETTLES: Duration = Duration::from_secs(2);
/// A member that is replaced at its own address is back within this, and costs no restart.
const SURROUNDINGS_SETTLE: Duration = Duration::from_secs(10);

pub struct Context<'a> {
    pub stored: &'a Stored,
    pub seen: &'a Observation,
    pub memory: &'a Memory,
}

impl<'a> Context<'a> {
    /// The programs that are to run.
    pub fn programs(&self) -> impl Iterator<Item = Program> + 'a {
        let target = self.stored.target().into_iter();
        target.flat_map(|setup| setup.parts.keys().copied())
    }

    pub fn process(&self, program: Program) -> &'a Process {
        &self.seen.programs[&program].process
    }

    pub fn is_ready(&self, program: Program) -> bool {
        self.memory.ready[&program].value
    }

    pub fn has_soaked(&self, program: Program) -> bool {
        let age = self.memory.ready[&program].age(self.seen.now);
        self.is_ready(program) && age >= self.seen.soak
    }

    /// Why a program that is to run is not ready.
    pub fn problem_of(&self, program: Program) -> Option<String> {
        if self.is_ready(program) {
            return None;
        }
        Some(match self.process(program) {
            Process::Running {
                problem: Some(problem),
                ..
            } => format!("{program} is not ready: {problem}"),
            Process::Running { .. } | Process::Stopping => format!("{program} is restarting"),
            Process::Stopped {
                exit: Some(exit), ..
            } => format!("{program} stopped: {}", exit.reason),
            Process::Stopped { .. } if program == Program::ApiServer => {
                format!("{program} waits for etcd")
            }
            Process::Stopped { .. } => format!("{program} waits for {}", Program::ApiServer),
        })
    }

    /// The setup on trial and the way back from it. A first launch is no trial.
    pub fn trial(&self) -> Option<(&'a Setup, &'a Setup)> {
        self.stored.trying.as_ref().zip(self.stored.kept.as_ref())
    }

    /// The kept setup, if the node is asked for another.
    pub fn outdated_setup(&self) -> Option<&'a Setup> {
        let kept = self.stored.kept.as_ref()?;
        (*kept != self.seen.wanted).then_some(kept)
    }

    /// Why the wanted setup failed a trial, here or elsewhere.
    pub fn mark(&self) -> Option<&'a str> {
        let mut marks = self.stored.failed.iter().chain(&self.memory.board.marks);
        let mark = marks.find(|mark| mark.setup == self.memory.wanted.value)?;
        Some(&mark.failure)
    }

    /// Why this node will not try the wanted setup in place of the kept one.
    pub fn objection(&self) -> Option<Blocker> {
        let kept = self.outdated_setup()?;
        if let Some(refusal) = &self.seen.refusal {
            let hint = "Correct the config, or install the program.";
            return Some(Blocker::new(Code::HeldBack, refusal, hint));
        }
        if self.would_strand_data(kept) {
            let message = "with the config's keys for encryption at rest, the new API server and \
                           the running ones could not read each other's data";
            let hint = "Go by steps, with a KubeEtcdEncryptionConfig: add the new key in second \
                        place, then move it first, and only then drop the old one.";
            return Some(Blocker::new(Code::HeldBack, message, hint));
        }
        if self.memory.asks_again {
            return None;
        }
        let hint =
            "Correct the config or the binary. To try the same again, apply the config again.";
        Some(Blocker::new(Code::TrialFailed, self.mark()?, hint))
    }

    /// The other nodes run the kept setup, and this one may go back to it. An API server that has
    /// long failed protects nothing, and other keys may be its cure.
    fn would_strand_data(&self, kept: &Setup) -> bool {
        let (now, memory) = (self.seen.now, self.memory);
        let failing_for = memory.ready[&Program::ApiServer]
            .age(now)
            .min(memory.etcd_serves.age(now));
        let has_long_failed =
            self.seen.etcd_serves && !self.is_ready(Program::ApiServer) && failing_for >= PATIENCE;
        let wanted = &self.seen.wanted.keys;
        let are_compatible = kept.keys.can_read(wanted) && wanted.can_read(&kept.keys);
        !are_compatible && !kept.is_off() && !has_long_failed
    }

    /// Whether a trial would begin, if this node had the turn.
    pub fn is_trial_due(&self) -> bool {
        self.outdated_setup().is_some()
            && self.stored.trying.is_none()
            && self.seen.etcd_serves
            && self.objection().is_none()
            && self.memory.wanted.age(self.seen.now) >= WANTED_SETTLES
    }

    /// Whether the program runs with other voters, CAs or addresses than a start would give it.
    pub fn is_displaced(&self, program: Program) -> bool {
        let observed = &self.seen.programs[&program];
        matches!(
            &observed.process,
            Process::Running { launch, .. } if launch.surroundings != observed.surroundings
        )
    }

    pub fn is_restart_due(&self, program: Program) -> bool {
        self.is_displaced(program)
            && self.seen.etcd_serves
            && self.memory.surroundings.age(self.seen.now) >= SURROUNDINGS_SETTLE
    }

    /// Whether the programs have yet to come back from what this node last did in a turn.
    pub fn is_coming_back(&self) -> bool {
        let is_recent = |moment| self.seen.now.since(moment) < PATIENCE;
        self.memory.had_business.is_some_and(is_recent)
            && !self.programs().all(|program| self.is_ready(program))
    }

    /// Goes only by a current read.
    pub fn is_named_on_board(&self) -> bool {
        let read = self.seen.read.as_ref();
        read.is_some_and(|read| read.board.turn == Some(self.seen.node))
    }

    /// A turn that this agent has not written lately may be about to go stale.
    pub fn has_turn(&self) -> bool {
        let is_fresh = |posted| {
            self.memory.revision.since >= posted && self.seen.now.since(posted) < TURN_REFRESH
        };
        self.is_named_on_board() && self.memory.posted.is_some_and(is_fresh)
    }
}
