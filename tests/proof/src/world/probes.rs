//! What an agent hears when it probes a host.

use super::{Fragmentation, REVISION, World};
use crate::model::*;

pub fn refusal<T>(asked: Moment) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::silent(Cause::Refused, "")),
    })
}

pub fn rebuff<T>(asked: Moment, cause: Cause) -> Option<Probe<T>> {
    Some(Probe {
        asked,
        result: Err(Failure::from_listener(cause, "")),
    })
}

pub fn answer<T>(asked: Moment, value: Option<T>) -> Option<Probe<T>> {
    value.map_or_else(
        || refusal(asked),
        |value| {
            Some(Probe {
                asked,
                result: Ok(value),
            })
        },
    )
}

impl World {
    /// What `from` hears on the two etcd ports of `to`.
    pub fn probe_etcd(&self, from: usize, to: usize, asked: Moment, peer: &mut Peer) {
        let is_heard = from == to || (self.reaches(from, to) && self.hosts[to].listens());
        let running = self.hosts[to].running_as().filter(|_| is_heard);
        if running.is_some()
            && let Some(cause) = self.hosts[from].tls_failure(&self.hosts[to])
        {
            (peer.etcd, peer.raft) = (rebuff(asked, cause), rebuff(asked, cause));
            return;
        }
        let view = running
            .zip(self.leaders[to])
            .map(|((cluster, member), leader)| EtcdView {
                cluster,
                member,
                leader: self.hosts[usize::from(leader)]
                    .running_as()
                    .map(|(_, leader)| leader),
                raft_index: self.hosts[to].committed,
                revision: REVISION,
                cluster_release: None,
                storage_release: None,
                is_downgrading: false,
                database: Database {
                    size: self.database_bytes,
                    in_use: if self.hosts[to].database == Fragmentation::Compact {
                        self.database_bytes
                    } else {
                        0
                    },
                },
                roster: self
                    .roster(cluster)
                    .filter(|_| self.is_voter(to))
                    .cloned()
                    .ok_or(Failure::from_listener(Cause::Learner, "")),
            });
        let raft = || {
            running.map(|(cluster, _)| RaftView {
                cluster,
                members: self.roster(cluster).unwrap().members.clone(),
            })
        };
        if view
            .as_ref()
            .is_some_and(|view| self.denies_agents(view.cluster))
        {
            (peer.etcd, peer.raft) = (rebuff(asked, Cause::Denied), answer(asked, raft()));
            return;
        }
        peer.raft = if view.is_some() {
            None
        } else {
            answer(asked, raft())
        };
        peer.etcd = answer(asked, view);
    }
}
