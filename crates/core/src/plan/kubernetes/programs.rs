//! Stops and starts the programs, until they run the setup that is to run.

use std::time::Duration;

use super::context::Context;
use crate::model::kubernetes::{Launch, Part, Process, Program};

/// A program that answers nothing for this long has hung.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);
/// A rotation of etcd's CA waits for the restart, so that must not wait for ever for a board that
/// takes no writes.
const TURN_PATIENCE: Duration = Duration::from_secs(180);

fn part_of(context: &Context, program: Program) -> Option<Part> {
    context.stored.target()?.parts.get(&program).copied()
}

pub fn stop(context: &Context) -> Option<Program> {
    let mut programs = Program::ALL.into_iter().rev();
    programs.find(|program| must_stop(context, *program))
}

fn must_stop(context: &Context, program: Program) -> bool {
    let Process::Running { launch, heard, .. } = context.process(program) else {
        return false;
    };
    let now = context.seen.now;
    if part_of(context, program) != Some(launch.part) || now.since(*heard) >= SILENCE_LIMIT {
        return true;
    }
    let waited = context.memory.surroundings.age(now);
    let is_board_stuck = waited.min(context.memory.revision.age(now)) >= TURN_PATIENCE;
    let may_restart = context.has_turn() || !context.is_ready(program) || is_board_stuck;
    context.is_restart_due(program) && may_restart
}

pub fn start(context: &Context) -> Option<(Program, Launch)> {
    let program = context
        .programs()
        .find(|program| may_start(context, *program))?;
    let launch = Launch {
        part: part_of(context, program)?,
        surroundings: context.seen.programs[&program].surroundings,
    };
    Some((program, launch))
}

fn may_start(context: &Context, program: Program) -> bool {
    let Process::Stopped { retry_at, exit } = context.process(program) else {
        return false;
    };
    // The back-off is for what has failed, and does not hold up the way back from it.
    let is_retry = exit.as_ref().map(|exit| exit.part) == part_of(context, program);
    if is_retry && context.seen.now < *retry_at {
        return false;
    }
    match program {
        Program::ApiServer => context.seen.etcd_serves,
        _ => context.is_ready(Program::ApiServer),
    }
}
