use std::time::{Duration, SystemTime};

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
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The wall clock, in milliseconds since 1970.
pub fn wall_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}
