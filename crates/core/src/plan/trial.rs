//! A setup on trial: it soaks under reads and writes, and is then kept, marked as failed, or given up without blame.

use std::time::Duration;

use super::{
    context::Context,
    hold, setup,
    step::{Call, CallError, Reply, Step},
};
use crate::model::{Launch, Moment, Rebuff, Rollout, Setup, Stop, Stored, Trial, listed};

const WRITE_EVERY: Duration = Duration::from_secs(1);

/// What has been seen of the running etcd's trial.
#[derive(Clone, Debug, Default)]
pub(super) struct Soak {
    /// When that etcd started.
    started: Option<Moment>,
    has_served: bool,
    /// The first and the last of an unbroken run of good reads, with no failed write among them.
    served: Option<Span>,
    /// A run of failed reads.
    idle: Option<Span>,
    /// The part of that run in which the other voters served.
    outdone: Option<Span>,
    /// For how long the other voters have served, since this one was expected to.
    calm: Option<Span>,
    write_tried: Option<Moment>,
    write_taken: Option<Moment>,
    /// A run of writes that etcd refused, and its reason.
    refused: Option<(Span, String)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub first: Moment,
    pub last: Moment,
}

impl Span {
    pub fn extended(span: Option<Span>, last: Moment) -> Span {
        Span {
            first: span.map_or(last, |span| span.first),
            last,
        }
    }

    pub fn length(span: Option<Span>) -> Duration {
        span.map_or(Duration::ZERO, |span| span.last.since(span.first))
    }
}

/// A trial that has ended badly.
pub(super) enum Outcome<'a> {
    Failed {
        setup: &'a Setup,
        account: String,
    },
    /// It did not help, and nothing shows that the setup is at fault.
    Inconclusive {
        setup: &'a Setup,
    },
}

impl Soak {
    pub fn advanced(&self, context: &Context) -> Soak {
        let Some((_, started)) = context.running() else {
            // The verdict on an exit depends on what came before it.
            return self.clone();
        };
        let mut soak = if self.started == Some(started) {
            self.clone()
        } else {
            Soak::default()
        };
        soak.started = Some(started);
        let asked = context
            .own()
            .and_then(|own| own.etcd.as_ref())
            .map(|probe| probe.asked);
        let asked = asked.filter(|asked| *asked >= started.max(context.recently()));
        let Some(launch) = context.on_trial() else {
            return soak;
        };
        // A learner serves no reads on any setup, and may wait for its promotion for any length of time.
        let is_calm =
            !context.seen.local.defragmenting && !context.is_learner() && do_others_serve(context);
        let could_pass = is_calm && soak.is_to_blame(launch);
        soak.calm = asked.and_then(|asked| could_pass.then(|| Span::extended(soak.calm, asked)));
        match asked {
            // etcd answers nothing meanwhile, whatever its setup.
            _ if context.seen.local.defragmenting => {
                (soak.served, soak.idle, soak.outdone) = (None, None, None)
            }
            // The agent was held up, or the network has changed.
            None => (soak.served, soak.idle, soak.outdone) = (None, None, None),
            Some(asked) if context.is_answered() => {
                soak.has_served = true;
                soak.served = Some(Span::extended(soak.served, asked));
                (soak.idle, soak.outdone) = (None, None);
            }
            Some(asked) => {
                soak.served = None;
                soak.refused = None;
                soak.idle = Some(Span::extended(soak.idle, asked));
                soak.outdone = is_calm.then(|| Span::extended(soak.outdone, asked));
            }
        }
        soak
    }

    /// Whether the member is known to be able to serve, so that only its setup can keep it from that.
    fn is_to_blame(&self, launch: &Launch) -> bool {
        launch.trial == Some(Trial::InHealth) || self.has_served
    }

    pub fn record_write(&mut self, result: &Result<Reply, CallError>, now: Moment) {
        self.write_tried = Some(now);
        let refused = self.refused.take().map(|(span, _)| span);
        match result {
            // What the agent may not write says nothing of the setup.
            Ok(_) | Err(CallError::Denied(_)) => return self.write_taken = Some(now),
            Err(CallError::Invalid(reason) | CallError::Refused(reason)) => {
                self.refused = Some((Span::extended(refused, now), reason.clone()));
            }
            Err(CallError::InDoubt(_) | CallError::Unhealthy) => {}
        }
        self.served = None;
    }
}

/// With two voters the other cannot serve alone, so there it is enough that it runs.
fn do_others_serve(context: &Context) -> bool {
    let Some(cluster) = context.stored.role.cluster() else {
        return false;
    };
    match context.fellow_voters().collect::<Vec<_>>()[..] {
        [] => true,
        [only] => context.shows_life(cluster, only),
        _ => context.does_a_fellow_serve(),
    }
}

/// Under an alarm no member takes a write, and the setup on trial may be the cure.
fn takes_writes(context: &Context) -> bool {
    context
        .own_roster()
        .is_some_and(|roster| !roster.no_space && roster.corrupt.is_empty())
}

/// The next write of the soak, or the step that ends it well.
pub(super) fn step(context: &Context) -> Option<Step> {
    let launch = context.on_trial()?;
    let soak = &context.memory.soak;
    if has_passed(context) && context.seen.local.fault.is_none() {
        let rollout = Rollout {
            kept: Some(launch.setup.clone()),
            marks: context.memory.marks.clone(),
        };
        return Some(Step::Store(Stored {
            rollout,
            ..context.stored.clone()
        }));
    }
    let is_due = soak
        .write_tried
        .is_none_or(|tried| context.seen.now.since(tried) >= WRITE_EVERY);
    let own = context.own()?;
    (is_due && takes_writes(context)).then_some(Step::Call {
        via: own.address,
        call: Call::TryWrite,
    })
}

fn has_passed(context: &Context) -> bool {
    let soak = &context.memory.soak;
    let Some(served) = soak.served else {
        return false;
    };
    let end = served.first + context.seen.policy.soak;
    let has_written = !takes_writes(context) || soak.write_taken >= Some(end);
    served.last >= end && has_written
}

pub(super) fn outcome<'a>(context: &Context<'a>) -> Option<Outcome<'a>> {
    if let Some(Stop::Exited(launch)) = &context.seen.local.last_stop {
        return outcome_of_exit(context, launch);
    }
    let launch = context.on_trial()?;
    let soak = &context.memory.soak;
    if let Some((span, reason)) = &soak.refused
        && Span::length(Some(*span)) >= context.stall()
    {
        return Some(failed(
            context,
            launch,
            &format!("etcd refuses writes: {reason}"),
        ));
    }
    let is_to_blame = soak.is_to_blame(launch);
    // With a short `replaceAfter` the others do not wait that long, and this node would join and try again for ever.
    let limit = if is_replaced(context) {
        context.stall()
    } else {
        context.patience()
    };
    if is_to_blame && Span::length(soak.outdone) >= limit {
        let failure = context.own().and_then(|own| own.etcd_failures().next());
        let cause = failure
            .map(|failure| format!(" ({failure})"))
            .unwrap_or_default();
        let reason = format!("etcd did not serve for {} s{cause}", limit.as_secs());
        return Some(failed(context, launch, &reason));
    }
    // It may fail too often to pass, and never for long enough to fail.
    if Span::length(soak.calm) >= hold::limit(context) && !has_passed(context) {
        return Some(failed(
            context,
            launch,
            "etcd's reads or writes kept failing, so it never got through the soak",
        ));
    }
    // Without this, a setup that hangs would stay for good on a member that the others need for their quorum.
    let may_yet_fail = is_to_blame && soak.outdone.is_some();
    (!may_yet_fail && Span::length(soak.idle) >= context.patience()).then_some(
        Outcome::Inconclusive {
            setup: &launch.setup,
        },
    )
}

fn is_replaced(context: &Context) -> bool {
    let (Some(own), Some(read)) = (context.stored.role.membership(), context.read()) else {
        return false;
    };
    read.roster.replaced.contains(&own.member)
}

fn outcome_of_exit<'a>(context: &Context<'a>, launch: &'a Launch) -> Option<Outcome<'a>> {
    let local = &context.seen.local;
    let trial = launch.trial?;
    if context.kept() == Some(&launch.setup) {
        return None;
    }
    let has_lost_address = !local
        .placement
        .as_ref()
        .is_ok_and(|wanted| launch.placement.covers(wanted));
    let was_crashing = trial == Trial::AfterCrash && !context.memory.soak.has_served;
    if local.fault.is_some() || has_lost_address || was_crashing {
        return Some(Outcome::Inconclusive {
            setup: &launch.setup,
        });
    }
    let reason = local.last_failure.as_deref().unwrap_or("it gave no reason");
    Some(failed(context, launch, &format!("etcd stopped: {reason}")))
}

fn failed<'a>(context: &Context, launch: &'a Launch, reason: &str) -> Outcome<'a> {
    let place = listed(&launch.placement.advertised);
    let account = format!(
        "the change of {} failed its trial on {place}: {reason}",
        changes(context, &launch.setup)
    );
    Outcome::Failed {
        setup: &launch.setup,
        account,
    }
}

/// What a setup changes on this node, for people.
pub(super) fn changes(context: &Context, setup: &Setup) -> String {
    setup.changes_from(context.kept().unwrap_or(&Setup::default()))
}

/// Whether the running trial has ended badly, here or on another member, and there is something else to run.
pub(super) fn must_go_back(context: &Context) -> bool {
    let Some(launch) = context.on_trial() else {
        return false;
    };
    let has_ended =
        outcome(context).is_some() || context.memory.marks.failure_of(&launch.setup).is_some();
    has_ended && setup::way_back(context).is_ok_and(|fallback| fallback != launch.setup)
}

/// A launch that is no trial is kept as soon as it serves.
pub(super) fn newly_served<'a>(context: &Context<'a>) -> Option<&'a Setup> {
    let (launch, _) = context.running()?;
    let is_new = launch.trial.is_none()
        && launch.setup.binary.is_some()
        && context.kept() != Some(&launch.setup);
    (is_new && context.is_answered()).then_some(&launch.setup)
}

/// A member that its own etcd rejects was not known to serve before the trial.
pub(super) fn kind_in_turn(context: &Context) -> Trial {
    if context.own_rebuff() == Some(Rebuff::Rejected) {
        Trial::InOutage
    } else {
        Trial::InHealth
    }
}
