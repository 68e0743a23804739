//! Finds quorumd's settings in a config, and checks the rules that span several keys.
//!
//! They are a `QuorumConfig` document, or the file of an `ExtensionServiceConfig` named `quorumd`.

use std::cell::RefCell;

use super::{Addressing, QuorumConfig, S3};
use crate::config::{
    deserializer::deserialize, documents::Documents, field::Field, problem::Problem, yaml::Node,
};

/// Whether a document reads as our settings.
pub fn is_ours(node: &Node) -> bool {
    settings(&Field::document(node, &RefCell::default())).is_ok()
}

pub fn read(documents: &Documents) -> Result<QuorumConfig, Problem> {
    let own = documents.single("QuorumConfig")?;
    let mut extensions = Vec::new();
    for extension in documents.all("ExtensionServiceConfig") {
        if extension.get("name")?.text()? == Some("quorumd") {
            extensions.push(extension);
        }
    }

    match (own, extensions.as_slice()) {
        (None, []) => settings(&Field::absent(&RefCell::default())),
        (Some(document), []) => settings(document),
        (None, [extension]) => embedded(extension),
        (Some(_), [second, ..]) | (None, [_, second, ..]) => {
            Err(second.problem("quorumd's settings are given twice; keep one of the two documents"))
        }
    }
}

fn embedded(extension: &Field) -> Result<QuorumConfig, Problem> {
    let files = extension.get("configFiles")?;
    let items = files.items()?;
    let Some((file, others)) = items.split_first() else {
        return Err(files.problem("needs one file"));
    };
    for other in others {
        other.warn("skipped: only the first file is read");
    }
    let content = file.get("content")?;
    match &content.embedded_documents()?[..] {
        [node] => settings(&content.embedded(node)),
        _ => Err(content.problem("must hold one YAML document")),
    }
}

fn settings(document: &Field) -> Result<QuorumConfig, Problem> {
    let quorum: QuorumConfig = deserialize(document)?;
    if let Some(s3) = &quorum.snapshots.s3 {
        let section = document.get("snapshots")?.get("s3")?;
        warn_of_plain_http(s3, &section)?;
        check_addressing(s3, &section)?;
    }
    warn_of_even_size(&quorum, document)?;
    if quorum.auto_bootstrap {
        check_auto_bootstrap(&quorum, document)?;
    }
    Ok(quorum)
}

fn warn_of_plain_http(s3: &S3, section: &Field) -> Result<(), Problem> {
    if let Some(url) = &s3.endpoint
        && url.starts_with("http://")
    {
        section.get("endpoint")?.warn(
            "is plain HTTP, so snapshots and the secrets in them cross the network unencrypted",
        );
    }
    Ok(())
}

fn check_addressing(s3: &S3, section: &Field) -> Result<(), Problem> {
    if s3.addressing == Addressing::Path {
        return Ok(());
    }
    let addressing = section.get("addressing")?;
    let endpoint = s3.endpoint.as_deref().unwrap_or("https://s3.amazonaws.com");
    let Some(url) = s3.virtual_host(endpoint) else {
        return Err(addressing.problem(
            "virtual needs a bucket whose name is a DNS name in lower case, \
             and an endpoint that is a name and not an address",
        ));
    };

    if endpoint.contains(&format!("//{}.", s3.bucket)) {
        let cause = format!("already starts with the bucket's name, so requests go to {url}");
        section.get("endpoint")?.warn(cause);
    }
    if s3.bucket.contains('.') && url.starts_with("https://") {
        addressing.warn("a store's certificate seldom covers a bucket with a dot in its name");
    }
    Ok(())
}

fn warn_of_even_size(quorum: &QuorumConfig, document: &Field) -> Result<(), Problem> {
    if let Some(voters) = quorum.size
        && voters.is_multiple_of(2)
    {
        let fewer = voters - 1;
        let cause = format!("{voters} voters survive no more failures than {fewer} do");
        document.get("size")?.warn(cause);
    }
    Ok(())
}

fn check_auto_bootstrap(quorum: &QuorumConfig, document: &Field) -> Result<(), Problem> {
    let bootstrap = document.get("bootstrap")?;
    let Some(size) = quorum.size else {
        return Err(bootstrap.problem("auto needs size, the number of founders"));
    };
    let discovery = &quorum.discovery;
    if !discovery.has_sources() {
        return Err(bootstrap.problem("auto needs discovery"));
    }

    if !discovery.has_lookups() && discovery.static_hosts.len() < size {
        let hosts = document.get("discovery")?.get("static")?;
        hosts.warn("lists fewer hosts than size, so founding waits unless a name leads to several");
    }
    Ok(())
}
