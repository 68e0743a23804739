//! What an agent hears when it probes a host.

use super::{Bloat, Fragmentation, REVISION, World};
use crate::model::*;

/// A probe of a port on which nothing listens.
pub fn refusal<T>(asked: Moment) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::silent(Cause::Refused, "")),
    })
}

/// A probe that a listener turns away.
pub fn rebuff<T>(asked: Moment, cause: Cause) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::from_listener(cause, "")),
    })
}

/// A probe that is answered with `value`, or refused if there is none.
pub fn answer<T>(asked: Moment, value: Option<T>) -> Option<Probe<T>> {
    match value {
        Some(value) => Some(Probe {
            asked,
            result: Ok(value),
        }),
        None => refusal(asked),
    }
}

impl World {
    /// The entry that the agent on `from` has for `to` before any probe.
    pub fn unasked_peer(&self, from: usize, to: usize) -> Peer {
        if from == to {
            Peer::unasked([127, 0, 0, 1].into(), Origin::Own)
        } else {
            Peer::unasked(self.hosts[to].address(), Origin::Listed)
        }
    }

    /// What `from` hears on the two etcd ports of `to`.
    pub fn probe_etcd(&self, from: usize, to: usize, asked: Moment, peer: &mut Peer) {
        let is_heard = from == to || (self.reaches(from, to) && self.hosts[to].listens());
        let running = if is_heard {
            self.hosts[to].running_as()
        } else {
            None
        };
        let Some((cluster, member)) = running else {
            peer.etcd = refusal(asked);
            peer.raft = refusal(asked);
            return;
        };
        if let Some(cause) = self.hosts[from].tls_failure(&self.hosts[to]) {
            peer.etcd = rebuff(asked, cause);
            peer.raft = rebuff(asked, cause);
            return;
        }
        // Outside a quorum, only the raft port answers.
        let Some(leader) = self.leaders[to] else {
            peer.etcd = refusal(asked);
            peer.raft = answer(asked, Some(self.raft_view(to, cluster)));
            return;
        };
        if self.denies_agents(cluster) {
            peer.etcd = rebuff(asked, Cause::Denied);
            peer.raft = answer(asked, Some(self.raft_view(to, cluster)));
            return;
        }
        let view = self.etcd_view(to, cluster, member, usize::from(leader));
        peer.etcd = answer(asked, Some(view));
        peer.raft = None;
    }

    fn raft_view(&self, host: usize, cluster: ClusterId) -> RaftView {
        let mut members = self.roster(cluster).unwrap().members.clone();
        for member in &mut members {
            let mut outdated = self.hosts[host].outdated.iter();
            if let Some(entry) = outdated.find(|entry| entry.id == member.id) {
                member.peer_urls.clone_from(&entry.peer_urls);
            }
        }
        RaftView { cluster, members }
    }

    fn etcd_view(
        &self,
        host: usize,
        cluster: ClusterId,
        member: MemberId,
        leader_host: usize,
    ) -> EtcdView {
        let leader = self.hosts[leader_host]
            .running_as()
            .map(|(_, leader)| leader);
        let roster = match self.roster(cluster) {
            Some(roster) if self.is_voter(host) => Ok(roster.clone()),
            _ => Err(Failure::from_listener(Cause::Learner, "")),
        };
        let launch = self.hosts[host].etcd.as_ref();
        let version = launch.and_then(|launch| launch.setup.version);
        EtcdView {
            cluster,
            member,
            leader,
            raft_index: self.hosts[host].committed,
            revision: REVISION,
            release: version.map(|version| version.release),
            cluster_release: None,
            storage_release: None,
            is_downgrading: false,
            database: self.database(host),
            roster,
        }
    }

    fn database(&self, host: usize) -> Database {
        let own = &self.hosts[host];
        let size = match own.bloat {
            Some(_) => own.wanted.quota().max(self.database_bytes),
            None => self.database_bytes,
        };
        let in_use = match (own.bloat, own.database) {
            (Some(Bloat::HeldByAgent | Bloat::HeldByClient | Bloat::Released), _) => size,
            (_, Fragmentation::Compact) => self.database_bytes,
            (_, Fragmentation::Wasteful | Fragmentation::Defragmenting) => 0,
        };
        Database { size, in_use }
    }
}
