//! Our own settings, from a `QuorumConfig` or from an `ExtensionServiceConfig` named `quorumd`.

use std::{net::SocketAddr, time::Duration};

use super::{
    Quorum, clouds,
    documents::Documents,
    field::Field,
    problem::Problem,
    snapshots,
    yaml::{self, Node, Value},
};
use crate::{
    model::{CLIENT_PORT, PEER_PORT},
    net::Host,
    rpc::AGENT_PORT,
};

const REPLACE_AFTER: Duration = Duration::from_secs(5 * 60);
const SOAK: Duration = Duration::from_secs(10);
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(720 * 3600);

const KEYS: [&str; 11] = [
    "apiVersion",
    "kind",
    "size",
    "bootstrap",
    "replaceAfter",
    "discovery",
    "certificates",
    "snapshots",
    "upkeep",
    "rollout",
    "metrics",
];

/// Whether a document reads as our settings.
pub fn is_ours(node: &Node) -> bool {
    settings(&Field::document(node, &Default::default())).is_ok()
}

pub fn read(documents: &Documents) -> Result<Quorum, Problem> {
    let mut forms = Vec::from_iter(documents.single("QuorumConfig")?);
    let has_own_kind = !forms.is_empty();
    for extension in documents.all("ExtensionServiceConfig") {
        if extension.get("name")?.text()? == Some("quorumd") {
            forms.push(extension);
        }
    }
    match forms[..] {
        [] => settings(&documents.main.embedded(&Node {
            line: 1,
            value: Value::Null,
        })),
        [document] if has_own_kind => settings(document),
        [extension] => embedded(extension),
        [_, second, ..] => {
            Err(second.problem("quorumd's settings are given twice; keep one of the two documents"))
        }
    }
}

fn embedded(extension: &Field) -> Result<Quorum, Problem> {
    let files = extension.get("configFiles")?;
    let content = files
        .items()?
        .first()
        .ok_or_else(|| files.problem("needs one file"))?
        .get("content")?;
    let text = content.text()?.ok_or_else(|| content.problem("is empty"))?;
    match &yaml::parse(text, content.value_line().saturating_sub(1))?[..] {
        [node] => settings(&content.embedded(node)),
        _ => Err(content.problem("must hold one YAML document")),
    }
}

fn settings(document: &Field) -> Result<Quorum, Problem> {
    let [
        api_version,
        kind,
        size,
        bootstrap,
        replace_after,
        discovery,
        certificates,
        snapshots,
        upkeep,
        rollout,
        metrics,
    ] = document.exactly(KEYS)?;
    api_version.parse("v1alpha1", |text| (text == "v1alpha1").then_some(()))?;
    kind.parse("QuorumConfig", |text| {
        (text == "QuorumConfig").then_some(())
    })?;
    let [static_hosts, srv, hcloud, aws] = discovery.exactly(["static", "srv", "hcloud", "aws"])?;
    let [domain] = srv.exactly(["domain"])?;
    let [lifetime, extra_sans, client_group] =
        certificates.exactly(["lifetime", "extraSANs", "clientGroup"])?;
    let [defragment, disarm] = upkeep.exactly(["defragment", "disarm"])?;
    let [soak] = rollout.exactly(["soak"])?;
    let [listen] = metrics.exactly(["listen"])?;
    let is_free =
        |socket: &SocketAddr| ![0, CLIENT_PORT, PEER_PORT, AGENT_PORT].contains(&socket.port());

    let mode = |text: &str| ["manual", "auto"].contains(&text).then_some(text == "auto");
    let quorum = Quorum {
        size: size.parse("a number of voters from 1 to 99", |text| {
            text.parse().ok().filter(|n| (1..100).contains(n))
        })?,
        auto_bootstrap: bootstrap.parse("auto or manual", mode)?.unwrap_or(false),
        replace_after: replace_after.duration_or_never(REPLACE_AFTER)?,
        static_hosts: static_hosts.parse_each(
            "a node's IP address or DNS name, without a port",
            Host::parse_node,
        )?,
        srv_domain: domain.parse("a DNS name", |text| Host::parse(text)?.into_name())?,
        hcloud: hcloud
            .is_present()
            .then(|| clouds::hcloud(&hcloud))
            .transpose()?,
        aws: aws.is_present().then(|| clouds::aws(&aws)).transpose()?,
        certificate_lifetime: lifetime
            .duration(Duration::from_secs(10))?
            .unwrap_or(CERTIFICATE_LIFETIME),
        extra_sans: extra_sans.parse_each("an IP address or a DNS name", Host::parse_san)?,
        client_group: client_group.parse("a group's name or number", snapshots::identifier)?,
        snapshots: snapshots::read(&snapshots)?,
        defragment: defragment.flag()?.unwrap_or(true),
        disarm: disarm.flag()?.unwrap_or(true),
        soak: soak.duration(Duration::from_secs(1))?.unwrap_or(SOAK),
        metrics: listen.parse(
            "an address and a port of its own, such as 127.0.0.1:2384",
            |text| text.parse().ok().filter(is_free),
        )?,
    };

    if srv.is_present() && quorum.srv_domain.is_none() {
        return Err(domain.problem("is missing"));
    }
    match quorum.size {
        None if quorum.auto_bootstrap => {
            return Err(bootstrap.problem("auto needs size, the number of founders"));
        }
        _ if quorum.auto_bootstrap && !quorum.has_discovery() => {
            return Err(bootstrap.problem("auto needs discovery"));
        }
        Some(voters) if voters % 2 == 0 => {
            size.warn(format!(
                "{voters} voters survive no more failures than {} do",
                voters - 1
            ));
        }
        _ => {}
    }
    let listed = quorum.static_hosts.len();
    if quorum.auto_bootstrap
        && !quorum.has_lookups()
        && quorum.size.is_some_and(|size| listed < size)
    {
        static_hosts
            .warn("lists fewer hosts than size, so founding waits unless a name leads to several");
    }
    Ok(quorum)
}
