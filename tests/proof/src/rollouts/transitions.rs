//! What each action does to a state.

use super::{Action, Agent, Delayed, Pending, Said, State};
use crate::{
    model::Trial,
    plan::{Call, Step},
    setups::Nature,
    world::Broken,
};

impl State {
    pub(super) fn apply(&mut self, action: Action) -> Result<(), Broken> {
        match action {
            Action::Plan(node, said, step) => {
                return self.decide(node, said, step.map(|step| *step));
            }
            Action::TakeEffect(node) => return self.take_effect(node),
            Action::DieLate(node) => {
                self.world.hosts[node].exit();
                // Only after an outage can two voters be on trial, and either's end may then follow
                // the other's check.
                if self.has_tried_cure {
                    self.note_failure();
                }
            }
            Action::PowerCut(node) => {
                self.power_cuts -= 1;
                self.world.hosts[node].lose_power();
                self.agents[node] = Agent {
                    is_off: true,
                    ..Agent::default()
                };
                self.delayed.take_if(|delayed| delayed.reader == node);
                self.note_failure();
            }
            Action::PowerOn(node) => {
                self.agents[node].is_off = false;
                self.agents[node]
                    .said
                    .marks
                    .clone_from(&self.world.hosts[node].stored.rollout.marks);
            }
            Action::ChangeAlarm => {
                self.alarm_changes -= 1;
                self.world.clusters[0].roster.no_space ^= true;
            }
            Action::Delay { reader, sender } => {
                self.delays -= 1;
                let said = self.agents[sender].said.clone();
                self.delayed = Some(Delayed {
                    reader,
                    sender,
                    said,
                    is_from_before_acting: false,
                });
            }
            Action::EndDelay => self.delayed = None,
        }
        self.world.elect()
    }

    fn decide(&mut self, node: usize, said: Said, step: Option<Step>) -> Result<(), Broken> {
        if said.claims_turn() && !self.agents[node].said.claims_turn() {
            self.note_acting(node);
        }
        self.agents[node].said = said;
        let Some(step) = step else { return Ok(()) };
        match &step {
            Step::StopVoter(_) | Step::Call { .. } => {
                self.agents[node].pending = Some(Pending {
                    step,
                    has_failure_since: false,
                });
                return Ok(());
            }
            Step::StopEtcd | Step::StopForCure(_) if self.world.serves(node) => {
                return Err("a working voter was stopped out of turn");
            }
            Step::StartEtcd { launch, .. } if Nature::of(&launch.setup) != Nature::Sound => {
                match launch.trial {
                    Some(Trial::InHealth) => self.bad_trials += 1,
                    Some(_) => self.has_tried_cure = true,
                    None => return Err("a setup that has not served was started with no trial"),
                }
            }
            Step::StopForCure(_) => self.has_tried_cure = true,
            _ => {}
        }
        self.world.act(node, &step)
    }

    fn take_effect(&mut self, node: usize) -> Result<(), Broken> {
        let Pending {
            step,
            has_failure_since,
        } = self.agents[node].pending.take().unwrap();
        let Step::Call { via, call } = &step else {
            if let Step::StopVoter(checked) = &step
                && self.world.costs_quorum(checked.change())
                && !has_failure_since
            {
                return Err("a stop cost quorum");
            }
            return self.world.act(node, &step);
        };
        // In this model only its holder ends a turn, so every intent can have the same revision.
        self.world.clusters[0].next_revision = 1;
        let callee = self.world.callee(node, *via);
        let result = self.world.call_blind_etcd(callee, call);
        self.world.clusters[0].next_revision = 1;
        match call {
            Call::TakeIntent(_) => self.agents[node].has_key = result.is_ok(),
            Call::DropIntent { .. } => self.agents[node].has_key = false,
            _ => {}
        }
        self.note_acting(node);
        self.world.elect()
    }

    fn note_acting(&mut self, node: usize) {
        if let Some(delayed) = &mut self.delayed
            && delayed.reader == node
        {
            delayed.is_from_before_acting = true;
        }
    }

    fn note_failure(&mut self) {
        for agent in &mut self.agents {
            if let Some(pending) = &mut agent.pending {
                pending.has_failure_since = true;
            }
        }
    }
}
