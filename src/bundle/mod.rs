//! A bundle is a tar of three files: a manifest, its signature, and the content of one slot.
//!
//! The first two are the *head*. They are checked before any more is read, and the manifest's size
//! and hash then vouch for the rest.

mod error;
mod manifest;
mod read;
mod sign;
mod source;

pub use error::BundleError;
pub use manifest::{ARCHITECTURE, Description, Head, Manifest};
pub use read::{Bundle, Pieces};
pub use sign::sign;
pub use source::Source;

const MANIFEST_FILE: &str = "manifest.json";
const SIGNATURE_FILE: &str = "manifest.sig";
const SLOT_FILE: &str = "slot.img";
