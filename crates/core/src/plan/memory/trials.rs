//! What is remembered of trials, here and on the other voters.

use std::collections::BTreeMap;

use super::span::Span;
use crate::model::{Launch, Marks, MemberId, Moment, Setup, Token, Trial};

#[derive(Clone, Debug, Default)]
pub(in crate::plan) struct Trials {
    /// The stored marks, with those that have yet to be stored. A disk that takes no writes must
    /// not block the way back.
    pub marks: Marks,
    /// The setup that was last asked for.
    pub wanted: Option<Setup>,
    /// When the wanted binary came, if its setup had failed elsewhere by then.
    pub came_failed: Option<Moment>,
    pub soak: Soak,
    /// For how long a node that has no member has done its job on the image on trial.
    pub ready: Option<Span>,
    pub judged_exit: Option<Exit>,
    /// The other voters that are on trial, or whose agents do not say whether they are.
    pub holds: BTreeMap<MemberId, Hold>,
    /// When this member stopped for a trial that it has yet to start.
    pub permitted_since: Option<Moment>,
    /// When this member's etcd was last seen to run on trial.
    pub last_on_trial: Option<Moment>,
    /// Since when this member has not served, while it heard a majority of the voters' agents.
    pub out_since: Option<Moment>,
    pub given_up: Option<GivenUp>,
}

/// One exit of etcd. The time of the next start tells it from other exits of the same launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::plan) struct Exit {
    pub launch: Launch,
    pub retry_at: Moment,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct Hold {
    /// What the voter was last heard to have on trial.
    pub setup: Option<Token>,
    pub since: Moment,
}

/// The last trial that ended without a verdict.
#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct GivenUp {
    pub setup: Token,
    pub at: Moment,
}

/// What has been seen of the running etcd's trial.
#[derive(Clone, Debug, Default)]
pub(in crate::plan) struct Soak {
    /// When that etcd started.
    pub started: Option<Moment>,
    pub has_served: bool,
    /// A run of good reads, with no failed write among them.
    pub served: Option<Span>,
    /// A run of failed reads.
    pub idle: Option<Span>,
    /// The part of `idle` in which the other voters served.
    pub outdone: Option<Span>,
    /// For how long the other voters have served, since this one was expected to.
    pub calm: Option<Span>,
    pub write_tried: Option<Moment>,
    pub write_taken: Option<Moment>,
    pub refused: Option<RefusedWrites>,
}

/// A run of writes that etcd refused, and its latest reason.
#[derive(Clone, Debug)]
pub(in crate::plan) struct RefusedWrites {
    pub span: Span,
    pub reason: String,
}

impl Soak {
    /// Whether the member is known to be able to serve, so that only its setup can keep it from
    /// that.
    pub fn is_to_blame(&self, launch: &Launch) -> bool {
        launch.trial == Some(Trial::InHealth) || self.has_served
    }
}
