//! Whether a node may take a new config, and what that does to its etcd.
//!
//! A CA is replaced in steps: first trusted beside the old one, then made the issuer, and then
//! trusted alone. New certificates are in use at once, while etcd reads its trust only when it
//! starts. So each step is checked against what the voters run, not against what they were given.
//! A renewal keeps the subject and the key, and so needs no steps.

use super::{context::Context, doubt, report};
use crate::model::{Cas, Code, MemberId, Proposal, Signers, Token, Trust};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Review {
    /// The other voters' agents are being asked.
    Undecided,
    /// The config would cut this node off, as things stand.
    Refused(String),
    /// The image that this node may yet go back to might not read the config.
    AfterTrial,
    Accepted {
        restarts_etcd: bool,
    },
}

/// Why a change of a CA is refused. A voter is given as its name for people.
#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("the other nodes would not trust this one; rotate the CA in steps")]
    NoOverlap,
    #[error("this certificate has expired or is not valid yet, and the present one is valid")]
    OutOfDate,
    #[error("the agent of {voter} does not say which CAs it uses")]
    Unheard { voter: String },
    #[error("{voter} does not trust the new CA yet; finish the step before on every voter")]
    NewCaUntrusted { voter: String },
    #[error(
        "{voter} still issues from a CA that this config drops; \
         finish the step before on every voter"
    )]
    DroppedCaInUse { voter: String },
}

#[derive(Clone, Copy)]
enum Ca {
    Etcd,
    Machine,
}

/// What a voter's report says of one of the two CAs.
struct InUse<'a> {
    issuer: Option<Token>,
    trusted: &'a [Token],
}

/// The proposed change to one of the two CAs. Each list is of signers, and has the issuer first.
struct Rotation<'a> {
    ca: Ca,
    signers: &'a Signers,
    current: Vec<Token>,
    next: Vec<Token>,
}

pub(super) fn review(context: &Context, proposal: &Proposal) -> Review {
    if context.image_on_trial().is_some() {
        return Review::AfterTrial;
    }
    let mut signers = context.signers();
    signers.0.extend(&proposal.cas.signers.0);

    for ca in [Ca::Etcd, Ca::Machine] {
        let (current, next) = (ca.among(&context.seen.local.cas), ca.among(&proposal.cas));
        if current == next || !is_guarded(context, ca) {
            continue;
        }
        let refused = |problem: Problem| Review::Refused(format!("{}: {problem}", ca.key()));
        if matches!(ca, Ca::Etcd) && proposal.is_ca_out_of_date {
            return refused(Problem::OutOfDate);
        }

        let rotation = Rotation {
            ca,
            signers: &signers,
            current: signers.of_each(current),
            next: signers.of_each(next),
        };
        if rotation.current == rotation.next {
            continue;
        }
        if let Err(problem) = rotation.check_overlap() {
            return refused(problem);
        }
        if !has_asked_fellows(context, proposal) {
            return Review::Undecided;
        }
        if let Err(problem) = rotation.check_voters(context) {
            return refused(problem);
        }
    }
    Review::Accepted {
        restarts_etcd: restarts_etcd(context, proposal),
    }
}

/// There is nothing to be cut off from by replacing an expired CA, or one that the others refuse
/// already.
fn is_guarded(context: &Context, ca: Ca) -> bool {
    let has_expired = matches!(ca, Ca::Etcd) && context.seen.local.has_ca_expired;
    context.stored.role.membership().is_some() && !has_expired && !is_cut_off(context)
}

fn is_cut_off(context: &Context) -> bool {
    let is_out = context.read().is_none() || context.is_stalled();
    is_out && doubt::in_own_cluster(context).is_some_and(|blocker| blocker.code == Code::WrongCa)
}

fn has_asked_fellows(context: &Context, proposal: &Proposal) -> bool {
    context
        .others()
        .filter(|peer| context.hosts_a_fellow(peer))
        .all(|peer| peer.agent_asked_since(proposal.received))
}

fn restarts_etcd(context: &Context, proposal: &Proposal) -> bool {
    let Some((launch, _)) = context.running() else {
        return false;
    };
    let is_misplaced = proposal
        .placement
        .as_ref()
        .is_some_and(|wanted| !launch.placement.covers(wanted));
    is_misplaced
        || launch.setup.flags != proposal.flags
        || launch.setup.trust != proposal.cas.etcd
        || launch.identity != proposal.identity
}

impl Ca {
    /// Its key in the config.
    fn key(self) -> &'static str {
        match self {
            Ca::Etcd => "cluster.etcd.ca",
            Ca::Machine => "machine.ca",
        }
    }

    fn among(self, cas: &Cas) -> &[Token] {
        match self {
            Ca::Etcd => &cas.etcd,
            Ca::Machine => &cas.machine,
        }
    }

    fn in_use(self, trust: &Trust) -> InUse<'_> {
        match self {
            Ca::Etcd => InUse {
                issuer: trust.etcd_issuer,
                trusted: &trust.running_etcd,
            },
            Ca::Machine => InUse {
                issuer: trust.machine.first().copied(),
                trusted: &trust.machine,
            },
        }
    }
}

impl Rotation<'_> {
    /// The old list and the new one must each trust the other's issuer. That is for the clients'
    /// sake too, whose trust no report shows.
    fn check_overlap(&self) -> Result<(), Problem> {
        let trusts_issuer_of = |trusted: &[Token], other: &[Token]| {
            other.first().is_none_or(|ca| trusted.contains(ca))
        };
        if trusts_issuer_of(&self.current, &self.next)
            && trusts_issuer_of(&self.next, &self.current)
        {
            return Ok(());
        }
        Err(Problem::NoOverlap)
    }

    fn drops(&self, ca: &Token) -> bool {
        self.current.contains(ca) && !self.next.contains(ca)
    }

    fn check_voters(&self, context: &Context) -> Result<(), Problem> {
        // Just after a founding or a recovery, no member is listed yet.
        if context.members().is_empty()
            && let Some(own) = context.own_member()
        {
            return self.check_voter(context, own, "this member".to_owned());
        }
        context
            .voters()
            .try_for_each(|voter| self.check_voter(context, voter.id, voter.to_string()))
    }

    /// The voter must trust a new issuer already, and must not issue from a CA that is dropped.
    fn check_voter(&self, context: &Context, id: MemberId, voter: String) -> Result<(), Problem> {
        let new_issuer = self
            .next
            .first()
            .filter(|issuer| Some(*issuer) != self.current.first());
        let drops_a_ca = self.current.iter().any(|ca| self.drops(ca));
        if new_issuer.is_none() && !drops_a_ca {
            return Ok(());
        }

        let own = report::of(context);
        let cluster = context.stored.role.cluster().unwrap_or_default();
        let is_own = own.member_of(cluster) == Some(id);
        let report = if is_own {
            Some(&own)
        } else {
            context.claimant(cluster, id)
        };
        let Some(report) = report else {
            return Err(Problem::Unheard { voter });
        };
        let Some(trust) = &report.trust else {
            // An older agent says only whether its etcd runs on the config that it has.
            if report.serving && !report.restart_pending {
                return Ok(());
            }
            return Err(Problem::NewCaUntrusted { voter });
        };

        let InUse { issuer, trusted } = self.ca.in_use(trust);
        let issuer = issuer.map(|ca| self.signers.of(ca));
        let trusted = self.signers.of_each(trusted);
        let starts_anew = is_own && !own.etcd_runs;
        if !starts_anew && new_issuer.is_some_and(|ca| !trusted.contains(ca)) {
            return Err(Problem::NewCaUntrusted { voter });
        }
        if !is_own && issuer.is_some_and(|ca| self.drops(&ca)) {
            return Err(Problem::DroppedCaInUse { voter });
        }
        Ok(())
    }
}
