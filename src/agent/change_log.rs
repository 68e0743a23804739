//! Logs one line for each change, and none for each retry.

use std::collections::HashSet;

use super::channels::{Event, EventKind};
use crate::{ring::Ring, status::Status};

const REMEMBERED: usize = 512;

#[derive(Default)]
pub struct ChangeLog {
    /// What has been said since the node was last healthy. A retry can only repeat these.
    said: HashSet<String>,
    warnings: Vec<String>,
    announced: Option<EventKind>,
}

impl ChangeLog {
    /// Whether this line has yet to be said. From now on it counts as said.
    pub fn is_news(&mut self, line: &str) -> bool {
        if self.said.len() == REMEMBERED {
            self.said.clear();
        }
        self.said.insert(line.to_owned())
    }

    /// Logs what differs from the last status, and announces a new state as an event.
    pub fn follow(&mut self, status: &Status, events: &Ring<Event>) {
        let was_healthy = matches!(self.announced, Some(EventKind::State { blocker: None, .. }));
        self.announce(status, events);

        let phase = status.phase;
        match &status.blocker {
            None if !was_healthy => {
                self.said.clear();
                let cluster = status.cluster_id.unwrap_or_default();
                let member = status.member_id.unwrap_or_default();
                tracing::info!(%phase, %cluster, %member, "healthy");
            }
            None => {}
            Some(blocker) => {
                let line = format!("{phase} {}", blocker.message);
                if self.is_news(&line) {
                    tracing::info!(%phase, code = %blocker.code, reason = blocker.message, "waiting");
                }
            }
        }

        for warning in &status.warnings {
            if !self.warnings.contains(warning) {
                tracing::warn!(warning, "look into this");
            }
        }
        self.warnings.clone_from(&status.warnings);
    }

    fn announce(&mut self, status: &Status, events: &Ring<Event>) {
        let state = EventKind::State {
            phase: status.phase,
            blocker: status.blocker.clone(),
            etcd_runs: status.etcd_running,
            is_image_on_trial: status.slots.as_ref().is_some_and(|slots| slots.on_trial),
        };
        if self.announced.as_ref() != Some(&state) {
            self.announced = Some(state.clone());
            events.push(Event::now(state));
        }
    }
}
