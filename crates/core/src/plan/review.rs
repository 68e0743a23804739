//! Whether a node may take a new config, and what that does to its etcd.
//!
//! A CA is replaced in steps: first trusted beside the old one, then made the issuer, and then trusted alone. New
//! certificates are in use at once, while etcd reads its trust only when it starts. So each step is checked against what
//! the voters run, not against what they were given.

use super::{context::Context, doubt};
use crate::model::{Code, Member, Proposal, Report, Token};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Review {
    /// The other voters' agents are being asked.
    Undecided,
    /// The config would cut this node off, as things stand.
    Refused(String),
    Accepted {
        restarts_etcd: bool,
    },
}

/// One of the two CAs, and the proposed change to it.
struct Step<'a> {
    key: &'static str,
    current: &'a [Token],
    next: &'a [Token],
    /// What a voter uses, if its report says.
    in_report: fn(&Report) -> Option<InUse<'_>>,
}

struct InUse<'a> {
    issuer: Option<Token>,
    trusted: &'a [Token],
}

pub(super) fn review(context: &Context, proposal: &Proposal) -> Review {
    let local = &context.seen.local;
    let etcd = Step {
        key: "cluster.etcd.ca",
        current: &local.cas.etcd,
        next: &proposal.cas.etcd,
        in_report: |report| {
            report.trust.as_ref().map(|trust| InUse {
                issuer: trust.etcd_issuer,
                trusted: &trust.running_etcd,
            })
        },
    };
    let machine = Step {
        key: "machine.ca",
        current: &local.cas.machine,
        next: &proposal.cas.machine,
        in_report: |report| {
            report.trust.as_ref().map(|trust| InUse {
                issuer: trust.machine.first().copied(),
                trusted: &trust.machine,
            })
        },
    };
    // There is nothing to be cut off from by replacing an expired CA, or one that the others refuse already.
    let is_guarded = context.stored.role.membership().is_some() && !is_cut_off(context);
    let steps = [
        (is_guarded && !local.has_ca_expired, etcd),
        (is_guarded, machine),
    ];
    for (_, step) in steps
        .iter()
        .filter(|(is_guarded, step)| *is_guarded && step.current != step.next)
    {
        if let Err(problem) = step.check_overlap() {
            return Review::Refused(format!("{}: {problem}", step.key));
        }
        let fellows = || {
            context
                .others()
                .filter(|peer| context.fellow_voters().any(|voter| peer.hosts(voter)))
        };
        if !fellows().all(|peer| peer.agent_asked_since(proposal.received)) {
            return Review::Undecided;
        }
        if let Err(problem) = context
            .voters()
            .try_for_each(|voter| step.check_voter(context, voter))
        {
            return Review::Refused(format!("{}: {problem}", step.key));
        }
    }
    Review::Accepted {
        restarts_etcd: restarts_etcd(context, proposal),
    }
}

fn is_cut_off(context: &Context) -> bool {
    let is_out = context.read().is_none() || context.is_stalled();
    is_out && doubt::in_own_cluster(context).is_some_and(|blocker| blocker.code == Code::WrongCa)
}

fn restarts_etcd(context: &Context, proposal: &Proposal) -> bool {
    context.running().is_some_and(|(launch, _)| {
        let is_placed = proposal
            .placement
            .as_ref()
            .is_none_or(|wanted| launch.placement.covers(wanted));
        let has_settings =
            launch.setup.flags == proposal.flags && launch.setup.trust == proposal.cas.etcd;
        !(is_placed && has_settings && launch.identity == proposal.identity)
    })
}

impl Step<'_> {
    /// This holds for the clients' sake too, whose trust no report shows.
    fn check_overlap(&self) -> Result<(), String> {
        let trusts_issuer_of = |trusted: &[Token], other: &[Token]| {
            other.first().is_none_or(|ca| trusted.contains(ca))
        };
        if trusts_issuer_of(self.current, self.next) && trusts_issuer_of(self.next, self.current) {
            return Ok(());
        }
        Err("the other nodes would not trust this one; rotate the CA in steps".to_owned())
    }

    fn check_voter(&self, context: &Context, voter: &Member) -> Result<(), String> {
        let new_issuer = self
            .next
            .first()
            .filter(|issuer| Some(*issuer) != self.current.first());
        let drops_a_ca = self.current.iter().any(|ca| !self.next.contains(ca));
        if new_issuer.is_none() && !drops_a_ca {
            return Ok(());
        }
        let own = context.report();
        let cluster = context.stored.role.cluster().unwrap_or_default();
        let is_own = own.member_of(cluster) == Some(voter.id);
        let report = if is_own {
            Some(&own)
        } else {
            context.claimant(cluster, voter.id)
        };
        let report =
            report.ok_or_else(|| format!("the agent of {voter} does not say which CAs it uses"))?;
        let not_yet = || {
            format!("{voter} does not trust the new CA yet; finish the step before on every voter")
        };

        let Some(InUse { issuer, trusted }) = (self.in_report)(report) else {
            // An older agent says only whether its etcd runs on the config that it has.
            return if report.serving && !report.restart_pending {
                Ok(())
            } else {
                Err(not_yet())
            };
        };
        let starts_anew = is_own && !own.etcd_runs;
        if !starts_anew && new_issuer.is_some_and(|ca| !trusted.contains(ca)) {
            return Err(not_yet());
        }
        if !is_own
            && issuer.is_some_and(|ca| self.current.contains(&ca) && !self.next.contains(&ca))
        {
            return Err(format!(
                "{voter} still issues from a CA that this config drops; finish the step before on every voter"
            ));
        }
        Ok(())
    }
}
