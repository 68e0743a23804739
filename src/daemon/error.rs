//! Why the daemon ends with a failure.

use std::{io, path::PathBuf};

use crate::{
    agent::{ConfigError, StoreError},
    disk::DiskError,
    host::HostError,
    pki::PkiError,
    platform::PlatformError,
};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Pki(#[from] PkiError),
    #[error("cannot take the machine down: {0}")]
    Power(io::Error),
    #[error("another agent is running with {}", .0.display())]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("cannot follow addresses through netlink: {0}")]
    Netlink(io::Error),
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
    #[error(transparent)]
    Platform(#[from] PlatformError),
    #[error(transparent)]
    Host(#[from] HostError),
}
