//! The parts from which the `deserialize_with` functions of a `QuorumConfig` are made.
//!
//! Each gives `None` for a value that is absent, null or empty. Their errors quote a value only
//! through [`shown`](super::problem::shown).

use std::{fmt, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, SeqAccess, Visitor},
};

use super::{
    problem::{EMPTY, MISSING, is_not},
    syntax,
    visibility::Hidden,
};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub fn required<T, E: Error>(value: Option<T>) -> Result<T, E> {
    value.ok_or_else(|| E::custom(MISSING))
}

pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let text = Option::<String>::deserialize(input)?;
    Ok(text.filter(|text| !text.is_empty()))
}

/// Text that a bug report leaves out.
pub fn hidden_text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let Hidden(text) = Hidden::deserialize(input)?;
    Ok(text.filter(|text| !text.is_empty()))
}

/// `expected` ends the message "... is not", for text that `parser` refuses.
pub fn parse<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: &str,
    parser: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, D::Error> {
    let Some(text) = text(input)? else {
        return Ok(None);
    };
    parser(&text)
        .map(Some)
        .ok_or_else(|| D::Error::custom(is_not(&text, expected)))
}

/// Like [`parse`], for each item of a list.
pub fn parse_each<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: &'static str,
    parser: fn(&str) -> Option<T>,
) -> Result<Vec<T>, D::Error> {
    input.deserialize_seq(ListOf { expected, parser })
}

struct ListOf<T> {
    expected: &'static str,
    parser: fn(&str) -> Option<T>,
}

impl<'de, T> Visitor<'de> for ListOf<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut parsed = Vec::new();
        while let Some(item) = items.next_element_seed(&self)? {
            parsed.push(item);
        }
        Ok(parsed)
    }
}

/// Parses an item while it is being read, so that an error has the item's line and index.
impl<'de, T> DeserializeSeed<'de> for &ListOf<T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, item: D) -> Result<T, D::Error> {
        parse(item, self.expected, self.parser)?.ok_or_else(|| D::Error::custom(EMPTY))
    }
}

pub fn duration<'de, D: Deserializer<'de>>(
    input: D,
    least: Duration,
) -> Result<Option<Duration>, D::Error> {
    match text(input)? {
        Some(text) => parse_duration(&text, least).map(Some),
        None => Ok(None),
    }
}

/// At least a second. Here `None` is `never`, and a value that is not set gives `default`.
pub fn duration_or_never<'de, D: Deserializer<'de>>(
    input: D,
    default: Duration,
) -> Result<Option<Duration>, D::Error> {
    match text(input)?.as_deref() {
        Some("never") => Ok(None),
        Some(text) => parse_duration(text, Duration::from_secs(1)).map(Some),
        None => Ok(Some(default)),
    }
}

fn parse_duration<E: Error>(text: &str, least: Duration) -> Result<Duration, E> {
    let Ok(duration) = humantime::parse_duration(text) else {
        return Err(E::custom(is_not(
            text,
            "a duration such as 90s, 5m or 720h",
        )));
    };
    if duration < least {
        return Err(E::custom(format!("must be at least {least:?}")));
    }
    if duration > CENTURY {
        return Err(E::custom("must be at most 100 years"));
    }
    Ok(duration)
}

pub fn region<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parse(input, "a region's name", syntax::region)
}

pub fn base_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    checked_url(text(input)?)
}

/// A URL that a bug report leaves out.
pub fn hidden_base_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    checked_url(hidden_text(input)?)
}

fn checked_url<E: Error>(text: Option<String>) -> Result<Option<String>, E> {
    match text {
        Some(text) => syntax::parse_base_url(&text).map(Some).map_err(E::custom),
        None => Ok(None),
    }
}
