//! What the planner has to say to people, to a job on the whole cluster, and to an image's trial.

use super::context::Context;
use crate::{
    model::{
        Blocker, Code,
        kubernetes::{Process, Program},
    },
    plan::uptake::Uptake,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// The change that is under way, or held back.
    pub change: Option<Blocker>,
    /// Why the programs do not all serve.
    pub trouble: Option<Blocker>,
    /// How far the programs have taken up the config.
    pub uptake: Uptake,
    /// What they have yet to do, before an image that has just booted is known to run them.
    pub awaited: Option<String>,
}

pub fn of(context: &Context) -> Standing {
    Standing {
        change: change(context),
        trouble: trouble(context),
        uptake: uptake(context),
        awaited: awaited(context),
    }
}

fn is_restarting(context: &Context) -> bool {
    let is_displaced = |program| context.is_displaced(program);
    context.is_coming_back() || context.programs().any(is_displaced)
}

fn change(context: &Context) -> Option<Blocker> {
    if let Some((trying, kept)) = context.trial() {
        let message = format!("a trial is under way of {}", trying.changes_from(kept));
        return Some(Blocker::passing(Code::OnTrial, message));
    }
    if let Some(objection) = context.objection() {
        return Some(objection);
    }
    let message = match context.outdated_setup() {
        Some(kept) => {
            let changes = context.seen.wanted.changes_from(kept);
            format!("waiting for the turn to try {changes}")
        }
        None if is_restarting(context) => "Kubernetes is being restarted".to_owned(),
        None => return None,
    };
    let hint = "If this lasts, check that etcd takes writes, and see the other nodes' trials.";
    Some(Blocker::new(Code::Changing, message, hint))
}

fn trouble(context: &Context) -> Option<Blocker> {
    let seen = context.seen;
    if let Some(refusal) = &seen.refusal
        && seen.is_member
        && context.stored.target().is_none()
    {
        let hint = "Install the three programs, or give their folder with --kubernetes.";
        return Some(Blocker::new(Code::Degraded, refusal, hint));
    }
    let program = context
        .programs()
        .find(|program| !context.is_ready(*program))?;
    let code = match context.process(program) {
        Process::Stopped { exit: Some(_), .. } => Code::Degraded,
        _ => Code::Starting,
    };
    let hint = format!("If this lasts, read `talosctl logs {program}`.");
    Some(Blocker::new(code, context.problem_of(program)?, hint))
}

/// Programs that fail on settings which they already had must not hold up a config for etcd.
fn uptake(context: &Context) -> Uptake {
    let Some(kept) = &context.stored.kept else {
        return Uptake::Passed;
    };
    // Whatever else is held back, a rotation of etcd's CA must not run ahead of this restart.
    if context.is_displaced(Program::ApiServer) {
        return Uptake::Pending;
    }
    if kept.has_recipes_of(&context.seen.wanted) {
        let is_pending = context.is_coming_back() && context.outdated_setup().is_none();
        return if is_pending {
            Uptake::Pending
        } else {
            Uptake::Passed
        };
    }
    if context.trial().is_some() {
        return Uptake::OnTrial;
    }
    match context.objection() {
        Some(objection) => Uptake::Failed {
            reason: objection.message,
        },
        None => Uptake::Pending,
    }
}

fn awaited(context: &Context) -> Option<String> {
    let mut proven = context.stored.proven.iter().copied();
    let program = proven.find(|program| !context.has_soaked(*program))?;
    let problem = context.problem_of(program);
    Some(problem.unwrap_or_else(|| format!("{program} has yet to get through the soak")))
}
