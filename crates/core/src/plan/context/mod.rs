//! The planner's inputs, and the questions that several of its rules ask of them. The questions are
//! grouped by subject, one to a file.

mod local;
mod members;
mod peers;
mod timing;

use std::net::IpAddr;

use super::memory::Memory;
use crate::model::{EtcdView, MemberId, Moment, Observation, Roster, Stored};

pub(super) struct Context<'a> {
    pub stored: &'a Stored,
    pub seen: &'a Observation,
    pub memory: &'a Memory,
}

impl<'a> Context<'a> {
    pub fn new(stored: &'a Stored, seen: &'a Observation, memory: &'a Memory) -> Context<'a> {
        Context {
            stored,
            seen,
            memory,
        }
    }
}

/// A linearizable read: a roster, with the voter that gave it.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub via: IpAddr,
    pub asked: Moment,
    pub etcd: &'a EtcdView,
    pub roster: &'a Roster,
}

impl Read<'_> {
    /// Whether that voter of the roster's cluster gave this read.
    pub fn is_from(&self, roster: &Roster, voter: MemberId) -> bool {
        self.roster.cluster == roster.cluster && self.etcd.member == voter
    }

    pub fn is_from_leader(&self) -> bool {
        self.etcd.leader == Some(self.etcd.member)
    }
}

/// Whether NOSPACE or CORRUPT is raised. Under either, no member takes a write.
pub(super) fn is_under_alarm(roster: &Roster) -> bool {
    roster.no_space || !roster.corrupt.is_empty()
}
