//! Gives the hosts that are worth asking. They are candidates, never truth.

mod cloud;
mod dns;
mod kubernetes;
mod query;

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub use dns::reach;
use query::{LookupResult, Query};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::Instant,
};

use crate::{
    backup::Folder,
    cloud::Cloud,
    config::Config,
    model::{
        Blocker, CLIENT_PORT, Cause, Code, Discovery, Member, Origin, PEER_PORT, Unresolved, Url,
    },
    net::{Host, is_unicast},
    rpc::Target,
};

/// How long founding waits for a hint's name to resolve.
const HINT_PATIENCE: Duration = Duration::from_secs(1);
const REFRESH_WHILE_SEARCHING: Duration = Duration::from_secs(2);
const REFRESH_WITH_A_QUORUM: Duration = Duration::from_secs(60);

/// A host that something points to, before its name is resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lead {
    host: Host,
    origin: Origin,
    client_port: Option<u16>,
    peer_port: Option<u16>,
}

/// One address to probe, with all that its leads say about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub address: IpAddr,
    pub names: Vec<String>,
    pub origin: Origin,
    client_port: Option<u16>,
    peer_port: Option<u16>,
}

impl Lead {
    pub fn new(host: Host, origin: Origin) -> Lead {
        Lead {
            host,
            origin,
            client_port: None,
            peer_port: None,
        }
    }

    /// Every host in a member's URLs.
    pub fn to_member(member: &Member) -> impl Iterator<Item = Lead> + '_ {
        let port = |urls: &[Url]| urls.first().and_then(Url::port);
        let (client_port, peer_port) = (port(&member.client_urls), port(&member.peer_urls));
        let hosts = member
            .peer_urls
            .iter()
            .chain(&member.client_urls)
            .filter_map(|url| Host::parse_node(url.host()?));
        hosts.map(move |host| Lead {
            host,
            origin: Origin::Member,
            client_port,
            peer_port,
        })
    }
}

impl Candidate {
    pub fn new(address: IpAddr, origin: Origin) -> Candidate {
        Candidate {
            address,
            names: Vec::new(),
            origin,
            client_port: None,
            peer_port: None,
        }
    }

    pub fn at(&self, port: u16) -> Target {
        Target {
            socket: SocketAddr::new(self.address, port),
            names: self.names.clone(),
        }
    }

    pub fn client_port(&self) -> Target {
        self.at(self.client_port.unwrap_or(CLIENT_PORT))
    }

    pub fn peer_port(&self) -> Target {
        self.at(self.peer_port.unwrap_or(PEER_PORT))
    }

    fn merge(&mut self, lead: &Lead) {
        self.origin = self.origin.max(lead.origin);
        self.client_port = self.client_port.or(lead.client_port);
        self.peer_port = self.peer_port.or(lead.peer_port);
        self.names.extend(
            lead.host
                .clone()
                .into_name()
                .filter(|name| !self.names.contains(name)),
        );
    }
}

/// A question that is asked again and again in the background.
struct Lookup {
    answer: Option<LookupResult>,
    asking: Option<Instant>,
    /// `None` when the answer is from before the network changed.
    answered: Option<Instant>,
    result: watch::Receiver<Option<LookupResult>>,
    /// Dropping it ends the look-up.
    task: JoinSet<()>,
}

/// What the node already knows of its cluster.
#[derive(Clone, Copy)]
pub struct Standing {
    pub has_quorum: bool,
    pub is_member: bool,
    pub etcd_runs: bool,
}

pub struct Discoverer {
    poller: cloud::Poller,
    cloud: Arc<Cloud>,
    lookups: BTreeMap<Query, Lookup>,
    wake: Arc<Notify>,
}

impl Discoverer {
    pub fn new(wake: Arc<Notify>, cloud: Arc<Cloud>) -> Discoverer {
        Discoverer {
            lookups: BTreeMap::new(),
            poller: Default::default(),
            cloud,
            wake,
        }
    }

    /// Every name is asked for again, and counts as pending until it is answered.
    pub fn network_changed(&mut self) {
        self.poller.forget();
        for lookup in self.lookups.values_mut() {
            (lookup.answered, lookup.asking, lookup.task) = (None, None, JoinSet::new());
        }
    }

    /// The other hosts to probe, by what is known now. It starts any look-up that is due, and waits for none.
    /// A node that may found a cluster gives its `snapshots`, and the stores are then asked too.
    pub fn survey(
        &mut self,
        config: &Arc<Config>,
        hints: impl Iterator<Item = Lead>,
        own: &HashSet<IpAddr>,
        standing @ Standing { has_quorum, .. }: Standing,
        snapshots: Option<Folder>,
    ) -> (Vec<Candidate>, Discovery) {
        let refresh = if has_quorum {
            REFRESH_WITH_A_QUORUM
        } else {
            REFRESH_WHILE_SEARCHING
        };
        let mut earlier = std::mem::take(&mut self.lookups);
        let mut discovery = Discovery::default();
        let mut ask = |query: Query, origin: Origin, discovery: &mut Discovery| {
            let kept = earlier.remove(&query);
            let lookup = self
                .lookups
                .entry(query.clone())
                .or_insert_with(|| kept.unwrap_or_else(Lookup::new));
            lookup.advance(query, config, &self.cloud, refresh, &self.wake);
            let is_awaited = origin == Origin::Listed
                || lookup.asking.is_some_and(|it| it.elapsed() < HINT_PATIENCE);
            discovery.pending |= lookup.answered.is_none() && is_awaited;
            lookup.answer.clone()
        };

        let listed = config
            .quorum
            .static_hosts
            .iter()
            .map(|host| Lead::new(host.clone(), Origin::Listed));
        let endpoint = config
            .control_plane
            .iter()
            .map(|endpoint| Lead::new(endpoint.host.clone(), Origin::Hint));
        let mut leads: Vec<Lead> = listed.chain(endpoint).chain(hints).collect();
        self.poller.survey(
            config,
            &self.cloud,
            &self.wake,
            standing,
            &mut leads,
            &mut discovery,
        );
        for query in config
            .quorum
            .srv_domain
            .iter()
            .flat_map(|domain| Query::services(domain))
        {
            match ask(query, Origin::Listed, &mut discovery) {
                Some(LookupResult::Services(found)) => leads.extend(found),
                Some(LookupResult::Failed(detail)) => discovery.failed_sources.push(detail),
                _ => {}
            }
        }

        // A node that knows the members has no need to mint a Kubernetes administrator's certificate.
        if let Some(endpoint) = config
            .control_plane
            .clone()
            .filter(|_| config.kubernetes_ca.is_some() && !has_quorum)
        {
            match ask(Query::Kubernetes(endpoint), Origin::Hint, &mut discovery) {
                Some(LookupResult::Addresses(found)) => leads.extend(
                    found
                        .into_iter()
                        .map(|address| Lead::new(Host::Address(address), Origin::Hint)),
                ),
                Some(LookupResult::Failed(detail)) => discovery.failed_hints.push(detail),
                _ => {}
            }
        }

        if let Some(folder) = snapshots {
            // Its delay is not discovery's, since an operator's bootstrap does not wait for it.
            let mut own = Discovery::default();
            discovery.snapshot_veto = match ask(Query::Snapshots(folder), Origin::Listed, &mut own)
            {
                Some(LookupResult::Veto(veto)) if !own.pending => veto,
                _ => Some(Blocker::passing(
                    Code::Discovering,
                    "asking whether the snapshot store holds a cluster's data",
                )),
            };
        }

        let mut candidates = BTreeMap::<IpAddr, Candidate>::new();
        for lead in &leads {
            let addresses = match &lead.host {
                Host::Address(address) => vec![*address],
                Host::Name(name) => {
                    match ask(Query::Host(name.clone()), lead.origin, &mut discovery) {
                        Some(LookupResult::Addresses(addresses)) => addresses,
                        Some(LookupResult::Failed(detail)) => {
                            let unresolved = Unresolved {
                                name: name.clone(),
                                origin: lead.origin,
                                cause: Cause::Dns,
                                detail,
                            };
                            discovery.unresolved.extend(
                                Some(unresolved).filter(|it| !discovery.unresolved.contains(it)),
                            );
                            continue;
                        }
                        _ => continue,
                    }
                }
            };
            for address in addresses {
                if address.is_loopback() || own.contains(&address) {
                    discovery.lists_this_node |= lead.origin == Origin::Listed;
                } else if is_unicast(address) {
                    candidates
                        .entry(address)
                        .or_insert_with(|| Candidate::new(address, lead.origin))
                        .merge(lead);
                }
            }
        }
        (candidates.into_values().collect(), discovery)
    }
}

impl Lookup {
    fn new() -> Lookup {
        Lookup {
            answer: None,
            asking: None,
            answered: None,
            result: watch::channel(None).1,
            task: JoinSet::new(),
        }
    }

    fn advance(
        &mut self,
        query: Query,
        config: &Arc<Config>,
        cloud: &Arc<Cloud>,
        refresh: Duration,
        wake: &Arc<Notify>,
    ) {
        if let Some(answer) = self.asking.and_then(|_| self.result.borrow().clone()) {
            (self.answer, self.asking, self.answered) = (Some(answer), None, Some(Instant::now()));
        }
        if self.asking.is_none() && self.answered.is_none_or(|at| at.elapsed() >= refresh) {
            let ((sender, result), wake) = (watch::channel(None), wake.clone());
            (self.asking, self.result, self.task) = (Some(Instant::now()), result, JoinSet::new());
            let (config, cloud) = (config.clone(), cloud.clone());
            self.task.spawn(async move {
                sender.send_replace(Some(query.ask(&config, &cloud).await));
                wake.notify_one();
            });
        }
    }
}
