//! What a machine is told beside its config: cloud-init's `meta-data` and `network-config`, and the
//! network on the kernel's command line.

mod kernel;
mod parts;
mod version1;
mod version2;

use std::cell::RefCell;

pub use kernel::network as kernel_network;

use super::{
    field::Field,
    problem::{Problem, Remarks},
    syntax::dns_name,
    yaml,
};
use crate::net::Network;

/// From `meta-data`, or from user data for cloud-init, which is where Proxmox puts it.
pub fn hostname(yaml: &[u8]) -> Result<Option<String>, Problem> {
    let (name, _) = read_first_document(yaml, |document| {
        let [hostname, local] = document.pick(["hostname", "local-hostname"])?;
        let name = hostname.text()?.or(local.text()?);
        Ok(name.and_then(dns_name))
    })?;
    Ok(name)
}

/// Whether `meta-data` has cloud-init's `seedfrom`.
pub fn has_seed(meta_data: &[u8]) -> bool {
    let read = read_first_document(meta_data, |document| Ok(document.get("seedfrom")?.is_set()));
    matches!(read, Ok((true, _)))
}

/// The network in a `network-config`, and a warning for each part that is skipped. A bad item
/// spoils no other, since that one may be all that keeps the machine reachable.
pub fn network(network_config: &[u8]) -> (Network, Vec<Problem>) {
    read_first_document(network_config, read_network).unwrap_or_else(|mut problem| {
        problem.cause += "; the whole file is skipped";
        (Network::default(), vec![problem])
    })
}

/// A file with no document gives the default.
fn read_first_document<T: Default>(
    bytes: &[u8],
    read: impl FnOnce(&Field) -> Result<T, Problem>,
) -> Result<(T, Vec<Problem>), Problem> {
    let nodes = yaml::parse(super::as_text(bytes)?, 0)?;
    let remarks = RefCell::<Remarks>::default();
    let value = match nodes.first() {
        Some(node) => read(&Field::document(node, &remarks))?,
        None => T::default(),
    };
    Ok((value, remarks.take().into_warnings()))
}

fn read_network(document: &Field) -> Result<Network, Problem> {
    let nested = document.get("network")?;
    let root = if nested.is_present() {
        &nested
    } else {
        document
    };
    let [version, items] = root.pick(["version", "config"])?;
    match version.text()? {
        // cloud-init's way to say that there is nothing to do.
        _ if matches!(items.text(), Ok(Some("disabled"))) => Ok(Network::default()),
        None | Some("1") => {
            root.warn_of_other_keys(&[&["version", "config"]])?;
            version1::read(&items)
        }
        Some("2") => version2::read(root),
        Some(_) => Err(version.problem("must be 1 or 2")),
    }
}
