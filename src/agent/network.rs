//! This node's addresses, and the other hosts that it knows of.

use std::{collections::HashSet, io, net::IpAddr, sync::Arc};

use tokio::sync::watch;

use super::{
    channels::{PeerCall, Wake},
    clock::Clock,
    probe::{ProbeLinks, Probes},
};
use crate::{
    backup::Folder,
    cloud::Cloud,
    config::Config,
    discovery::{Discoverer, Lead, Standing, ThisHost},
    model::{Blocker, Discovery, Moment, Origin, Placement, Url, listed},
    net::{self, Address, Flaw, Host},
};

pub struct Network {
    /// Every address that the kernel has, kept current through netlink.
    pub addresses: watch::Receiver<Vec<Address>>,
    pub advertised: Vec<IpAddr>,
    pub probes: Probes,
    /// When anything last changed, here or on another node. Probing is brisk for a while after.
    pub changed_at: Moment,
    discoverer: Discoverer,
    clock: Clock,
}

/// What a round of discovery starts from, besides the config.
pub struct Search {
    /// Hosts that are worth asking, though no source lists them.
    pub leads: Vec<Lead>,
    pub standing: Standing,
    /// This node's short hostname.
    pub own_name: String,
    /// Where a snapshot would veto founding. `None` unless this node may found.
    pub snapshots: Option<Folder>,
}

impl Network {
    pub async fn new(links: ProbeLinks, cloud: Arc<Cloud>) -> io::Result<Network> {
        let wake: Wake = links.wake.clone();
        Ok(Network {
            addresses: net::watch().await?,
            advertised: Vec::new(),
            changed_at: links.clock.now(),
            discoverer: Discoverer::new(wake, cloud),
            clock: links.clock,
            probes: Probes::new(links),
        })
    }

    /// Something has changed, so everything is asked again, and briskly for a while.
    pub fn reprobe(&mut self) {
        self.changed_at = self.clock.now();
        self.probes.poke_all();
    }

    /// The address or the config has changed, so no connection and no lookup is kept.
    pub fn start_over(&mut self) {
        self.discoverer.network_changed();
        self.probes.redial();
        self.reprobe();
    }

    /// Chooses the addresses to advertise and to listen on. Those that are registered or in use are
    /// kept if possible.
    pub fn place(
        &mut self,
        config: &Config,
        held: &[Address],
        registered: &[Url],
        running: Option<&Placement>,
    ) -> Result<Placement, Blocker> {
        let mut preferred: Vec<IpAddr> = registered.iter().filter_map(Url::address).collect();
        let mut listening = &[][..];
        if let Some(running) = running {
            preferred.extend(&running.advertised);
            listening = &running.listen;
        }
        preferred.extend(&self.advertised);
        let placement = config.addresses.select(held, &preferred, listening);

        let advertised = match &placement {
            Ok(placement) => placement.advertised.as_slice(),
            Err(_) => &[],
        };
        if self.advertised != advertised {
            tracing::info!(advertised = listed(advertised), "the address changed");
            self.advertised = advertised.to_vec();
            self.start_over();
        }
        placement
    }

    /// Finds the candidates, and has exactly those probed from now on.
    pub fn discover(
        &mut self,
        config: &Arc<Config>,
        held: &[Address],
        search: Search,
    ) -> Discovery {
        let addresses: HashSet<IpAddr> = held
            .iter()
            .filter(|address| address.flaw != Some(Flaw::Duplicate))
            .flat_map(|address| [address.ip, config.addresses.outside(address.ip)])
            .collect();
        let name = search.own_name;
        let own = ThisHost { addresses, name };
        let (candidates, discovery) = self.discoverer.survey(
            config,
            search.leads.into_iter(),
            &own,
            search.standing,
            search.snapshots,
        );
        self.probes.follow(candidates);
        discovery
    }

    /// An agent that has called with news is asked for its report at once.
    pub fn ask_for_news(&mut self, callers: &[PeerCall], now: Moment) {
        for caller in callers.iter().filter(|caller| caller.has_news) {
            self.changed_at = now;
            self.probes.poke(caller.address);
        }
    }
}

pub fn lead(address: IpAddr, origin: Origin) -> Lead {
    Lead::new(Host::Address(address), origin)
}
