//! One pass over the background look-ups, which turns their answers so far into candidates.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    time::Duration,
};

use super::{
    lead::{Candidate, Lead},
    lookup::{Lookup, TaskContext},
    query::{LookupResult, Query},
};
use crate::{
    backup::Folder,
    config::Endpoint,
    model::{Blocker, Cause, Code, Discovery, Listing, Origin, Unresolved},
    net::{Host, is_unicast},
};

/// What discovery knows this node by.
pub struct ThisHost {
    pub addresses: HashSet<IpAddr>,
    /// Its short hostname.
    pub name: String,
}

impl ThisHost {
    /// The addresses that are certainly this host's, of a listing that has several. That is all of
    /// them for its own server or its own name, and otherwise those that it holds.
    fn share_of(&self, lead: &Lead, listing: &Listing) -> Vec<IpAddr> {
        if !listing.has_this_node || listing.addresses.len() < 2 {
            return Vec::new();
        }
        let is_own_alone = match &lead.host {
            Host::Address(_) => true,
            Host::Name(name) => name.split('.').next() == Some(&self.name),
        };
        let is_own = |address: &IpAddr| is_own_alone || self.addresses.contains(address);
        let mut addresses: Vec<IpAddr> = listing.addresses.iter().copied().filter(is_own).collect();
        // DNS rotates its answers, and a report should not change with them.
        addresses.sort();
        addresses
    }
}

pub struct Survey<'a> {
    context: &'a TaskContext,
    /// The age at which an answer is asked for again.
    refresh: Duration,
    /// The look-ups that this survey has used.
    lookups: &'a mut BTreeMap<Query, Lookup>,
    /// The rest of the previous survey's look-ups. Those that are left here end with this survey.
    unused: BTreeMap<Query, Lookup>,
    /// Where failed and pending look-ups are noted.
    discovery: &'a mut Discovery,
}

impl<'a> Survey<'a> {
    pub fn new(
        context: &'a TaskContext,
        refresh: Duration,
        lookups: &'a mut BTreeMap<Query, Lookup>,
        discovery: &'a mut Discovery,
    ) -> Survey<'a> {
        let unused = std::mem::take(lookups);
        Survey {
            context,
            refresh,
            lookups,
            unused,
            discovery,
        }
    }

    /// The hosts in the domain's SRV records.
    pub fn srv_leads(&mut self, domain: &str) -> Vec<Lead> {
        let mut leads = Vec::new();
        for query in Query::services(domain) {
            match self.ask(query, Origin::Listed) {
                Some(LookupResult::Services(found)) => leads.extend(found),
                Some(LookupResult::Failed(error)) => {
                    self.discovery.failed_sources.push(error.to_string());
                }
                _ => {}
            }
        }
        leads
    }

    /// The API servers that Kubernetes lists behind the endpoint.
    pub fn kubernetes_leads(&mut self, endpoint: &Endpoint) -> Vec<Lead> {
        match self.ask(Query::Kubernetes(endpoint.clone()), Origin::Hint) {
            Some(LookupResult::Addresses(found)) => found
                .into_iter()
                .map(|address| Lead::new(Host::Address(address), Origin::Hint))
                .collect(),
            Some(LookupResult::Failed(error)) => {
                self.discovery.failed_hints.push(error.to_string());
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// Notes whether a snapshot store forbids automatic founding. A slow store does not make
    /// discovery pending, since an operator's bootstrap does not wait for the store.
    pub fn check_snapshots(&mut self, folder: Folder) {
        let lookup = self.advance(Query::Snapshots(folder));
        let veto = match lookup.answer() {
            Some(LookupResult::Veto(veto)) if !lookup.is_pending(Origin::Listed) => veto,
            _ => Some(Blocker::passing(
                Code::Discovering,
                "asking whether the snapshot store holds a cluster's data",
            )),
        };
        self.discovery.snapshot_veto = veto;
    }

    /// One candidate for each address that the leads point to, other than this node's `own`.
    pub fn into_candidates(mut self, leads: &[Lead], own: &ThisHost) -> Vec<Candidate> {
        let mut candidates = BTreeMap::<IpAddr, Candidate>::new();
        for lead in leads {
            let mut listing = Listing::default();
            for address in self.resolve(lead) {
                let address = self.as_dialled(address, lead.origin);
                if address.is_loopback() || own.addresses.contains(&address) {
                    listing.has_this_node = true;
                } else if is_unicast(address) {
                    candidates
                        .entry(address)
                        .or_insert_with(|| Candidate::new(address, lead.origin))
                        .merge(lead);
                } else {
                    continue;
                }
                listing.addresses.push(address);
            }
            if lead.origin == Origin::Listed {
                self.discovery.lists_this_node |= listing.has_this_node;
                self.discovery
                    .listed_at
                    .extend(own.share_of(lead, &listing));
                self.discovery.listings.push(listing);
            }
        }
        candidates.into_values().collect()
    }

    /// A source may list a node by the address that it has behind its NAT. A member's URL says
    /// itself where to dial.
    fn as_dialled(&self, address: IpAddr, origin: Origin) -> IpAddr {
        match origin {
            Origin::Listed => self.context.config.addresses.outside(address),
            _ => address,
        }
    }

    /// The lead's addresses, as far as they are known.
    fn resolve(&mut self, lead: &Lead) -> Vec<IpAddr> {
        let name = match &lead.host {
            Host::Address(address) => return [&[*address], &lead.further[..]].concat(),
            Host::Name(name) => name,
        };
        match self.ask(Query::Host(name.clone()), lead.origin) {
            Some(LookupResult::Addresses(addresses)) => {
                self.discovery
                    .resolved
                    .insert(name.clone(), addresses.clone());
                addresses
            }
            Some(LookupResult::Failed(error)) => {
                let unresolved = Unresolved {
                    name: name.clone(),
                    origin: lead.origin,
                    cause: Cause::Dns,
                    detail: error.to_string(),
                };
                if !self.discovery.unresolved.contains(&unresolved) {
                    self.discovery.unresolved.push(unresolved);
                }
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// The query's last answer. Discovery is pending while founding has to wait for a newer one.
    fn ask(&mut self, query: Query, origin: Origin) -> Option<LookupResult> {
        let lookup = self.advance(query);
        let answer = lookup.answer();
        if lookup.is_pending(origin) {
            self.discovery.pending = true;
        }
        answer
    }

    /// Keeps the query's look-up for the next survey, and brings it up to date.
    fn advance(&mut self, query: Query) -> &Lookup {
        let previous = self.unused.remove(&query);
        let lookup = self
            .lookups
            .entry(query.clone())
            .or_insert_with(|| previous.unwrap_or_else(Lookup::new));
        lookup.advance(query, self.context, self.refresh);
        lookup
    }
}
