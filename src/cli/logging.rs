//! The agent's log: to stderr, and into memory for `talosctl logs quorumd`.

use std::io::{self, Write};

use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::ring::Ring;

struct Line(Ring<String>);

/// The formatter hands over one whole line in each call.
impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into_owned());
        io::stderr().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start() -> Ring<String> {
    let kept = Ring::default();
    let ring = kept.clone();
    let format = fmt::layer()
        .with_writer(move || Line(ring.clone()))
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(Targets::new().with_target("quorumd", tracing::Level::INFO))
        .with(format)
        .init();
    kept
}
