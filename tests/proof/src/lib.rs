//! Runs quorumd's own planner in a made-up world.

pub mod changes;
pub mod etcd;
pub mod fences;
pub mod founding;
pub mod kubernetes;
pub mod memo;
pub mod neighbour;
pub mod reports;
pub mod rollouts;
pub mod scene;
pub mod setups;
pub mod simulator;
pub mod world;

use std::{fmt::Debug, hash::Hash, time::Instant};

pub use quorumd_core::{model, plan};
use stateright::{Checker, Model};

/// Visits every state, and panics with the path to any that breaks a property.
pub fn check<M>(name: &str, model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Hash + Clone + Debug + PartialEq + Send + Sync,
    M::Action: Clone + Debug + PartialEq,
{
    let started = Instant::now();
    let on_failure = stateright::HasDiscoveries::AnyFailures;
    let checker = model
        .checker()
        .threads(2)
        .finish_when(on_failure)
        .spawn_bfs()
        .join();
    let must_hold = |property: &&stateright::Property<M>| {
        property.expectation == stateright::Expectation::Always
    };
    for property in checker.model().properties().iter().filter(must_hold) {
        if let Some(path) = checker.discovery(property.name) {
            let steps: Vec<String> = path
                .clone()
                .into_actions()
                .iter()
                .map(|action| format!("{action:?}"))
                .collect();
            panic!(
                "{name}: broken: {}\n{}\n{:?}",
                property.name,
                steps.join("\n"),
                path.last_state()
            );
        }
    }
    checker.assert_properties();
    println!(
        "{name}: {} states in {:.0?}",
        checker.unique_state_count(),
        started.elapsed()
    );
}
