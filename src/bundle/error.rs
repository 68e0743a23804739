//! Why a bundle cannot be read, or is refused.

use super::manifest::{FORMAT, LAYOUT};
use crate::{cloud::CloudError, disk::DiskError, model::readable_size};

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("cannot download the bundle: {0}")]
    Download(#[from] CloudError),
    #[error("{}", .0.message())]
    Upload(tonic::Status),

    #[error("this is not a bundle, which is the file ending in .bundle that `make image` writes")]
    NotABundle,
    #[error("the bundle's manifest cannot be read")]
    UnreadableManifest,
    #[error("the bundle has format {0}, and this release reads {FORMAT}")]
    OtherFormat(u32),
    #[error("the bundle is cut short: {} of {}", readable_size(*got), readable_size(*size))]
    CutShort { got: u64, size: u64 },
    #[error("the bundle is longer than its manifest says")]
    TooLong,
    #[error("the bundle is damaged: its content is not what its manifest describes")]
    Damaged,

    #[error("upgrades.trustedKeys is empty, so this node takes no bundle")]
    NoKeys,
    #[error("the bundle is not signed. Sign it with `quorumd sign`")]
    Unsigned,
    #[error("no key in upgrades.trustedKeys has signed this bundle")]
    Untrusted,
    #[error("the bundle is for {theirs}, and this node is {ours}")]
    OtherArchitecture { theirs: String, ours: &'static str },
    #[error("the bundle is for disk layout {0}, and this node has layout {LAYOUT}")]
    OtherLayout(u32),
    #[error("the image has {}, and a slot holds {}", readable_size(*size), readable_size(*room))]
    TooLarge { size: u64, room: u64 },
}
