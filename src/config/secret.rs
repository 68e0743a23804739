//! A token or a key, which no message, log or bug report shows.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Error};

use super::values;

const MAX_LENGTH: usize = 8192;

/// Text that fits an HTTP header, and is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: &str) -> Option<Secret> {
        let text = text.trim();
        let fits_header = (1..=MAX_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_graphic());
        fits_header.then(|| Secret(text.to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Reads a secret that may be absent or empty.
    pub(super) fn optional<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Option<Secret>, D::Error> {
        let Some(text) = values::hidden_text(input)? else {
            return Ok(None);
        };
        Secret::new(&text)
            .map(Some)
            .ok_or_else(|| D::Error::custom("must be ASCII without spaces, and at most 8 KiB"))
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Secret, D::Error> {
        values::required(Secret::optional(input)?)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
