//! Logs one line for each change, and none for each retry.

use std::collections::HashSet;

use super::{EventKind, Handle};
use crate::status::Status;

const REMEMBERED: usize = 512;

#[derive(Default)]
pub struct ChangeLog {
    /// What has been said since the node last got anywhere. A retry can only repeat these.
    said: HashSet<String>,

    warnings: Vec<String>,
    announced: Option<EventKind>,
}

impl ChangeLog {
    pub fn is_news(&mut self, line: &str) -> bool {
        if self.said.len() == REMEMBERED {
            self.said.clear();
        }
        self.said.insert(line.to_owned())
    }

    pub fn follow(&mut self, status: &Status, handle: &Handle) {
        let state = EventKind::State {
            phase: status.phase,
            blocker: status.blocker.clone(),
            etcd_runs: status.etcd_running,
        };
        let was_healthy = matches!(self.announced, Some(EventKind::State { blocker: None, .. }));
        if self.announced.replace(state.clone()).as_ref() != Some(&state) {
            handle.announce(state);
        }
        let phase = status.phase;
        if status.blocker.is_none() && !was_healthy {
            self.said.clear();
            let (cluster, member) = (
                status.cluster_id.unwrap_or_default(),
                status.member_id.unwrap_or_default(),
            );
            tracing::info!(%phase, %cluster, %member, "healthy");
        }
        if let Some(blocker) = status
            .blocker
            .as_ref()
            .filter(|it| self.is_news(&format!("{phase} {}", it.message)))
        {
            tracing::info!(%phase, code = %blocker.code, reason = blocker.message, "waiting");
        }
        for warning in status
            .warnings
            .iter()
            .filter(|warning| !self.warnings.contains(warning))
        {
            tracing::warn!(warning, "look into this");
        }
        self.warnings.clone_from(&status.warnings);
    }
}
