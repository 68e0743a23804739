//! Gathers what the planner is told, and keeps the certificates in step with it.

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::SystemTime};

use super::{Agent, certificates::Subject};
use crate::{
    backup::{self, Folder},
    config::Config,
    discovery::{Lead, Standing},
    model::{
        Blocker, Code, Data, Discovery, Local, Member, Moment, Observation, Origin, Placement,
        Role, Url, listed,
    },
    net::{Address, Flaw, Host, HostNames, is_link_local},
};

impl Agent {
    pub(super) async fn observe(&mut self) -> Observation {
        self.refresh_binaries().await;
        let committed = self.committed(self.clock.now()).await;
        let now = self.clock.now();
        self.tend_etcd(now);
        self.scan_log(now);
        // In this order, so that work which is seen to be done has its result seen too.
        let staging = self
            .recovering
            .as_ref()
            .map(|it| it.staging.borrow().clone())
            .unwrap_or_default();
        let staged = self.data_dir.staged();

        let held = self.addresses.borrow_and_update().clone();
        let placement = self.place(&held);
        let certificates = self.renew_certificates(&held, now);
        let discovery = self.discover(&held, now);

        let has_started = self.etcd.launch().is_some() || matches!(self.data, Data::Member { .. });
        let fault = self.data_dir.fault(has_started).or(certificates.err());
        let is_terminating = *self.handle.is_terminating.borrow();
        let local = Local {
            instance: self.instance,
            placement,
            agent_version: env!("CARGO_PKG_VERSION"),
            config: self.config.hash,
            cas: self.cas.clone(),
            identity: self.identity(&self.config),
            wanted: self.wanted(),
            flag_refusal: self.setups.flag_refusal.clone(),
            kept_problem: self.setups.kept.clone().and_then(Result::err),
            fault,
            data: self.data.clone(),
            contents: self.contents(),
            process: self.etcd.state(),
            last_stop: self.etcd.last_stop.clone(),
            runs_on_expired_ca: self.runs_on_expired_ca(),
            has_ca_expired: self.config.etcd_ca.not_after < SystemTime::now(),
            last_failure: self.etcd.last_failure.clone(),
            free_bytes: self.data_dir.free_bytes(),
            is_terminating,
            applied_snapshot: self.own_entry().is_some_and(|entry| entry.learner)
                && self.etcd.has_applied_snapshot(),
            defragmenting: self.is_defragmenting(),
            snapshotting: backup::is_streaming(),
            committed,
            staged,
            staging,
        };
        let (policy, request) = (
            self.config.policy(),
            self.request.as_ref().map(|(request, _)| *request),
        );
        let (peers, asks_again) = (self.probes.peers(), std::mem::take(&mut self.asks_again));
        Observation {
            now,
            policy,
            local,
            discovery,
            peers,
            request,
            asks_again,
            entropy: crate::random::token(),
        }
    }

    fn tend_etcd(&mut self, now: Moment) {
        if self.etcd.tend(now) {
            self.probes.forget_own();
            self.reprobe();
            let reason = self.etcd.last_failure.as_deref().unwrap_or_default();
            if self.change_log.is_news(reason) {
                tracing::warn!(reason, "etcd stopped");
            }
        }
        // A running member's identity cannot change.
        if self.etcd.launch().is_none() || !matches!(self.data, Data::Member { .. }) {
            self.data = self.data_dir.inspect();
        }
    }

    fn own_entry(&self) -> Option<&Member> {
        let stored = self.store.stored();
        let member = stored.role.membership()?.member;
        self.outlook
            .members
            .iter()
            .map(|(member, _)| member)
            .chain(&stored.members)
            .find(|entry| entry.id == member)
    }

    /// The peer URLs that the cluster, or the charter, has for this node.
    fn registered(&self) -> &[Url] {
        let stored = self.store.stored();
        let entry = self.own_entry().map(|entry| &entry.peer_urls);
        let founder = || Some(&stored.role.charter()?.0.founder(stored.node)?.peer_urls);
        entry.or_else(founder).map_or(&[], Vec::as_slice)
    }

    fn place(&mut self, held: &[Address]) -> Result<Placement, Blocker> {
        let running = self.etcd.launch().map(|launch| &launch.placement);
        let in_use = running
            .iter()
            .flat_map(|placement| &placement.advertised)
            .chain(&self.advertised)
            .copied();
        let preferred: Vec<IpAddr> = self
            .registered()
            .iter()
            .filter_map(Url::address)
            .chain(in_use)
            .collect();
        let placement =
            self.config
                .addresses
                .select(held, &preferred, running.map_or(&[], |it| &it.listen));

        let advertised = placement
            .as_ref()
            .map_or(&[][..], |placement| &placement.advertised);
        if self.advertised != advertised {
            tracing::info!(advertised = listed(advertised), "the address changed");
            self.advertised = advertised.to_vec();
            self.discoverer.network_changed();
            self.probes.redial();
            self.reprobe();
        }
        placement
    }

    pub(super) fn names(&self, config: &Config) -> HostNames {
        let facts = self.handle.facts.borrow();
        HostNames::of_this_host(
            config.hostname.as_deref().or(facts.hostname.as_deref()),
            self.store.stored().node,
        )
    }

    fn renew_certificates(&mut self, held: &[Address], now: Moment) -> Result<(), Blocker> {
        let wall = SystemTime::now();
        self.names = self.names(&self.config);

        let current = held
            .iter()
            .filter(|it| !is_link_local(it.ip) && it.flaw != Some(Flaw::Duplicate));
        let registered = self
            .registered()
            .iter()
            .filter_map(|url| Host::parse(url.host()?));
        let hosts = current
            .map(|address| Host::Address(address.ip))
            .chain(registered);
        let reader = self.key_reader();
        match self.certificates.refresh(
            Subject::new(&self.config, &self.names, hosts, reader),
            wall,
            now,
        ) {
            Ok(None) => {}
            Ok(Some(credentials)) => {
                tracing::info!("issued certificates");
                self.handle
                    .server_tls
                    .send_replace(Some(credentials.node_server.clone()));
                self.handle
                    .credentials
                    .send_replace(Some(Arc::new(credentials)));
            }
            Err(error) => {
                return Err(Blocker::new(
                    Code::Certificates,
                    error.to_string(),
                    "Make /run writable.",
                ));
            }
        }

        let ca = &self.config.etcd_ca;
        let message = match wall {
            _ if wall < ca.not_before => {
                format!("the etcd CA is valid only from {}", date(ca.not_before))
            }
            _ if wall > ca.not_after => format!("the etcd CA expired on {}", date(ca.not_after)),
            _ => return Ok(()),
        };
        Err(Blocker::new(
            Code::Certificates,
            message,
            "Check this node's clock. If it is right, replace the CA.",
        ))
    }

    fn discover(&mut self, held: &[Address], now: Moment) -> Discovery {
        let stored = self.store.stored();
        let callers = self.handle.take_callers();
        // A retired node asks nobody, unless its machine's end waits for a successor.
        if matches!(stored.role, Role::Retired { .. }) && !*self.handle.is_terminating.borrow() {
            self.probes.follow(Vec::new());
            return Discovery::default();
        }
        let founders = stored
            .role
            .charter()
            .filter(|_| self.outlook.members.is_empty());
        let founders = founders
            .iter()
            .flat_map(|(charter, _)| &charter.founders)
            .flat_map(|it| &it.peer_urls);
        let hints = callers
            .iter()
            .map(|(address, _)| *address)
            .chain(founders.filter_map(Url::address));
        let hints = hints.map(|address| Lead::new(Host::Address(address), Origin::Hint));
        let members = self
            .outlook
            .members
            .iter()
            .flat_map(|(member, _)| Lead::to_member(member));

        let own: HashSet<IpAddr> = held
            .iter()
            .filter(|it| it.flaw != Some(Flaw::Duplicate))
            .map(|it| it.ip)
            .collect();
        let standing = Standing {
            has_quorum: self.outlook.leader.is_some(),
            is_member: stored.role.membership().is_some(),
            etcd_runs: self.etcd.launch().is_some(),
        };
        let may_found =
            self.config.quorum.auto_bootstrap && matches!(stored.role, Role::Fresh { .. });
        let snapshots = may_found.then(|| Folder::new(&self.handle.paths));
        let (candidates, discovery) = self.discoverer.survey(
            &self.config,
            members.chain(hints),
            &own,
            standing,
            snapshots,
        );
        self.probes.follow(candidates);
        for (address, _) in callers.iter().filter(|(_, has_news)| *has_news) {
            self.changed_at = now;
            self.probes.poke(Some(*address));
        }
        discovery
    }
}

pub(super) fn date(time: SystemTime) -> String {
    time::OffsetDateTime::from(time).date().to_string()
}
