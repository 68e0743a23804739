//! Every interleaving of founding, within bounds.
//!
//! Before each step a node hears from each other node its current report, nothing, or a report that
//! was delayed. The planner starts afresh for each step, so the agent crashes between any two.
//! etcd's ports never answer.

use stateright::{Model, Property};

use crate::{
    model::*,
    plan::{Plan, Planner, Start, Step},
    world::{BOOT_TIMEOUT, Host, SOAK, answer, refusal, seconds},
};

#[derive(Clone)]
pub struct Founding {
    /// For each node, the nodes that its discovery lists.
    pub views: Vec<Vec<usize>>,
    /// `None` for manual founding.
    pub size: Option<usize>,
    /// The nodes that are sent a bootstrap. They reach each other, since a bootstrap overrides
    /// silence.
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
    delayed: Option<Delayed>,
    wipes: u8,
    /// Sorted, so that the starts under one charter are next to each other.
    started: Vec<Started>,
    lost_data: bool,
}

/// What a node had stored when it made the report that is delayed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Delayed {
    node: usize,
    stored: Stored,
}

/// A founder has started etcd under a charter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Started {
    charter: Token,
    /// How many founders the charter has.
    size: usize,
    founder: NodeId,
}

/// What a node may do next.
struct Choices {
    steps: Vec<Step>,
    /// The new reports that it may publish just before a step.
    published: Vec<Report>,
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
    /// The charters under which a majority of the founders have started, so that a write may have
    /// been acknowledged.
    fn founded(&self) -> impl Iterator<Item = Token> {
        let groups = self.started.chunk_by(|a, b| a.charter == b.charter);
        groups
            .filter(|group| group.len() >= majority(group[0].size))
            .map(|group| group[0].charter)
    }

    fn take_step(&mut self, node: usize, step: Step) {
        match step {
            Step::Store(stored) => self.hosts[node].stored = stored,
            Step::StartEtcd {
                start: Start::Found(charter),
                ..
            } => self.start_founder(node, &charter),
            Step::DiscardData(_) => self.discard_data(node),
            step => unreachable!("{step:?} with no etcd running"),
        }
    }

    fn start_founder(&mut self, node: usize, charter: &Charter) {
        let founder = self.hosts[node].stored.node;
        self.hosts[node].data = Data::Member {
            cluster: ClusterId(charter.token.0),
            member: MemberId(founder.0),
        };
        let started = Started {
            charter: charter.token,
            size: charter.founders.len(),
            founder,
        };
        self.lost_data |= self.started.contains(&started);
        self.started.push(started);
        self.started.sort();
    }

    fn discard_data(&mut self, node: usize) {
        let data = std::mem::replace(&mut self.hosts[node].data, Data::Empty);
        if let Data::Member { cluster, .. } = data {
            let was_founded = self.founded().any(|token| token.0 == cluster.0);
            self.lost_data |= was_founded;
        }
    }

    fn wipe(&mut self, node: usize) {
        self.wipes += 1;
        let host = &mut self.hosts[node];
        *host = Host::new(host.number, NodeId(host.stored.node.0 + 16));
        if self.requests[node] == Requested::Waiting {
            self.requests[node] = Requested::Over;
        }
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
            boot_timeout: BOOT_TIMEOUT,
        }
    }

    fn plan(&self, host: &Host, request: Requested, peers: Vec<Peer>) -> Plan {
        let mut seen = host.observation(seconds(0), seconds(0), self.policy(), peers);
        if request == Requested::Waiting {
            seen.request = Some(Request {
                operation: Operation::Bootstrap,
                token: Token(host.stored.node.0 << 32),
                received: seconds(0),
            });
        }
        let mut planner = Planner::default();
        let plan = planner.next(&host.stored, &seen);
        let is_sealed = matches!(host.stored.role.charter(), Some((_, Stage::Sealed)));
        if plan.step.is_some() || !is_sealed {
            return plan;
        }
        // A sealed founder waits for the first founder to start. Let that wait run out.
        seen.now = seconds(3);
        planner.next(&host.stored, &seen)
    }

    /// For each node, its current report and its delayed one, if any.
    fn reports(&self, state: &State) -> Vec<Vec<Report>> {
        let report = |host: &Host| self.plan(host, Requested::NotYet, Vec::new()).report;
        let mut reports: Vec<Vec<Report>> =
            state.hosts.iter().map(|host| vec![report(host)]).collect();
        if let Some(delayed) = &state.delayed
            && delayed.stored != state.hosts[delayed.node].stored
        {
            let earlier = Host {
                stored: delayed.stored.clone(),
                ..state.hosts[delayed.node].clone()
            };
            reports[delayed.node].push(report(&earlier));
        }
        reports
    }

    /// Every combination of what a node may hear from the others.
    fn hearings(&self, state: &State, node: usize, reports: &[Vec<Report>]) -> Vec<Vec<Peer>> {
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
                        .map(move |earlier| [&earlier[..], std::slice::from_ref(&peer)].concat())
                })
                .collect();
        }
        hearings
    }

    fn choices(&self, state: &State, node: usize, reports: &[Vec<Report>]) -> Choices {
        let mut steps: Vec<Step> = Vec::new();
        let mut published: Vec<Report> = Vec::new();
        for peers in self.hearings(state, node, reports) {
            let Plan { step, report, .. } =
                self.plan(&state.hosts[node], state.requests[node], peers);
            if !reports[node].contains(&report) && !published.contains(&report) {
                published.push(report);
            }
            let Some(step) = step else { continue };
            let is_resume = matches!(
                step,
                Step::StartEtcd {
                    start: Start::Resume,
                    ..
                }
            );
            if !is_resume && !steps.contains(&step) {
                steps.push(step);
            }
        }
        Choices { steps, published }
    }

    fn all_choices(&self, state: &State, reports: &[Vec<Report>]) -> Vec<Choices> {
        (0..state.hosts.len())
            .map(|node| self.choices(state, node, reports))
            .collect()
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
        let mut reports = self.reports(state);
        let mut all_choices = self.all_choices(state, &reports);
        // A planner may report what it has yet to store. The others may then hear that report too.
        if all_choices
            .iter()
            .any(|choices| !choices.published.is_empty())
        {
            for (known, choices) in reports.iter_mut().zip(all_choices) {
                known.extend(choices.published);
            }
            all_choices = self.all_choices(state, &reports);
        }
        for (node, choices) in all_choices.into_iter().enumerate() {
            for step in choices.steps {
                actions.push(Action::Step(node, step));
            }
            let stored = &state.hosts[node].stored;
            let has_state = *stored != Stored::new(stored.node);
            if has_state && state.wipes < self.wipes {
                actions.push(Action::Wipe(node));
            }
            if self.has_delay && state.delayed.is_none() {
                actions.push(Action::Delay(node));
            }
            if state.requests[node] != Requested::Over {
                actions.push(Action::Request(node));
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        match action {
            Action::Step(node, step) => next.take_step(node, step),
            Action::Wipe(node) => next.wipe(node),
            Action::Delay(node) => {
                let stored = state.hosts[node].stored.clone();
                next.delayed = Some(Delayed { node, stored });
            }
            Action::Request(node) => {
                next.requests[node] = match state.requests[node] {
                    Requested::NotYet => Requested::Waiting,
                    Requested::Waiting | Requested::Over => Requested::Over,
                };
            }
        }
        Some(next)
    }

    fn within_boundary(&self, state: &State) -> bool {
        state.hosts.iter().all(|host| {
            host.stored
                .role
                .charter()
                .is_none_or(|(charter, _)| charter.ballot.round <= self.last_round)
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
