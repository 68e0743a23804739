//! talosctl's own settings file: where to connect, and as whom.

use std::{cell::RefCell, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::CertificateDer;

use super::{Endpoint, Problem, as_text, field::Field, read_bytes, yaml};
use crate::{
    net::Host,
    pki::{self, Identity, PemPair},
    rpc::AGENT_PORT,
};

/// The file's current context.
pub struct Talosconfig {
    pub endpoints: Vec<Endpoint>,
    pub nodes: Vec<Host>,
    pub trusted: Vec<CertificateDer<'static>>,
    pub identity: Identity,
}

impl Talosconfig {
    pub fn read(path: &Path) -> Result<Talosconfig, Problem> {
        let (nodes, warnings) = (
            yaml::parse(as_text(&read_bytes(path)?)?, 0)?,
            RefCell::default(),
        );
        let file = Field::document(
            nodes.first().ok_or_else(|| Problem::general("is empty"))?,
            &warnings,
        );
        let name = file.get("context")?;
        let context = file
            .get("contexts")?
            .get(name.text()?.ok_or_else(|| name.problem("is missing"))?)?;
        let [endpoints, nodes, ca, crt, key] =
            context.pick(["endpoints", "nodes", "ca", "crt", "key"])?;
        let certificates = |field: &Field| {
            pki::certificates(&field.pem()?).map_err(|it| field.problem(it.to_string()))
        };
        Ok(Talosconfig {
            endpoints: endpoints
                .parse_each("a host, with or without a port", Endpoint::parse_agent)?,
            nodes: nodes.parse_each("an IP address or a DNS name", Host::parse_node)?,
            trusted: certificates(&ca)?,
            identity: Identity {
                chain: certificates(&crt)?,
                key: pki::private_key(&key.pem()?)
                    .map_err(|error| key.problem(error.to_string()))?,
            },
        })
    }
}

impl Endpoint {
    /// An agent's API, as `host` or `host:port`.
    pub fn parse_agent(text: &str) -> Option<Endpoint> {
        let text = text.strip_prefix("https://").unwrap_or(text);
        Host::parse_node(text)
            .map(|host| Endpoint {
                host,
                port: AGENT_PORT,
            })
            .or_else(|| {
                let (host, port) = text.rsplit_once(':')?;
                Some(Endpoint {
                    host: Host::parse_node(host)?,
                    port: port.parse().ok()?,
                })
            })
    }
}

/// The hosts are its endpoints. It names no nodes, so that a command without `--nodes` cannot reset them all.
pub fn talosconfig(context: &str, hosts: &[Host], ca: &str, client: &PemPair) -> String {
    // JSON is YAML, and quotes whatever needs it.
    let (name, hosts) = (
        serde_json::Value::from(context),
        serde_json::Value::from_iter(hosts.iter().map(Host::to_string)),
    );
    let [ca, crt, key] =
        [ca, &client.certificate, &client.key].map(|pem| BASE64_STANDARD.encode(pem));
    format!(
        "context: {name}\ncontexts:\n  {name}:\n    endpoints: {hosts}\n    ca: {ca}\n    crt: {crt}\n    key: {key}\n"
    )
}
