//! The parts of a Talos machine config that concern etcd, in the forms of Talos 1.1 to 1.14.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    Config, Endpoint, Install, Quorum, documents::Documents, extra_args, field::Field,
    problem::Problem,
};
use crate::{
    net::{AddressRules, Host, SubnetRule},
    pki::{self, Authority},
};

const SUBNET: &str = "a subnet such as 10.0.1.0/24";

pub fn read(documents: &Documents, quorum: Quorum) -> Result<Config, Problem> {
    let [machine, cluster] = documents.main.pick(["machine", "cluster"])?;
    let [
        role,
        machine_ca,
        accepted_cas,
        api_sans,
        network,
        encryption,
        time,
        install,
    ] = machine.pick([
        "type",
        "ca",
        "acceptedCAs",
        "certSANs",
        "network",
        "systemDiskEncryption",
        "time",
        "install",
    ])?;
    let [disk, wipe, selector] = install.pick(["disk", "wipe", "diskSelector"])?;
    let [control_plane, cluster_network, etcd, kubernetes_ca] =
        cluster.pick(["controlPlane", "network", "etcd", "ca"])?;
    let [etcd_ca, image, extra_args, subnet, advertised, listen] = etcd.pick([
        "ca",
        "image",
        "extraArgs",
        "subnet",
        "advertisedSubnets",
        "listenSubnets",
    ])?;
    let [legacy_hostname, interfaces] = network.pick(["hostname", "interfaces"])?;

    match role.text()? {
        Some("controlplane") => {}
        Some("init") => role.warn(
            "init is read as controlplane: a wiped init node must not found a second cluster",
        ),
        _ => return Err(role.problem("must be controlplane, since only those nodes run etcd")),
    }
    warn_of_skipped(documents, &encryption, &image)?;

    let mut addresses = subnets(&subnet, &advertised, &listen)?;
    addresses.vips = vips(documents, &interfaces)?;
    for source in [&cluster_network]
        .into_iter()
        .chain(documents.single("KubeNetworkConfig")?)
    {
        for list in source.pick(["podSubnets", "serviceSubnets"])? {
            addresses
                .kubernetes
                .extend(list.parse_each(SUBNET, |text| text.parse::<IpNet>().ok())?);
        }
    }
    let mut accepted = Vec::new();
    for item in accepted_cas.items()? {
        let [crt] = item.pick(["crt"])?;
        accepted.extend(
            pki::certificates(&crt.pem()?).map_err(|error| crt.problem(error.to_string()))?,
        );
    }
    let [endpoint] = documents
        .single("KubeClusterConfig")?
        .unwrap_or(&control_plane)
        .pick(["endpoint"])?;
    Ok(Config {
        hostname: hostname(documents, &legacy_hostname)?,
        machine_ca: authority(&machine_ca, "crt")?,
        accepted_cas: accepted,
        api_sans: api_sans
            .items()?
            .iter()
            .filter_map(|it| it.parse_or_skip("an IP address or a DNS name", Host::parse_san))
            .collect(),
        etcd_ca: authority(&etcd_ca, "crt")?,
        control_plane: endpoint.parse("a URL such as https://10.0.1.10:6443", parse_endpoint)?,
        kubernetes_ca: optional_authority(documents, kubernetes_ca)?,
        addresses,
        extra_args: extra_args::read(&extra_args)?,
        network: super::network::read(documents, &network, &time)?,
        install: Install {
            disk: disk.text()?.map(str::to_owned),
            wipe: wipe.flag()?.unwrap_or(false),
            has_selector: selector.is_present(),
        },
        quorum,
        warnings: Vec::new(),
        redacted: String::new(),
        hash: Default::default(),
    })
}

fn authority(field: &Field, certificate_key: &str) -> Result<Authority, Problem> {
    let [certificate, key] = field.pick([certificate_key, "key"])?;
    Authority::from_pem(&certificate.pem()?, &key.pem()?)
        .map_err(|error| field.problem(error.to_string()))
}

/// Kubernetes's, which a config for etcd alone does not need.
fn optional_authority<'a>(
    documents: &Documents<'a>,
    legacy: Field<'a>,
) -> Result<Option<Authority>, Problem> {
    let (field, certificate_key) = match documents.single("KubeAPIServerCAConfig")? {
        Some(document) => (document.get("issuingCA")?, "cert"),
        None => (legacy, "crt"),
    };
    field
        .get("key")?
        .text()?
        .map(|_| authority(&field, certificate_key))
        .transpose()
}

fn subnets(single: &Field, advertised: &Field, listen: &Field) -> Result<AddressRules, Problem> {
    let list = |field: &Field| {
        let rules = field.parse_each(SUBNET, SubnetRule::parse)?;
        if !rules.is_empty() && rules.iter().all(|rule| rule.excludes) {
            return Err(field.problem(
                "has only ! entries, so it matches nothing; put 0.0.0.0/0 or ::/0 first",
            ));
        }
        Ok(rules)
    };
    let mut rules = AddressRules {
        advertised: list(advertised)?,
        listen: list(listen)?,
        ..AddressRules::default()
    };
    if rules.listen.is_empty() {
        rules.listen = rules.advertised.clone();
    }
    // The old form does not narrow listening.
    if let Some(subnet) = single.parse(SUBNET, |text| {
        SubnetRule::parse(text).filter(|rule| !rule.excludes)
    })? {
        if !rules.advertised.is_empty() {
            return Err(single.problem("cannot be set together with advertisedSubnets"));
        }
        rules.advertised.push(subnet);
    }
    Ok(rules)
}

fn vips(documents: &Documents, interfaces: &Field) -> Result<Vec<IpAddr>, Problem> {
    let mut fields = Vec::new();
    for interface in interfaces.items()? {
        for link in interface.get("vlans")?.items()?.iter().chain([&interface]) {
            let [vip] = link.pick(["vip"])?;
            fields.push(vip.get("ip")?);
        }
    }
    for document in documents
        .all("Layer2VIPConfig")
        .chain(documents.all("HCloudVIPConfig"))
    {
        fields.push(document.get("name")?);
    }
    let parsed = fields.iter().filter_map(|field| {
        field
            .parse("an IP address", |text| text.parse().ok())
            .transpose()
    });
    let mut vips = parsed.collect::<Result<Vec<IpAddr>, Problem>>()?;
    vips.sort();
    Ok(vips)
}

fn hostname(documents: &Documents, legacy: &Field) -> Result<Option<String>, Problem> {
    let name =
        |field: &Field| field.parse_or_skip("a DNS name", |text| Host::parse(text)?.into_name());
    let Some(document) = documents.single("HostnameConfig")? else {
        return Ok(name(legacy));
    };
    let [hostname, auto] = document.pick(["hostname", "auto"])?;
    if legacy.text()?.is_some() {
        return Err(
            legacy.problem("cannot be set together with a HostnameConfig document; remove one")
        );
    }
    let stable = auto.parse("stable or off", |text| {
        ["stable", "off"]
            .contains(&text)
            .then_some(text == "stable")
    })?;
    match name(&hostname) {
        Some(_) if stable == Some(true) => Err(auto.problem("must be off when hostname is set")),
        name => Ok(name),
    }
}

fn parse_endpoint(text: &str) -> Option<Endpoint> {
    let url: http::Uri = text.parse().ok()?;
    url.scheme()?;
    Some(Endpoint {
        host: Host::parse(url.host()?)?,
        port: url.port_u16().unwrap_or(443),
    })
}

/// Settings that protect something under Talos, and would silently protect nothing here.
fn warn_of_skipped(
    documents: &Documents,
    encryption: &Field,
    image: &Field,
) -> Result<(), Problem> {
    const NOT_ENCRYPTED: &str = "skipped: quorumd does not set up disk encryption";
    if image.text()?.is_some() {
        image.warn("skipped: quorumd runs the etcd binary that --etcd names");
    }
    if encryption.is_present() {
        encryption.warn(NOT_ENCRYPTED);
    }
    for kind in [
        "VolumeConfig",
        "UserVolumeConfig",
        "RawVolumeConfig",
        "SwapVolumeConfig",
    ] {
        for volume in documents.all(kind) {
            let encryption = volume.get("encryption")?;
            if encryption.is_present() {
                encryption.warn(format!("{NOT_ENCRYPTED} for a {kind}"));
            }
        }
    }
    for kind in ["NetworkRuleConfig", "NetworkDefaultActionConfig"] {
        for rule in documents.all(kind) {
            rule.warn(format!("{kind} is skipped: quorumd sets no firewall rules"));
        }
    }
    Ok(())
}
