//! The agent's history, which talosctl follows.

use std::time::SystemTime;

use crate::model::{Blocker, Phase};

#[derive(Clone)]
pub struct Event {
    pub at: SystemTime,
    pub kind: EventKind,
}

#[derive(Clone, PartialEq)]
pub enum EventKind {
    State {
        phase: Phase,
        blocker: Option<Blocker>,
        etcd_runs: bool,
        is_image_on_trial: bool,
    },
    /// The trial boot that talosctl waits for has ended on the old slot.
    FellBack { account: String },
    /// The machine is about to go down. `actor` names the call that asked for it.
    Stopping { actor: String },
}

impl Event {
    pub fn now(kind: EventKind) -> Event {
        Event {
            at: SystemTime::now(),
            kind,
        }
    }
}
