//! What the checker demands of a rollout.

use stateright::Property;

use super::{Agent, Rollouts, State};
use crate::{
    model::{Roster, Stop},
    plan::Step,
    setups::{self, Nature},
};

impl Rollouts {
    /// What must hold in every state.
    pub(super) fn promises() -> Vec<Property<Self>> {
        vec![
            Property::always(
                "no step costs quorum, or skips a turn or a trial",
                |_, state: &State| state.broken.is_none(),
            ),
            Property::always("one stop at a time", |_, state: &State| {
                state.pending_stops() <= 1
            }),
            Property::always(
                "only a power cut takes the cluster below quorum",
                |model: &Rollouts, state: &State| {
                    state.power_cuts < model.power_cuts
                        || state.world.has_quorum(state.roster().cluster)
                },
            ),
            Property::always("one trial at a time", |_, state: &State| {
                state.has_tried_cure || state.trials() <= 1
            }),
            Property::always(
                "a bad setup is tried once, unless a power cut hides it",
                |model: &Rollouts, state: &State| {
                    state.bad_trials <= 1 + model.power_cuts - state.power_cuts
                },
            ),
            Property::always("a bad setup is never kept", |_, state: &State| {
                let mut kept = state
                    .world
                    .hosts
                    .iter()
                    .filter_map(|host| host.stored.rollout.kept.as_ref());
                kept.all(|setup| Nature::of(setup) == Nature::Sound)
            }),
            Property::always(
                "a sound setup is never marked",
                |model: &Rollouts, state: &State| {
                    model.is_bad() || state.agents.iter().all(|agent| agent.said.marks.is_empty())
                },
            ),
        ]
    }

    /// What must hold in some state, to show that the bounds leave room for the cases of interest.
    pub(super) fn witnesses(&self) -> Vec<Property<Self>> {
        let mut properties = vec![Property::sometimes(
            "the rollout comes to its end",
            |model: &Rollouts, state: &State| model.is_over(state),
        )];
        if self.has_alarm() {
            properties.push(Property::sometimes(
                "two agents claim the turn at once",
                |_, state: &State| {
                    state
                        .agents
                        .iter()
                        .filter(|agent| agent.said.claims_turn())
                        .count()
                        > 1
                },
            ));
        }
        if self.alarm_changes > 0 {
            properties.push(Property::sometimes(
                "one agent has the key while another claims",
                |_, state: &State| {
                    let claims = |agent: &Agent| agent.said.claims_turn() && !agent.has_key;
                    state.agents.iter().any(|agent| agent.has_key)
                        && state.agents.iter().any(claims)
                },
            ));
        }
        if self.is_bad() && self.power_cuts > 0 {
            properties.push(Property::sometimes(
                "a power cut hides a trial",
                |_, state: &State| state.bad_trials > 1,
            ));
        }
        if self.setup == Some(Nature::Hangs) && self.power_cuts > 0 {
            properties.push(Property::sometimes(
                "a cure is tried",
                |_, state: &State| state.has_tried_cure,
            ));
        }
        properties
    }

    fn is_bad(&self) -> bool {
        self.setup.is_some_and(|nature| nature != Nature::Sound)
    }

    fn has_alarm(&self) -> bool {
        self.begins_alarmed || self.alarm_changes > 0
    }

    /// A sound change is on every voter. A bad one is marked on all, and runs on none.
    fn is_over(&self, state: &State) -> bool {
        state.world.hosts.iter().all(|host| {
            let Some(launch) = &host.etcd else {
                return false;
            };
            if self.is_bad() {
                return launch.setup == setups::first() && !host.stored.rollout.marks.is_empty();
            }
            launch.identity == host.identity
                && host.stored.rollout.kept.as_ref() == Some(&host.wanted)
        })
    }
}

impl State {
    fn roster(&self) -> &Roster {
        &self.world.clusters[0].roster
    }

    /// The voters that are on trial, or have stopped for one.
    fn trials(&self) -> usize {
        let has_permit = |stop: &Option<Stop>| matches!(stop, Some(Stop::Planned(Some(_))));
        self.world
            .hosts
            .iter()
            .filter(|host| host.on_trial().is_some() || has_permit(&host.last_stop))
            .count()
    }

    fn pending_stops(&self) -> usize {
        let pending = self
            .agents
            .iter()
            .filter_map(|agent| agent.pending.as_ref());
        pending
            .filter(|pending| matches!(pending.step, Step::StopVoter(_)))
            .count()
    }
}
