//! The planner for Kubernetes's programs. It runs beside etcd's, and is only told how etcd fares.
//!
//! Every member runs the programs. A change to their flags or binaries goes like this:
//!
//! 1. The node takes the turn on the board, which is one key in etcd. It writes the key again now
//!    and then, and the others take over a turn that has gone stale.
//! 2. It stores the new setup as the one that it is trying, and restarts the programs that differ.
//! 3. Once those have been ready for the soak, it keeps the setup. If they fail, it goes back to the
//!    kept one, which needs no write to etcd.
//! 4. It gives up the turn, in the same write that marks a failed setup. Nobody tries a marked setup
//!    until an operator asks again.
//!
//! A restart for other voters, CAs or addresses takes the turn too, and is no trial.

mod context;
mod memory;
mod programs;
mod standing;
mod trial;
mod turn;

use context::Context;
use memory::Memory;
pub use standing::Standing;

use crate::model::{
    Revision,
    kubernetes::{Board, Launch, Observation, Program, Setup, Stored},
};

#[derive(Clone, Debug)]
pub enum Step {
    /// It holds even if the disk does not take it: a node that forgets a trial has only gone back.
    Store(Box<Stored>),
    Start(Program, Launch),
    Stop(Program),
    /// Replaces the board, if that is still at this revision.
    Post(Board, Revision),
}

pub struct Plan {
    pub step: Option<Step>,
    pub standing: Standing,
    /// The next observation should have a read of the board.
    pub needs_board: bool,
}

/// Call [`Planner::next`] whenever anything may have changed, and carry out its step.
#[derive(Clone, Debug, Default)]
pub struct Planner {
    memory: Memory,
}

impl Planner {
    pub fn next(&mut self, stored: &Stored, seen: &Observation) -> Plan {
        self.memory.notice(stored, seen);
        // To turn Kubernetes on is a trial too, from which the way back is to run nothing.
        let off = self.memory.was_off.then(Setup::default);
        let stored = &Stored {
            kept: stored.kept.clone().or(off),
            ..stored.clone()
        };
        let context = Context {
            stored,
            seen,
            memory: &self.memory,
        };

        let has_business = turn::has_business(&context);
        let step = trial::next_state(&context)
            .map(|stored| Step::Store(Box::new(stored)))
            .or_else(|| programs::stop(&context).map(Step::Stop))
            .or_else(|| {
                programs::start(&context).map(|(program, launch)| Step::Start(program, launch))
            })
            .or_else(|| turn::post(&context).map(|(board, revision)| Step::Post(board, revision)));
        let plan = Plan {
            standing: standing::of(&context),
            needs_board: turn::needs_board(&context),
            step,
        };
        if matches!(plan.step, Some(Step::Post(..))) {
            self.memory.posted = Some(seen.now);
        }
        if has_business {
            self.memory.had_business = Some(seen.now);
        }
        plan
    }
}
