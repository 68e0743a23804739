//! `quorumd gen config`.

use std::{path::PathBuf, time::SystemTime};

use ipnet::IpNet;

use super::{Failed, complain, say};
use crate::{
    config::{self, Blueprint, Config},
    disk,
    net::Host,
};

#[derive(clap::Args)]
pub struct Options {
    /// The cluster's name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// Every node's address or DNS name
    #[arg(long, required = true, value_name = "A,B,C", value_delimiter = ',', value_parser = super::parse_node)]
    peers: Vec<Host>,
    /// The network that etcd uses; without it, each node's first address
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    subnet: Vec<IpNet>,
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Overwrite existing files, and lose the CA keys in them
    #[arg(long)]
    force: bool,
}

pub fn run(Options { name, peers, subnet, output, force }: &Options) -> Result<(), Failed> {
    for (index, peer) in peers.iter().enumerate() {
        if peers[..index].contains(peer) {
            return Err(format!("--peers lists {peer} twice").into());
        }
        if let Host::Address(address) = peer
            && !subnet.is_empty()
            && !subnet.iter().any(|subnet| subnet.contains(address))
        {
            complain(&format!("warning: {peer} is outside --subnet; that node also needs an address inside it"));
        }
    }
    let generated = config::generate(&Blueprint { name, peers, subnets: subnet }, SystemTime::now())?;
    Config::parse(generated.machine_config.as_bytes())
        .map_err(|problem| format!("no valid config results: {problem}"))?;

    let files = [("controlplane.yaml", generated.machine_config), ("talosconfig", generated.talosconfig)];
    let files = files.map(|(name, content)| (output.join(name), content));
    if let Some((path, _)) = files.iter().find(|(path, _)| !force && path.symlink_metadata().is_ok()) {
        return Err(
            format!("{} exists, and may hold a cluster's only CA keys; --force overwrites it", path.display()).into()
        );
    }
    disk::make_dir(output, 0o700)?;
    for (path, content) in &files {
        disk::replace_durably(path, content.as_bytes())?;
    }
    files.iter().try_for_each(|(path, _)| Ok(say(&format!("wrote {}", path.display()))?))
}
