//! What the agent's loop and Kubernetes's tell each other. Pure.

use std::{net::IpAddr, sync::Arc};

use crate::{
    config::{Config, kubernetes::Settings},
    hash,
    model::{
        Blocker, CLIENT_PORT, ClusterId, Code, ExtraArgs, Member, NodeId, Token,
        kubernetes::Program,
    },
    net::{Host, HostNames},
    pki::{Credentials, fingerprint},
    plan::{Uptake, kubernetes::Standing},
    status::KubernetesStatus,
};

/// How the node and its etcd stand.
pub struct Situation {
    pub config: Arc<Config>,
    /// The config was given to a node that had it already.
    pub is_repeat: bool,
    /// The agent's own. Whenever they are renewed, Kubernetes's certificates are due too.
    pub credentials: Arc<Credentials>,
    pub place: Place,
}

#[derive(PartialEq)]
pub struct Place {
    pub node: NodeId,
    pub names: HostNames,
    pub advertised: Vec<IpAddr>,
    /// Every address that the node's certificates cover.
    pub addresses: Vec<IpAddr>,
    /// `None` unless the node has a member.
    pub cluster: Option<ClusterId>,
    /// That member is a voter, and its cluster has a quorum.
    pub etcd_serves: bool,
    pub other_voters: Vec<Member>,
}

impl PartialEq for Situation {
    fn eq(&self, other: &Situation) -> bool {
        Arc::ptr_eq(&self.config, &other.config)
            && Arc::ptr_eq(&self.credentials, &other.credentials)
            && self.place == other.place
    }
}

impl Situation {
    pub(super) fn settings(&self) -> Option<&Arc<Settings>> {
        self.config.kubernetes.as_ref()
    }

    /// The flags that differ from node to node.
    pub(super) fn local_flags(&self, program: Program) -> ExtraArgs {
        let mut flags = ExtraArgs::new();
        if program == Program::ApiServer {
            flags.insert(
                "etcd-servers".to_owned(),
                vec![self.etcd_servers().join(",")],
            );
            let address = self.api_address().map(|address| address.to_string());
            flags.insert("advertise-address".to_owned(), Vec::from_iter(address));
        }
        flags
    }

    /// A recovery makes a new cluster, of which the programs' caches know nothing.
    pub(super) fn surroundings(&self, program: Program) -> Token {
        let mut etcd_cas = Vec::new();
        if program == Program::ApiServer {
            etcd_cas.extend(self.config.etcd_ca.trusted.iter().map(fingerprint));
            // Which of them issues makes no difference to a client.
            etcd_cas.sort();
        }
        hash::of_json(&(self.place.cluster, self.local_flags(program), etcd_cas))
    }

    /// They follow from the peer URLs, since a founder has no client URL until it has started.
    fn etcd_servers(&self) -> Vec<String> {
        let urls = self
            .place
            .other_voters
            .iter()
            .flat_map(|voter| &voter.peer_urls);
        let hosts = urls.filter_map(|url| Host::parse(url.host()?));
        let mut servers = Vec::from_iter(hosts.map(|host| host.https_url(CLIENT_PORT)));
        servers.sort();
        // Behind NAT, a node cannot reach itself at the address that the others know.
        servers.insert(0, format!("https://127.0.0.1:{CLIENT_PORT}"));
        servers
    }

    /// The API server demands an address of the family of the first service subnet.
    fn api_address(&self) -> Option<IpAddr> {
        let is_ipv4 = self.settings()?.network.services.first()?.addr().is_ipv4();
        let Place {
            advertised,
            addresses,
            ..
        } = &self.place;
        let mut candidates = advertised.iter().chain(addresses);
        let fitting =
            candidates.find(|address| address.is_ipv4() == is_ipv4 && !address.is_loopback());
        fitting.or(advertised.first()).copied()
    }
}

/// How Kubernetes's programs fare.
#[derive(Clone, Default, PartialEq)]
pub struct Summary {
    /// The situation that it is about.
    pub(super) about: Option<Arc<Situation>>,
    pub standing: Standing,
    /// `None` while Kubernetes is off, and nothing of it runs.
    pub status: Option<KubernetesStatus>,
}

impl Summary {
    /// A summary from before this config, or from before the node was a member, must not pass for
    /// good news.
    pub fn as_of(&self, config: &Arc<Config>, cluster: Option<ClusterId>) -> Summary {
        let mut summary = self.clone();
        let is_current = self.about.as_ref().is_some_and(|about| {
            Arc::ptr_eq(&about.config, config) && about.place.cluster == cluster
        });
        if config.kubernetes.is_none() && self.status.is_none() {
            summary.standing.uptake = Uptake::Passed;
        } else if !is_current {
            let message = "Kubernetes's programs are being looked at";
            summary.standing.uptake = Uptake::Pending;
            summary.standing.awaited = Some(message.to_owned());
            summary.standing.change = Some(Blocker::passing(Code::Changing, message));
            summary.status.get_or_insert_default().blocker = summary.standing.change.clone();
        }
        summary
    }
}
