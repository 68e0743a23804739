//! Every interleaving of founding, within bounds.
//!
//! Before each step a node hears from each other node its current report, nothing, or a report that was delayed. The
//! planner starts afresh for each step, so the agent crashes between any two. etcd's ports never answer.

use stateright::{Model, Property};

use crate::{
    model::*,
    plan::{Plan, Planner, Start, Step},
    world::{Host, SOAK, answer, refusal, seconds},
};

#[derive(Clone)]
pub struct Founding {
    /// For each node, the nodes that its discovery lists.
    pub views: Vec<Vec<usize>>,
    /// `None` for manual founding.
    pub size: Option<usize>,
    /// The nodes that are sent a bootstrap. They reach each other, since a bootstrap overrides silence.
    pub bootstraps: Vec<usize>,
    pub wipes: u8,
    pub has_delay: bool,
    pub last_round: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    hosts: Vec<Host>,
    requests: Vec<Requested>,
    /// One earlier report, which anyone may receive at any time from now on.
    delayed: Option<(usize, Stored)>,
    wipes: u8,
    /// Each charter's token and size, once for each founder that has started etcd under it.
    started: Vec<(Token, usize, NodeId)>,
    lost_data: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Requested {
    NotYet,
    Waiting,
    Over,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most actions are steps")]
pub enum Action {
    Step(usize, Step),
    Wipe(usize),
    Delay(usize),
    /// The request arrives; or it ends, by its answer, a timeout or a crash.
    Request(usize),
}

impl State {
    /// The charters under which a majority of the founders have started, so that a write may have been acknowledged.
    fn founded(&self) -> impl Iterator<Item = Token> {
        let groups = self.started.chunk_by(|a, b| a.0 == b.0);
        groups
            .filter(|group| group.len() >= majority(group[0].1))
            .map(|group| group[0].0)
    }
}

impl Founding {
    fn policy(&self) -> Policy {
        Policy {
            size: self.size,
            auto_bootstrap: self.size.is_some(),
            replace_after: None,
            has_subnets: true,
            upkeep: Upkeep::default(),
            soak: SOAK,
        }
    }

    fn plan(&self, host: &Host, has_request: bool, peers: Vec<Peer>) -> Plan {
        let mut seen = host.observation(seconds(0), seconds(0), self.policy(), peers);
        let token = Token(host.stored.node.0 << 32);
        seen.request = has_request.then_some(Request {
            operation: Operation::Bootstrap,
            token,
            received: seconds(0),
        });
        let mut planner = Planner::default();
        let plan = planner.next(&host.stored, &seen);
        if plan.step.is_some()
            || host
                .stored
                .role
                .charter()
                .is_none_or(|(_, stage)| stage != Stage::Sealed)
        {
            return plan;
        }
        // A founder's wait for the first one to start runs out.
        seen.now = seconds(3);
        planner.next(&host.stored, &seen)
    }

    /// Each step that a node may take next, and each report that it may publish just before.
    fn steps(
        &self,
        state: &State,
        node: usize,
        reports: &[Vec<Report>],
    ) -> (Vec<Step>, Vec<Report>) {
        let mut hearings: Vec<Vec<Peer>> = vec![Vec::new()];
        for other in (0..state.hosts.len()).filter(|other| *other != node) {
            let origin = if self.views[node].contains(&other) {
                Origin::Listed
            } else {
                Origin::Hint
            };
            let may_be_silent =
                !(self.bootstraps.contains(&node) && self.bootstraps.contains(&other));
            let heard = reports[other]
                .iter()
                .cloned()
                .map(Some)
                .chain(may_be_silent.then_some(None));
            let peers = heard.map(|report| Peer {
                agent: answer(seconds(0), report),
                etcd: refusal(seconds(0)),
                raft: refusal(seconds(0)),
                ..Peer::unasked(state.hosts[other].address(), origin)
            });
            hearings = peers
                .flat_map(|peer| {
                    hearings
                        .iter()
                        .map(move |it| [&it[..], std::slice::from_ref(&peer)].concat())
                })
                .collect();
        }
        let (mut steps, mut published) = (Vec::new(), Vec::new());
        for peers in hearings {
            let Plan { step, report, .. } = self.plan(
                &state.hosts[node],
                state.requests[node] == Requested::Waiting,
                peers,
            );
            published.extend(
                Some(report).filter(|it| !reports[node].contains(it) && !published.contains(it)),
            );
            let is_new = |step: &Step| {
                !steps.contains(step)
                    && !matches!(
                        step,
                        Step::StartEtcd {
                            start: Start::Resume,
                            ..
                        }
                    )
            };
            steps.extend(step.filter(is_new));
        }
        (steps, published)
    }
}

impl Model for Founding {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let hosts: Vec<Host> = (1..=self.views.len() as u8)
            .map(|number| Host::new(number, NodeId(number.into())))
            .collect();
        let request = |node| {
            if self.bootstraps.contains(&node) {
                Requested::NotYet
            } else {
                Requested::Over
            }
        };
        let requests = (0..hosts.len()).map(request).collect();
        vec![State {
            hosts,
            requests,
            delayed: None,
            wipes: 0,
            started: Vec::new(),
            lost_data: false,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        let report = |host: &Host| self.plan(host, false, Vec::new()).report;
        let mut reports: Vec<Vec<Report>> =
            state.hosts.iter().map(|host| vec![report(host)]).collect();
        if let Some((node, stored)) = state
            .delayed
            .clone()
            .filter(|(node, it)| *it != state.hosts[*node].stored)
        {
            reports[node].push(report(&Host {
                stored,
                ..state.hosts[node].clone()
            }));
        }
        let options = |reports: &[Vec<Report>]| {
            Vec::from_iter((0..state.hosts.len()).map(|it| self.steps(state, it, reports)))
        };
        let mut choices = options(&reports);
        // Only a planner that reports what it has yet to store has anything to add here.
        if choices.iter().any(|(_, published)| !published.is_empty()) {
            reports
                .iter_mut()
                .zip(choices)
                .for_each(|(known, (_, published))| known.extend(published));
            choices = options(&reports);
        }
        for (node, (steps, _)) in choices.into_iter().enumerate() {
            actions.extend(steps.into_iter().map(|step| Action::Step(node, step)));
            let has_state = state.hosts[node].stored != Stored::new(state.hosts[node].stored.node);
            actions.extend((has_state && state.wipes < self.wipes).then_some(Action::Wipe(node)));
            actions
                .extend((self.has_delay && state.delayed.is_none()).then_some(Action::Delay(node)));
            actions
                .extend((state.requests[node] != Requested::Over).then_some(Action::Request(node)));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        match action {
            Action::Step(node, Step::Store(stored)) => next.hosts[node].stored = stored,
            Action::Step(
                node,
                Step::StartEtcd {
                    start: Start::Found(charter),
                    ..
                },
            ) => {
                let id = next.hosts[node].stored.node;
                next.hosts[node].data = Data::Member {
                    cluster: ClusterId(charter.token.0),
                    member: MemberId(id.0),
                };
                next.lost_data |=
                    next.started
                        .contains(&(charter.token, charter.founders.len(), id));
                next.started
                    .push((charter.token, charter.founders.len(), id));
                next.started.sort();
            }
            Action::Step(node, Step::DiscardData(_)) => {
                let data = std::mem::replace(&mut next.hosts[node].data, Data::Empty);
                next.lost_data |= state
                    .founded()
                    .any(|it| matches!(data, Data::Member { cluster, .. } if cluster.0 == it.0));
            }
            Action::Step(_, step) => unreachable!("{step:?} with no etcd running"),
            Action::Wipe(node) => {
                next.wipes += 1;
                next.hosts[node] = Host::new(
                    state.hosts[node].number,
                    NodeId(state.hosts[node].stored.node.0 + 16),
                );
                next.requests[node] = if state.requests[node] == Requested::NotYet {
                    Requested::NotYet
                } else {
                    Requested::Over
                };
            }
            Action::Delay(node) => next.delayed = Some((node, state.hosts[node].stored.clone())),
            Action::Request(node) if state.requests[node] == Requested::NotYet => {
                next.requests[node] = Requested::Waiting
            }
            Action::Request(node) => next.requests[node] = Requested::Over,
        }
        Some(next)
    }

    fn within_boundary(&self, state: &State) -> bool {
        state.hosts.iter().all(|host| {
            host.stored
                .role
                .charter()
                .is_none_or(|(it, _)| it.ballot.round <= self.last_round)
        })
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("one cluster", |_, state: &State| {
                state.founded().count() <= 1
            }),
            Property::always("no lost write", |_, state: &State| !state.lost_data),
            Property::sometimes("a cluster is founded", |_, state: &State| {
                state.founded().count() == 1
            }),
        ]
    }
}
