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

const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Moves the cursor to the start of the line, and erases the line.
const CLEAR_LINE: &str = "\r\x1b[K";

/// A terminal gets one line that changes, and a log gets a line now and then.
struct Meter {
    what: &'static str,
    size: u64,
    done: u64,
    last_shown: Instant,
    is_terminal: bool,
}

impl Meter {
    fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;

        let waited = self.last_shown.elapsed();
        if self.is_terminal && waited >= TERMINAL_INTERVAL {
            self.show("");
        } else if !self.is_terminal && waited >= LOG_INTERVAL {
            self.show("\n");
        }
    }

    fn show(&mut self, ending: &str) {
        // The announced size is only an estimate.
        let size = self.size.max(self.done);
        let percent = self.done.saturating_mul(100).checked_div(size).unwrap_or(0);
        let start = if self.is_terminal { CLEAR_LINE } else { "" };
        write!(
            io::stderr(),
            "{start}{}: {} of {} ({percent}%){ending}",
            self.what,
            readable_size(self.done),
            readable_size(size)
        )
        .ok();
        self.last_shown = Instant::now();
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.show("\n");
    }
}

/// The snapshot's pieces, with progress shown under the label `what` as they are read.
pub fn metered(what: &'static str, snapshot: Snapshot) -> ByteStream {
    let mut meter = Meter {
        what,
        size: snapshot.size,
        done: 0,
        last_shown: Instant::now(),
        is_terminal: io::stderr().is_terminal(),
    };
    let count = move |piece: &bytes::Bytes| meter.advance(piece.len());
    snapshot.pieces.inspect_ok(count).boxed()
}
