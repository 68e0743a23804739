//! The boot disk of a machine that runs the image: two slots, and a partition that says which boots.
//!
//! No file system is mounted or changed. A slot is written while it has no first block, and every
//! change of what boots next is a write of one sector. `docs/upgrades.md` has the formats.

mod boot_disk;
mod convert;
#[cfg(test)]
mod convert_tests;
mod devices;
mod environment;
mod error;
mod slot;
#[cfg(test)]
mod tests;

pub use boot_disk::{BootDisk, MaybeBootDisk};
pub use convert::{ConvertError, convert};
pub use devices::serve;
pub use error::{NoSlots, SlotError};
