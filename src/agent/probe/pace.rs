//! How often each port is asked. Pure. Every rule that needs a fresh answer checks its age, so a pace costs only time.

use std::time::Duration;

use crate::{
    model::{NodeId, Peer, Phase, Report, Role},
    plan::Plan,
};

/// How long probing stays brisk after a change.
const AFTERMATH: Duration = Duration::from_secs(3);

/// Pauses between two questions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    /// For this node's etcd.
    pub own: Duration,
    pub others: Duration,
    /// For the etcd of a host whose agent [vouches](is_vouched_for) for it. `None` if only etcd's own word will do.
    pub vouched: Option<Duration>,
    /// The loop runs at least this often, for the rules that wait for a time.
    pub tick: Duration,
}

impl Pace {
    pub const BRISK: Pace = Pace::of(100, 100, None, 1000);
    const IDLE: Pace = Pace::of(2000, 2000, Some(4000), 2000);

    const fn of(own: u64, others: u64, vouched: Option<u64>, tick: u64) -> Pace {
        let ms = Duration::from_millis;
        let vouched = if let Some(pause) = vouched {
            Some(ms(pause))
        } else {
            None
        };
        Pace {
            own: ms(own),
            others: ms(others),
            vouched,
            tick: ms(tick),
        }
    }

    pub fn choose(plan: &Plan, since_change: Duration) -> Pace {
        let (is_recent, is_blocked) = (since_change < AFTERMATH, plan.blocker.is_some());
        // Founders agree through their reports, and a voter that serves reads the cluster from its own etcd.
        let is_founder =
            plan.phase == Phase::Founding || matches!(plan.report.role, Role::Fresh { .. });
        let goes_by_reports = !plan.busy && (is_founder || plan.report.serving);
        let is_starting = is_recent && is_blocked && plan.report.etcd_runs;
        let own = if is_starting { 10 } else { 100 };
        match plan.phase {
            // An agent calls the others whenever its report changes, so they need not poll it briskly.
            _ if is_recent && goes_by_reports => Pace::of(own, 500, Some(2000), 1000),
            _ if is_recent || plan.busy => Pace::of(own, 100, None, 1000),
            Phase::Standby | Phase::Retired => Pace::IDLE,
            _ if !is_blocked => Pace::IDLE,
            _ => Pace::of(500, 500, None, 1000),
        }
    }

    /// Whether a pause that began at the other pace is too long for this one.
    pub fn overtakes(&self, earlier: &Pace) -> bool {
        self.own < earlier.own
            || self.others < earlier.others
            || (self.vouched.is_none() && earlier.vouched.is_some())
    }
}

/// Whether a host's agent answers, and admits to no loss that its etcd's ports have yet to show.
pub fn is_vouched_for(peer: &Peer) -> bool {
    let listens =
        peer.etcd_cluster().is_some() || peer.etcd_failures().any(|failure| failure.listening);
    peer.report().is_some_and(|report| {
        (report.serving || peer.roster().is_none()) && (report.etcd_runs || !listens)
    })
}

/// Whether a change in a node's report can wait until the other asks. Witnesses to a founding go by its proposer alone, and
/// if each told all the others of each step, the calls would grow with the square of their number.
pub fn can_news_wait(own: &Report, other: &Report) -> bool {
    let proposer = match &own.role {
        Role::Fresh { promised, .. } => {
            Some(promised.proposer).filter(|proposer| *proposer != NodeId(0))
        }
        Role::Member(member) if !member.proven => member
            .charter
            .as_ref()
            .map(|charter| charter.ballot.proposer),
        _ => None,
    };
    proposer.is_some_and(|proposer| proposer != own.node && proposer != other.node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Ballot, Blocker, Cause, Code, Failure, Moment, Origin, Probe, Stored};

    fn report(role: Role, etcd_runs: bool, serving: bool) -> Report {
        let json = serde_json::json!({
            "node": NodeId(1), "instance": crate::random::token(), "role": role, "advertised": [], "dead": [],
            "etcdRuns": etcd_runs, "etcdAnswers": etcd_runs, "serving": serving,
            "restartPending": false, "wantsTurn": false,
        });
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn whoever_needs_another_etcd_asks_it_directly() {
        let (fresh, other) = (
            Stored::new(NodeId(1)).role,
            Role::Outsider { cluster: None },
        );
        let is_direct = |phase, role: &Role, serving: bool, busy| {
            let blocker = (!serving).then(|| Blocker::passing(Code::Starting, ""));
            let plan = Plan {
                step: None,
                phase,
                blocker,
                answer: None,
                report: report(role.clone(), true, serving),
                busy,
            };
            Pace::choose(&plan, Duration::ZERO).vouched.is_none()
        };
        assert!(!is_direct(Phase::Waiting, &fresh, false, false));
        assert!(!is_direct(Phase::Voter, &other, true, false));
        assert!(
            is_direct(Phase::Waiting, &fresh, false, true),
            "an operator's bootstrap"
        );
        assert!(
            is_direct(Phase::Voter, &other, true, true),
            "a voter that has the turn"
        );
        assert!(
            is_direct(Phase::Voter, &other, false, false),
            "a voter outside the quorum"
        );
        assert!(is_direct(Phase::Joining, &other, false, false));
        assert!(Pace::BRISK.overtakes(&Pace::IDLE) && !Pace::IDLE.overtakes(&Pace::BRISK));
        assert!(Pace::of(500, 500, None, 1000).overtakes(&Pace::of(100, 500, Some(2000), 1000)));
    }

    #[test]
    fn only_the_news_between_two_witnesses_waits() {
        let promising = |node, proposer| {
            let role = Role::Fresh {
                promised: Ballot {
                    round: 1,
                    proposer: NodeId(proposer),
                },
                attempt: None,
            };
            Report {
                node: NodeId(node),
                ..report(role, false, false)
            }
        };
        assert!(can_news_wait(&promising(2, 1), &promising(3, 1)));
        assert!(
            !can_news_wait(&promising(2, 1), &promising(1, 1)),
            "to the proposer"
        );
        assert!(
            !can_news_wait(&promising(1, 1), &promising(2, 1)),
            "from the proposer"
        );
        assert!(
            !can_news_wait(&promising(2, 0), &promising(3, 1)),
            "a charter was given up"
        );
        assert!(!can_news_wait(
            &report(Role::Outsider { cluster: None }, false, false),
            &promising(3, 2)
        ));
    }

    #[test]
    fn a_silent_agent_or_one_whose_etcd_has_gone_vouches_for_nothing() {
        fn probe<T>(result: Result<T, Failure>) -> Option<Probe<T>> {
            Some(Probe {
                asked: Moment::default(),
                result,
            })
        }
        let (refused, mute) = (
            Failure::silent(Cause::Refused, ""),
            Failure::from_listener(Cause::Timeout, ""),
        );
        let says = |etcd_runs| Ok(report(Role::Outsider { cluster: None }, etcd_runs, false));
        for (agent, etcd, is_vouched) in [
            (says(false), &refused, true),
            (says(true), &refused, true),
            (says(true), &mute, true),
            (says(false), &mute, false),
            (Err(refused.clone()), &refused, false),
        ] {
            let unasked = Peer::unasked([10, 0, 0, 1].into(), Origin::Listed);
            let peer = Peer {
                agent: probe(agent),
                etcd: probe(Err(etcd.clone())),
                ..unasked
            };
            assert_eq!(is_vouched_for(&peer), is_vouched, "{peer:?}");
        }
    }
}
