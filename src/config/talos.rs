//! The parts of a Talos machine config that concern etcd, in the forms of Talos 1.1 to 1.14.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;

use super::{
    Config, Endpoint, QuorumConfig,
    documents::Documents,
    encryption, extra_args,
    field::Field,
    firewall, install, kubernetes, network, outbound,
    problem::Problem,
    syntax::{DNS_NAME, IP_ADDRESS, SUBNET, dns_name, ip_address},
};
use crate::{
    net::{AddressRules, Host, SubnetRule},
    pki::Authority,
};

/// The keys that quorumd reads under `machine`.
struct Machine<'a> {
    role: Field<'a>,
    ca: Field<'a>,
    accepted_cas: Field<'a>,
    cert_sans: Field<'a>,
    network: Field<'a>,
    time: Field<'a>,
    install: Field<'a>,
    env: Field<'a>,
    encryption: Field<'a>,
}

impl<'a> Machine<'a> {
    fn pick(section: &Field<'a>) -> Result<Machine<'a>, Problem> {
        let [
            role,
            ca,
            accepted_cas,
            cert_sans,
            network,
            time,
            install,
            env,
            encryption,
        ] = section.pick([
            "type",
            "ca",
            "acceptedCAs",
            "certSANs",
            "network",
            "time",
            "install",
            "env",
            "systemDiskEncryption",
        ])?;
        Ok(Machine {
            role,
            ca,
            accepted_cas,
            cert_sans,
            network,
            time,
            install,
            env,
            encryption,
        })
    }
}

/// The keys that quorumd reads under `cluster.etcd`.
struct Etcd<'a> {
    ca: Field<'a>,
    extra_args: Field<'a>,
    subnet: Field<'a>,
    advertised_subnets: Field<'a>,
    listen_subnets: Field<'a>,
}

impl<'a> Etcd<'a> {
    fn pick(section: &Field<'a>) -> Result<Etcd<'a>, Problem> {
        let [ca, extra_args, subnet, advertised_subnets, listen_subnets] = section.pick([
            "ca",
            "extraArgs",
            "subnet",
            "advertisedSubnets",
            "listenSubnets",
        ])?;
        Ok(Etcd {
            ca,
            extra_args,
            subnet,
            advertised_subnets,
            listen_subnets,
        })
    }
}

/// The caller fills in the warnings, the text, the redacted copy and the hash.
pub fn read(documents: &Documents, quorum: QuorumConfig) -> Result<Config, Problem> {
    let [machine, cluster] = documents.main.pick(["machine", "cluster"])?;
    let machine = Machine::pick(&machine)?;
    let [
        legacy_name,
        control_plane,
        cluster_network,
        etcd,
        kubernetes_ca,
    ] = cluster.pick(["clusterName", "controlPlane", "network", "etcd", "ca"])?;
    let etcd = Etcd::pick(&etcd)?;
    let [legacy_hostname, interfaces] = machine.network.pick(["hostname", "interfaces"])?;

    check_role(&machine.role)?;

    let mut addresses = subnets(&etcd)?;
    addresses.external = quorum.external_addresses.clone();
    addresses.vips = vips(documents, &interfaces)?;
    addresses.kubernetes = kubernetes_subnets(documents, &cluster_network)?;
    let accepted_cas = accepted_cas(&machine.accepted_cas)?;
    let kube_cluster = documents.single("KubeClusterConfig")?;
    let [endpoint] = kube_cluster.unwrap_or(&control_plane).pick(["endpoint"])?;
    if kube_cluster.is_some() {
        control_plane
            .get("endpoint")?
            .warn_if_outranked("KubeClusterConfig");
    }
    let kubernetes = if quorum.kubernetes.enabled {
        Some(Arc::new(kubernetes::read(documents, &endpoint)?))
    } else {
        None
    };

    Ok(Config {
        hostname: hostname(documents, &legacy_hostname)?,
        cluster_name: cluster_name(kube_cluster, &legacy_name)?,
        machine_ca: machine.ca.authority("crt")?,
        accepted_cas,
        api_sans: machine.cert_sans.sans()?,
        etcd_ca: etcd_authority(&etcd.ca)?,
        control_plane: endpoint.parse("a URL such as https://10.0.1.10:6443", parse_endpoint)?,
        kubernetes_ca: kubernetes_authority(documents, kubernetes_ca)?,
        firewall: firewall::read(documents, &addresses.kubernetes),
        addresses,
        extra_args: extra_args::read(&etcd.extra_args)?,
        network: network::read(documents, &machine.network, &machine.time)?,
        outbound: outbound::read(documents, &machine.env, &machine.network),
        install: install::read(documents, &machine.install)?,
        disk_encryption: encryption::read(documents, &machine.encryption),
        kubernetes,
        quorum,
        warnings: Vec::new(),
        text: Default::default(),
        redacted: String::new(),
        hash: Default::default(),
    })
}

fn check_role(role: &Field) -> Result<(), Problem> {
    match role.text()? {
        Some("controlplane") => {}
        Some("init") => role.warn(
            "init is read as controlplane: a wiped init node must not found a second cluster",
        ),
        _ => return Err(role.problem("must be controlplane, since only those nodes run etcd")),
    }
    Ok(())
}

fn accepted_cas(list: &Field) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let mut certificates = Vec::new();
    for item in list.items()? {
        let [crt] = item.pick(["crt"])?;
        certificates.extend(crt.certificates()?);
    }
    Ok(certificates)
}

fn etcd_authority(field: &Field) -> Result<Authority, Problem> {
    let ca = field.authority("crt")?;
    if let Some(unfit) = ca.unfit {
        field.warn(format!("etcd cannot work with this CA: {unfit}"));
    }
    Ok(ca)
}

/// Kubernetes's CA, which a config for etcd alone does not need.
fn kubernetes_authority<'a>(
    documents: &Documents<'a>,
    legacy: Field<'a>,
) -> Result<Option<Authority>, Problem> {
    let (field, certificate_key) = match documents.single("KubeAPIServerCAConfig")? {
        Some(document) => {
            legacy.warn_if_outranked("KubeAPIServerCAConfig");
            (document.get("issuingCA")?, "cert")
        }
        None => (legacy, "crt"),
    };
    if field.get("key")?.text()?.is_none() {
        return Ok(None);
    }
    field.authority(certificate_key).map(Some)
}

fn subnets(etcd: &Etcd) -> Result<AddressRules, Problem> {
    let mut rules = AddressRules {
        advertised: subnet_rules(&etcd.advertised_subnets)?,
        listen: subnet_rules(&etcd.listen_subnets)?,
        ..AddressRules::default()
    };
    if rules.listen.is_empty() {
        rules.listen = rules.advertised.clone();
    }

    // The old key, `subnet`, does not narrow listening.
    let single = etcd.subnet.parse(SUBNET, |text| {
        SubnetRule::parse(text).filter(|rule| !rule.excludes)
    })?;
    if let Some(subnet) = single {
        if !rules.advertised.is_empty() {
            let cause = "cannot be set together with advertisedSubnets";
            return Err(etcd.subnet.problem(cause));
        }
        rules.advertised.push(subnet);
    }
    Ok(rules)
}

fn subnet_rules(list: &Field) -> Result<Vec<SubnetRule>, Problem> {
    let rules = list.parse_each(SUBNET, SubnetRule::parse)?;
    if !rules.is_empty() && rules.iter().all(|rule| rule.excludes) {
        let cause = "has only ! entries, so it matches nothing; put 0.0.0.0/0 or ::/0 first";
        return Err(list.problem(cause));
    }
    Ok(rules)
}

/// The subnets of pods and services.
fn kubernetes_subnets(documents: &Documents, legacy: &Field) -> Result<Vec<IpNet>, Problem> {
    let mut sources = vec![legacy];
    if let Some(document) = documents.single("KubeNetworkConfig")? {
        sources.push(document);
    }

    let mut subnets = Vec::new();
    for source in sources {
        for list in source.pick(["podSubnets", "serviceSubnets"])? {
            subnets.extend(list.parse_each(SUBNET, |text| text.parse::<IpNet>().ok())?);
        }
    }
    Ok(subnets)
}

fn vips(documents: &Documents, interfaces: &Field) -> Result<Vec<IpAddr>, Problem> {
    let mut fields = Vec::new();
    for interface in interfaces.items()? {
        let vlans = interface.get("vlans")?.items()?;
        for link in vlans.iter().chain([&interface]) {
            let [vip] = link.pick(["vip"])?;
            fields.push(vip.get("ip")?);
        }
    }
    for kind in ["Layer2VIPConfig", "HCloudVIPConfig"] {
        for document in documents.all(kind) {
            fields.push(document.get("name")?);
        }
    }

    let mut vips = Vec::new();
    for field in fields {
        vips.extend(field.parse(IP_ADDRESS, ip_address)?);
    }
    vips.sort();
    Ok(vips)
}

fn hostname(documents: &Documents, legacy: &Field) -> Result<Option<String>, Problem> {
    let Some(document) = documents.single("HostnameConfig")? else {
        return Ok(legacy.parse_or_skip(DNS_NAME, dns_name));
    };
    let [hostname, auto] = document.pick(["hostname", "auto"])?;
    if legacy.text()?.is_some() {
        let cause = "cannot be set together with a HostnameConfig document; remove one";
        return Err(legacy.problem(cause));
    }

    let is_automatic = auto.parse("stable or off", |text| match text {
        "stable" => Some(true),
        "off" => Some(false),
        _ => None,
    })?;
    let name = hostname.parse_or_skip(DNS_NAME, dns_name);
    if name.is_some() && is_automatic == Some(true) {
        return Err(auto.problem("must be off when hostname is set"));
    }
    Ok(name)
}

/// Agents send the name to each other, so its length is bounded.
fn cluster_name(document: Option<&Field>, legacy: &Field) -> Result<Option<String>, Problem> {
    let read = |field: &Field| {
        let name = field.parse_or_skip("a name of at most 253 bytes", |text| {
            (text.len() <= 253).then(|| text.trim().to_owned())
        });
        name.filter(|name| !name.is_empty())
    };
    let Some(document) = document else {
        return Ok(read(legacy));
    };
    let [name] = document.pick(["clusterName"])?;
    Ok(read(&name).or_else(|| read(legacy)))
}

fn parse_endpoint(text: &str) -> Option<Endpoint> {
    let url: http::Uri = text.parse().ok()?;
    url.scheme()?;
    Some(Endpoint {
        host: Host::parse(url.host()?)?,
        port: url.port_u16().unwrap_or(443),
    })
}
