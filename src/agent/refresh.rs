//! Brings the agent up to date before it observes: the process, the certificates and the hosts to
//! probe.
//!
//! Every side effect of looking at the world is here, so that `observe` has none.

use std::{mem, net::IpAddr, sync::Arc, time::SystemTime};

use super::{
    Agent,
    certificates::Subject,
    channels::PeerCall,
    clock::date,
    network::{self, Search},
    settings::host_names,
};
use crate::{
    backup::Folder,
    config::Config,
    counters::Action,
    discovery::{Lead, Standing},
    model::{Blocker, Code, Discovery, Member, Moment, Origin, Placement, Role, Stored, Url},
    net::{Address, Flaw, Host, is_link_local},
    pki::Authority,
    plan::Outlook,
};

/// What a refresh found, beyond what it left in the agent.
pub struct Refreshed {
    pub now: Moment,
    pub placement: Result<Placement, Blocker>,
    pub certificate_fault: Option<Blocker>,
    pub discovery: Discovery,
    pub is_defragmenting: bool,
    pub asks_again: bool,
}

impl Agent {
    /// `None` while an adopted etcd has yet to be looked at.
    pub(super) async fn refresh(&mut self) -> Option<Refreshed> {
        self.finish_disk_step().await;
        self.refresh_names();
        self.notice_exit().await;
        // This comes before the look, so that work that is seen to be done has its data seen too.
        if let Some(recovering) = self.recovering() {
            recovering.refresh();
        }
        let entry = own_entry(self.store.stored(), &self.outlook);
        let is_learner = entry.is_some_and(|entry| entry.learner);
        self.look_at_disk(is_learner).await;
        // Certificates for the wrong user would lock out an etcd that was adopted.
        if self.etcd.sight.is_none() && self.etcd.is_running() {
            return None;
        }

        // Nothing below waits, so all of it is of one moment.
        let now = self.clock.now();
        // The platform may have given the host's name during that wait.
        self.refresh_names();

        let held = self.network.addresses.borrow_and_update().clone();
        let registered = registered_urls(self.store.stored(), &self.outlook).to_vec();
        let running = self.etcd.process.launch().map(|launch| &launch.placement);
        let config = &self.settings.config;
        let placement = self.network.place(config, &held, &registered, running);
        // The certificates come before discovery, whose probes need them.
        let certificate_fault = self.renew_certificates(&held, &registered, now).err();
        let discovery = self.discover(&held, now);
        let is_defragmenting = self.refresh_defragmentation();
        Some(Refreshed {
            now,
            placement,
            certificate_fault,
            discovery,
            is_defragmenting,
            asks_again: self.knows_wanted_setup() && mem::take(&mut self.offers.asks_again),
        })
    }

    /// Whether the binary that an operator may just have installed has been looked at.
    fn knows_wanted_setup(&self) -> bool {
        let wanted = self
            .etcd
            .setups()
            .map(|setups| setups.wanted(&self.settings));
        let is_awaited = matches!(wanted, Some(Err(blocker)) if blocker.code == Code::Starting);
        !is_awaited && !self.waits_for_disk()
    }

    fn refresh_names(&mut self) {
        let facts = self.inputs.facts.borrow();
        self.settings.names = host_names(&self.settings.config, &facts, self.store.stored().node);
    }

    async fn notice_exit(&mut self) {
        if !self.etcd.process.reap(self.clock.now()).await {
            return;
        }
        self.network.probes.forget_own();
        self.network.reprobe();
        let reason = self
            .etcd
            .process
            .last_failure
            .as_deref()
            .unwrap_or_default();
        if self.change_log.is_news(reason) {
            tracing::warn!(reason, "etcd stopped");
        }
    }

    /// Returns true for one tick after the start, however quick the work was, so that the planner
    /// always sees it.
    fn refresh_defragmentation(&mut self) -> bool {
        let was_busy = self.defragmenter.is_busy();
        if let Some(has_worked) = self.defragmenter.collect() {
            self.counters.acted(Action::Defragment, has_worked);
            self.network.reprobe();
            self.inputs.wake.notify_one();
        }
        was_busy
    }

    /// The certificates cover every address that is held, and the registered ones until their
    /// update commits and every member that goes through the relay has heard of it.
    fn renew_certificates(
        &mut self,
        held: &[Address],
        registered: &[Url],
        now: Moment,
    ) -> Result<(), Blocker> {
        let held_hosts = certified_addresses(held, &self.settings.config).map(Host::Address);
        let dialled = registered.iter().chain(&self.outlook.former_urls);
        let registered_hosts = dialled.filter_map(|url| Host::parse(url.host()?));
        let subject = Subject::new(
            &self.settings.config,
            &self.settings.names,
            held_hosts.chain(registered_hosts),
            self.key_reader(),
        );

        let wall = SystemTime::now();
        let issued = self
            .certificates
            .refresh(subject, wall, now)
            .map_err(|error| {
                Blocker::new(Code::Certificates, error.to_string(), "Make /run writable.")
            })?;
        if let Some(credentials) = issued {
            tracing::info!("issued certificates");
            let server_tls = credentials.node_server.clone();
            self.outputs.server_tls.send_replace(Some(server_tls));
            self.outputs
                .credentials
                .send_replace(Some(Arc::new(credentials)));
        }
        check_validity(&self.settings.config.etcd_ca, wall)?;
        check_constraints(&self.settings.config.etcd_ca, &self.network.advertised)
    }

    /// The user that may have to read etcd's keys, if it is not the agent's.
    fn key_reader(&self) -> Option<u32> {
        match self.etcd.setups()?.next_user() {
            // An etcd that runs must keep its access, whatever has become of its binary.
            None if self.etcd.is_running() => self.certificates.reader(),
            user => user,
        }
    }

    fn discover(&mut self, held: &[Address], now: Moment) -> Discovery {
        let role = &self.store.stored().role;
        let callers = self.inputs.callers.take();
        // A retired node asks nobody, unless its machine's end waits for another node to take its
        // place.
        if matches!(role, Role::Retired { .. }) && !*self.inputs.is_terminating.borrow() {
            self.network.probes.follow(Vec::new());
            return Discovery::default();
        }

        let config = &self.settings.config;
        let may_found = config.quorum.auto_bootstrap && matches!(role, Role::Fresh { .. });
        let search = Search {
            leads: leads(role, &self.outlook, &callers),
            standing: Standing {
                has_quorum: self.outlook.leader.is_some(),
                is_member: role.membership().is_some(),
                etcd_runs: self.etcd.is_running(),
            },
            own_name: self.settings.names.short.clone(),
            snapshots: may_found.then(|| Folder::new(&self.machine.paths)),
        };
        let discovery = self.network.discover(config, held, search);
        self.network.ask_for_news(&callers, now);
        discovery
    }
}

/// The addresses that certificates cover, with those at which NAT shows them.
pub(super) fn certified_addresses(
    held: &[Address],
    config: &Config,
) -> impl Iterator<Item = IpAddr> {
    held.iter()
        .filter(|address| !is_link_local(address.ip) && address.flaw != Some(Flaw::Duplicate))
        .flat_map(|address| [address.ip, config.addresses.outside(address.ip)])
}

/// The known members, another cluster's voters, the agents that have called, and a charter's
/// founders until there are members.
fn leads(role: &Role, outlook: &Outlook, callers: &[PeerCall]) -> Vec<Lead> {
    let mut leads = Vec::new();
    for (member, _) in &outlook.members {
        leads.extend(Lead::to_member(member, Origin::Member));
    }
    for voter in &outlook.referrals {
        leads.extend(Lead::to_member(voter, Origin::Referred));
    }
    for caller in callers {
        leads.push(network::lead(caller.address, Origin::Caller));
    }

    if let Some((charter, _)) = role.charter()
        && outlook.members.is_empty()
    {
        let urls = charter
            .founders
            .iter()
            .flat_map(|founder| &founder.peer_urls);
        for address in urls.filter_map(Url::address) {
            leads.push(network::lead(address, Origin::Hint));
        }
    }
    leads
}

/// This node's entry in the latest list of members, or else in the stored one.
fn own_entry<'a>(stored: &'a Stored, outlook: &'a Outlook) -> Option<&'a Member> {
    let id = stored.role.membership()?.member;
    let latest = outlook.members.iter().map(|(member, _)| member);
    latest.chain(&stored.members).find(|member| member.id == id)
}

/// The peer URLs that the cluster, or else the charter, has for this node.
fn registered_urls<'a>(stored: &'a Stored, outlook: &'a Outlook) -> &'a [Url] {
    if let Some(entry) = own_entry(stored, outlook) {
        return &entry.peer_urls;
    }
    let Some((charter, _)) = stored.role.charter() else {
        return &[];
    };
    match charter.founder(stored.node) {
        Some(founder) => &founder.peer_urls,
        None => &[],
    }
}

fn check_validity(etcd_ca: &Authority, now: SystemTime) -> Result<(), Blocker> {
    let message = if now < etcd_ca.not_before {
        format!(
            "the etcd CA is valid only from {}",
            date(etcd_ca.not_before)
        )
    } else if now > etcd_ca.not_after {
        format!("the etcd CA expired on {}", date(etcd_ca.not_after))
    } else {
        return Ok(());
    };
    let hint = "Check this node's clock. If it is right, renew or replace the CA.";
    Err(Blocker::new(Code::Certificates, message, hint))
}

fn check_constraints(etcd_ca: &Authority, advertised: &[IpAddr]) -> Result<(), Blocker> {
    let is_forbidden = |address: &&IpAddr| !etcd_ca.may_issue_for(&Host::Address(**address));
    let Some(address) = advertised.iter().find(is_forbidden) else {
        return Ok(());
    };
    let message = format!("the etcd CA's name constraints forbid this node's address, {address}");
    let hint = "Choose other subnets, or a CA that may issue for this address.";
    Err(Blocker::new(Code::Certificates, message, hint))
}
