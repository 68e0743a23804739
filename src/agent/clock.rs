use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};

use crate::model::Moment;

/// Counts from the agent's start. It runs on through a suspend, so what was seen before one looks as old as it is.
#[derive(Clone, Copy)]
pub struct Clock(Duration);

impl Clock {
    pub fn start() -> Clock {
        Clock(since_boot())
    }

    pub fn now(self) -> Moment {
        Moment(since_boot().saturating_sub(self.0))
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

/// By how many milliseconds another clock is certainly ahead, given what it read between two readings of ours.
pub fn skew(sent: u64, theirs: u64, received: u64) -> i64 {
    theirs.wrapping_sub(theirs.min(received).max(sent)) as i64
}

/// From one second, as etcd's own complaint. Rounded down to a power of ten, so that jitter does not make it news.
pub fn skew_warning(address: IpAddr, skew: i64) -> Option<String> {
    let seconds = 10u64.pow((skew.unsigned_abs() / 1000).checked_ilog10()?);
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
        assert!(warning(0).unwrap().contains("100 s behind") && warning(u64::MAX / 2).is_some());
    }
}
