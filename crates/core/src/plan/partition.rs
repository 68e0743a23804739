//! When the state partition may be made anew, which destroys all that is on it.
//!
//! A disk is plain until its node has a config. If that asks for encryption, the agent leaves a
//! request in memory and restarts userspace. The unit that unlocks the partition then encrypts it,
//! and the next agent stores the config.

use crate::model::{Ballot, Role};

/// What the start of the partition says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Anything that is neither of the others, however damaged.
    Plain,
    Encrypted,
    /// Its encryption was begun, so it holds nothing.
    Unfinished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    UseAsItIs,
    Unlock,
    Encrypt,
    /// Deletes the partition and reboots, so that the node starts as a new one does.
    StartOver,
}

/// Whether an agent that has no config may ask for its partition to be encrypted.
pub fn may_ask(role: &Role, has_anything_to_lose: bool) -> bool {
    let is_unbound = match role {
        Role::Fresh { promised, attempt } => *promised == Ballot::default() && attempt.is_none(),
        Role::Outsider { .. } | Role::Member(_) | Role::Retired { .. } => false,
    };
    is_unbound && !has_anything_to_lose
}

/// `is_condemned` says that the kernel's command line names this very partition to be erased. A
/// partition that only stays locked is tried again for ever.
pub fn action(content: Content, is_asked_for: bool, is_condemned: bool) -> Action {
    match content {
        _ if is_asked_for => Action::Encrypt,
        Content::Plain => Action::UseAsItIs,
        Content::Encrypted if is_condemned => Action::StartOver,
        Content::Encrypted => Action::Unlock,
        Content::Unfinished => Action::StartOver,
    }
}
