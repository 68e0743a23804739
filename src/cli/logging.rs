//! The agent's log: to stderr, and into memory for `talosctl logs quorumd`.

use std::io::{self, Write};

use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::ring::Ring;

/// Copies each line to the ring on its way to stderr.
struct Tee(Ring<String>);

impl Write for Tee {
    /// The formatter hands over one whole line in each call.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into_owned());
        io::stderr().write_all(line)?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sets up the process's logger, and returns the ring that keeps its latest lines.
pub fn start() -> Ring<String> {
    let lines = Ring::default();
    let written = lines.clone();
    let format = fmt::layer()
        .with_writer(move || Tee(written.clone()))
        .with_target(false)
        .log_internal_errors(false);

    tracing_subscriber::registry()
        .with(Targets::new().with_target("quorumd", tracing::Level::INFO))
        .with(format)
        .init();
    lines
}
