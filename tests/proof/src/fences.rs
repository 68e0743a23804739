//! Every interleaving of fences, rollbacks and resumptions in a cluster of three, within bounds.
//!
//! The operators' requests come in any order, and may be given up at any moment. An agent that has
//! a request asks each other agent once. It hears that agent's report of that moment, or nothing,
//! and may act on it any time later.

use std::time::Duration;

use stateright::{Model, Property};

use crate::{
    etcd::Cluster,
    memo::Memo,
    model::*,
    plan::{Plan, Planner, Step},
    world::{BOOT_TIMEOUT, Broken, REVISION, SOAK, UPKEEP, World, answer, seconds},
};

const HOSTS: usize = 3;
const FIRST: ClusterId = ClusterId(1);
const NOW: u64 = 100;
const POLICY: Policy = Policy {
    size: Some(HOSTS),
    auto_bootstrap: false,
    replace_after: None,
    has_subnets: true,
    upkeep: UPKEEP,
    soak: SOAK,
    boot_timeout: BOOT_TIMEOUT,
};

pub const ROLL_BACK: Operation = Operation::Recover(Recovery {
    from_snapshot: true,
    is_dry_run: false,
    is_forced: false,
    replaces_running: true,
});

/// The request for a fence that names this host as the restorer.
pub fn fence_for(host: usize) -> Operation {
    Operation::Fence(NodeId(host as u64 + 1))
}

pub struct Fences {
    /// Each is made at most once, of the host that it names.
    pub requests: Vec<(usize, Operation)>,
    pub power_cuts: u8,
    pub plans: Memo<Plan>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Agent {
    request: Option<Operation>,
    heard: [Heard; HOSTS],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Heard {
    #[default]
    NotAsked,
    Nothing,
    Report(Box<Report>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    world: World,
    agents: [Agent; HOSTS],
    /// Bit `n` is set once request `n` has been made.
    made: u16,
    power_cuts: u8,
    broken: Option<Broken>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Request(usize),
    Hear {
        node: usize,
        other: usize,
    },
    HearNothing {
        node: usize,
        other: usize,
    },
    Step(usize),
    /// The request is answered, or its operator gives up.
    EndRequest(usize),
    PowerCut(usize),
}

impl State {
    fn observe(&self, node: usize) -> Observation {
        let agent = &self.agents[node];
        let asked = seconds(NOW);
        let peer = |other: usize| {
            let mut peer = self.world.unasked_peer(node, other);
            let heard = &agent.heard[other];
            if other == node || matches!(heard, Heard::Report(_)) {
                self.world.probe_etcd(node, other, asked, &mut peer);
            } else if *heard == Heard::Nothing || agent.request.is_none() {
                peer.etcd = answer(asked, None);
                peer.raft = answer(asked, None);
                peer.agent = answer(asked, None);
            }
            if let Heard::Report(report) = heard {
                peer.agent = answer(asked, Some((**report).clone()));
            }
            peer
        };
        let host = &self.world.hosts[node];
        let peers = (0..HOSTS).map(peer).collect();
        let mut seen = host.observation(asked, seconds(0), POLICY, peers);
        seen.request = agent.request.map(|operation| Request {
            operation,
            token: Token(0),
            received: asked,
        });
        if let Data::Member { cluster, member } = host.staged
            && agent.request == Some(ROLL_BACK)
        {
            let supersedes = vec![FIRST];
            seen.local.staging = Staging::Done {
                cluster,
                member,
                supersedes,
            };
        }
        seen
    }

    /// A state holds no planner. This one has seen the same for a moment.
    fn plan(&self, node: usize) -> Plan {
        let stored = &self.world.hosts[node].stored;
        let mut seen = self.observe(node);
        let mut planner = Planner::default();
        planner.next(stored, &seen);
        seen.now = seen.now + Duration::from_millis(1);
        planner.next(stored, &seen)
    }

    fn take(&mut self, node: usize, step: &Step) -> Result<(), Broken> {
        let Step::Stage { peer_urls, .. } = step else {
            return self.world.act(node, step);
        };
        let cluster = ClusterId(100 * (node as u64 + 1));
        if self.world.roster(cluster).is_none() {
            let successor = Cluster::recovered(cluster, peer_urls.clone(), vec![FIRST]);
            self.world.clusters.push(successor);
            self.world
                .clusters
                .sort_by_key(|cluster| cluster.roster.cluster);
        }
        let member = MemberId(cluster.0);
        self.world.hosts[node].staged = Data::Member { cluster, member };
        Ok(())
    }

    /// Erases differences that have no bearing on this model, and would multiply the states.
    fn normalize(&mut self) {
        for host in &mut self.world.hosts {
            host.last_stop = None;
            host.stored.revision_ceiling = Some(REVISION.ceiling());
        }
    }

    /// The hosts that still have a member of the first cluster, and are free to run it.
    fn unfenced(&self) -> impl Iterator<Item = usize> {
        (0..HOSTS).filter(|node| {
            let host = &self.world.hosts[*node];
            let is_member = host
                .stored
                .role
                .membership()
                .is_some_and(|own| own.cluster == FIRST);
            is_member && (host.fence().is_none() || host.etcd.is_some())
        })
    }
}

impl Fences {
    fn plan(&self, state: &State, node: usize) -> std::sync::Arc<Plan> {
        let input = (node, &state.world, &state.agents[node]);
        self.plans.get(input, || state.plan(node))
    }

    fn hear(&self, state: &mut State, node: usize, other: usize) {
        let report = self.plan(state, other).report.clone();
        state.agents[node].heard[other] = Heard::Report(Box::new(report));
    }

    fn apply(&self, state: &mut State, action: Action) -> Result<(), Broken> {
        match action {
            Action::Request(index) => {
                let (node, operation) = self.requests[index];
                state.made |= 1 << index;
                state.agents[node].request = Some(operation);
                // To set a fence is never unsafe, so what is heard before that need not vary.
                if matches!(operation, Operation::Fence(_)) {
                    for other in (0..HOSTS).filter(|other| *other != node) {
                        self.hear(state, node, other);
                    }
                    let step = self.plan(state, node).step.clone();
                    state.agents[node] = Agent::default();
                    if let Some(step @ Step::Store(_)) = step {
                        state.take(node, &step)?;
                    }
                }
            }
            Action::Hear { node, other } => self.hear(state, node, other),
            Action::HearNothing { node, other } => state.agents[node].heard[other] = Heard::Nothing,
            Action::Step(node) => {
                let step = self.plan(state, node).step.clone().unwrap();
                state.take(node, &step)?;
            }
            Action::EndRequest(node) => state.agents[node] = Agent::default(),
            Action::PowerCut(node) => {
                state.power_cuts += 1;
                state.agents[node] = Agent::default();
                state.world.hosts[node].lose_power();
                state.world.elect()?;
            }
        }
        Ok(())
    }
}

impl Model for Fences {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            world: World::formed(HOSTS as u8, HOSTS),
            agents: Default::default(),
            made: 0,
            power_cuts: 0,
            broken: None,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        for (index, (node, _)) in self.requests.iter().enumerate() {
            if state.made & 1 << index == 0 && state.agents[*node].request.is_none() {
                actions.push(Action::Request(index));
            }
        }
        for (node, agent) in state.agents.iter().enumerate() {
            // What follows the decision for a successor is the simulator's matter.
            let is_in_first = state.world.hosts[node].stored.role.cluster() == Some(FIRST);
            let step = &self.plan(state, node).step;
            if is_in_first && !matches!(step, None | Some(Step::Call { .. })) {
                actions.push(Action::Step(node));
            }
            if state.power_cuts < self.power_cuts {
                actions.push(Action::PowerCut(node));
            }
            if agent.request.is_none() {
                continue;
            }
            actions.push(Action::EndRequest(node));
            for other in 0..HOSTS {
                if other != node && agent.heard[other] == Heard::NotAsked {
                    actions.push(Action::Hear { node, other });
                    actions.push(Action::HearNothing { node, other });
                }
            }
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        next.broken = self.apply(&mut next, action).err();
        next.normalize();
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no step loses data", |_, state: &State| {
                state.broken.is_none()
            }),
            Property::always("there is one successor at most", |_, state: &State| {
                state.world.recovered.len() <= 1
            }),
            Property::always("no voter runs beside the successor", |_, state: &State| {
                state.world.recovered.is_empty() || state.unfenced().next().is_none()
            }),
            Property::sometimes("the cluster is rolled back", |_, state: &State| {
                !state.world.recovered.is_empty()
            }),
        ]
    }
}
