//! Which setups etcd can start on: the way back to the one that last served, and the wanted one if
//! nothing speaks against it.

use super::{context::Context, versions};
use crate::model::{Blocker, Code, Setup, Token, Trial, readable_size};

const ASK_AGAIN: &str =
    "Correct the config or the binary. To try the same once more, give a node its config again.";

/// A setup to start on, and the kind of trial that the start would be.
pub(super) struct Choice {
    pub setup: Setup,
    pub trial: Option<Trial>,
}

/// Why the setup that last served cannot be restored.
#[derive(Debug, thiserror::Error)]
pub(super) enum NoWayBack {
    #[error("nothing else is known to have served here")]
    NothingKept,
    #[error("the binary that last served cannot be run: {problem}")]
    CannotRun { problem: String },
    #[error("the binary that last served no longer fits: {}", .0.message)]
    NoLongerFits(Blocker),
}

/// The setup for a start that has no permit: the one that last served, if there is a way back.
pub(super) fn without_permit(context: &Context) -> Result<Choice, Blocker> {
    let membership = context.stored.role.membership();
    let has_data = membership.is_some_and(|membership| membership.has_data);
    // To a node that joins, the kept binary is as new as any: it may have served in another
    // cluster.
    let fallback = way_back(context)
        .ok()
        .filter(|fallback| has_data || versions::check_new(context, fallback).is_ok());
    if let Some(fallback) = fallback {
        // The fallback is the wanted setup if only the trust differs, and that could not go back.
        let trial = (context.wanted() == Ok(&fallback)).then_some(Trial::InOutage);
        return Ok(Choice {
            setup: fallback,
            trial,
        });
    }

    let wanted = context.wanted()?;
    versions::check_new(context, wanted)?;
    // The binary cannot wait for a turn, but new flags still can.
    let flags = context.kept().map_or(&wanted.flags, |kept| &kept.flags);
    let setup = Setup {
        flags: flags.clone(),
        ..wanted.clone()
    };
    // A member with data has nothing else to run. A node without any can wait.
    if !has_data {
        check_unmarked(context, &setup)?;
    }
    let trial = context.kept().is_some().then_some(Trial::InOutage);
    Ok(Choice { setup, trial })
}

/// The setup that last served, as far as it can be restored today.
pub(super) fn way_back(context: &Context) -> Result<Setup, NoWayBack> {
    let kept = context.kept().ok_or(NoWayBack::NothingKept)?;
    if let Some(problem) = context.seen.local.kept_problem.clone() {
        return Err(NoWayBack::CannotRun { problem });
    }
    versions::check_kept(context, kept).map_err(NoWayBack::NoLongerFits)?;

    let current = &context.seen.local.cas.etcd;
    let holds_no_dropped_ca = kept.trust.iter().all(|ca| current.contains(ca));
    let may_restore_trust = holds_no_dropped_ca
        && context.seen.local.cas.is_issuer_among(&kept.trust)
        && uncovered_issuer(context, &kept.trust).is_none();
    let trust = if may_restore_trust {
        &kept.trust
    } else {
        current
    };
    Ok(Setup {
        trust: trust.clone(),
        ..kept.clone()
    })
}

/// The wanted setup, if all that can be checked without stopping etcd speaks for it.
pub(super) fn candidate<'a>(context: &Context<'a>) -> Result<&'a Setup, Blocker> {
    let wanted = context.wanted()?;
    versions::check_new(context, wanted)?;
    check_flags(context)?;
    check_unmarked(context, wanted)?;
    check_quota(context, wanted)?;
    check_trust(context, wanted)?;
    Ok(wanted)
}

/// The setup that the running etcd is waiting to try, if there is one, or why it will not try it.
pub(super) fn pending<'a>(context: &Context<'a>) -> Result<Option<&'a Setup>, Blocker> {
    let Some((launch, _)) = context.running() else {
        return Ok(None);
    };
    if context.wanted() == Ok(&launch.setup) {
        return Ok(None);
    }
    candidate(context).map(Some)
}

/// The pending setup, unless it is held back.
pub(super) fn next_to_try<'a>(context: &Context<'a>) -> Option<&'a Setup> {
    pending(context).ok().flatten()
}

fn check_flags(context: &Context) -> Result<(), Blocker> {
    let Some(refusal) = &context.seen.local.flag_refusal else {
        return Ok(());
    };
    let message = format!("the etcd binary refuses its flags: {refusal}");
    let hint = "Correct cluster.etcd.extraArgs.";
    Err(Blocker::new(Code::HeldBack, message, hint))
}

fn check_unmarked(context: &Context, wanted: &Setup) -> Result<(), Blocker> {
    let marks = &context.memory.trials.marks;
    if wanted.binary.is_none() && !marks.is_empty() {
        let message = "reading the etcd binary, to compare it with those that failed";
        return Err(Blocker::passing(Code::Starting, message));
    }
    match marks.failure_of(wanted) {
        Some(failure) => Err(Blocker::new(Code::TrialFailed, failure, ASK_AGAIN)),
        None => Ok(()),
    }
}

/// One member's quota raises the alarm for all, and a trial under an alarm would then pass on its
/// reads.
fn check_quota(context: &Context, wanted: &Setup) -> Result<(), Blocker> {
    let size = context.own_view().map_or(0, |view| view.database.size);
    let is_lower = context
        .running()
        .is_some_and(|(launch, _)| wanted.quota() < launch.setup.quota());
    if !is_lower || size <= wanted.quota() / 10 * 9 {
        return Ok(());
    }
    let message = format!(
        "with quota-backend-bytes at {}, the database of {} would stop the cluster's writes",
        readable_size(wanted.quota()),
        readable_size(size)
    );
    let hint = "Raise the quota, or delete keys, compact and defragment first.";
    Err(Blocker::new(Code::HeldBack, message, hint))
}

fn check_trust(context: &Context, wanted: &Setup) -> Result<(), Blocker> {
    let Some(issuer) = uncovered_issuer(context, &wanted.trust) else {
        return Ok(());
    };
    let message =
        format!("cluster.etcd.ca lacks the CA {issuer}, which signs a voter's certificates");
    let hint = "Give every node the same step of the CA's replacement.";
    Err(Blocker::new(Code::HeldBack, message, hint))
}

/// A CA that signs this node's certificates or another voter's, and is not among the `trusted`.
fn uncovered_issuer(context: &Context, trusted: &[Token]) -> Option<Token> {
    let own = context.seen.local.cas.etcd.first().copied();
    let others = context
        .fellow_reports()
        .filter_map(|(_, report)| report.trust.as_ref()?.etcd_issuer);
    let signers = context.signers();
    let trusted = signers.of_each(trusted);
    own.into_iter()
        .chain(others)
        .find(|issuer| !trusted.contains(&signers.of(*issuer)))
}
