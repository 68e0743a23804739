//! Every interleaving of changes to a cluster of three voters and a spare, within bounds.
//!
//! Deciding on a step and its taking effect are separate, with anything in between. A call may also outlive its caller's
//! patience, or its caller, and land later. Every wait, such as `replaceAfter`, may have run out at any time, except
//! that a turn and its late calls are over before anyone gives up on them. etcd's own check notices nothing.

use std::time::Duration;

use stateright::{Model, Property};

use crate::{
    model::*,
    plan::{Call, CallError, Plan, Planner, Reply, Step},
    world::{Broken, Host, REVISION, SOAK, UPKEEP, World, answer, seconds},
};

const HOSTS: usize = 4;
const NOW: u64 = 100;
const POLICY: Policy = Policy {
    size: Some(3),
    auto_bootstrap: false,
    replace_after: Some(Duration::from_secs(1)),
    has_subnets: true,
    upkeep: UPKEEP,
    soak: SOAK,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    PowerCut,
    Wipe,
    /// A call outlives its caller's patience.
    Timeout,
}

#[derive(Clone)]
pub struct Changes {
    pub leaving: Vec<usize>,
    pub restarting: Vec<usize>,
    pub faults: Vec<Fault>,
    pub fault_budget: u8,
    pub has_spare: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Agent {
    is_off: bool,
    is_leaving: bool,
    pending: Option<Pending>,
    late: Option<Late>,
    /// Calls that its planner has recorded, and that still bear on what it does.
    recorded: Vec<(Call, Option<MemberId>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pending {
    step: Step,
    /// No promise covers a failure after the check.
    has_failure_since: bool,
}

/// A call that its agent no longer waits for, until its lifetime is over.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Late {
    call: Pending,
    has_landed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    world: World,
    agents: [Agent; HOSTS],
    faults: u8,
    broken: Option<Broken>,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most actions are steps")]
pub enum Action {
    Decide(usize, Step),
    TakeEffect(usize),
    LandLate(usize),
    Expire(usize),
    Fail(usize, Fault),
    PowerOn(usize),
}

fn change_of(step: &Step) -> Option<&Change> {
    match step {
        Step::StopVoter(checked)
        | Step::Call {
            call: Call::Apply(checked),
            ..
        } => Some(checked.change()),
        _ => None,
    }
}

impl State {
    fn in_flight(&self) -> impl Iterator<Item = &Step> {
        self.agents
            .iter()
            .flat_map(|agent| {
                agent.pending.iter().chain(
                    agent
                        .late
                        .iter()
                        .filter(|it| !it.has_landed)
                        .map(|it| &it.call),
                )
            })
            .map(|it| &it.step)
    }

    fn roster(&self) -> &Roster {
        &self.world.clusters[0].roster
    }

    fn plan(&self, node: usize, reports: &[Option<Report>]) -> Plan {
        let (host, agent, now) = (&self.world.hosts[node], &self.agents[node], seconds(NOW));
        let peer = |other: usize| {
            let (address, origin) = (self.world.hosts[other].address(), Origin::Listed);
            let mut peer = if other == node {
                Peer::unasked([127, 0, 0, 1].into(), Origin::Own)
            } else {
                Peer::unasked(address, origin)
            };
            self.world.probe_etcd(node, other, now, &mut peer);
            Peer {
                agent: answer(now, reports[other].clone()).filter(|_| other != node),
                ..peer
            }
        };
        let mut seen = host.observation(
            seconds(0),
            seconds(0),
            POLICY,
            (0..HOSTS).map(peer).collect(),
        );
        seen.request = agent.is_leaving.then_some(Request {
            operation: Operation::Leave,
            token: Token(0),
            received: seconds(0),
        });

        // What the planner remembers is rebuilt: every wait began long ago, unless a turn may still have its effect.
        let mut planner = Planner::default();
        let has_turn = |agent: &Agent| matches!(agent.recorded[..], [(Call::TakeIntent(_), _)]);
        if self
            .agents
            .iter()
            .any(|agent| agent.late.is_some() || has_turn(agent))
        {
            seen.now = seconds(NOW - 2);
        }
        planner.next(&host.stored, &seen);
        seen.now = now;
        for (call, added) in &agent.recorded {
            planner.next(&host.stored, &seen);
            planner.record(call, &Ok(added.map_or(Reply::Done, Reply::Added)), now);
        }
        if let Some(Late {
            call:
                Pending {
                    step: Step::Call { call, .. },
                    ..
                },
            ..
        }) = &agent.late
            && matches!(call, Call::Apply(_))
        {
            planner.record(call, &Err(CallError::InDoubt(String::new())), now);
        }
        planner.next(&host.stored, &seen)
    }

    fn take_effect(
        &mut self,
        node: usize,
        Pending {
            step,
            has_failure_since,
        }: Pending,
    ) -> Result<Option<Reply>, Broken> {
        let costs_quorum =
            change_of(&step).is_some_and(|it| self.world.costs_quorum(it)) && !has_failure_since;
        let result = match &step {
            Step::Call { via, call } => {
                // Revisions only need to differ from those still in use, which keeps the states few.
                let is_used = |n: &i64| {
                    self.in_flight().any(|it| matches!(it, Step::Call { call: Call::DropIntent { revision, .. }, .. } if revision.0 == *n))
                };
                self.world.clusters[0].next_revision = (1..).find(|n| !is_used(n)).unwrap();
                let result = self.world.call(self.world.callee(node, *via), call, true);
                self.world.clusters[0].next_revision = 0;
                self.world.elect().map(|()| result)?
            }
            step => self
                .world
                .act(node, step)
                .map(|()| Ok::<_, CallError>(Reply::Done))?,
        };
        match result {
            Ok(_) if costs_quorum => Err("no step costs quorum"),
            result => Ok(result.ok()),
        }
    }

    fn fail(&mut self, node: usize, fault: Fault) -> Result<(), Broken> {
        self.faults += 1;
        let agent = &mut self.agents[node];
        if let Some(call) = agent
            .pending
            .take()
            .filter(|it| matches!(it.step, Step::Call { .. }))
        {
            if let Step::Call {
                call: ending @ Call::DropIntent { .. },
                ..
            } = &call.step
            {
                agent.recorded.push((ending.clone(), None));
            }
            agent.late = Some(Late {
                call,
                has_landed: false,
            });
        }
        if fault == Fault::Timeout {
            return Ok(());
        }
        *agent = Agent {
            is_off: true,
            late: agent.late.take(),
            ..Agent::default()
        };
        let host = &mut self.world.hosts[node];
        host.lose_power();
        if fault == Fault::Wipe {
            *host = Host::new(host.number, NodeId(host.stored.node.0 + 16));
        }
        for agent in &mut self.agents {
            agent
                .pending
                .iter_mut()
                .chain(agent.late.iter_mut().map(|it| &mut it.call))
                .for_each(|it| it.has_failure_since = true);
        }
        self.world.elect()
    }

    fn apply(&mut self, action: Action) -> Result<(), Broken> {
        match action {
            // Nobody else can tell when these happen, so they need no state of their own in between.
            Action::Decide(node, Step::Store(stored)) => {
                self.world.hosts[node].stored = stored;
                self.agents[node]
                    .recorded
                    .retain(|(_, added)| added.is_none());
            }
            Action::Decide(node, step @ (Step::StartEtcd { .. } | Step::DiscardData(_))) => {
                self.world.act(node, &step)?
            }
            Action::Decide(node, step) => {
                // Whoever ends a settled turn first, and whenever, the result is the same.
                let claim = self
                    .roster()
                    .intent
                    .as_ref()
                    .and_then(|intent| intent.claim.as_ref());
                let is_settled =
                    claim.is_some_and(|claim| claim.change.is_settled_in(self.roster()));
                let is_at_once = is_settled
                    && matches!(
                        step,
                        Step::Call {
                            call: Call::DropIntent { .. },
                            ..
                        }
                    );
                self.agents[node].pending = Some(Pending {
                    step,
                    has_failure_since: false,
                });
                if is_at_once {
                    self.apply(Action::TakeEffect(node))?;
                }
            }
            Action::TakeEffect(node) => {
                let pending = self.agents[node].pending.take().unwrap();
                let reply = self.take_effect(node, pending.clone())?;
                let (Step::Call { call, .. }, recorded) =
                    (pending.step, &mut self.agents[node].recorded)
                else {
                    return Ok(());
                };
                match (&call, reply) {
                    (_, Some(Reply::Added(member))) => *recorded = vec![(call, Some(member))],
                    (Call::TakeIntent(_), Some(_)) => *recorded = vec![(call, None)],
                    (Call::DropIntent { .. }, _) => recorded.clear(),
                    _ => {}
                }
            }
            Action::LandLate(node) => {
                let call = self.agents[node].late.take().unwrap().call;
                self.agents[node].late = Some(Late {
                    call: call.clone(),
                    has_landed: true,
                });
                self.take_effect(node, call)?;
            }
            Action::Expire(node) => self.agents[node].late = None,
            Action::Fail(node, fault) => self.fail(node, fault)?,
            Action::PowerOn(node) => self.agents[node].is_off = false,
        }
        Ok(())
    }
}

impl Model for Changes {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let mut world = World::formed(HOSTS as u8, 3);
        world.clusters[0].next_revision = 0;
        for node in &self.restarting {
            world.hosts[*node].identity = Token(1);
        }
        let agent = |node| Agent {
            is_leaving: self.leaving.contains(&node),
            is_off: node == 3 && !self.has_spare,
            ..Agent::default()
        };
        vec![State {
            world,
            agents: std::array::from_fn(agent),
            faults: 0,
            broken: None,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        // A report depends on which agents answer at all, so they are made in two passes.
        let mut reports: Vec<Option<Report>> = vec![None; HOSTS];
        for _ in 0..2 {
            reports = (0..HOSTS)
                .map(|node| (!state.agents[node].is_off).then(|| state.plan(node, &reports).report))
                .collect();
        }
        for (node, agent) in state
            .agents
            .iter()
            .enumerate()
            .take(3 + usize::from(self.has_spare))
        {
            match &agent.pending {
                _ if agent.is_off => actions.push(Action::PowerOn(node)),
                Some(_) => actions.push(Action::TakeEffect(node)),
                None => actions.extend(
                    state
                        .plan(node, &reports)
                        .step
                        .map(|step| Action::Decide(node, step)),
                ),
            }
            actions.extend(
                agent
                    .late
                    .iter()
                    .filter(|it| !it.has_landed)
                    .map(|_| Action::LandLate(node)),
            );
            actions.extend(agent.late.iter().map(|_| Action::Expire(node)));
            let is_calling = agent
                .pending
                .as_ref()
                .is_some_and(|it| matches!(it.step, Step::Call { .. }));
            let can_happen = |fault: &&Fault| {
                !agent.is_off && agent.late.is_none() && (is_calling || **fault != Fault::Timeout)
            };
            let faults = self
                .faults
                .iter()
                .filter(can_happen)
                .filter(|_| state.faults < self.fault_budget);
            actions.extend(faults.map(|fault| Action::Fail(node, *fault)));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        next.broken = next.apply(action).err();
        // The stored member list is a hint that these hosts do not need, and saving it would multiply the states.
        let (members, is_free) = (
            next.roster().members.clone(),
            next.roster().intent.is_none(),
        );
        // A turn that someone else has ended is as good as one that its holder has.
        for agent in next
            .agents
            .iter_mut()
            .filter(|agent| is_free && agent.late.is_none())
        {
            agent.recorded.retain(|(_, added)| added.is_some());
        }
        for host in &mut next.world.hosts {
            host.stored.members.clone_from(&members);
            // The same goes for all that matters only to a recovery or a trial, of which there are none here.
            host.stored.revision_ceiling = Some(REVISION.ceiling());
            host.stored.rollout.kept = Some(host.wanted.clone());
            host.last_stop = None;
        }
        Some(next)
    }

    fn within_boundary(&self, state: &State) -> bool {
        state.world.clusters[0].next_member <= 5
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("no step costs quorum or loses data", |_, state: &State| {
                state.broken.is_none()
            }),
            Property::always("one change at a time", |_, state: &State| {
                let open: Vec<&Change> = state
                    .in_flight()
                    .filter_map(change_of)
                    .filter(|it| !it.is_settled_in(state.roster()))
                    .collect();
                open.iter().all(|change| *change == open[0])
            }),
            Property::always(
                "only an operator retires a node",
                |model: &Changes, state: &State| {
                    let mut hosts = state.world.hosts.iter().enumerate();
                    hosts.all(|(node, host)| {
                        model.leaving.contains(&node)
                            || !matches!(host.stored.role, Role::Retired { .. })
                    })
                },
            ),
            Property::sometimes("every change is made", |model: &Changes, state: &State| {
                let is_current = |host: &Host| {
                    host.etcd
                        .as_ref()
                        .is_none_or(|launch| launch.identity == host.identity)
                };
                let has_left = |node: &usize| {
                    matches!(state.world.hosts[*node].stored.role, Role::Retired { .. })
                };
                let has_spare_joined = !model.has_spare || state.world.is_voter(3);
                state.world.hosts.iter().all(is_current)
                    && model.leaving.iter().all(has_left)
                    && has_spare_joined
            }),
        ]
    }
}
