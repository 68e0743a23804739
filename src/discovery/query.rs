//! The questions that discovery asks in the background.

use std::{net::IpAddr, sync::Arc};

use super::{
    Lead,
    dns::{addresses, describe, is_absent, services},
    kubernetes,
};
use crate::{
    backup::{self, Folder},
    cloud::Cloud,
    config::{Config, Endpoint},
    model::{Blocker, Failure},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    Host(String),
    Service {
        name: String,
        is_peer_port: bool,
    },
    Kubernetes(Endpoint),
    /// Whether a snapshot store forbids automatic founding.
    Snapshots(Folder),
}

#[derive(Clone, Debug)]
pub enum LookupResult {
    Addresses(Vec<IpAddr>),
    /// Empty for a record set that does not exist.
    Services(Vec<Lead>),
    Failed(String),
    Veto(Option<Blocker>),
}

impl Query {
    pub fn services(domain: &str) -> [Query; 4] {
        ["server-ssl", "server", "client-ssl", "client"].map(|service| Query::Service {
            name: format!("_etcd-{service}._tcp.{domain}."),
            is_peer_port: service.starts_with("server"),
        })
    }

    pub async fn ask(&self, config: &Config, cloud: &Arc<Cloud>) -> LookupResult {
        match self {
            Query::Snapshots(folder) => LookupResult::Veto(
                backup::veto(folder, config.quorum.snapshots.s3.as_ref(), cloud).await,
            ),
            Query::Kubernetes(endpoint) => {
                let Some(ca) = &config.kubernetes_ca else {
                    return LookupResult::Addresses(Vec::new());
                };
                match kubernetes::api_servers(endpoint, ca).await {
                    Ok(addresses) => LookupResult::Addresses(addresses),
                    // Silence is normal: there is no Kubernetes API until there is an etcd.
                    Err(error)
                        if error
                            .downcast_ref::<Failure>()
                            .is_some_and(|it| !it.listening) =>
                    {
                        LookupResult::Addresses(Vec::new())
                    }
                    Err(error) => LookupResult::Failed(format!(
                        "the Kubernetes API at {} gives no hints: {error}",
                        endpoint.host
                    )),
                }
            }
            Query::Host(name) => match addresses(name).await {
                Ok(addresses) => LookupResult::Addresses(addresses),
                Err(error) if is_absent(&error) => {
                    LookupResult::Failed("the name has no address".to_owned())
                }
                Err(error) => LookupResult::Failed(describe(&error)),
            },
            Query::Service { name, is_peer_port } => match services(name, *is_peer_port).await {
                Ok(leads) => LookupResult::Services(leads),
                Err(error) if is_absent(&error) => LookupResult::Services(Vec::new()),
                Err(error) => {
                    LookupResult::Failed(format!("cannot look up {name}: {}", describe(&error)))
                }
            },
        }
    }
}
