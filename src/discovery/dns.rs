//! DNS look-ups. Each record set is asked for on its own, so that a missing one hides no other.

use std::{net::IpAddr, time::Duration};

use hickory_resolver::{
    Resolver, TokioResolver,
    config::LookupIpStrategy,
    net::{DnsError, NetError},
    proto::{op::ResponseCode, rr::RData},
};

use super::Lead;
use crate::{model::Origin, net::Host, text::with_causes};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    Host(String),
    Service { name: String, is_peer_port: bool },
}

#[derive(Clone, Debug)]
pub enum Answer {
    Addresses(Vec<IpAddr>),
    /// Empty for a record set that does not exist.
    Services(Vec<Lead>),
    Failed(String),
}

impl Query {
    pub fn services(domain: &str) -> [Query; 4] {
        ["server-ssl", "server", "client-ssl", "client"].map(|service| Query::Service {
            name: format!("_etcd-{service}._tcp.{domain}."),
            is_peer_port: service.starts_with("server"),
        })
    }

    pub async fn ask(&self) -> Answer {
        match self {
            Query::Host(name) => match addresses(name).await {
                Ok(addresses) => Answer::Addresses(addresses),
                Err(error) if is_absent(&error) => Answer::Failed("the name has no address".to_owned()),
                Err(error) => Answer::Failed(describe(&error)),
            },
            Query::Service { name, is_peer_port } => match services(name, *is_peer_port).await {
                Ok(leads) => Answer::Services(leads),
                Err(error) if is_absent(&error) => Answer::Services(Vec::new()),
                Err(error) => Answer::Failed(format!("cannot look up {name}: {}", describe(&error))),
            },
        }
    }
}

/// Made anew for each look-up, since DHCP may write `/etc/resolv.conf` at any time.
fn resolver() -> Result<TokioResolver, NetError> {
    let mut builder = Resolver::builder_tokio()?;
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.timeout = options.timeout.min(Duration::from_secs(2));
    options.cache_size = 0;
    builder.build()
}

async fn addresses(name: &str) -> Result<Vec<IpAddr>, NetError> {
    Ok(resolver()?.lookup_ip(name).await?.iter().map(|address| address.to_canonical()).collect())
}

async fn services(name: &str, is_peer_port: bool) -> Result<Vec<Lead>, NetError> {
    let mut leads = Vec::new();
    for record in resolver()?.srv_lookup(name).await?.answers() {
        // A target of "." says that there is no such service.
        let RData::SRV(service) = &record.data else { continue };
        if service.target.is_root() {
            continue;
        }
        let host = Host::parse(service.target.to_ascii().trim_end_matches('.'));
        let host = host.ok_or_else(|| NetError::from("a record's target is not a host name"))?;
        let (client_port, peer_port) = ((!is_peer_port).then_some(service.port), is_peer_port.then_some(service.port));
        leads.push(Lead { host, origin: Origin::Listed, client_port, peer_port });
    }
    leads.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(leads)
}

/// Whether a server said that there is no such record, as opposed to failing to say.
fn is_absent(error: &NetError) -> bool {
    let NetError::Dns(DnsError::NoRecordsFound(none)) = error else { return false };
    matches!(none.response_code, ResponseCode::NXDomain | ResponseCode::NoError)
}

fn describe(error: &NetError) -> String {
    crate::text::shortened(&with_causes(error), 200)
}
