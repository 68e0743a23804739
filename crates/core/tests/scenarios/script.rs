//! The text of a scenario: its lines, and the values that commands and expectations share.

use std::time::Duration;

use quorumd_core::model::Version;

use crate::error::ScenarioError;

const INDENT: &str = "   ";

#[derive(Clone, PartialEq)]
pub struct Line {
    pub number: usize,
    pub text: String,
    /// The indented line under an expectation.
    pub message: Option<String>,
}

pub enum Kind<'a> {
    /// A comment or a blank line.
    Remark,
    Command(&'a str),
    Expectation(&'a str),
}

impl Line {
    pub fn kind(&self) -> Kind<'_> {
        let text = self.text.trim();
        if text.is_empty() || text.starts_with('#') {
            return Kind::Remark;
        }
        match text.strip_prefix("=>") {
            Some(expectation) => Kind::Expectation(expectation),
            None => Kind::Command(text),
        }
    }

    fn can_take_message(&self) -> bool {
        matches!(self.kind(), Kind::Expectation(_)) && self.message.is_none()
    }
}

pub fn parse(source: &str) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for (index, text) in source.lines().enumerate() {
        if text.starts_with(INDENT)
            && let Some(above) = lines.last_mut()
            && above.can_take_message()
        {
            above.message = Some(text.trim().to_owned());
            continue;
        }
        lines.push(Line {
            number: index + 1,
            text: text.to_owned(),
            message: None,
        });
    }
    lines
}

pub fn render(lines: &[Line]) -> String {
    let mut source = String::new();
    for line in lines {
        source += &format!("{}\n", line.text);
        if let Some(message) = &line.message {
            source += &format!("{INDENT}{message}\n");
        }
    }
    source
}

/// The words of a command or an expectation. Commas and colons are only for the reader.
pub fn words(text: &str) -> Vec<&str> {
    text.split_whitespace()
        .map(|word| word.trim_end_matches([',', ':']))
        .collect()
}

/// The 3 of `n3`.
pub fn node_number(word: &str) -> Option<u8> {
    word.strip_prefix('n')?.parse().ok()
}

pub fn duration(word: &str) -> Result<Duration, ScenarioError> {
    for (unit, seconds) in [('s', 1), ('m', 60)] {
        if let Some(digits) = word.strip_suffix(unit)
            && let Ok(count) = digits.parse::<u64>()
        {
            return Ok(Duration::from_secs(count * seconds));
        }
    }
    Err(ScenarioError::bad_value(word, "a time such as 10s or 5m"))
}

pub fn version(word: &str) -> Result<Version, ScenarioError> {
    Version::parse(word).ok_or_else(|| ScenarioError::bad_value(word, "a version such as 3.5.30"))
}

/// A flag's name and its value.
pub fn flag(word: &str) -> Result<(&str, &str), ScenarioError> {
    word.split_once('=')
        .ok_or_else(|| ScenarioError::bad_value(word, "a flag such as snapshot-count=5000"))
}
