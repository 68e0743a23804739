//! Asks a `Deserialize` type whether the value at a path may be shown in a bug report.
//!
//! The type is given a made-up document that has only that path, and what it asks for at the end
//! is the answer. No real document is involved, so the answer holds for an invalid one too.

use std::{fmt::Display, iter};

use serde::{
    Deserialize, Deserializer,
    de::{
        self, DeserializeOwned, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};

/// A value that is read through this type is never shown. It is `None` if absent or null.
#[derive(Deserialize)]
pub struct Hidden(pub Option<String>);

/// Whether `T` reads the value at these keys as plain text. A path has no list indices.
pub fn is_visible<T: DeserializeOwned>(path: &[&str]) -> bool {
    matches!(T::deserialize(Probe { path }), Err(Verdict::Visible))
}

/// It travels as an error, which stops the type from reading on.
#[derive(Debug, thiserror::Error)]
enum Verdict {
    #[error("the value is plain text")]
    Visible,
    #[error("the value is secret or unknown")]
    Hidden,
}

impl de::Error for Verdict {
    fn custom<T: Display>(_cause: T) -> Verdict {
        Verdict::Hidden
    }
}

struct Probe<'a> {
    /// The keys that are still to be followed.
    path: &'a [&'a str],
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Verdict;

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Verdict> {
        Err(Verdict::Hidden)
    }

    fn deserialize_string<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Verdict> {
        if self.path.is_empty() {
            Err(Verdict::Visible)
        } else {
            Err(Verdict::Hidden)
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Verdict> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Verdict> {
        visitor.visit_seq(SeqDeserializer::<_, Verdict>::new(iter::once(self)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Verdict> {
        let Some((key, path)) = self.path.split_first() else {
            return Err(Verdict::Hidden);
        };
        let entry = (*key, Probe { path });
        visitor.visit_map(MapDeserializer::<_, Verdict>::new(iter::once(entry)))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Verdict> {
        self.deserialize_map(visitor)
    }

    // `newtype_struct` is among these, which is what hides a `Hidden`.
    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf
        unit unit_struct newtype_struct tuple tuple_struct enum identifier ignored_any
    }
}

impl IntoDeserializer<'_, Verdict> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::config::Secret;

    #[derive(Deserialize)]
    #[allow(dead_code, reason = "only the type's shape is used")]
    struct Vault {
        name: String,
        labels: BTreeMap<String, String>,
        pin: Secret,
        spares: Vec<Secret>,
        branches: Option<Vec<Vault>>,
    }

    fn is_shown(path: &str) -> bool {
        is_visible::<Vault>(&Vec::from_iter(path.split('.')))
    }

    #[test]
    fn a_new_secret_is_hidden_by_its_type_alone() {
        for path in ["name", "labels.any", "branches.name"] {
            assert!(is_shown(path), "{path}");
        }
        for path in ["pin", "spares", "branches.pin"] {
            assert!(!is_shown(path), "{path}");
        }
    }

    #[test]
    fn a_path_that_the_type_does_not_read_as_text_is_hidden() {
        for path in [
            "other",
            "name.inner",
            "labels",
            "branches",
            "branches.other",
        ] {
            assert!(!is_shown(path), "{path}");
        }
    }
}
