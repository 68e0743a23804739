//! Finds the hosts that are worth probing. They are only candidates: membership comes from etcd.

mod cloud;
mod dns;
mod kubernetes;
mod lead;
mod lookup;
mod query;
mod survey;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use cloud::Standing;
pub use dns::reach;
pub use lead::{Candidate, Lead};
use lookup::{Lookup, TaskContext};
use query::Query;
use survey::Survey;
pub use survey::ThisHost;
use tokio::sync::Notify;

use crate::{
    backup::Folder,
    cloud::Cloud,
    config::Config,
    model::{Discovery, Origin},
};

const REFRESH_WHILE_SEARCHING: Duration = Duration::from_secs(2);
const REFRESH_WITH_A_QUORUM: Duration = Duration::from_secs(60);

/// Keeps the background look-ups, and their last answers, from one survey to the next.
pub struct Discoverer {
    poller: cloud::Poller,
    cloud: Arc<Cloud>,
    lookups: BTreeMap<Query, Lookup>,
    wake: Arc<Notify>,
}

impl Discoverer {
    /// `wake` is notified whenever an answer arrives.
    pub fn new(wake: Arc<Notify>, cloud: Arc<Cloud>) -> Discoverer {
        Discoverer {
            lookups: BTreeMap::new(),
            poller: cloud::Poller::default(),
            cloud,
            wake,
        }
    }

    /// Every name is asked for again, and counts as pending until it is answered.
    pub fn network_changed(&mut self) {
        self.poller.invalidate();
        for lookup in self.lookups.values_mut() {
            lookup.invalidate();
        }
    }

    /// The other hosts to probe, by what is known now. It starts any look-up that is due, and waits
    /// for none. A node that may found a cluster gives its `snapshots`, and the snapshot stores are
    /// then asked too.
    pub fn survey(
        &mut self,
        config: &Arc<Config>,
        hints: impl Iterator<Item = Lead>,
        own: &ThisHost,
        standing: Standing,
        snapshots: Option<Folder>,
    ) -> (Vec<Candidate>, Discovery) {
        let context = TaskContext {
            config: config.clone(),
            cloud: self.cloud.clone(),
            wake: self.wake.clone(),
        };
        let refresh = if standing.has_quorum {
            REFRESH_WITH_A_QUORUM
        } else {
            REFRESH_WHILE_SEARCHING
        };

        let mut leads = configured_leads(config);
        leads.extend(hints);
        let mut discovery = Discovery {
            has_sources: config.quorum.discovery.has_sources(),
            has_endpoint: config.control_plane.is_some(),
            ..Discovery::default()
        };
        self.poller
            .survey(&context, standing, &mut leads, &mut discovery);

        let mut survey = Survey::new(&context, refresh, &mut self.lookups, &mut discovery);
        if let Some(domain) = config.quorum.discovery.srv_domain() {
            leads.extend(survey.srv_leads(domain));
        }
        // A node that knows the members need not mint a Kubernetes administrator's certificate.
        if !standing.has_quorum
            && config.kubernetes_ca.is_some()
            && let Some(endpoint) = &config.control_plane
        {
            leads.extend(survey.kubernetes_leads(endpoint));
        }
        if let Some(folder) = snapshots {
            survey.check_snapshots(folder);
        }
        let candidates = survey.into_candidates(&leads, own);
        (candidates, discovery)
    }
}

/// The hosts that the config names: its static list, and the control plane's endpoint.
fn configured_leads(config: &Config) -> Vec<Lead> {
    let mut leads = Vec::new();
    for host in &config.quorum.discovery.static_hosts {
        leads.push(Lead::new(host.clone(), Origin::Listed));
    }
    if let Some(endpoint) = &config.control_plane {
        leads.push(Lead::new(endpoint.host.clone(), Origin::Hint));
    }
    leads
}
