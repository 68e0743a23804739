//! What the rules for one role conclude, before the turn-taking that all roles share.

use super::step::Step;
use crate::model::{Blocker, Change, Code, Phase};

pub(super) struct Decision {
    pub phase: Phase,
    pub blocker: Option<Blocker>,
    /// A step that needs no turn.
    pub step: Option<Step>,
    /// A change to take a turn for. It is ignored while there is a step.
    pub want: Option<Change>,
}

impl Decision {
    pub fn wait(phase: Phase, blocker: Blocker) -> Decision {
        Decision {
            phase,
            blocker: Some(blocker),
            step: None,
            want: None,
        }
    }

    pub fn act(phase: Phase, blocker: Blocker, step: Step) -> Decision {
        Decision::wait(phase, blocker).taking(step)
    }

    pub fn is_blocked_by(&self, code: Code) -> bool {
        self.blocker
            .as_ref()
            .is_some_and(|blocker| blocker.code == code)
    }

    pub fn taking(self, step: Step) -> Decision {
        Decision {
            step: Some(step),
            ..self
        }
    }

    pub fn wanting(self, change: Change) -> Decision {
        Decision {
            want: Some(change),
            ..self
        }
    }
}
