//! Gathers what the planner is told. It only reads.

use std::time::SystemTime;

use super::{Agent, clock::wall_millis, local_etcd::Sight, refresh::Refreshed};
use crate::{
    backup,
    model::{Local, Observation, Stop, WallTime},
    random,
};

impl Agent {
    /// `None` until the disk has been looked at once.
    pub(super) fn observe(&self, refreshed: Refreshed) -> Option<Observation> {
        Some(Observation {
            now: refreshed.now,
            wall: WallTime(wall_millis() / 1000),
            policy: self.settings.config.policy(),
            local: self.observe_local(&refreshed, self.etcd.sight.as_ref()?),
            discovery: refreshed.discovery,
            peers: self.network.probes.peers(),
            request: self.pending.as_ref().map(|pending| pending.request),
            asks_again: refreshed.asks_again,
            entropy: random::token(),
        })
    }

    /// An exit is not told until the disk has been seen since, because the disk may be its cause.
    fn judged_stop(&self) -> Option<Stop> {
        match &self.etcd.process.last_stop {
            Some(Stop::Exited(_)) if self.waits_for_disk() => None,
            stop => stop.clone(),
        }
    }

    fn observe_local(&self, refreshed: &Refreshed, sight: &Sight) -> Local {
        let config = &self.settings.config;
        let etcd = &self.etcd;
        let boot_disk = self.machine.boot_disk.as_ref().ok();

        let disk_fault = self.disk_hang().or(sight.disk_fault.clone());
        Local {
            instance: self.instance,
            placement: refreshed.placement.clone(),
            agent_version: env!("CARGO_PKG_VERSION"),
            config: config.hash,
            cluster_name: config.cluster_name.clone(),
            cas: self.settings.cas.clone(),
            identity: self.settings.identity(),
            wanted: sight.setups.wanted(&self.settings),
            flag_refusal: sight.setups.flag_refusal(),
            kept_problem: sight.setups.kept_problem(),
            fault: disk_fault.or(refreshed.certificate_fault.clone()),
            state_damage: self.store.damage().map(str::to_owned),
            data: sight.data.clone(),
            contents: sight.contents.clone(),
            process: etcd.process.state(),
            last_stop: self.judged_stop(),
            runs_on_expired_ca: etcd.runs_on_expired_ca(),
            has_ca_expired: config.etcd_ca.not_after < SystemTime::now(),
            last_failure: etcd.process.last_failure.clone(),
            culprit: etcd.process.culprit,
            vitals: sight.vitals,
            free_bytes: sight.free_bytes,
            disk_bytes: sight.disk_bytes,
            is_terminating: *self.inputs.is_terminating.borrow(),
            applied_snapshot: sight.has_applied_snapshot,
            defragmenting: refreshed.is_defragmenting,
            snapshotting: backup::is_streaming(),
            committed: sight.committed,
            staged: sight.staged.clone(),
            staging: self.staging(),
            slots: boot_disk.map(|disk| disk.observe(refreshed.now)),
            kubernetes_awaited: self.kubernetes().standing.awaited,
        }
    }
}
