//! Gathers what the planner is told. It only reads.

use std::time::SystemTime;

use super::{
    Agent,
    refresh::{Refreshed, own_entry},
};
use crate::{
    backup,
    model::{Local, Observation, Staging},
    random,
};

impl Agent {
    pub(super) fn observe(&self, refreshed: Refreshed) -> Observation {
        Observation {
            now: refreshed.now,
            policy: self.settings.config.policy(),
            local: self.observe_local(&refreshed),
            discovery: refreshed.discovery,
            peers: self.network.probes.peers(),
            request: self.pending.as_ref().map(|pending| pending.request),
            asks_again: refreshed.asks_again,
            entropy: random::token(),
        }
    }

    fn observe_local(&self, refreshed: &Refreshed) -> Local {
        let stored = self.store.stored();
        let config = &self.settings.config;
        let etcd = &self.etcd;

        let has_started = etcd.is_running() || etcd.has_member_data();
        let disk_fault = etcd.data_dir.fault(has_started);
        let is_learner = own_entry(stored, &self.outlook).is_some_and(|entry| entry.learner);
        Local {
            instance: self.instance,
            placement: refreshed.placement.clone(),
            agent_version: env!("CARGO_PKG_VERSION"),
            config: config.hash,
            cluster_name: config.cluster_name.clone(),
            cas: self.settings.cas.clone(),
            identity: self.settings.identity(),
            wanted: etcd.setups.wanted(&self.settings),
            flag_refusal: etcd.setups.flag_refusal.clone(),
            kept_problem: etcd.setups.kept_problem(),
            fault: disk_fault.or(refreshed.certificate_fault.clone()),
            state_damage: self.store.damage().map(str::to_owned),
            data: etcd.data.clone(),
            contents: etcd.contents(stored.cluster_release),
            process: etcd.process.state(),
            last_stop: etcd.process.last_stop.clone(),
            runs_on_expired_ca: etcd.runs_on_expired_ca(),
            has_ca_expired: config.etcd_ca.not_after < SystemTime::now(),
            last_failure: etcd.process.last_failure.clone(),
            culprit: etcd.process.culprit,
            vitals: etcd.vitals,
            free_bytes: etcd.data_dir.free_bytes(),
            disk_bytes: etcd.data_dir.disk_bytes(),
            is_terminating: *self.inputs.is_terminating.borrow(),
            applied_snapshot: is_learner && etcd.process.has_applied_snapshot(),
            defragmenting: refreshed.is_defragmenting,
            snapshotting: backup::is_streaming(),
            committed: etcd.committed(),
            // The refresh collected the work's outcome before this reads the disk, so work that is
            // seen to be done has its data seen too.
            staged: etcd.data_dir.staged(),
            staging: self.staging(),
        }
    }

    fn staging(&self) -> Staging {
        let pending = self.pending.as_ref();
        match pending.and_then(|pending| pending.recovering.as_ref()) {
            Some(recovering) => recovering.staging(),
            None => Staging::Idle,
        }
    }
}
