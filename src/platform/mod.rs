//! Where a node's config and name come from. A platform is used only when it is named, and is never guessed by probing.

mod cmdline;
mod facts;
mod user_data;
mod volume;

use std::{env, fs, path::PathBuf, sync::Arc};

pub use cmdline::Cmdline;
pub use facts::Facts;
use futures_util::TryStreamExt;
pub use user_data::{Pointer, UserData, sha256};

use crate::{
    backup::Bucket,
    cloud::{
        Cloud, CloudError, Overrides,
        http::{self, Service},
    },
    config::{self, metadata, parse_base_url},
    net::Host,
    paths::Paths,
};

const HETZNER_TIME: [&str; 3] = ["ntp1.hetzner.de", "ntp2.hetzner.com", "ntp3.hetzner.net"];
const AWS_TIME: [&str; 2] = ["169.254.169.123", "fd00:ec2::123"];
const CIDATA: [&str; 2] = ["cidata", "CIDATA"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Metal,
    Nocloud,
    Hcloud,
    Aws,
}

/// Each outranks the kernel's command line.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Platform")]
pub struct Flags {
    /// Where the config and the hostname come from [kernel: quorumd.platform, talos.platform]
    #[arg(long, value_name = "NAME")]
    platform: Option<Kind>,
    /// Replaces the address of the cloud's metadata service [kernel: quorumd.metadata_url]
    #[arg(long, value_name = "URL", value_parser = parse_base_url)]
    metadata_url: Option<String>,
    /// Replaces the address of the Hetzner, EC2 and Auto Scaling APIs [kernel: quorumd.api_url]
    #[arg(long, value_name = "URL", value_parser = parse_base_url)]
    api_url: Option<String>,
    /// Replaces the address of S3 [kernel: quorumd.s3_url]
    #[arg(long, value_name = "URL", value_parser = parse_base_url)]
    s3_url: Option<String>,
}

pub struct Platform {
    /// A name that is not known is an error, so that it cannot pass for "no config".
    kind: Result<Option<Kind>, String>,
    cmdline: Cmdline,
    paths: Paths,
    pub cloud: Arc<Cloud>,
}

fn host_name(text: &str) -> Option<String> {
    Host::parse(text.trim())?.into_name()
}

fn credential(name: &str) -> Result<Option<Vec<u8>>, String> {
    let Some(folder) = env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from) else {
        return Ok(None);
    };
    volume::read_optional(&folder.join(name))
        .map_err(|cause| format!("the credential {name} {cause}"))
}

impl Platform {
    /// It fails on a URL that is not valid, since going on without it would contact the real service.
    pub fn new(flags: Flags, paths: &Paths) -> Result<Platform, String> {
        let text = fs::read(paths.cmdline())
            .or_else(|_| fs::read("/proc/cmdline"))
            .unwrap_or_default();
        let cmdline = Cmdline::parse(&String::from_utf8_lossy(&text));
        let url = |flag: Option<String>, key: &str| match flag {
            None => cmdline
                .get(&[key])
                .map(|text| parse_base_url(text).map_err(|cause| format!("{key} {cause}")))
                .transpose(),
            given => Ok(given),
        };
        let overrides = Overrides {
            metadata: url(flags.metadata_url, "quorumd.metadata_url")?,
            api: url(flags.api_url, "quorumd.api_url")?,
            s3: url(flags.s3_url, "quorumd.s3_url")?,
        };
        let unknown = |_| {
            "the kernel's command line names a platform other than metal, nocloud, hcloud and aws"
                .to_owned()
        };
        let named = cmdline
            .get(&["quorumd.platform", "talos.platform"])
            .map(|name| clap::ValueEnum::from_str(name, true).map_err(unknown));
        let kind = flags.platform.map(Ok).or(named).transpose();
        let cloud = Arc::new(Cloud::new(overrides, kind == Ok(Some(Kind::Aws))));
        Ok(Platform {
            kind,
            cmdline,
            paths: paths.clone(),
            cloud,
        })
    }

    /// Its user data cannot change while it runs.
    pub fn is_cloud(&self) -> bool {
        matches!(self.kind, Ok(Some(Kind::Hcloud | Kind::Aws)))
    }

    /// `None` if the platform has nothing to say, as when its volume has been taken away.
    pub async fn facts(&self) -> Result<Option<Facts>, String> {
        let text = |bytes: Option<Vec<u8>>| {
            bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let asked = |error: CloudError| error.to_string();
        let mut facts = match self.kind.clone()? {
            None | Some(Kind::Metal) => None,
            Some(Kind::Nocloud) => {
                match volume::read(&self.paths, &CIDATA, ["meta-data", "network-config"]).await? {
                    None => None,
                    Some([meta_data, network]) => {
                        let hostname = metadata::hostname(&meta_data.unwrap_or_default())
                            .map_err(|it| format!("meta-data: {it}"))?;
                        Some(Facts {
                            hostname,
                            network_config: text(network),
                            time_servers: Vec::new(),
                        })
                    }
                }
            }
            Some(Kind::Hcloud) => {
                let hostname = text(
                    self.cloud
                        .hetzner_metadata("metadata/hostname")
                        .await
                        .map_err(asked)?,
                );
                // Every server has a name. Without one this is not Hetzner's service, and its 404s mean nothing.
                let hostname = hostname
                    .filter(|it| !it.trim().is_empty())
                    .ok_or("the metadata service gives no hostname")?;
                let network_config = text(
                    self.cloud
                        .hetzner_metadata("metadata/network-config")
                        .await
                        .map_err(asked)?,
                );
                Some(Facts {
                    hostname: host_name(&hostname),
                    network_config,
                    time_servers: HETZNER_TIME.map(str::to_owned).into(),
                })
            }
            Some(Kind::Aws) => {
                // A custom DHCP domain can add further names, after spaces.
                let names = self
                    .cloud
                    .aws_item("local-hostname")
                    .await
                    .map_err(asked)?
                    .unwrap_or_default();
                let hostname = names.split(' ').next().and_then(host_name);
                Some(Facts {
                    hostname,
                    network_config: None,
                    time_servers: AWS_TIME.map(str::to_owned).into(),
                })
            }
        };
        let on_cmdline = self
            .cmdline
            .get(&["quorumd.hostname", "talos.hostname"])
            .filter(|_| self.kind != Ok(None));
        if let Some(name) = text(credential("quorumd.hostname")?)
            .as_deref()
            .or(on_cmdline)
        {
            facts
                .get_or_insert_with(|| Facts::load(&self.paths))
                .hostname =
                Some(host_name(name).ok_or("the hostname that was given is not a DNS name")?);
        }
        Ok(facts)
    }

    /// The config's text. `None` only if there is certainly none.
    pub async fn config(&self) -> Result<Option<Vec<u8>>, String> {
        let Some((source, bytes)) = self.user_data().await? else {
            return Ok(None);
        };
        match UserData::parse(bytes).map_err(|cause| format!("{source}: {cause}"))? {
            UserData::Nothing if source == URL => {
                Err(format!("{URL} leads to a file with no config"))
            }
            UserData::Nothing => Ok(None),
            UserData::ForCloudInit if source != URL && self.kind == Ok(Some(Kind::Nocloud)) => {
                Ok(None)
            }
            UserData::ForCloudInit => Err(format!(
                "{source} is for cloud-init, and is not a machine config"
            )),
            UserData::Config(text) => Ok(Some(text)),
            UserData::Pointer(Pointer {
                url,
                sha256: wanted,
            }) => {
                let bytes = self.download(&url).await?;
                if wanted.is_some_and(|wanted| wanted != sha256(&bytes)) {
                    return Err(format!(
                        "the file that {source} points to does not have the SHA-256 that it gives"
                    ));
                }
                user_data::unpack(bytes).map(Some)
            }
        }
    }

    /// From the first source that is there, with that source's name.
    async fn user_data(&self) -> Result<Option<(&'static str, Vec<u8>)>, String> {
        if let Some(bytes) =
            volume::read_optional(&self.paths.handed_config())?.or(credential("quorumd.config")?)
        {
            return Ok(Some(("the credential quorumd.config", bytes)));
        }
        // Whoever named a source that is not read does not expect the node to take a config from anyone.
        if self
            .cmdline
            .get(&["talos.config.inline", "talos.config.early", "ds"])
            .is_some()
        {
            return Err(
                "quorumd does not read talos.config.inline, talos.config.early or ds; use talos.config".to_owned()
            );
        }
        let named = self
            .cmdline
            .get(&["quorumd.config", "talos.config"])
            .filter(|it| *it != "none");
        let Some(kind) = self.kind.clone()? else {
            return named.map_or(Ok(None), |_| {
                Err("talos.config needs a platform, such as talos.platform=metal".to_owned())
            });
        };
        let bytes = match (named, kind) {
            (Some("metal-iso"), _) => {
                let files = volume::read(&self.paths, &["metal-iso"], ["config.yaml"]).await?;
                Some(
                    files
                        .and_then(|[config]| config)
                        .ok_or("no volume that is labelled metal-iso holds config.yaml")?,
                )
            }
            (Some(url), _) => return Ok(Some((URL, self.download(&self.expand(url)).await?))),
            (None, Kind::Metal) => None,
            (None, Kind::Nocloud) => volume::read(&self.paths, &CIDATA, ["user-data"])
                .await?
                .and_then(|[bytes]| bytes),
            (None, Kind::Hcloud) => self
                .cloud
                .hetzner_metadata("userdata")
                .await
                .map_err(|it| it.to_string())?,
            (None, Kind::Aws) => self
                .cloud
                .aws_metadata("user-data")
                .await
                .map_err(|it| it.to_string())?,
        };
        Ok(bytes.map(|bytes| ("the user data", bytes)))
    }

    /// Fills in the variables by which one URL serves many machines.
    fn expand(&self, url: &str) -> String {
        let read = |path: PathBuf| {
            fs::read_to_string(path)
                .ok()
                .map(|text| text.trim().to_owned())
        };
        let mut links = crate::disk::entries("/sys/class/net".as_ref())
            .unwrap_or_default()
            .into_iter();
        let mac = links.find(|link| {
            link.join("device").exists() && read(link.join("carrier")).as_deref() == Some("1")
        });
        let values = [
            ("${uuid}", read("/sys/class/dmi/id/product_uuid".into())),
            ("${serial}", read("/sys/class/dmi/id/product_serial".into())),
            ("${mac}", mac.and_then(|link| read(link.join("address")))),
            (
                "${hostname}",
                self.cmdline
                    .get(&["quorumd.hostname", "talos.hostname"])
                    .map(str::to_owned),
            ),
        ];
        let escape = |byte: u8| {
            if byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte) {
                char::from(byte).into()
            } else {
                format!("%{byte:02X}")
            }
        };
        values
            .into_iter()
            .fold(url.to_owned(), |url, (name, value)| {
                url.replace(
                    name,
                    &value
                        .unwrap_or_default()
                        .bytes()
                        .map(escape)
                        .collect::<String>(),
                )
            })
    }

    async fn download(&self, url: &str) -> Result<Vec<u8>, String> {
        if !url.starts_with("s3://") {
            let page = async {
                http::request(Service::Download, reqwest::Method::GET, url)?
                    .send()
                    .await?
                    .success()
            };
            return page
                .await
                .map(|page| page.body)
                .map_err(|error| error.to_string());
        }
        let mut pieces = Bucket::fetch(None, url, &self.cloud)
            .await
            .map_err(|error| error.to_string())?
            .pieces;
        let mut bytes = Vec::new();
        while bytes.len() <= config::MAX_BYTES
            && let Some(piece) = pieces.try_next().await.map_err(|error| error.to_string())?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }
}

const URL: &str = "the URL on the kernel's command line";
