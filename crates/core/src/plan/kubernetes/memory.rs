//! Since when things have been as they are. It is lost with the agent, which only makes for longer
//! waits.

use std::{collections::BTreeMap, time::Duration};

use crate::model::{
    Moment, Revision, Token,
    kubernetes::{Board, Observation, Process, Program, Stored},
};

/// A value, and when it was first seen.
#[derive(Clone, Debug, Default)]
pub struct Steady<T> {
    pub value: T,
    pub since: Moment,
}

impl<T: PartialEq> Steady<T> {
    fn notice(&mut self, value: T, now: Moment) {
        if self.value != value {
            *self = Steady { value, since: now };
        }
    }

    pub fn age(&self, now: Moment) -> Duration {
        now.since(self.since)
    }
}

impl Steady<bool> {
    pub fn has_held_since(&self, moment: Moment) -> bool {
        self.value && self.since <= moment
    }
}

#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The node has been a member under a config without Kubernetes.
    pub was_off: bool,
    /// An operator has asked for another try, and the board may still have the mark.
    pub asks_again: bool,
    /// The board as it was last read.
    pub board: Board,
    pub revision: Steady<Revision>,
    /// When this agent last tried to write the board.
    pub posted: Option<Moment>,
    /// The last moment at which the node had something to do in a turn.
    pub had_business: Option<Moment>,

    pub etcd_serves: Steady<bool>,
    /// The IDs of setups.
    pub wanted: Steady<Token>,
    pub trying: Steady<Option<Token>>,
    pub surroundings: Steady<Vec<Token>>,
    /// Whether each program is ready, on the part that is to run.
    pub ready: BTreeMap<Program, Steady<bool>>,
}

impl Memory {
    pub fn notice(&mut self, stored: &Stored, seen: &Observation) {
        let now = seen.now;
        self.was_off = seen.is_member && (self.was_off || seen.wanted.is_off());
        self.etcd_serves.notice(seen.etcd_serves, now);
        self.wanted.notice(seen.wanted.id(), now);
        let trying = stored.trying.as_ref().map(|setup| setup.id());
        self.trying.notice(trying, now);
        let surroundings = seen.programs.values().map(|observed| observed.surroundings);
        self.surroundings.notice(surroundings.collect(), now);

        for (program, observed) in &seen.programs {
            let target = stored.target().and_then(|setup| setup.parts.get(program));
            let is_ready = matches!(
                &observed.process,
                Process::Running { launch, problem: None, .. } if Some(&launch.part) == target
            );
            let ready = self.ready.entry(*program).or_default();
            ready.notice(is_ready, now);
        }
        self.notice_board(stored, seen);
    }

    fn notice_board(&mut self, stored: &Stored, seen: &Observation) {
        self.asks_again |= seen.asks_again;
        if stored.kept.as_ref().is_none_or(|kept| *kept == seen.wanted) {
            self.asks_again = false;
        }
        let Some(read) = &seen.read else {
            return;
        };
        self.board = read.board.clone();
        self.revision.notice(read.revision, seen.now);

        let mut marks = read.board.marks.iter().chain(&stored.failed);
        if !marks.any(|mark| mark.setup == self.wanted.value) {
            self.asks_again = false;
        }
    }
}
