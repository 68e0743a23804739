//! What has happened since the agent started.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

use crate::{
    model::{Cause, Change},
    plan::{Call, Step},
    status::SnapshotStore,
};

pub type Labels = Vec<(&'static str, String)>;

pub struct Counters {
    endpoint_failures: Family<Labels, Counter>,
    actions: Family<Labels, Counter>,
    snapshot_failures: Family<Labels, Counter>,
}

impl Default for Counters {
    /// A series that first appears at 1 shows no increase, so the one that an alert needs starts at 0.
    fn default() -> Counters {
        let actions = Family::<Labels, Counter>::default();
        drop(actions.get_or_create(&vec![
            ("action", "replace".to_owned()),
            ("result", "ok".to_owned()),
        ]));
        Counters {
            endpoint_failures: Family::default(),
            actions,
            snapshot_failures: Family::default(),
        }
    }
}

impl Counters {
    pub fn endpoint_failed(&self, cause: Cause) {
        self.endpoint_failures
            .get_or_create(&vec![("cause", cause.to_string())])
            .inc();
    }

    pub fn snapshot_failed(&self, store: SnapshotStore) {
        self.snapshot_failures
            .get_or_create(&vec![("store", store.to_string())])
            .inc();
    }

    pub fn acted(&self, action: &str, has_worked: bool) {
        let result = if has_worked { "ok" } else { "failed" };
        self.actions
            .get_or_create(&vec![
                ("action", action.to_owned()),
                ("result", result.to_owned()),
            ])
            .inc();
    }

    pub fn stepped(&self, step: &Step, has_worked: bool) {
        let action = match step {
            Step::StopVoter(_) | Step::StopForCure(_) => "restart",
            Step::Call {
                call: Call::AddLearner(_),
                ..
            } => "add-learner",
            Step::Call {
                call: Call::HandOver(_),
                ..
            } => "hand-over",
            Step::Call {
                call: Call::Disarm, ..
            } => "disarm",
            Step::Call {
                call: Call::Apply(checked),
                ..
            } => match checked.change() {
                Change::Promote { .. } => "promote",
                Change::Replace { .. } => "replace",
                Change::Leave { .. } => "remove",
                Change::Move { .. } => "move",
                Change::Restart { .. } | Change::Defragment { .. } => return,
            },
            _ => return,
        };
        self.acted(action, has_worked);
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "endpoint_failures",
            "Probes of other hosts that failed",
            self.endpoint_failures.clone(),
        );
        registry.register(
            "membership_actions",
            "Changes that this agent tried to make",
            self.actions.clone(),
        );
        registry.register(
            "snapshot_failures",
            "Attempts that failed, in either store",
            self.snapshot_failures.clone(),
        );
    }
}
