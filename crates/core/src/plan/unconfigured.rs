//! A node that has no config: whether it may take one from anyone, and what it says meanwhile.

use crate::model::{Blocker, Code};

/// Why a config that may exist is not in use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// The platform could not be asked, or gave a config that is not valid.
    Source(String),
    /// The platform's config could not be stored.
    Disk(String),
}

/// Why maintenance mode stays closed. It opens only when there is certainly no config, and nothing
/// to lose.
pub fn refusal(trouble: Option<&Trouble>, has_anything_to_lose: bool) -> Option<Blocker> {
    match trouble {
        Some(Trouble::Source(cause)) => Some(Blocker::new(
            Code::ConfigSource,
            cause,
            "Mend the source, or the config there. It is tried again shortly.",
        )),
        Some(Trouble::Disk(cause)) => Some(Blocker::new(
            Code::Disk,
            cause,
            "Correct the config or the disk. It is tried again shortly.",
        )),
        None if has_anything_to_lose => Some(Blocker::new(
            Code::NoConfig,
            "this node has no config, and it holds etcd data, \
             so it does not take one from just anyone",
            "Give it one through its platform or --config, or in /var/lib/quorumd/config.yaml.",
        )),
        None => None,
    }
}

/// What a node in maintenance mode waits for. `fingerprint` is that of the certificate on its port.
pub fn invitation(fingerprint: &str) -> Blocker {
    let hint = format!(
        "talosctl apply-config --insecure --nodes ADDRESS --file FILE \
         --cert-fingerprint '{fingerprint}'"
    );
    Blocker::new(Code::NoConfig, "this node waits for a config", hint)
}
