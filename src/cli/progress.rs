//! Shows on stderr how far a transfer has come.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, TryStreamExt};

use crate::{
    backup::{ByteStream, Snapshot},
    model::readable_size,
};

struct Meter {
    what: &'static str,
    size: u64,
    done: u64,
    shown: Instant,
    is_terminal: bool,
}

impl Meter {
    fn show(&mut self, ending: &str) {
        let (size, start) = (
            self.size.max(self.done),
            if self.is_terminal { "\r\x1b[K" } else { "" },
        );
        let percent = (self.done.saturating_mul(100))
            .checked_div(size)
            .unwrap_or(0);
        write!(
            io::stderr(),
            "{start}{}: {} of {} ({percent}%){ending}",
            self.what,
            readable_size(self.done),
            readable_size(size)
        )
        .ok();
        self.shown = Instant::now();
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.show("\n");
    }
}

/// A terminal gets one line that changes, and a log gets a line now and then.
pub fn metered(what: &'static str, Snapshot { size, pieces }: Snapshot) -> ByteStream {
    let mut meter = Meter {
        what,
        size,
        done: 0,
        shown: Instant::now(),
        is_terminal: io::stderr().is_terminal(),
    };
    let (pause, ending) = if meter.is_terminal {
        (Duration::from_millis(100), "")
    } else {
        (Duration::from_secs(5), "\n")
    };
    let count = move |piece: &bytes::Bytes| {
        meter.done += piece.len() as u64;
        if meter.shown.elapsed() >= pause {
            meter.show(ending);
        }
    };
    pieces.inspect_ok(count).boxed()
}
