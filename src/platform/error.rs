//! Why a platform gave no facts or no config.

use std::fmt;

use super::user_data::UserDataError;
use crate::{backup::BackupError, cloud::CloudError, config::Problem, host::HostError};

/// The variants are in two groups: a source that could not be read, which may pass on another try,
/// and something that was read and refused, which stands until someone changes it.
#[derive(Debug, thiserror::Error)]
pub enum PlatformError {
    // A source could not be read.
    #[error(transparent)]
    Metadata(CloudError),
    #[error("the metadata service gives no hostname")]
    NoHostname,
    #[error(transparent)]
    Download(CloudError),
    #[error(transparent)]
    DownloadFromS3(BackupError),
    #[error(transparent)]
    Mount(HostError),
    #[error("no volume that is labelled metal-iso holds config.yaml")]
    NoConfigVolume,
    #[error("{file} on the volume {source}")]
    ReadVolume { file: String, source: Problem },
    #[error("the credential {name} {source}")]
    ReadCredential { name: String, source: Problem },
    #[error(transparent)]
    ReadHandedConfig(Problem),

    // The kernel's command line, or what a source holds, is refused.
    #[error("{key} {reason}")]
    InvalidOverride { key: String, reason: String },
    #[error("the kernel's command line names a platform other than metal, nocloud, hcloud and aws")]
    UnknownPlatform,
    #[error("talos.config needs a platform, such as talos.platform=metal")]
    NoPlatform,
    #[error(
        "quorumd does not read talos.config.inline or talos.config.early, and reads ds= only as nocloud on that platform; use talos.config"
    )]
    UnsupportedSource,
    #[error("the seed in ds=nocloud must be an http:// or https:// URL, without variables")]
    UnsupportedSeed,
    #[error("the hostname that was given is not a DNS name")]
    InvalidHostname,
    #[error("meta-data: {0}")]
    InvalidMetaData(#[source] Problem),
    #[error("{origin}: {source}")]
    InvalidUserData {
        origin: ConfigOrigin,
        source: UserDataError,
    },
    #[error("{origin} leads to a file with no config")]
    EmptyFile { origin: ConfigOrigin },
    #[error("{origin} is for cloud-init, and is not a machine config")]
    ForCloudInit { origin: ConfigOrigin },
    #[error("the file that {origin} points to does not have the SHA-256 that it gives")]
    WrongHash { origin: ConfigOrigin },
    /// The file that a pointer leads to cannot be unpacked.
    #[error(transparent)]
    InvalidDownload(UserDataError),
}

/// Where a config, or a pointer to one, was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigOrigin {
    Credential,
    CmdlineUrl,
    UserData,
    Seed,
    ConfigDrive,
    SeededVolume,
}

impl fmt::Display for ConfigOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ConfigOrigin::Credential => "the credential quorumd.config",
            ConfigOrigin::CmdlineUrl => "the URL on the kernel's command line",
            ConfigOrigin::UserData => "the user data",
            ConfigOrigin::Seed => "the user data below the URL in ds=nocloud",
            ConfigOrigin::SeededVolume => "the cidata volume, whose seedfrom is not read,",
            ConfigOrigin::ConfigDrive => "the user data on the config-2 drive",
        })
    }
}
