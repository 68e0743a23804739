//! Tells other agents, operators and local programs what the planner concluded.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Agent, certificates::client_group, clock::date};
use crate::{
    config::Config,
    disk::{self, Owner},
    model::{Blocker, CLIENT_PORT, Member, Moment, Observation, Origin, Phase},
    plan::{Outlook, Plan},
    slots::{MaybeBootDisk, NoSlots},
    status::{Endpoint, MemberHealth, Status, StoreStatus},
    volume,
};

/// How long before a CA expires `status` starts to warn of it.
const CA_NOTICE: Duration = Duration::from_secs(90 * 24 * 3600);
/// Time for a snapshot that is due to be taken.
const SNAPSHOT_LEEWAY: Duration = Duration::from_secs(10);

impl Agent {
    pub(super) fn publish(&mut self, seen: &Observation, plan: &Plan) {
        if self.outputs.report.borrow().as_ref() != Some(&plan.report) {
            self.outputs.report.send_replace(Some(plan.report.clone()));
            self.network.changed_at = seen.now;
        }
        if *self.outputs.termination.borrow() != self.outlook.termination {
            let termination = self.outlook.termination.clone();
            self.outputs.termination.send_replace(termination);
        }
        self.write_endpoints();
        self.publish_situation();

        let status = self.status(seen, plan);
        self.change_log.follow(&status, &self.outputs.events);
        self.outputs.status.send_replace(Arc::new(status));
        self.outputs.heartbeat.note_etcd(self.etcd.process.pidfd());
        if !self.waits_for_disk() {
            self.outputs.heartbeat.note_status_published();
        }
    }

    /// For an agent that knows nothing else yet.
    pub(super) fn publish_only(&mut self, blocker: Blocker) {
        let status = Status::bare(Phase::Waiting, self.store.stored().node, blocker);
        self.change_log.follow(&status, &self.outputs.events);
        self.outputs.status.send_replace(Arc::new(status));
    }

    fn status(&self, seen: &Observation, plan: &Plan) -> Status {
        let stored = self.store.stored();
        let outlook = &self.outlook;
        let installed = self.etcd.installed();
        let launch = self.etcd.process.launch();
        let running_version = launch.and_then(|launch| launch.setup.version);
        let boot_disk = self.machine.boot_disk.as_ref();
        let cluster_blocker = outlook.cluster_blocker.clone();
        let kubernetes = self.kubernetes();
        Status {
            phase: plan.phase,
            name: self.settings.names.short.clone(),
            advertised: self.network.advertised.clone(),
            cluster_id: stored.role.cluster(),
            member_id: stored.role.membership().map(|membership| membership.member),
            blocker: plan.blocker.clone(),
            peers: self.peer_rows(seen),
            members: member_rows(outlook),
            leader: outlook.leader,
            cluster_blocker: cluster_blocker
                .or_else(|| self.offers.blocker())
                .or(kubernetes.standing.change),
            warnings: self.warnings(seen, plan.phase),
            node_id: stored.node,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            etcd_version: installed.map(|binary| binary.version.to_string()),
            running_etcd_version: running_version.map(|version| version.to_string()),
            config_hash: Some(self.settings.config.hash),
            config_uptake: Some(self.uptake()),
            config_is_tentative: self.offers.tentative.is_some(),
            size: seen.policy.size,
            fenced_for: stored.role.fence().map(|fence| fence.restorer),
            etcd_running: launch.is_some(),
            alarms: alarms(outlook),
            supersedes: outlook.supersedes.clone(),
            holdings: outlook.holdings.clone(),
            snapshots: self.inputs.snapshots.borrow().clone(),
            slots: boot_disk.ok().map(|disk| disk.status()),
            no_slots: boot_disk.err().map(ToString::to_string),
            kubernetes: kubernetes.status,
            view_age_seconds: 0,
            storage: outlook.storage,
        }
    }

    /// A row for each port that was probed, and for each name that did not resolve.
    fn peer_rows(&self, seen: &Observation) -> Vec<Endpoint> {
        let mut rows = self.network.probes.endpoints();
        for unresolved in &seen.discovery.unresolved {
            rows.push(Endpoint {
                endpoint: format!("{}:{CLIENT_PORT}", unresolved.name),
                cause: Some(unresolved.cause),
                detail: unresolved.detail.clone(),
                listed: unresolved.origin == Origin::Listed,
            });
        }
        rows
    }

    fn warnings(&self, seen: &Observation, phase: Phase) -> Vec<String> {
        let config = &self.settings.config;
        let mut warnings = self.outlook.warnings.clone();
        warnings.extend(self.store.warning());
        warnings.extend(slots_warning(&self.machine.boot_disk));
        let partition = self.machine.partition.as_ref();
        warnings.extend(volume::warning(partition, &config.disk_encryption));
        warnings.extend(self.offers.warning());
        warnings.extend(self.defragmenter.warning());
        // These look at the disk.
        if !self.waits_for_disk() {
            warnings.extend(self.source.warnings());
        }
        warnings.extend(self.etcd.setups().and_then(|setups| setups.warning.clone()));
        for (store, status) in self.inputs.snapshots.borrow().iter() {
            if let Some(problem) = &status.problem {
                warnings.push(format!("{store} snapshots: {problem}"));
            }
            if let Some(every) = config.quorum.snapshots.every
                && phase == Phase::Voter
                && is_stale(status, every, seen.now)
            {
                warnings.push(format!(
                    "{store} snapshots are stale: one is due every {}, and two were missed",
                    humantime::format_duration(every)
                ));
            }
        }
        warnings.extend(self.inputs.warnings.all());
        if let Err(cause) = client_group(config) {
            warnings.push(format!("certificates.clientGroup: {cause}"));
        }
        warnings.extend_from_slice(&seen.discovery.failed_sources);
        warnings.extend_from_slice(&seen.discovery.failed_hints);
        warnings.extend(self.network.probes.skew_warnings());
        warnings.extend(config_warnings(config));
        warnings
    }

    /// Keeps the file of the voters' client URLs current, for programs on this node.
    fn write_endpoints(&mut self) {
        let endpoints = voter_urls(&self.outlook).join(",");
        let path = self.machine.paths.endpoints();
        if endpoints.is_empty() || (endpoints == self.written_endpoints && path.exists()) {
            return;
        }
        match disk::replace(&path, endpoints.as_bytes(), 0o644, Owner::default()) {
            Ok(()) => self.written_endpoints = endpoints,
            Err(error) => {
                let cause = error.to_string();
                if self.change_log.is_news(&cause) {
                    tracing::warn!(cause, "the list of endpoints is out of date");
                }
            }
        }
    }
}

fn slots_warning(boot_disk: &MaybeBootDisk) -> Option<String> {
    match boot_disk {
        Ok(disk) => Some(disk.status().fell_back?.to_string()),
        Err(NoSlots::OtherSystem | NoSlots::Network) => None,
        Err(reason @ (NoSlots::Layout1 | NoSlots::Unreadable(_))) => Some(reason.to_string()),
    }
}

/// A store with no snapshot counts from the agent's start.
fn is_stale(store: &StoreStatus, every: Duration, now: Moment) -> bool {
    let age = match store.taken_at {
        Some(taken_at) => {
            let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            since_1970.saturating_sub(Duration::from_secs(taken_at))
        }
        None => now.0,
    };
    age > every.saturating_mul(2).saturating_add(SNAPSHOT_LEEWAY)
}

fn member_rows(outlook: &Outlook) -> Vec<MemberHealth> {
    let row = |(member, healthy): (Member, bool)| MemberHealth {
        paused_until: outlook.pauses.get(&member.id).copied(),
        member,
        healthy,
    };
    outlook.members.iter().cloned().map(row).collect()
}

fn alarms(outlook: &Outlook) -> Vec<String> {
    let mut alarms = Vec::new();
    if outlook.no_space {
        alarms.push(Status::NO_SPACE.to_owned());
    }
    if outlook.corrupt {
        alarms.push(Status::CORRUPT.to_owned());
    }
    alarms
}

fn config_warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, ca) in config.authorities() {
        if SystemTime::now() + CA_NOTICE > ca.not_after {
            let end = date(ca.not_after);
            warnings.push(format!(
                "the {name} CA is valid only until {end}; renew or rotate it"
            ));
        }
    }
    for warning in &config.warnings {
        warnings.push(format!("config: {warning}"));
    }
    warnings
}

/// Sorted. A URL comes from another member, so one that is not plain text is left out.
fn voter_urls(outlook: &Outlook) -> Vec<&str> {
    let members = outlook.members.iter().map(|(member, _)| member);
    let mut urls: Vec<&str> = members
        .filter(|member| !member.learner)
        .flat_map(|voter| &voter.client_urls)
        .filter(|url| url.is_plain())
        .map(|url| url.0.as_str())
        .collect();
    urls.sort();
    urls
}
