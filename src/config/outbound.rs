//! How this node reaches other servers: its proxies, its own names for hosts, and the further CAs
//! that it trusts for HTTPS.

use std::{collections::BTreeMap, net::IpAddr};

use rustls::pki_types::CertificateDer;

use super::{
    documents::Documents,
    field::Field,
    problem::Problem,
    syntax::{DNS_NAME, IP_ADDRESS, dns_name, ip_address},
};
use crate::net::Proxies;

type HostTable = BTreeMap<String, Vec<IpAddr>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outbound {
    /// Without these, the variables of the agent's own environment count.
    pub proxies: Option<Proxies>,
    /// Names that are not looked up in DNS.
    pub hosts: HostTable,
    pub roots: Vec<CertificateDer<'static>>,
}

/// `env` is `machine.env`, and `network` is `machine.network`.
pub fn read(documents: &Documents, env: &Field, network: &Field) -> Outbound {
    let main = &documents.main;
    Outbound {
        proxies: main.or_refuse(proxies(documents, env)),
        hosts: main.or_refuse(hosts(documents, network)),
        roots: main.or_refuse(roots(documents)),
    }
}

fn proxies(documents: &Documents, legacy: &Field) -> Result<Option<Proxies>, Problem> {
    let mut sections = vec![legacy.clone()];
    for document in documents.all("EnvironmentConfig") {
        sections.push(document.get("variables")?);
    }

    let mut variables = BTreeMap::new();
    let mut last_used = legacy.clone();
    for section in sections {
        for (name, value) in section.entries()? {
            if Proxies::is_variable(name) {
                variables.insert(name, value.text()?.unwrap_or_default());
                last_used = section.clone();
            } else {
                value.warn("skipped: only http_proxy, https_proxy and no_proxy are read");
            }
        }
    }
    Proxies::from_variables(&variables).map_err(|error| last_used.problem(error.to_string()))
}

fn hosts(documents: &Documents, network: &Field) -> Result<HostTable, Problem> {
    let mut entries = Vec::new();
    for entry in network.get("extraHostEntries")?.items()? {
        entries.push(entry.pick(["ip", "aliases"])?);
    }
    for document in documents.all("StaticHostConfig") {
        entries.push(document.pick(["name", "hostnames"])?);
    }

    let mut hosts = HostTable::new();
    for [address, names] in entries {
        let address = address.parse_required(IP_ADDRESS, ip_address)?;
        let names = names.items()?;
        for name in names
            .iter()
            .filter_map(|name| name.parse_or_skip(DNS_NAME, dns_name))
        {
            hosts.entry(name).or_default().push(address.to_canonical());
        }
    }
    Ok(hosts)
}

fn roots(documents: &Documents) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let mut roots = Vec::new();
    for document in documents.all("TrustedRootsConfig") {
        roots.extend(document.get("certificates")?.certificates()?);
    }
    Ok(roots)
}
