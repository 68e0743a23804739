//! `quorumd gen`: writes configs, credentials and user data. It talks to no agent.

use std::{
    env,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{
    config_file,
    error::CliError,
    output::{complain, say},
    values,
};
use crate::{
    config::{self, Blueprint, Config},
    disk,
    net::Host,
    pki::{self, Leaf},
    platform::{self, Pointer},
};

/// AWS's limit on user data. Hetzner's is twice that.
const MAX_USER_DATA: usize = 16_000;
/// The token is not a flag, which any user could see. Nor is it `HCLOUD_TOKEN`, which usually may
/// delete the servers.
const TOKEN_VARIABLE: &str = "HCLOUD_DISCOVERY_TOKEN";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("discovery")
    .required(true)
    .multiple(true)
    .args(["peers", "srv", "hcloud_selector", "aws_tag"]))]
pub struct Options {
    /// The cluster's name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// Every node's address or DNS name
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', value_parser = values::node)]
    peers: Vec<Host>,
    /// Find the nodes by this domain's SRV records
    #[arg(long, value_name = "DOMAIN")]
    srv: Option<String>,
    /// Find the nodes by Hetzner Cloud labels, with the read-only token in $HCLOUD_DISCOVERY_TOKEN
    #[arg(long, value_name = "SELECTOR")]
    hcloud_selector: Option<String>,
    /// The Hetzner network that the nodes are on, by name or ID
    #[arg(long, value_name = "NETWORK", requires = "hcloud_selector")]
    hcloud_network: Option<String>,
    /// Find the nodes by an EC2 tag; it may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::tag)]
    aws_tag: Vec<(String, String)>,
    /// The number of voters [default: the largest odd number of --peers, else 3]
    #[arg(long, value_name = "N")]
    size: Option<usize>,
    /// Make user-data a pointer to this https:// or s3:// URL, where you put controlplane.yaml
    #[arg(long, value_name = "URL")]
    config_url: Option<String>,
    /// The network that etcd uses; without it, each node's first address
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    subnet: Vec<IpNet>,
    /// Have the nodes run Kubernetes's control plane, and write all of its secrets too
    #[arg(long)]
    kubernetes: bool,
    /// Where kubectl and the workers reach Kubernetes [default: port 6443 of the first of --peers]
    #[arg(long, value_name = "URL", requires = "kubernetes")]
    endpoint: Option<String>,
    /// The form of quorumd's own settings
    #[arg(long, value_enum, default_value = "quorumd")]
    format: Format,
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Overwrite existing files, and lose the CA keys in them
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A QuorumConfig document
    Quorumd,
    /// An ExtensionServiceConfig, so that talosctl can read and patch the file
    Talos,
}

impl Options {
    fn check_peers(&self) -> Result<(), CliError> {
        for (index, peer) in self.peers.iter().enumerate() {
            if self.peers[..index].contains(peer) {
                return Err(CliError::DuplicatePeer(peer.clone()));
            }
            if let Host::Address(address) = peer
                && !self.subnet.is_empty()
                && !self.subnet.iter().any(|subnet| subnet.contains(address))
            {
                complain(&format!(
                    "warning: {peer} is outside --subnet; that node also needs an address inside it"
                ));
            }
        }
        Ok(())
    }

    /// `None` leaves the number of voters to follow from the peers.
    fn voters(&self) -> Option<usize> {
        if self.size.is_none() && self.peers.is_empty() {
            return Some(3);
        }
        self.size
    }

    fn kubernetes_endpoint(&self) -> Result<Option<String>, CliError> {
        if !self.kubernetes || self.endpoint.is_some() {
            return Ok(self.endpoint.clone());
        }
        let first = self
            .peers
            .first()
            .ok_or(CliError::KubernetesNeedsEndpoint)?;
        if self.peers.len() > 1 {
            complain(&format!(
                "warning: kubectl and the workers will depend on {first} alone; \
                 --endpoint can name a load balancer, or a DNS name for all the nodes"
            ));
        }
        Ok(Some(first.https_url(6443)))
    }

    /// The discovery sources beside `--peers`, each with its settings.
    fn lookups(&self) -> Result<Vec<(&'static str, Value)>, CliError> {
        let mut lookups = Vec::new();
        if let Some(domain) = &self.srv {
            lookups.push(("srv", json!({"domain": domain})));
        }
        if let Some(selector) = &self.hcloud_selector {
            let token = env::var(TOKEN_VARIABLE).map_err(|_| CliError::MissingToken {
                variable: TOKEN_VARIABLE,
            })?;
            let settings =
                json!({"labelSelector": selector, "token": token, "network": self.hcloud_network});
            lookups.push(("hcloud", settings));
        }
        if !self.aws_tag.is_empty() {
            let tags = Value::from_iter(self.aws_tag.iter().cloned());
            lookups.push(("aws", json!({"tags": tags})));
        }
        Ok(lookups)
    }

    /// A pointer with `--config-url`, else the config itself on a cloud, else nothing.
    fn user_data(&self, machine_config: &str) -> Result<Option<String>, CliError> {
        let is_for_cloud = self.hcloud_selector.is_some() || !self.aws_tag.is_empty();
        let text = if let Some(url) = &self.config_url {
            pointer(machine_config.as_bytes(), url)?
        } else if is_for_cloud {
            machine_config.to_owned()
        } else {
            return Ok(None);
        };

        if text.len() > MAX_USER_DATA {
            return Err(CliError::UserDataTooLarge);
        }
        Ok(Some(text))
    }
}

/// `gen config`.
pub fn cluster_config(options: &Options) -> Result<(), CliError> {
    options.check_peers()?;
    if options.hcloud_selector.is_some() && options.subnet.is_empty() {
        return Err(CliError::HetznerNeedsSubnet);
    }

    let blueprint = Blueprint {
        name: &options.name,
        peers: &options.peers,
        subnets: &options.subnet,
        size: options.voters(),
        lookups: options.lookups()?,
        kubernetes: options.kubernetes_endpoint()?,
    };
    let mut generated = config::generate(&blueprint, SystemTime::now())?;
    if options.format == Format::Talos {
        generated.machine_config = config::for_talosctl(generated.machine_config.as_bytes())
            .map_err(CliError::InvalidGeneratedConfig)?;
    }
    Config::parse(generated.machine_config.as_bytes()).map_err(CliError::InvalidGeneratedConfig)?;
    let user_data = options.user_data(&generated.machine_config)?;

    let mut files = vec![
        ("controlplane.yaml", generated.machine_config),
        ("talosconfig", generated.talosconfig),
    ];
    if let Some(text) = user_data {
        files.push(("user-data", text));
    }
    let folder = Folder {
        path: &options.output,
        may_overwrite: options.force,
    };
    folder.write(&files)
}

/// `gen user-data`.
pub fn print_pointer(file: &Path, url: &str) -> Result<(), CliError> {
    let config = config_file::read_valid_bytes(file)?;
    for line in pointer(&config, url)?.lines() {
        say(line)?;
    }
    Ok(())
}

/// User data that tells a node to fetch this config from the URL, and to check its hash.
fn pointer(config: &[u8], url: &str) -> Result<String, CliError> {
    let hash = platform::sha256(config);
    let pointer = Pointer::new(url, Some(&hash)).map_err(CliError::InvalidConfigUrl)?;
    Ok(pointer.text())
}

#[derive(clap::Args)]
pub struct AdminOptions {
    /// The cluster's name, which becomes the context's
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// The cluster's machine config, which holds the machine CA
    #[arg(long, value_name = "FILE", default_value = "controlplane.yaml")]
    config: PathBuf,
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Overwrite an existing talosconfig, with all its contexts
    #[arg(long)]
    force: bool,
}

/// `gen talosconfig`.
pub fn talosconfig(options: &AdminOptions) -> Result<(), CliError> {
    let config = config_file::read(&options.config)?;
    let text = config::renew_talosconfig(&options.name, &config, SystemTime::now())?;

    let folder = Folder {
        path: &options.output,
        may_overwrite: options.force,
    };
    folder.write(&[("talosconfig", text)])
}

#[derive(clap::Args)]
pub struct ClientOptions {
    /// The client's name, which becomes the certificate's common name
    #[arg(value_parser = values::client_name)]
    name: String,
    /// The cluster's machine config, which holds the etcd CA
    #[arg(long, value_name = "FILE", default_value = "controlplane.yaml")]
    config: PathBuf,
    /// How long it is valid. Nothing can revoke it sooner
    #[arg(long, value_name = "DURATION", default_value = "365d")]
    #[arg(value_parser = humantime::parse_duration)]
    lifetime: Duration,
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Renew: keep the key that is there, and overwrite the certificates
    #[arg(long)]
    force: bool,
}

/// `gen client-cert`.
pub fn client_certificate(options: &ClientOptions) -> Result<(), CliError> {
    let ca = config_file::read(&options.config)?.etcd_ca;
    let now = SystemTime::now();
    let Ok(left_of_ca) = ca.not_after.duration_since(now) else {
        return Err(CliError::EtcdCaExpired);
    };
    if options.lifetime.as_secs() == 0 {
        return Err(CliError::LifetimeTooShort);
    }
    if options.lifetime > left_of_ca {
        complain("warning: the certificate ends with the etcd CA, before its --lifetime");
    }

    // A renewal keeps the key, so that a client that reads the key and the certificate one after
    // the other never meets a pair that does not match.
    let key = pki::kept_or_new_key(&options.output.join("client.key"))?;
    let leaf = Leaf {
        common_name: Some(&options.name),
        ..Leaf::client(&[], left_of_ca.min(options.lifetime))
    };
    let certificate = pki::to_pem(&ca.issue(&leaf, &key, now)?.chain);

    let folder = Folder {
        path: &options.output,
        may_overwrite: options.force,
    };
    folder.write(&[
        ("ca.crt", ca.trusted_pem()),
        ("client.key", key.serialize_pem()),
        ("client.crt", certificate),
    ])
}

/// Where the generated files go.
struct Folder<'a> {
    path: &'a Path,
    may_overwrite: bool,
}

impl Folder<'_> {
    /// Takes each file's name and content. If one may not be overwritten, it writes none.
    fn write(&self, files: &[(&str, String)]) -> Result<(), CliError> {
        for (name, _) in files {
            let path = self.path.join(name);
            if !self.may_overwrite && path.symlink_metadata().is_ok() {
                return Err(CliError::WouldOverwrite(path));
            }
        }

        disk::make_dir(self.path, 0o700)?;
        for (name, content) in files {
            disk::replace_durably(&self.path.join(name), content.as_bytes())?;
        }

        // Printing can fail, so it waits until every file is written.
        for (name, _) in files {
            say(&format!("wrote {}", self.path.join(name).display()))?;
        }
        Ok(())
    }
}
