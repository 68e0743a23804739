//! An agent's calls to etcd: where they arrive, what they do, and whether they cost quorum.

use std::net::IpAddr;

use super::World;
use crate::{
    etcd::Beliefs,
    model::*,
    plan::{Call, CallError, Reply},
    setups,
};

impl World {
    pub fn refuses_writes(&self, host: usize) -> bool {
        self.hosts[host]
            .etcd
            .as_ref()
            .is_some_and(|launch| setups::stifles_writes(&launch.setup))
    }

    /// The host at which an agent's call arrives.
    pub fn callee(&self, from: usize, via: IpAddr) -> Option<usize> {
        let at_address = |to: &usize| self.hosts[*to].address() == via && self.reaches(from, *to);
        let callee = if via.is_loopback() {
            from
        } else {
            (0..self.hosts.len()).find(at_address)?
        };
        let is_rejected = self.hosts[callee].etcd.is_some()
            && self.hosts[from].tls_failure(&self.hosts[callee]).is_some();
        (!is_rejected).then_some(callee)
    }

    /// With `is_blind`, etcd has noticed no failure, so only the agents' own checks guard quorum.
    pub fn call(
        &mut self,
        callee: Option<usize>,
        call: &Call,
        is_blind: bool,
    ) -> Result<Reply, CallError> {
        if !callee.is_some_and(|callee| self.serves(callee)) {
            return Err(CallError::InDoubt(String::new()));
        }
        let (id, _) = self.hosts[callee.unwrap()].running_as().unwrap();
        if self.denies_agents(id) {
            return Err(CallError::Denied(String::new()));
        }
        let is_write = matches!(
            call,
            Call::TryWrite | Call::TakeIntent(_) | Call::DropIntent { .. }
        );
        if is_write && self.refuses_writes(callee.unwrap()) {
            return Err(CallError::Invalid("the request is too large".to_owned()));
        }
        let connected: Vec<(usize, MemberId)> = self.quorum_of(id).collect();
        if let Call::HandOver(successor) = call
            && let Some((host, _)) = connected.iter().find(|(_, member)| member == successor)
        {
            connected
                .iter()
                .for_each(|(follower, _)| self.leaders[*follower] = Some(*host as u8));
        }
        let beliefs = Beliefs {
            is_connected: &|member| is_blind || connected.iter().any(|(_, it)| *it == member),
            is_caught_up: &|member| self.have_run.contains(&(id, member)),
        };
        self.clusters
            .iter_mut()
            .find(|it| it.roster.cluster == id)
            .unwrap()
            .call(call, &beliefs)
    }

    /// Whether fewer voters are within the quorum than it needs, once `change` is made.
    pub fn costs_quorum(&self, change: &Change) -> bool {
        let mut rosters = self
            .founded
            .iter()
            .chain(&self.recovered)
            .filter_map(|id| self.roster(*id));
        let Some(roster) = rosters.find(|roster| roster.member(change.member()).is_some()) else {
            return false;
        };
        let Some(subject) = roster.member(change.member()) else {
            return false;
        };
        let follows = |id: MemberId| {
            (0..self.hosts.len())
                .any(|it| self.leaders[it].is_some() && self.entry(it).unwrap().id == id)
        };
        let others = || roster.voters().filter(|voter| voter.id != subject.id);
        let (live, rest) = (
            others().filter(|voter| follows(voter.id)).count(),
            others().count(),
        );
        match change {
            Change::Promote { .. } => live + usize::from(follows(subject.id)) < majority(rest + 1),
            Change::Replace { .. } | Change::Leave { .. } => live < majority(rest),
            // With fewer than three voters, any restart pauses the cluster.
            Change::Restart { .. } | Change::Defragment { .. } => {
                !subject.learner && follows(subject.id) && rest >= 2 && live < majority(rest + 1)
            }
            Change::Move { .. } => false,
        }
    }
}
