//! Which setup is to run: when a trial begins, and how it ends.

use super::context::{Context, PATIENCE};
use crate::model::kubernetes::{Mark, Process, Program, Setup, Stored};

/// What to store, if that differs from what is stored.
pub fn next_state(context: &Context) -> Option<Stored> {
    let mut next = decide(context);
    let is_proven =
        |program: &Program| context.stored.proven.contains(program) || context.has_soaked(*program);
    let kept = next.kept.iter().flat_map(|kept| kept.parts.keys().copied());
    next.proven = kept.filter(is_proven).collect();
    (next != *context.stored).then_some(next)
}

fn decide(context: &Context) -> Stored {
    let (stored, seen) = (context.stored, context.seen);
    // A node that joins again has a first launch, since its config may have gone a long way.
    if !seen.is_member {
        return Stored::default();
    }
    // Off cannot fail, and may be the cure for an etcd that gives no turns.
    if seen.wanted.is_off() {
        return keeping(&seen.wanted);
    }
    let Some(kept) = &stored.kept else {
        return first_launch(context);
    };
    if let Some(trying) = &stored.trying {
        return verdict(context, trying, kept);
    }

    let mut next = Stored {
        kept: Some(with_binaries_that_exist(context, kept)),
        ..stored.clone()
    };
    next.failed
        .take_if(|mark| context.memory.board.marks.contains(mark));
    let may_begin = context.has_turn() && context.mark().is_none() && stored.failed.is_none();
    if next == *stored && context.is_trial_due() && may_begin {
        next.trying = Some(seen.wanted.clone());
    }
    next
}

fn keeping(setup: &Setup) -> Stored {
    Stored {
        kept: Some(setup.clone()),
        ..Stored::default()
    }
}

/// There is nothing to go back to, so it takes no turn and follows the config until it serves.
fn first_launch(context: &Context) -> Stored {
    let seen = context.seen;
    match &context.stored.trying {
        Some(trying) if context.is_ready(Program::ApiServer) => keeping(trying),
        _ => Stored {
            trying: seen.refusal.is_none().then(|| seen.wanted.clone()),
            ..Stored::default()
        },
    }
}

/// In the image a program's old binary is in the other slot, and the image's trial covers the new.
fn with_binaries_that_exist(context: &Context, kept: &Setup) -> Setup {
    let seen = context.seen;
    let mut setup = kept.clone();
    for (program, part) in &mut setup.parts {
        let is_stopped = matches!(context.process(*program), Process::Stopped { .. });
        if let Some(installed) = seen.wanted.parts.get(program)
            && is_stopped
            && seen.lost_binaries.contains(&part.binary)
        {
            part.binary = installed.binary;
        }
    }
    setup
}

fn verdict(context: &Context, trying: &Setup, kept: &Setup) -> Stored {
    let seen = context.seen;
    // A trial outlasts a power cut, and its turn may not.
    let has_lost_turn = seen.read.is_some() && !context.is_named_on_board();
    if *trying != seen.wanted || has_lost_turn {
        return keeping(kept);
    }

    let is_changed = |program: &Program| trying.parts.get(program) != kept.parts.get(program);
    let changed: Vec<Program> = context.programs().filter(is_changed).collect();
    if changed.iter().all(|program| context.has_soaked(*program)) {
        return keeping(trying);
    }
    let mut failures = changed
        .iter()
        .filter_map(|program| failure_of(context, *program));
    let Some(reason) = failures.next() else {
        return context.stored.clone();
    };
    let failure = format!(
        "{} failed on {}: {reason}",
        trying.changes_from(kept),
        seen.name
    );
    Stored {
        failed: Some(Mark {
            setup: trying.id(),
            failure,
        }),
        ..keeping(kept)
    }
}

/// A program is to blame only for a time in which all that it needs has served.
fn failure_of(context: &Context, program: Program) -> Option<String> {
    let memory = context.memory;
    if context.has_soaked(program) {
        return None;
    }
    let needed = match program {
        Program::ApiServer => &memory.etcd_serves,
        _ => &memory.ready[&Program::ApiServer],
    };
    if let Process::Stopped {
        exit: Some(exit), ..
    } = context.process(program)
        && exit.started >= memory.trying.since
        && needed.has_held_since(exit.started)
    {
        return context.problem_of(program);
    }

    let limit = PATIENCE + context.seen.soak;
    let calm_since = memory.trying.since.max(needed.since);
    if !needed.value || context.seen.now.since(calm_since) < limit {
        return None;
    }
    let problem = context.problem_of(program);
    let problem = problem.unwrap_or_else(|| format!("{program} does not stay ready"));
    Some(format!("after {} s, {problem}", limit.as_secs()))
}
