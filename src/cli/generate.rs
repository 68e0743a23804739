//! `quorumd gen`.

use std::{
    env,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Failed, complain, read_config, say};
use crate::{
    config::{self, Blueprint, Config},
    disk,
    net::Host,
    pki::{self, Leaf},
    platform::{self, Pointer},
};

/// AWS's limit. Hetzner's is twice that.
const MAX_USER_DATA: usize = 16_000;
const TOKEN_VARIABLE: &str = "HCLOUD_DISCOVERY_TOKEN";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("discovery").required(true).multiple(true).args(["peers", "srv", "hcloud_selector", "aws_tag"]))]
pub struct Options {
    /// The cluster's name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: String,
    /// Every node's address or DNS name
    #[arg(long, value_name = "A,B,C", value_delimiter = ',', value_parser = super::parse_node)]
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
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_tag)]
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
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Overwrite existing files, and lose the CA keys in them
    #[arg(long)]
    force: bool,
}

fn parse_tag(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("give KEY=VALUE")
}

impl Options {
    fn lookups(&self) -> Result<Vec<(&'static str, Value)>, Failed> {
        let mut lookups = Vec::from_iter(
            self.srv
                .as_ref()
                .map(|domain| ("srv", json!({"domain": domain}))),
        );
        if let Some(selector) = &self.hcloud_selector {
            // Not a flag, which any user could see. Not HCLOUD_TOKEN either, which usually may delete the servers.
            let token = env::var(TOKEN_VARIABLE)
                .map_err(|_| format!("set {TOKEN_VARIABLE} to a read-only API token"))?;
            lookups.push((
                "hcloud",
                json!({"labelSelector": selector, "token": token, "network": self.hcloud_network}),
            ));
        }
        if !self.aws_tag.is_empty() {
            lookups.push((
                "aws",
                json!({"tags": Value::from_iter(self.aws_tag.iter().cloned())}),
            ));
        }
        Ok(lookups)
    }
}

fn pointer(config: &[u8], url: &str) -> Result<String, Failed> {
    Ok(Pointer::new(url, Some(&platform::sha256(config)))?.text())
}

pub fn print_pointer(file: &Path, url: &str) -> Result<(), Failed> {
    let text = config::read_bytes(file).and_then(|text| Config::parse(&text).map(|_| text));
    let text = text.map_err(|problem| format!("{}: {problem}", file.display()))?;
    pointer(&text, url)?
        .lines()
        .try_for_each(|line| Ok(say(line)?))
}

pub fn run(
    options @ Options {
        name,
        peers,
        subnet,
        output,
        force,
        ..
    }: &Options,
) -> Result<(), Failed> {
    for (index, peer) in peers.iter().enumerate() {
        if peers[..index].contains(peer) {
            return Err(format!("--peers lists {peer} twice").into());
        }
        if let Host::Address(address) = peer
            && !subnet.is_empty()
            && !subnet.iter().any(|subnet| subnet.contains(address))
        {
            complain(&format!(
                "warning: {peer} is outside --subnet; that node also needs an address inside it"
            ));
        }
    }
    let is_for_cloud = options.hcloud_selector.is_some() || !options.aws_tag.is_empty();
    if options.hcloud_selector.is_some() && subnet.is_empty() {
        return Err(
            "on Hetzner give --subnet, or etcd may take the public address before the private one is there".into()
        );
    }
    let (size, lookups) = (
        options.size.or(peers.is_empty().then_some(3)),
        options.lookups()?,
    );
    let generated = config::generate(
        &Blueprint {
            name,
            peers,
            subnets: subnet,
            size,
            lookups,
        },
        SystemTime::now(),
    )?;
    Config::parse(generated.machine_config.as_bytes())
        .map_err(|problem| format!("no valid config results: {problem}"))?;

    let user_data = match &options.config_url {
        Some(url) => Some(pointer(generated.machine_config.as_bytes(), url)?),
        None => is_for_cloud.then(|| generated.machine_config.clone()),
    };
    if user_data
        .as_ref()
        .is_some_and(|text| text.len() > MAX_USER_DATA)
    {
        return Err("the user data would be over 16 KB; give --config-url".into());
    }
    let files = [
        ("controlplane.yaml", generated.machine_config),
        ("talosconfig", generated.talosconfig),
    ];
    write(
        output,
        *force,
        files
            .into_iter()
            .chain(user_data.map(|text| ("user-data", text))),
    )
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

pub fn admin(
    AdminOptions {
        name,
        config,
        output,
        force,
    }: &AdminOptions,
) -> Result<(), Failed> {
    let config = read_config(config)?;
    write(
        output,
        *force,
        [(
            "talosconfig",
            config::renew_talosconfig(name, &config, SystemTime::now())?,
        )],
    )
}

#[derive(clap::Args)]
pub struct ClientOptions {
    /// The client's name, which becomes the certificate's common name
    #[arg(value_parser = parse_client)]
    name: String,
    /// The cluster's machine config, which holds the etcd CA
    #[arg(long, value_name = "FILE", default_value = "controlplane.yaml")]
    config: PathBuf,
    /// How long it is valid. Nothing can revoke it sooner
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = humantime::parse_duration)]
    lifetime: Duration,
    /// Where to write; it is created if need be
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    /// Renew: keep the key that is there, and overwrite the certificates
    #[arg(long)]
    force: bool,
}

fn parse_client(text: &str) -> Result<String, &'static str> {
    let is_plain =
        (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
    is_plain
        .then(|| text.to_owned())
        .ok_or("give 1 to 64 ASCII characters, without spaces")
}

pub fn client(
    ClientOptions {
        name,
        config,
        lifetime,
        output,
        force,
    }: &ClientOptions,
) -> Result<(), Failed> {
    let ca = read_config(config)?.etcd_ca;
    let now = SystemTime::now();
    let left = ca
        .not_after
        .duration_since(now)
        .map_err(|_| "the etcd CA has expired")?;
    if lifetime.as_secs() == 0 {
        return Err("--lifetime must be at least 1s".into());
    }
    if *lifetime > left {
        complain("warning: the certificate ends with the etcd CA, before its --lifetime");
    }
    // A client that reads the two files one after the other must never meet a pair that does not match.
    let key = pki::kept_or_new_key(&output.join("client.key"))?;
    let leaf = Leaf {
        common_name: Some(name),
        ..Leaf::client(&[], left.min(*lifetime))
    };
    let certificate = ca.issue(&leaf, &key, now)?.pem();
    write(
        output,
        *force,
        [
            ("ca.crt", ca.trusted_pem()),
            ("client.key", key.serialize_pem()),
            ("client.crt", certificate),
        ],
    )
}

fn write(
    output: &Path,
    force: bool,
    files: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<(), Failed> {
    let files = Vec::from_iter(
        files
            .into_iter()
            .map(|(name, content)| (output.join(name), content)),
    );
    if let Some((path, _)) = files
        .iter()
        .find(|(path, _)| !force && path.symlink_metadata().is_ok())
    {
        return Err(format!(
            "{} exists, and may be the only copy; --force overwrites it",
            path.display()
        )
        .into());
    }
    disk::make_dir(output, 0o700)?;
    for (path, content) in &files {
        disk::replace_durably(path, content.as_bytes())?;
    }
    files
        .iter()
        .try_for_each(|(path, _)| Ok(say(&format!("wrote {}", path.display()))?))
}
