//! Trials of a new setup on one member, and the marks that failed trials leave.

use serde::{Deserialize, Serialize};

use super::{Setup, Token};

/// How many marks are kept. Older ones are forgotten, which keeps reports small.
const MAX_MARKS: usize = 8;

/// What an agent keeps about trials across a power cut.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rollout {
    /// The setup that last served on this node.
    pub kept: Option<Setup>,
    pub marks: Marks,
}

impl Rollout {
    pub fn is_empty(&self) -> bool {
        *self == Rollout::default()
    }
}

/// How a trial began, which says how much its failure proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trial {
    /// The member served until it stopped for this setup, so any failure is the setup's.
    InHealth,
    /// The member ran and did not serve. Going on like that proves nothing, but an exit does.
    InOutage,
    /// The member's etcd was exiting already, so nothing counts against the setup until it has
    /// served.
    AfterCrash,
}

/// Permission to start etcd once on a setup that has yet to serve here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Permit {
    /// The setup's [ID](Setup::id).
    pub setup: Token,
    pub trial: Trial,
}

/// The latest verdict on one setup. Marks sort by their fields in order, which [`Marks::merge`]
/// relies on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct Mark {
    /// Higher than the serial of every mark that the maker of this one knew of.
    serial: u64,
    /// What failed where, and why. `None` once an operator has asked for another try.
    failure: Option<String>,
    setup: Token,
}

/// The setups that failed a trial. Agents that have merged each other's marks hold the same ones,
/// whatever the order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Marks(Vec<Mark>);

impl Marks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Why the setup failed its trial, unless it has not or its mark was lifted.
    pub fn failure_of(&self, setup: &Setup) -> Option<&str> {
        if self.is_empty() {
            return None;
        }
        let id = setup.id();
        let mark = self.0.iter().find(|mark| mark.setup == id)?;
        mark.failure.as_deref()
    }

    /// Marks the setup as failed. A failure that is already recorded stands.
    pub fn fail(&mut self, setup: &Setup, failure: String) {
        if self.failure_of(setup).is_none() {
            self.add(setup, Some(failure));
        }
    }

    /// Allows a failed setup another try.
    pub fn lift(&mut self, setup: &Setup) {
        if self.failure_of(setup).is_some() {
            self.add(setup, None);
        }
    }

    fn add(&mut self, setup: &Setup, failure: Option<String>) {
        let latest = self.0.iter().map(|mark| mark.serial).max().unwrap_or(0);
        let mark = Mark {
            serial: latest.saturating_add(1),
            failure,
            setup: setup.id(),
        };
        self.merge(&Marks(vec![mark]));
    }

    /// Takes in another agent's marks. The later mark of a setup wins, and of two that are equally
    /// late, a failure.
    pub fn merge(&mut self, other: &Marks) {
        if other.is_empty() || self == other {
            return;
        }

        let mut all: Vec<&Mark> = self.0.iter().chain(&other.0).collect();
        all.sort();

        let mut latest: Vec<Mark> = Vec::new();
        for mark in all.into_iter().rev() {
            let is_outdated = latest.iter().any(|later| later.setup == mark.setup);
            if latest.len() < MAX_MARKS && !is_outdated {
                latest.push(mark.clone());
            }
        }
        self.0 = latest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(binary: u64) -> Setup {
        Setup {
            binary: Some(Token(binary)),
            ..Setup::default()
        }
    }

    #[test]
    fn a_lifted_mark_does_not_come_back_from_a_slow_agent_and_a_new_failure_does() {
        let mut slow = Marks::default();
        slow.fail(&setup(1), "first".to_owned());
        let mut asked = slow.clone();
        asked.lift(&setup(1));
        asked.merge(&slow);
        assert_eq!(asked.failure_of(&setup(1)), None);

        slow.merge(&asked);
        slow.fail(&setup(1), "second".to_owned());
        asked.merge(&slow);
        assert_eq!(asked.failure_of(&setup(1)), Some("second"));
    }

    #[test]
    fn agents_with_too_many_marks_agree_on_which_to_forget() {
        let failed = |binaries: std::ops::Range<u64>| {
            let mut marks = Marks::default();
            for binary in binaries {
                marks.fail(&setup(binary), String::new());
            }
            marks
        };
        let mut first = failed(0..7);
        let mut second = failed(10..17);
        first.merge(&second);
        second.merge(&failed(0..7));

        assert_eq!(first.0.len(), MAX_MARKS);
        assert_eq!(first, second);
        assert!(first.failure_of(&setup(6)).is_some());
        assert!(first.failure_of(&setup(0)).is_none());
    }
}
