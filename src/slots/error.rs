//! Why a machine has no slots, and why one cannot be changed.

use crate::{
    bundle::BundleError,
    disk::DiskError,
    model::{Token, readable_size},
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoSlots {
    #[error("this machine does not run quorumd's image, so its own package manager upgrades it")]
    OtherSystem,
    #[error("this node booted over the network, so it is upgraded by what it boots")]
    Network,
    #[error(
        "this disk has layout 1, with no second slot. \
         To upgrade it in place, run `quorumd convert` on it once, from a rescue system"
    )]
    Layout1,
    #[error("the slots cannot be used: {0}")]
    Unreadable(String),
}

#[derive(Debug, thiserror::Error)]
pub enum SlotError {
    #[error(transparent)]
    Bundle(#[from] BundleError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// In the words of the service that has the devices.
    #[error("{0}")]
    Device(String),
    #[error("another bundle is being written")]
    Busy,
    #[error("a trial boot is under way, and needs both slots as they are")]
    InUse,
    #[error("the bundle is checked on the state partition, where it needs {} free", readable_size(*.0))]
    NoRoom(u64),
    #[error("the slot does not read back as it was written, so the disk may be failing")]
    ReadBack,
    #[error("the idle slot does not hold the image {0}")]
    NotWritten(Token),
    #[error("the running slot does not describe its image")]
    Undescribed,
    #[error("the other slot holds no image that has served on this node")]
    NoPrevious,
}
