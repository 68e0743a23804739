//! Talos's settings for Kubernetes, from the keys under `cluster` or from the documents of Talos
//! 1.14, which take their place. They are read only while Kubernetes is enabled.

mod credentials;
mod manifests;
mod policies;
mod programs;
#[cfg(test)]
pub mod tests;

use std::{collections::BTreeMap, fmt, time::Duration};

use credentials::ServiceAccounts;
pub use credentials::{Ca, Token};
use ipnet::IpNet;
pub use manifests::Object;
use policies::Policies;
use programs::ProgramSettings;
pub use programs::is_managed;

use super::{
    documents::Documents,
    field::Field,
    problem::Problem,
    syntax::{DNS_NAME, SUBNET, dns_name, parse_base_url},
};
use crate::{model::kubernetes::Program, net::Host};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(PartialEq)]
pub struct Settings {
    /// The URL of the control plane, as the config spells it. Tokens have it as their issuer.
    pub endpoint: String,
    /// Further hosts for the API server's certificate.
    pub sans: Vec<Host>,
    pub network: Network,
    /// Those that are to run.
    pub programs: BTreeMap<Program, ProgramSettings>,
    pub ca: Ca,
    /// What pods are told to trust, if that is not the CA's own file.
    pub root_bundle: Option<String>,
    pub aggregator_ca: Ca,
    pub service_accounts: ServiceAccounts,
    pub policies: Policies,
    pub has_external_cloud_provider: bool,
    pub token: Option<Token>,
    pub manifests: Vec<Object>,
    pub admin_lifetime: Duration,
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").finish_non_exhaustive()
    }
}

#[derive(PartialEq)]
pub struct Network {
    pub pods: Vec<IpNet>,
    /// There is at least one.
    pub services: Vec<IpNet>,
    pub dns_domain: String,
    /// The prefix length of each node's share of the pods' subnet, for IPv4 and for IPv6.
    pub node_masks: [Option<u8>; 2],
}

/// `endpoint` is the field that has the control plane's URL.
pub fn read(documents: &Documents, endpoint: &Field) -> Result<Settings, Problem> {
    let cluster = documents.main.get("cluster")?;
    let endpoint = read_endpoint(endpoint)?;
    let sans = match documents.single("KubeAPIServerConfig")? {
        Some(document) => document.get("certExtraSANs")?,
        None => cluster.get("apiServer")?.get("certSANs")?,
    };
    let programs = programs::read(documents)?;
    let cloud_provider = cluster.get("externalCloudProvider")?.get("enabled")?;
    let admin_lifetime = cluster.get("adminKubeconfig")?.get("certLifetime")?;
    let admin_lifetime = admin_lifetime.parse("a duration such as 24h", |text| {
        humantime::parse_duration(text).ok()
    })?;

    Ok(Settings {
        sans: sans.sans()?,
        network: network(
            documents,
            &cluster,
            programs.get(&Program::ControllerManager),
        )?,
        ca: credentials::cluster_ca(documents, &cluster)?,
        root_bundle: credentials::root_bundle(documents)?,
        aggregator_ca: credentials::aggregator_ca(documents, &cluster)?,
        service_accounts: credentials::service_accounts(documents, &cluster, &endpoint)?,
        policies: policies::read(documents, &programs[&Program::ApiServer].flags)?,
        has_external_cloud_provider: cloud_provider.flag()?.unwrap_or(false),
        token: credentials::token(&cluster.get("token")?)?,
        manifests: manifests::read(documents, &cluster)?,
        // To Talos, zero is the default.
        admin_lifetime: admin_lifetime
            .filter(|lifetime| !lifetime.is_zero())
            .unwrap_or(YEAR),
        endpoint,
        programs,
    })
}

fn read_endpoint(field: &Field) -> Result<String, Problem> {
    field.needed_by_kubernetes()?;
    field.parse_required("a URL such as https://10.0.1.10:6443", |text| {
        let is_usable = parse_base_url(text).is_ok() && text.starts_with("https://");
        is_usable.then(|| text.to_owned())
    })
}

fn network<'a>(
    documents: &Documents<'a>,
    cluster: &Field<'a>,
    controller_manager: Option<&ProgramSettings>,
) -> Result<Network, Problem> {
    let legacy = cluster.get("network")?;
    let keys = legacy.pick(["podSubnets", "serviceSubnets", "dnsDomain"])?;
    let document = documents.in_place_of("KubeNetworkConfig", &keys.each_ref())?;
    let section = document.unwrap_or(&legacy);
    let mask = |key| {
        let length = section
            .get(key)?
            .parse("a prefix length", |text| text.parse().ok())?;
        Ok::<_, Problem>(length.filter(|length: &u8| *length > 0))
    };
    let dns_domain = section.get("dnsDomain")?.parse(DNS_NAME, dns_name)?;
    let network = Network {
        pods: subnets(&section.get("podSubnets")?, [10, 244, 0, 0], 16)?,
        services: subnets(&section.get("serviceSubnets")?, [10, 96, 0, 0], 12)?,
        dns_domain: dns_domain.unwrap_or_else(|| "cluster.local".to_owned()),
        node_masks: [mask("nodeCIDRMaskSizeIPv4")?, mask("nodeCIDRMaskSizeIPv6")?],
    };
    let is_about_shares = |flag: &String| flag.contains("cidr");
    if controller_manager.is_some_and(|settings| !settings.flags.keys().any(is_about_shares)) {
        check_shares(&network, &section.get("podSubnets")?)?;
    }
    Ok(network)
}

/// The controller manager finds this out only once it leads, which may be long after its trial.
fn check_shares(network: &Network, field: &Field) -> Result<(), Problem> {
    for subnet in &network.pods {
        let share = match subnet {
            IpNet::V4(_) => network.node_masks[0].unwrap_or(24),
            IpNet::V6(_) => network.node_masks[1].unwrap_or(64),
        };
        let lengths = share.saturating_sub(16)..=share;
        if !lengths.contains(&subnet.prefix_len()) {
            return Err(field.problem(format!(
                "each node gets a /{share} of {subnet}, so that has to be between a /{} and a /{share}",
                lengths.start()
            )));
        }
    }
    Ok(())
}

/// `network` and `length` are Talos's default.
fn subnets(list: &Field, network: [u8; 4], length: u8) -> Result<Vec<IpNet>, Problem> {
    let subnets = list.parse_each(SUBNET, |text| text.parse::<IpNet>().ok())?;
    match subnets[..] {
        [] => Ok(vec![IpNet::new_assert(network.into(), length)]),
        [_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)] => Ok(subnets),
        _ => Err(list.problem("may have one subnet for IPv4, and one for IPv6")),
    }
}
