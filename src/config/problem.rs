//! Errors and warnings about a config, and how much of a value they may quote.

use std::fmt;

use crate::text::printable;

pub const MISSING: &str = "is missing";
pub const EMPTY: &str = "is empty";
pub const MAX_WARNINGS: usize = 100;

/// An error in a config, or a warning about one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problem {
    pub line: Option<usize>,
    /// The dotted path of the key. Empty when the problem is not with one key.
    pub key: String,
    pub cause: String,
}

/// What a reader has to say of a config that it can go on reading.
#[derive(Default)]
pub struct Remarks {
    pub warnings: Vec<Problem>,
    /// Errors in a new config. An earlier release took such a config, so a node that already has
    /// one runs on it, and warns.
    pub refusals: Vec<Problem>,
}

impl Remarks {
    /// In the order of the file. They are part of `status`, so their number is bounded.
    pub fn into_warnings(self) -> Vec<Problem> {
        let mut warnings = self.refusals;
        for refusal in &mut warnings {
            refusal.cause += "; this setting is skipped";
        }
        warnings.extend(self.warnings);
        let left_out = warnings.split_off(warnings.len().min(MAX_WARNINGS));
        warnings.sort_by_key(|warning| warning.line);
        if !left_out.is_empty() {
            warnings.push(Problem::general("there are more warnings than are shown"));
        }
        warnings
    }
}

impl Problem {
    pub fn general(cause: impl Into<String>) -> Problem {
        Problem {
            line: None,
            key: String::new(),
            cause: cause.into(),
        }
    }

    pub fn at_line(line: usize, cause: impl Into<String>) -> Problem {
        Problem {
            line: Some(line),
            ..Problem::general(cause)
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", printable(&self.key))?;
        }
        f.write_str(&printable(&self.cause))
    }
}

/// The cause for a value that does not parse.
pub fn is_not(text: &str, expected: &str) -> String {
    format!("{} is not {expected}", shown(text))
}

/// Text from the config, as a message may quote it. A key or a token in the wrong place must not be
/// echoed, and those have a longer unbroken run of letters and digits than a name, an address or a
/// duration has.
pub fn shown(text: &str) -> String {
    let mut runs = text.split(|character: char| !is_base64(character));
    // What comes before an @ in a URL is a password.
    if text.len() <= 64 && !text.contains('@') && runs.all(is_word) {
        text.to_owned()
    } else {
        format!("({} characters, not shown)", text.chars().count())
    }
}

fn is_base64(character: char) -> bool {
    character.is_ascii_alphanumeric() || "+/=".contains(character)
}

fn is_word(run: &str) -> bool {
    run.len() < 16 || (run.len() < 32 && run.bytes().all(|byte| byte.is_ascii_alphabetic()))
}
