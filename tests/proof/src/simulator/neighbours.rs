//! A host of another cluster with the same CA is listed by mistake, or calls, for a few seconds.

use std::time::Duration;

use super::{Event, Simulation};
use crate::{
    model::*,
    neighbour::{self, Neighbour},
    plan::Step,
    world::Broken,
};

const OUR_NAME: &str = "ours";

#[derive(Clone, Copy)]
pub(super) struct Mistake {
    neighbour: Neighbour,
    origin: Origin,
    until: Duration,
}

impl Simulation {
    /// Each kind of neighbour is one that the agent has a way to tell from its own cluster.
    pub(super) fn meet_neighbour(&mut self, host: usize) {
        if self.mistakes[host].is_some() || !self.world.recovered.is_empty() {
            return;
        }
        let has_cluster = self.world.founded.is_some();
        let (name, voters, origin) = match self.random.u8(..3) {
            0 => (Some("theirs"), 1, Origin::Listed),
            // It is full, so the node only stands by. Then it has to forget.
            1 if has_cluster => (None, self.size, Origin::Listed),
            _ => (None, 1, Origin::Caller),
        };
        // A wiped node is the one in danger.
        if self.may_wipe() && self.random.bool() {
            self.history.wipes += 1;
            self.wipe(host);
        }
        self.mistakes[host] = Some(Mistake {
            neighbour: Neighbour { name, voters },
            origin,
            until: self.now + Duration::from_secs(self.random.u64(1..10)),
        });
    }

    pub(super) fn show_neighbour(&self, host: usize, seen: &mut Observation) {
        let Some(mistake) = self.mistakes[host] else {
            return;
        };
        if mistake.neighbour.name.is_some() {
            seen.local.cluster_name = Some(OUR_NAME.to_owned());
        }
        let lead = (self.now < mistake.until).then_some(mistake.origin);
        let stored = &self.world.hosts[host].stored;
        mistake.neighbour.appear(stored, lead, seen);
    }

    pub(super) fn judge_neighbourliness(&mut self, host: usize, step: &Step) -> Result<(), Broken> {
        let knows_neighbour =
            self.world.hosts[host].stored.role.cluster() == Some(neighbour::CLUSTER);
        match step {
            Step::Call { via, .. } if *via == neighbour::ADDRESS => {
                return Err("one cluster: a node asked to join the neighbour");
            }
            Step::Store(next) if knows_neighbour && next.role.cluster().is_none() => {
                self.events.insert(Event::NeighbourForgotten);
            }
            _ => {}
        }
        Ok(())
    }
}
