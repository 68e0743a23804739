//! The pause before another attempt at something that keeps failing.

use std::time::Duration;

/// A pause that doubles with each failure, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Backoff {
        Backoff {
            first,
            longest,
            next: first,
        }
    }

    /// Counts a failure, and returns how long to wait after it.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next.min(self.longest);
        self.next = pause.saturating_mul(2);
        pause
    }

    /// For a server that has asked for a pause. The limit still holds.
    pub fn raise_to(&mut self, pause: Duration) {
        self.next = self.next.max(pause);
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_over_after_a_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        let seconds = [(); 5].map(|()| backoff.next_pause().as_secs());
        assert_eq!(seconds, [1, 2, 4, 5, 5]);

        backoff.reset();
        assert_eq!(backoff.next_pause().as_secs(), 1);
    }

    #[test]
    fn a_server_can_lengthen_the_pause_but_not_past_the_limit() {
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
        backoff.raise_to(Duration::from_secs(1));
        assert_eq!(backoff.next_pause().as_secs(), 2);
        backoff.raise_to(Duration::from_secs(30));
        assert_eq!(backoff.next_pause().as_secs(), 30);
        backoff.raise_to(Duration::MAX);
        assert_eq!(backoff.next_pause().as_secs(), 60);
    }
}
