//! DNS look-ups. Each record set is asked for on its own, so that a missing one hides no other.

use std::{net::IpAddr, time::Duration};

use hickory_resolver::{
    Resolver, TokioResolver,
    config::LookupIpStrategy,
    net::{DnsError, NetError},
    proto::{op::ResponseCode, rr::RData},
};

use super::Lead;
use crate::{
    model::{Cause, Failure, Origin},
    net::{Host, is_unicast},
    rpc::Target,
    text::with_causes,
};

/// Tries each address of a host in turn. If all fail, the last one's cause stands.
pub async fn reach<T, F>(
    host: &Host,
    port: u16,
    connect: impl Fn(Target) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<T, Failure>>,
{
    let found = match host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => addresses(name)
            .await
            .map_err(|error| Failure::silent(Cause::Dns, describe(&error)))?,
    };
    let mut result = Err(Failure::silent(
        Cause::Dns,
        "it has no address that a node could be at",
    ));
    for address in found.into_iter().filter(|address| is_unicast(*address)) {
        result = connect(Target {
            socket: (address, port).into(),
            names: Vec::from_iter(host.clone().into_name()),
        })
        .await;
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
    options.timeout = options.timeout.min(Duration::from_secs(2));
    options.cache_size = 0;
    builder.build()
}

pub async fn addresses(name: &str) -> Result<Vec<IpAddr>, NetError> {
    Ok(resolver()?
        .lookup_ip(name)
        .await?
        .iter()
        .map(|address| address.to_canonical())
        .collect())
}

pub async fn services(name: &str, is_peer_port: bool) -> Result<Vec<Lead>, NetError> {
    let mut leads = Vec::new();
    for record in resolver()?.srv_lookup(name).await?.answers() {
        // A target of "." says that there is no such service.
        let RData::SRV(service) = &record.data else {
            continue;
        };
        if service.target.is_root() {
            continue;
        }
        let host = Host::parse(service.target.to_ascii().trim_end_matches('.'));
        let host = host.ok_or_else(|| NetError::from("a record's target is not a host name"))?;
        let (client_port, peer_port) = (
            (!is_peer_port).then_some(service.port),
            is_peer_port.then_some(service.port),
        );
        leads.push(Lead {
            host,
            origin: Origin::Listed,
            client_port,
            peer_port,
        });
    }
    leads.sort_by(|a, b| a.host.cmp(&b.host));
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

pub fn describe(error: &NetError) -> String {
    crate::text::shortened(&with_causes(error), 200)
}
