//! DNS look-ups. Each record set is asked for on its own, so that a missing one hides no other.

use std::{net::IpAddr, time::Duration};

use hickory_resolver::{
    Resolver, TokioResolver,
    config::LookupIpStrategy,
    net::{DnsError, NetError},
    proto::{op::ResponseCode, rr::RData},
};

use super::lead::Lead;
use crate::{
    config::Outbound,
    model::{Cause, Failure, Origin},
    net::{Host, is_unicast},
    rpc::Target,
    text::{shortened, with_causes},
};

/// The least time for which an answer is waited. A resolver that has to ask others, or whose first
/// upstream is down, takes seconds.
const PATIENCE: Duration = Duration::from_secs(10);

/// Which of etcd's ports an SRV record gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EtcdPort {
    Client,
    Peer,
}

/// Tries each address of a host in turn. If all fail, the last one's cause stands.
pub async fn reach<T, F>(
    host: &Host,
    port: u16,
    outbound: &Outbound,
    connect: impl Fn(Target) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let found = match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => addresses(name, outbound)
            .await
            .map_err(|error| Failure::silent(Cause::Dns, describe(&error)))?,
    };

    let mut result = Err(Failure::silent(
        Cause::Dns,
        "it has no address that a node could be at",
    ));
    for address in found.into_iter().filter(|address| is_unicast(*address)) {
        let target = Target {
            socket: (address, port).into(),
            names: Vec::from_iter(host.clone().into_name()),
        };
        result = connect(target).await;
        if result.is_ok() {
            break;
        }
    }
    result
}

/// Made anew for each look-up, since DHCP may write `/etc/resolv.conf` at any time.
fn resolver() -> Result<TokioResolver, NetError> {
    let mut builder = Resolver::builder_tokio()?;
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    // A new attempt would not take a late answer to the last one, so there is a single long one.
    options.timeout = options.timeout.max(PATIENCE);
    options.attempts = 0;
    options.cache_size = 0;
    builder.build()
}

/// The config's own entries come before the host's and DNS.
pub async fn addresses(name: &str, outbound: &Outbound) -> Result<Vec<IpAddr>, NetError> {
    if let Some(addresses) = outbound.hosts.get(name) {
        return Ok(addresses.clone());
    }
    let found = resolver()?.lookup_ip(name).await?;
    let addresses = found.iter().map(|address| address.to_canonical()).collect();
    Ok(addresses)
}

/// The hosts in a name's SRV records, sorted.
pub async fn services(name: &str, port: EtcdPort) -> Result<Vec<Lead>, NetError> {
    let mut leads = Vec::new();
    for record in resolver()?.srv_lookup(name).await?.answers() {
        let RData::SRV(service) = &record.data else {
            continue;
        };
        // A target of "." says that there is no such service.
        if service.target.is_root() {
            continue;
        }

        let host = Host::parse(service.target.to_ascii().trim_end_matches('.'))
            .ok_or_else(|| NetError::from("a record's target is not a host name"))?;
        let mut lead = Lead::new(host, Origin::Listed);
        match port {
            EtcdPort::Client => lead.client_port = Some(service.port),
            EtcdPort::Peer => lead.peer_port = Some(service.port),
        }
        leads.push(lead);
    }
    leads.sort_by(|left, right| left.host.cmp(&right.host));
    Ok(leads)
}

/// Whether a server said that there is no such record, as opposed to failing to say.
pub fn is_absent(error: &NetError) -> bool {
    let NetError::Dns(DnsError::NoRecordsFound(none)) = error else {
        return false;
    };
    matches!(
        none.response_code,
        ResponseCode::NXDomain | ResponseCode::NoError
    )
}

/// The error and its causes, on one short line.
pub fn describe(error: &NetError) -> String {
    shortened(&with_causes(error), 200)
}
