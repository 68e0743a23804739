//! Which setup etcd starts on: the one that last served, unless a trial is permitted or there is no way back.

use super::{context::Context, cure, hold, versions};
use crate::model::{
    Blocker, Code, Launch, Permit, Placement, Setup, Stop, Token, Trial, readable_size,
};

pub(super) const ASK_AGAIN: &str =
    "Correct the config or the binary. To try the same once more, give a node its config again.";

/// What a start would be, right now.
pub(super) fn launch(
    context: &Context,
    placement: &Placement,
    relayed: bool,
) -> Result<Launch, Blocker> {
    let (setup, trial) = choose(context)?;
    let is_proven = context.kept() == Some(&setup);
    let trial = if is_proven { None } else { trial };
    Ok(Launch {
        placement: placement.clone(),
        relayed,
        identity: context.seen.local.identity,
        setup,
        trial,
    })
}

fn choose(context: &Context) -> Result<(Setup, Option<Trial>), Blocker> {
    let permit = match context.seen.local.last_stop {
        Some(Stop::Planned(_)) if is_permit_stale(context) => None,
        Some(Stop::Planned(permit)) => permit,
        _ => cure::after_crash(context),
    };
    if let Some(Permit { setup, trial }) = permit
        && let Ok(wanted) = candidate(context)
        && wanted.id() == setup
    {
        return Ok((wanted.clone(), Some(trial)));
    }
    without_permit(context)
}

/// A start that was held up for this long has no turn any more, and another member may have begun a trial.
fn is_permit_stale(context: &Context) -> bool {
    context
        .memory
        .permitted_since
        .is_some_and(|since| context.seen.now.since(since) >= hold::limit(context))
}

/// The setup for a start that has no permit.
pub(super) fn without_permit(context: &Context) -> Result<(Setup, Option<Trial>), Blocker> {
    let wanted = context.wanted();
    let has_data = context
        .stored
        .role
        .membership()
        .is_some_and(|membership| membership.has_data);
    // To a node that joins, the kept binary is as new as any: it may have served in another cluster.
    let fallback = way_back(context)
        .ok()
        .filter(|fallback| has_data || versions::check_new(context, fallback).is_ok());
    if let Some(fallback) = fallback {
        // It is the wanted one if only the trust differs, and that could not go back.
        let trial = (wanted == Ok(&fallback)).then_some(Trial::InOutage);
        return Ok((fallback, trial));
    }
    let wanted = wanted?;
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
    Ok((setup, context.kept().map(|_| Trial::InOutage)))
}

/// The setup that last served, as far as it can be restored today. The error says why it cannot be.
pub(super) fn way_back(context: &Context) -> Result<Setup, String> {
    let kept = context
        .kept()
        .ok_or("nothing else is known to have served here")?;
    if let Some(problem) = &context.seen.local.kept_problem {
        return Err(format!(
            "the binary that last served cannot be run: {problem}"
        ));
    }
    versions::check_kept(context, kept).map_err(|blocker| {
        format!(
            "the binary that last served no longer fits: {}",
            blocker.message
        )
    })?;

    let current = &context.seen.local.cas.etcd;
    let holds_no_dropped_ca = kept.trust.iter().all(|ca| current.contains(ca));
    let may_restore_trust = holds_no_dropped_ca && uncovered_issuer(context, &kept.trust).is_none();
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
    if let Some(refusal) = &context.seen.local.flag_refusal {
        let message = format!("the etcd binary refuses its flags: {refusal}");
        return Err(Blocker::new(
            Code::HeldBack,
            message,
            "Correct cluster.etcd.extraArgs.",
        ));
    }
    check_unmarked(context, wanted)?;
    check_quota(context, wanted)?;
    if let Some(issuer) = uncovered_issuer(context, &wanted.trust) {
        let message =
            format!("cluster.etcd.ca lacks the CA {issuer}, which signs a voter's certificates");
        return Err(Blocker::new(
            Code::HeldBack,
            message,
            "Give every node the same step of the CA's replacement.",
        ));
    }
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

fn check_unmarked(context: &Context, wanted: &Setup) -> Result<(), Blocker> {
    let marks = &context.memory.marks;
    if wanted.binary.is_none() && !marks.is_empty() {
        return Err(Blocker::passing(
            Code::Starting,
            "reading the etcd binary, to compare it with those that failed",
        ));
    }
    match marks.failure_of(wanted) {
        Some(failure) => Err(Blocker::new(Code::TrialFailed, failure, ASK_AGAIN)),
        None => Ok(()),
    }
}

/// One member's quota raises the alarm for all, and a trial under an alarm would then pass on its reads.
fn check_quota(context: &Context, wanted: &Setup) -> Result<(), Blocker> {
    let size = context
        .own()
        .and_then(|own| own.etcd_view())
        .map_or(0, |view| view.database.size);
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
    Err(Blocker::new(
        Code::HeldBack,
        message,
        "Raise the quota, or delete keys, compact and defragment first.",
    ))
}

/// A CA that signs this node's certificates or another voter's, and is not among these.
fn uncovered_issuer(context: &Context, trusted: &[Token]) -> Option<Token> {
    let own = context.seen.local.cas.etcd.first().copied();
    let others = context
        .fellow_reports()
        .filter_map(|(_, report)| report.trust.as_ref()?.etcd_issuer);
    own.into_iter()
        .chain(others)
        .find(|issuer| !trusted.contains(issuer))
}
