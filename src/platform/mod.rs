//! Where a node's config and name come from. A platform is used only when it is named, and is never
//! guessed by probing.

mod cmdline;
mod error;
mod facts;
mod fetch_config;
mod fetch_facts;
mod file;
mod nocloud;
mod url_variables;
mod user_data;
mod volume;

use std::{fs, sync::Arc};

use clap::ValueEnum;
pub use cmdline::Cmdline;
pub use error::PlatformError;
pub use facts::Facts;
pub use user_data::{Pointer, UserData, UserDataError, sha256};

use crate::{
    cloud::{Cloud, Overrides},
    config::{Problem, metadata, parse_base_url},
    net::{Network, Proxies},
    paths::Paths,
    warnings::Warnings,
};

/// On the kernel's command line.
const HOSTNAME_KEYS: [&str; 2] = ["quorumd.hostname", "talos.hostname"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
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

/// Which platform the flag or the kernel's command line asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    Unnamed,
    Named(Kind),
    /// A name that quorumd does not know. Asking such a platform is an error, so that a mistyped
    /// name cannot pass for "no config".
    Unknown,
}

pub struct Platform {
    choice: Choice,
    cmdline: Cmdline,
    paths: Paths,
    warnings: Warnings,
    pub cloud: Arc<Cloud>,
}

impl Platform {
    /// Fails on a URL that is not valid, since going on without it would contact the real service.
    pub fn new(flags: Flags, paths: &Paths, warnings: Warnings) -> Result<Platform, PlatformError> {
        let text = fs::read(paths.cmdline())
            .or_else(|_| fs::read("/proc/cmdline"))
            .unwrap_or_default();
        let cmdline = Cmdline::parse(&String::from_utf8_lossy(&text));

        let overrides = Overrides {
            metadata: override_url(flags.metadata_url, &cmdline, "quorumd.metadata_url")?,
            api: override_url(flags.api_url, &cmdline, "quorumd.api_url")?,
            s3: override_url(flags.s3_url, &cmdline, "quorumd.s3_url")?,
            proxies: proxies(&cmdline)?,
        };
        let choice = choose(flags.platform, &cmdline);
        let is_aws = choice == Choice::Named(Kind::Aws);
        Ok(Platform {
            choice,
            cmdline,
            paths: paths.clone(),
            warnings,
            cloud: Arc::new(Cloud::new(overrides, is_aws)),
        })
    }

    /// A cloud's user data cannot change while the machine runs.
    pub fn is_cloud(&self) -> bool {
        matches!(self.choice, Choice::Named(Kind::Hcloud | Kind::Aws))
    }

    /// The network on the kernel's command line, and a warning for each part that is skipped.
    pub fn kernel_network(&self) -> (Network, Vec<Problem>) {
        metadata::kernel_network(|key| self.cmdline.all(&[key]))
    }

    fn kind(&self) -> Result<Option<Kind>, PlatformError> {
        match self.choice {
            Choice::Unnamed => Ok(None),
            Choice::Named(kind) => Ok(Some(kind)),
            Choice::Unknown => Err(PlatformError::UnknownPlatform),
        }
    }
}

fn choose(flag: Option<Kind>, cmdline: &Cmdline) -> Choice {
    if let Some(kind) = flag {
        return Choice::Named(kind);
    }
    let Some(name) = cmdline.get(&["quorumd.platform", "talos.platform"]) else {
        return Choice::Unnamed;
    };
    let ignore_case = true;
    Kind::from_str(name, ignore_case).map_or(Choice::Unknown, Choice::Named)
}

/// The flag's URL, else the one that the kernel's command line gives for `key`.
fn override_url(
    flag: Option<String>,
    cmdline: &Cmdline,
    key: &str,
) -> Result<Option<String>, PlatformError> {
    if flag.is_some() {
        return Ok(flag);
    }
    let Some(text) = cmdline.get(&[key]) else {
        return Ok(None);
    };
    let url = parse_base_url(text).map_err(|reason| PlatformError::InvalidOverride {
        key: key.to_owned(),
        reason: reason.to_string(),
    })?;
    Ok(Some(url))
}

/// The proxies in `talos.environment=NAME=VALUE`, through which a config can be fetched.
fn proxies(cmdline: &Cmdline) -> Result<Option<Proxies>, PlatformError> {
    let key = "talos.environment";
    let settings = cmdline.all(&[key]).into_iter();
    let variables = settings.filter_map(|text| text.split_once('=')).collect();
    Proxies::from_variables(&variables).map_err(|error| PlatformError::InvalidOverride {
        key: format!("{key}:"),
        reason: error.to_string(),
    })
}
