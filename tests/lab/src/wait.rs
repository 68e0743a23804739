use std::{
    thread::sleep,
    time::{Duration, Instant},
};

/// A check's result, with what it saw instead when it fails.
pub type Checked<T = ()> = Result<T, String>;

/// Far more than anything needs, so that a slow machine is not a failure.
const PATIENCE: Duration = Duration::from_secs(120);
const STEP: Duration = Duration::from_millis(100);

pub fn ensure(holds: bool, seen: impl std::fmt::Debug) -> Checked {
    if holds {
        Ok(())
    } else {
        Err(format!("{seen:?}"))
    }
}

pub fn within<T>(limit: Duration, mut check: impl FnMut() -> Checked<T>) -> Checked<T> {
    let started = Instant::now();
    loop {
        match check() {
            Err(_) if started.elapsed() < limit => sleep(STEP),
            result => return result,
        }
    }
}

#[track_caller]
pub fn eventually<T>(what: &str, check: impl FnMut() -> Checked<T>) -> T {
    match within(PATIENCE, check) {
        Ok(value) => value,
        Err(seen) => panic!("never happened: {what}; last seen: {seen}"),
    }
}

/// Panics if the check fails at any time in so many seconds. For things that must not happen, where
/// there is no event to wait for.
#[track_caller]
pub fn throughout(what: &str, seconds: u64, mut check: impl FnMut() -> Checked) {
    if let Ok(seen) = within(Duration::from_secs(seconds), || {
        check().err().ok_or_else(String::new)
    }) {
        panic!("did not hold: {what}; seen: {seen}");
    }
}
