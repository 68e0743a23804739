//! Writes to stdout and stderr, without the panic of `println!` on a closed pipe.

use std::io::{self, Write};

use super::error::CliError;
use crate::text::printable;

/// Prints one line on stdout, with its control characters escaped.
pub fn say(line: &str) -> Result<(), CliError> {
    writeln!(io::stdout(), "{}", printable(line)).map_err(CliError::Print)
}

/// Prints text from `render` on stdout. It is already escaped, and has its own line breaks.
pub fn show(text: &str) -> Result<(), CliError> {
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(CliError::Print)
}

/// Prints one line on stderr, with its control characters escaped.
pub fn complain(line: &str) {
    // If stderr fails, there is nowhere left to report that.
    writeln!(io::stderr(), "{}", printable(line)).ok();
}

/// Moves the cursor to the top left, and erases the screen.
pub const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
