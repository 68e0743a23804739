//! Tells other agents, operators and local programs what the planner concluded.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Agent, observe::date};
use crate::{
    disk,
    model::{CLIENT_PORT, Observation, Version},
    plan::Plan,
    status::{Endpoint, MemberHealth, Status},
};

const CA_NOTICE: Duration = Duration::from_secs(90 * 24 * 3600);

impl Agent {
    pub(super) fn publish(&mut self, seen: &Observation, plan: &Plan) {
        if self.handle.report.borrow().as_ref() != Some(&plan.report) {
            self.handle.report.send_replace(Some(plan.report.clone()));
            self.changed_at = seen.now;
        }
        if plan.report.serving || (plan.report.etcd_answers && self.etcd.is_stable(seen.now)) {
            self.etcd.last_failure = None;
        }
        self.setups.notice(&plan.report, seen.now);
        if *self.handle.termination.borrow() != self.outlook.termination {
            self.handle
                .termination
                .send_replace(self.outlook.termination.clone());
        }
        self.write_endpoints();
        let status = self.status(seen, plan);
        self.change_log.follow(&status, &self.handle);
        self.handle.status.send_replace(Arc::new(status));
        self.handle
            .status_observed
            .send_replace(*self.handle.heartbeat.borrow());
    }

    fn status(&self, seen: &Observation, plan: &Plan) -> Status {
        let (stored, outlook) = (self.store.stored(), &self.outlook);
        let unresolved = seen.discovery.unresolved.iter().map(|it| Endpoint {
            endpoint: format!("{}:{CLIENT_PORT}", it.name),
            cause: Some(it.cause),
            detail: it.detail.clone(),
        });
        let members = outlook
            .members
            .iter()
            .map(|(member, healthy)| MemberHealth {
                member: member.clone(),
                healthy: *healthy,
            });
        let alarms = [
            (outlook.no_space, Status::NO_SPACE),
            (outlook.corrupt, Status::CORRUPT),
        ];
        Status {
            phase: plan.phase,
            name: self.names.short.clone(),
            advertised: self.advertised.clone(),
            cluster_id: stored.role.cluster(),
            member_id: stored.role.membership().map(|membership| membership.member),
            blocker: plan.blocker.clone(),
            peers: self
                .probes
                .endpoints()
                .into_iter()
                .chain(unresolved)
                .collect(),
            members: members.collect(),
            leader: outlook.leader,
            cluster_blocker: outlook
                .cluster_blocker
                .clone()
                .or_else(|| self.offers.blocker()),
            warnings: self.warnings(seen),
            node_id: stored.node,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            etcd_version: self
                .binaries
                .installed
                .as_ref()
                .ok()
                .map(|binary| binary.version.to_string()),
            running_etcd_version: self
                .etcd
                .launch()
                .and_then(|launch| launch.setup.version)
                .as_ref()
                .map(Version::to_string),
            config_hash: Some(self.config.hash),
            etcd_running: self.etcd.launch().is_some(),
            alarms: alarms
                .into_iter()
                .filter(|(is_raised, _)| *is_raised)
                .map(|(_, name)| name.to_owned())
                .collect(),
            supersedes: outlook.supersedes.clone(),
            holdings: outlook.holdings.clone(),
            snapshots: self.handle.snapshots.borrow().clone(),
        }
    }

    fn warnings(&self, seen: &Observation) -> Vec<String> {
        let mut warnings = self.outlook.warnings.clone();
        warnings.extend(
            self.offers
                .reload_error
                .iter()
                .chain(&self.defragment_error)
                .cloned(),
        );
        warnings.extend(self.source.warnings().chain(self.binaries.warning()));
        for (store, status) in self.handle.snapshots.borrow().iter() {
            warnings.extend(
                status
                    .problem
                    .as_ref()
                    .map(|problem| format!("{store} snapshots: {problem}")),
            );
        }
        warnings.extend(self.handle.problems.borrow().values().cloned());
        warnings.extend(
            super::certificates::client_group(&self.config)
                .err()
                .map(|cause| format!("certificates.clientGroup: {cause}")),
        );
        warnings.extend(
            seen.discovery
                .failed_sources
                .iter()
                .chain(&seen.discovery.failed_hints)
                .cloned(),
        );
        warnings.extend(self.probes.skew_warnings());
        for (name, ca) in [
            ("etcd", &self.config.etcd_ca),
            ("machine", &self.config.machine_ca),
        ] {
            if SystemTime::now() + CA_NOTICE > ca.not_after {
                warnings.push(format!(
                    "the {name} CA is valid only until {}; rotate it",
                    date(ca.not_after)
                ));
            }
        }
        warnings.extend(
            self.config
                .warnings
                .iter()
                .map(|warning| format!("config: {warning}")),
        );
        warnings
    }

    fn write_endpoints(&mut self) {
        let voters = self
            .outlook
            .members
            .iter()
            .filter(|(member, _)| !member.learner);
        let urls = voters
            .flat_map(|(member, _)| &member.client_urls)
            .filter(|url| url.is_plain());
        let mut urls: Vec<&str> = urls.map(|url| url.0.as_str()).collect();
        urls.sort();
        let endpoints = urls.join(",");
        if endpoints.is_empty() || endpoints == self.endpoints {
            return;
        }
        match disk::replace(
            &self.handle.paths.endpoints(),
            endpoints.as_bytes(),
            0o644,
            Default::default(),
        )
        .map_err(|it| it.to_string())
        {
            Ok(()) => self.endpoints = endpoints,
            Err(cause) if self.change_log.is_news(&cause) => {
                tracing::warn!(cause, "the list of endpoints is out of date")
            }
            Err(_) => {}
        }
    }
}
