//! Finds control-plane nodes through a load balancer that forwards only the Kubernetes API: each
//! API server lists itself as an endpoint of the `kubernetes` service.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use serde::Deserialize;

use super::dns::reach;
use crate::{
    config::{Endpoint, Outbound},
    model::Failure,
    pki::{Authority, Leaf, PkiError},
    rpc,
};

const ENDPOINTS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
/// The certificate has every right in the cluster. It is made for one request, and never leaves
/// memory.
const LIFETIME: Duration = Duration::from_secs(5 * 60);
const MAX_HINTS: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum KubernetesError {
    #[error(transparent)]
    Certificate(#[from] PkiError),
    #[error(transparent)]
    Request(#[from] Failure),
    #[error(transparent)]
    Parse(#[from] serde_json::Error),
}

#[derive(Deserialize)]
struct Slice {
    endpoints: Option<Vec<SliceEntry>>,
}

#[derive(Deserialize)]
struct SliceEntry {
    addresses: Vec<IpAddr>,
}

pub async fn api_servers(
    endpoint: &Endpoint,
    ca: &Authority,
    outbound: &Outbound,
) -> Result<Vec<IpAddr>, KubernetesError> {
    let leaf = Leaf {
        common_name: Some("quorumd"),
        ..Leaf::client(&["system:masters"], LIFETIME)
    };
    let tls = ca
        .new_identity(&leaf, SystemTime::now())?
        .client(&ca.trusted, "http/1.1")?;

    let page = reach(&endpoint.host, endpoint.port, outbound, |target| {
        let tls = &tls;
        async move { rpc::fetch(&target, tls, ENDPOINTS).await }
    })
    .await?;

    let slice: Slice = serde_json::from_slice(page.body())?;
    let entries = slice.endpoints.unwrap_or_default();
    let addresses = entries.into_iter().flat_map(|entry| entry.addresses);
    Ok(addresses.take(MAX_HINTS).collect())
}
