//! How long a call, a turn and an intent may last.

use std::time::Duration;

/// How long a call that got no answer may still take effect. etcd gives up on a proposal after 7 s.
pub(super) const CALL_LIFETIME: Duration = Duration::from_secs(15);
/// How long after asking for the turn an agent may act under it.
pub(super) const TURN_LIFETIME: Duration = Duration::from_secs(10);
/// How long an intent stands before others clear it. A holder that has not ended it by then is dead
/// or cut off, and its last call is over.
pub(super) const INTENT_LIFETIME: Duration = TURN_LIFETIME.saturating_add(CALL_LIFETIME);
