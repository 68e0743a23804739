//! What the hosts have answered: their agents' reports, and their etcds' linearizable reads.

use super::{Context, Read};
use crate::{
    model::{ClusterId, MemberId, Moment, Origin, Peer, Report, Role, Signers},
    plan::memory::Reservation,
};

impl<'a> Context<'a> {
    /// Every host that is not this node, under whatever address.
    pub fn others(&self) -> impl Iterator<Item = &'a Peer> + '_ {
        self.seen
            .peers
            .iter()
            .filter(|peer| peer.origin != Origin::Own && !self.is_this_node(peer))
    }

    /// The other hosts that discovery or the last member list names, as opposed to mere hints.
    pub fn known_hosts(&self) -> impl Iterator<Item = &'a Peer> + '_ {
        self.others().filter(|peer| peer.origin >= Origin::Member)
    }

    pub fn is_this_node(&self, peer: &Peer) -> bool {
        peer.report()
            .is_some_and(|report| report.instance == self.seen.local.instance)
    }

    /// Whether every host, this one included, has been asked on every port since a moment.
    pub fn has_heard_since(&self, moment: Moment) -> bool {
        self.seen.peers.iter().all(|peer| peer.asked_since(moment))
    }

    /// Whether discovery has finished, and every other host has been asked since a moment.
    pub fn has_searched_since(&self, moment: Moment) -> bool {
        !self.seen.discovery.pending && self.others().all(|peer| peer.asked_since(moment))
    }

    /// The other agents' current reports.
    pub fn reports(&self) -> impl Iterator<Item = (&'a Peer, &'a Report)> + '_ {
        self.others()
            .filter(|peer| peer.agent_asked_since(self.recently()))
            .filter_map(|peer| Some((peer, peer.report()?)))
    }

    /// The report of the agent that claims a member, if it is another agent.
    pub fn claimant(&self, cluster: ClusterId, member: MemberId) -> Option<&'a Report> {
        self.reports()
            .map(|(_, report)| report)
            .find(|report| report.member_of(cluster) == Some(member))
    }

    /// The signer of each CA that this node or another has in its config.
    pub fn signers(&self) -> Signers {
        let mut signers = Signers::default();
        for trust in self
            .reports()
            .filter_map(|(_, report)| report.trust.as_ref())
        {
            signers.0.extend(&trust.signers.0);
        }
        signers.0.extend(&self.seen.local.cas.signers.0);
        signers
    }

    /// Every current linearizable read, of any cluster.
    pub fn reads(&self) -> impl Iterator<Item = Read<'a>> + '_ {
        self.others().chain(self.own()).filter_map(|peer| {
            let asked = peer.etcd.as_ref()?.asked;
            let read = Read {
                via: peer.address,
                asked,
                etcd: peer.etcd_view()?,
                roster: peer.roster()?,
            };
            (asked >= self.recently()).then_some(read)
        })
    }

    pub fn reads_of(&self, cluster: ClusterId) -> impl Iterator<Item = Read<'a>> + '_ {
        self.reads()
            .filter(move |read| read.roster.cluster == cluster)
    }

    /// The latest read of the cluster that this node is in or, if it has no member, of the only one
    /// that it may join.
    pub fn read(&self) -> Option<Read<'a>> {
        let cluster = match &self.stored.role {
            Role::Member(membership) => membership.cluster,
            _ => match self.joinable_clusters()[..] {
                [only] => only,
                _ => return None,
            },
        };
        self.reads_of(cluster).max_by_key(|read| read.asked)
    }

    /// Whether a read shows the effect of every call that this agent has made.
    pub fn is_up_to_date(&self, read: Read) -> bool {
        read.asked >= self.memory.acted
    }

    pub fn up_to_date_read(&self) -> Option<Read<'a>> {
        self.read().filter(|read| self.is_up_to_date(*read))
    }

    pub fn clusters_with_quorum(&self) -> Vec<ClusterId> {
        let mut clusters: Vec<ClusterId> = self.reads().map(|read| read.roster.cluster).collect();
        clusters.sort();
        clusters.dedup();
        clusters
    }

    /// The clusters with a quorum, other than those that may be a neighbour's.
    pub fn joinable_clusters(&self) -> Vec<ClusterId> {
        let mut clusters = self.clusters_with_quorum();
        clusters.retain(|cluster| self.reservation_about(*cluster).is_none());
        clusters
    }

    pub fn reservation_about(&self, cluster: ClusterId) -> Option<&'a Reservation> {
        self.memory
            .acquaintances
            .get(&cluster)?
            .reservation
            .as_ref()
    }

    /// The clusters with a quorum that a recovery made the successor of this member's.
    pub fn successors(&self) -> Vec<ClusterId> {
        let Some(own) = self.stored.role.membership() else {
            return Vec::new();
        };
        let mut clusters = self.clusters_with_quorum();
        clusters.retain(|cluster| {
            self.reads_of(*cluster)
                .any(|read| read.roster.supersedes.contains(&own.cluster))
        });
        clusters
    }
}
