//! The agent's monotonic clock, and the skew between its wall clock and those of other nodes.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};

use crate::model::Moment;

/// Counts from the agent's start. It runs on through a suspend, so what was seen before one looks
/// as old as it is.
#[derive(Clone, Copy)]
pub struct Clock {
    /// The time since boot at which the agent started.
    started: Duration,
}

impl Clock {
    pub fn start() -> Clock {
        Clock {
            started: since_boot(),
        }
    }

    pub fn now(self) -> Moment {
        Moment(since_boot().saturating_sub(self.started))
    }

    pub async fn reaches(self, moment: Moment) {
        tokio::time::sleep(moment.since(self.now())).await;
    }
}

fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

/// The wall clock, in milliseconds since 1970.
pub fn wall_millis() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// The day in UTC, such as `2030-01-31`.
pub fn date(at: SystemTime) -> String {
    time::OffsetDateTime::from(at).date().to_string()
}

/// By how many milliseconds another clock is certainly ahead, given what it read between two
/// readings of ours.
pub fn skew(sent: u64, theirs: u64, received: u64) -> i64 {
    // Not `clamp`, which would panic if our clock stepped back between the two readings.
    let nearest_of_ours = theirs.min(received).max(sent);
    theirs.wrapping_sub(nearest_of_ours) as i64
}

/// A warning for a skew of a second or more, which is where etcd complains too. The figure is
/// rounded down to a power of ten, so that jitter does not change the text.
pub fn skew_warning(address: IpAddr, skew: i64) -> Option<String> {
    let whole_seconds = skew.unsigned_abs() / 1000;
    let seconds = 10u64.pow(whole_seconds.checked_ilog10()?);
    let side = if skew > 0 { "ahead of" } else { "behind" };
    Some(format!(
        "the clock of {address} is at least {seconds} s {side} this node's"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_not_skew() {
        let warning = |theirs| skew_warning([10, 0, 0, 2].into(), skew(500_000, theirs, 501_900));
        assert_eq!([499_500, 501_900, 502_500].map(warning), [None, None, None]);
        assert_eq!(
            warning(505_000).unwrap(),
            "the clock of 10.0.0.2 is at least 1 s ahead of this node's"
        );
        assert!(warning(0).unwrap().contains("100 s behind"));
        assert!(warning(u64::MAX / 2).is_some());
    }
}
