//! The ways in which a line of a scenario fails.

use proof::world::Broken;

#[derive(Debug, thiserror::Error)]
pub enum ScenarioError {
    #[error("unknown command, or one that lacks its nodes")]
    UnknownCommand,
    #[error("unknown expectation")]
    UnknownExpectation,
    #[error("{text:?} is not {wanted}")]
    BadValue { text: String, wanted: &'static str },
    #[error("unknown node {0}")]
    UnknownNode(String),
    #[error("there is a node {0} already")]
    DuplicateNode(String),
    #[error("the world has no room for another node")]
    TooManyNodes,
    #[error("no agent runs on {0}")]
    NoAgent(String),
    #[error("no member is registered at the address of {0}")]
    NoMember(String),
    #[error("no cluster has been founded")]
    NoCluster,
    #[error("the planner broke a promise: {0}")]
    BrokenPromise(Broken),
    #[error("this does not hold")]
    Unmet,
    #[error("the message is {said:?}, not {written:?}; REWRITE=1 updates it")]
    MessageDiffers { written: String, said: String },
}

impl ScenarioError {
    pub fn bad_value(text: &str, wanted: &'static str) -> ScenarioError {
        ScenarioError::BadValue {
            text: text.to_owned(),
            wanted,
        }
    }
}
