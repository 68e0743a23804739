//! The vocabulary of the planner for Kubernetes's programs. It shares no state with etcd's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Moment, NodeId, Revision, Token, fnv, listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Program {
    #[serde(rename = "kube-apiserver")]
    ApiServer,
    #[serde(rename = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    Scheduler,
}

impl Program {
    /// The API server comes first, since the others need it.
    pub const ALL: [Program; 3] = [
        Program::ApiServer,
        Program::ControllerManager,
        Program::Scheduler,
    ];

    pub fn named(name: &str) -> Option<Program> {
        let mut all = Program::ALL.into_iter();
        all.find(|program| program.to_string() == name)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What one program runs on, as two hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub binary: Token,
    /// The flags and files that the config gives the program. They are the same on every node.
    pub recipe: Token,
}

/// What a trial tries, and what a node goes back to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// Empty while Kubernetes is off.
    pub parts: BTreeMap<Program, Part>,
    pub keys: EncryptionKeys,
}

/// The keys for encryption at rest. Each is hashed together with a resource that it is for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionKeys {
    pub writing: BTreeSet<Token>,
    pub reading: BTreeSet<Token>,
    /// The resources that have keys, and are written without one.
    pub written_plain: BTreeSet<Token>,
    /// The resources that cannot be read without a key.
    pub never_plain: BTreeSet<Token>,
}

impl EncryptionKeys {
    /// Whether an API server with these keys reads what one with the others writes.
    pub fn can_read(&self, other: &EncryptionKeys) -> bool {
        other.writing.is_subset(&self.reading) && other.written_plain.is_disjoint(&self.never_plain)
    }
}

impl Setup {
    pub fn is_off(&self) -> bool {
        self.parts.is_empty()
    }

    /// Names this setup to other agents. It has to come out the same in every release.
    pub fn id(&self) -> Token {
        let parts = self.parts.iter();
        let words =
            parts.map(|(program, part)| format!("{program} {} {}", part.binary, part.recipe));
        Token(fnv(listed(words).as_bytes()))
    }

    /// Whether the two differ in nothing but binaries, which are no part of a config.
    pub fn has_recipes_of(&self, other: &Setup) -> bool {
        Program::ALL.iter().all(|program| {
            let recipe_in = |setup: &Setup| setup.parts.get(program).map(|part| part.recipe);
            recipe_in(self) == recipe_in(other)
        })
    }

    /// What differs from an earlier setup, for people.
    pub fn changes_from(&self, earlier: &Setup) -> String {
        let mut changes = Vec::new();
        for program in Program::ALL {
            match (earlier.parts.get(&program), self.parts.get(&program)) {
                (None, None) => {}
                (None, Some(_)) => changes.push(format!("the start of {program}")),
                (Some(_), None) => changes.push(format!("the stop of {program}")),
                (Some(old), Some(new)) => {
                    if old.binary != new.binary {
                        changes.push(format!("the new binary of {program}"));
                    }
                    if old.recipe != new.recipe {
                        changes.push(format!("the new settings of {program}"));
                    }
                }
            }
        }
        listed(changes)
    }
}

/// What a node keeps across a power cut.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    /// The setup that last served here.
    pub kept: Option<Setup>,
    /// The setup on trial or, while none is kept, that of the first launch.
    pub trying: Option<Setup>,
    /// A failed trial that is not on the board yet.
    pub failed: Option<Mark>,
    /// The programs that have been ready here for a soak. Only they can tell anything of an image.
    pub proven: BTreeSet<Program>,
}

impl Stored {
    /// The setup that is to run.
    pub fn target(&self) -> Option<&Setup> {
        self.trying.as_ref().or(self.kept.as_ref())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The setup's [ID](Setup::id).
    pub setup: Token,
    /// What failed where, and why.
    pub failure: String,
}

/// The one key in etcd through which the nodes take turns, and tell each other of failed trials.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Board {
    /// The node that may restart its programs.
    pub turn: Option<NodeId>,
    /// The oldest comes first.
    pub marks: Vec<Mark>,
}

/// The board, as a linearizable read showed it.
#[derive(Clone, Debug)]
pub struct Read {
    pub board: Board,
    pub revision: Revision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub part: Part,
    /// Hashes what the program reads only at its start, and is no part of a trial: the cluster's
    /// ID and, for the API server, the voters, etcd's CAs and the node's address.
    pub surroundings: Token,
}

#[derive(Clone, Debug)]
pub enum Process {
    Stopped {
        retry_at: Moment,
        /// How it last ended, unless that was asked for.
        exit: Option<Exit>,
    },
    Running {
        launch: Launch,
        /// Why it is not ready.
        problem: Option<String>,
        /// When it last answered at all, or else when it started.
        heard: Moment,
    },
    Stopping,
}

#[derive(Clone, Debug)]
pub struct Exit {
    pub part: Part,
    pub started: Moment,
    pub reason: String,
}

#[derive(Clone, Debug)]
pub struct Observed {
    pub process: Process,
    /// The [surroundings](Launch::surroundings) that a start would have now.
    pub surroundings: Token,
}

#[derive(Clone, Debug)]
pub struct Observation {
    pub now: Moment,
    pub node: NodeId,
    /// The node's name, for messages.
    pub name: String,
    pub soak: Duration,
    /// The node has an etcd member.
    pub is_member: bool,
    /// That member is a voter, and its cluster has a quorum.
    pub etcd_serves: bool,
    /// The installed binaries with the config's settings.
    pub wanted: Setup,
    /// Why that cannot run: a binary is missing, or refuses its flags.
    pub refusal: Option<String>,
    /// The kept setup's binaries that are neither installed nor copied.
    pub lost_binaries: Vec<Token>,
    /// It has every program.
    pub programs: BTreeMap<Program, Observed>,
    /// `None` if the board was not asked for, or etcd did not answer.
    pub read: Option<Read>,
    /// An operator has just given the config that the node already had.
    pub asks_again: bool,
}
