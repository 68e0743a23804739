//! The questions that discovery asks in the background.

use std::{net::IpAddr, sync::Arc};

use hickory_resolver::net::NetError;

use super::{
    dns::{self, EtcdPort},
    kubernetes::{self, KubernetesError},
    lead::Lead,
};
use crate::{
    backup::{self, Folder},
    cloud::Cloud,
    config::{Config, Endpoint, Outbound},
    model::Blocker,
    net::Host,
};

/// The SRV services that etcd's own DNS discovery uses.
const SERVICES: [(&str, EtcdPort); 4] = [
    ("server-ssl", EtcdPort::Peer),
    ("server", EtcdPort::Peer),
    ("client-ssl", EtcdPort::Client),
    ("client", EtcdPort::Client),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    /// A name's addresses.
    Host(String),
    /// The SRV records of a name.
    Service { name: String, port: EtcdPort },
    /// The API servers behind the control plane's endpoint.
    Kubernetes(Endpoint),
    /// Whether a snapshot store forbids automatic founding.
    Snapshots(Folder),
}

#[derive(Clone, Debug)]
pub enum LookupResult {
    Addresses(Vec<IpAddr>),
    /// Empty for a record set that does not exist.
    Services(Vec<Lead>),
    Failed(Arc<LookupError>),
    Veto(Option<Blocker>),
}

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("the name has no address")]
    NoAddress,
    #[error("{}", dns::describe(.0))]
    Resolve(NetError),
    #[error("cannot look up {name}: {}", dns::describe(.source))]
    Service { name: String, source: NetError },
    #[error("the Kubernetes API at {host} gives no hints: {source}")]
    Kubernetes { host: Host, source: KubernetesError },
}

impl From<LookupError> for LookupResult {
    fn from(error: LookupError) -> LookupResult {
        LookupResult::Failed(Arc::new(error))
    }
}

impl Query {
    pub fn services(domain: &str) -> [Query; 4] {
        SERVICES.map(|(service, port)| Query::Service {
            name: format!("_etcd-{service}._tcp.{domain}."),
            port,
        })
    }

    pub async fn ask(&self, config: &Config, cloud: &Arc<Cloud>) -> LookupResult {
        match self {
            Query::Host(name) => ask_host(name, &config.outbound).await,
            Query::Service { name, port } => ask_service(name, *port).await,
            Query::Kubernetes(endpoint) => ask_kubernetes(endpoint, config).await,
            Query::Snapshots(folder) => {
                let s3 = config.quorum.snapshots.s3.as_ref();
                LookupResult::Veto(backup::veto(folder, s3, cloud).await)
            }
        }
    }
}

async fn ask_host(name: &str, outbound: &Outbound) -> LookupResult {
    match dns::addresses(name, outbound).await {
        Ok(addresses) => LookupResult::Addresses(addresses),
        Err(error) if dns::is_absent(&error) => LookupError::NoAddress.into(),
        Err(error) => LookupError::Resolve(error).into(),
    }
}

async fn ask_service(name: &str, port: EtcdPort) -> LookupResult {
    match dns::services(name, port).await {
        Ok(leads) => LookupResult::Services(leads),
        Err(error) if dns::is_absent(&error) => LookupResult::Services(Vec::new()),
        Err(source) => {
            let name = name.to_owned();
            LookupError::Service { name, source }.into()
        }
    }
}

async fn ask_kubernetes(endpoint: &Endpoint, config: &Config) -> LookupResult {
    let Some(ca) = &config.kubernetes_ca else {
        return LookupResult::Addresses(Vec::new());
    };
    match kubernetes::api_servers(endpoint, ca, &config.outbound).await {
        Ok(addresses) => LookupResult::Addresses(addresses),
        // Silence is normal: there is no Kubernetes API until there is an etcd.
        Err(KubernetesError::Request(failure)) if !failure.listening => {
            LookupResult::Addresses(Vec::new())
        }
        Err(source) => {
            let host = endpoint.host.clone();
            LookupError::Kubernetes { host, source }.into()
        }
    }
}
