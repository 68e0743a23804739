//! Lets serde read from a [`Field`], so that an error has the field's line and key.
//!
//! Two things differ from the usual formats:
//!
//! - Every scalar arrives as text, whatever it looks like. A field that is no string names a
//!   function that parses it, with `deserialize_with`.
//! - A struct is given each of its keys, even one that the document lacks. The field's function
//!   supplies the default, for an absent, a null and an empty value alike, and `#[serde(default)]`
//!   has no effect.

use std::{fmt::Display, vec};

use serde::{
    Deserializer,
    de::{
        self, DeserializeOwned, DeserializeSeed, Expected, MapAccess, SeqAccess, Unexpected,
        Visitor, value::StrDeserializer,
    },
    forward_to_deserialize_any,
};

use super::{
    field::Field,
    problem::{MISSING, Problem},
};

pub fn deserialize<T: DeserializeOwned>(field: &Field) -> Result<T, Problem> {
    T::deserialize(field).map_err(|problem| locate(problem, field))
}

/// The error for one key of the mapping that is being read, from a check of several keys.
pub fn error_at_key<E: de::Error>(key: &'static str, cause: &str) -> E {
    // serde has no error with both a key and a cause. `Problem::invalid_value` unpacks this one.
    E::invalid_value(Unexpected::Other(key), &cause)
}

/// These problems have no line until [`locate`] gives them one. serde's own messages would quote
/// the value, which may be a secret.
impl de::Error for Problem {
    fn custom<T: Display>(cause: T) -> Problem {
        Problem::general(cause.to_string())
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Problem {
        Problem::general(format!("must be {expected}"))
    }

    fn invalid_value(unexpected: Unexpected, expected: &dyn Expected) -> Problem {
        match unexpected {
            Unexpected::Other(key) => Problem {
                line: None,
                key: key.to_owned(),
                cause: expected.to_string(),
            },
            _ => Problem::general(format!("must be {expected}")),
        }
    }
}

/// Places a problem at the field that was being read, unless a field inside it already has it.
fn locate(problem: Problem, field: &Field) -> Problem {
    if problem.line.is_some() {
        return problem;
    }
    if problem.key.is_empty() {
        return field.problem(problem.cause);
    }
    match field.get(&problem.key) {
        Ok(inner) => inner.problem(problem.cause),
        Err(not_a_mapping) => not_a_mapping,
    }
}

impl<'de> Deserializer<'de> for &Field<'_> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if !self.is_present() {
            return Err(self.problem(MISSING));
        }
        visitor.visit_str(self.text()?.unwrap_or_default())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.is_present() {
            visitor.visit_some(self)
        } else {
            visitor.visit_none()
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Problem> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_seq(Items(self.items()?.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_map(Entries::new(self.entries()?))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        self.refuse_other_keys(keys)?;

        let mut entries = Vec::new();
        for key in keys {
            entries.push((*key, self.get(key)?));
        }
        visitor.visit_map(Entries::new(entries))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        unit unit_struct tuple tuple_struct enum identifier ignored_any
    }
}

struct Items<'a>(vec::IntoIter<Field<'a>>);

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        let Some(item) = self.0.next() else {
            return Ok(None);
        };
        seed.deserialize(&item)
            .map(Some)
            .map_err(|problem| locate(problem, &item))
    }
}

struct Entries<'a> {
    rest: vec::IntoIter<(&'a str, Field<'a>)>,
    /// The value of the key that was read last.
    value: Option<Field<'a>>,
}

impl<'a> Entries<'a> {
    fn new(entries: Vec<(&'a str, Field<'a>)>) -> Entries<'a> {
        Entries {
            rest: entries.into_iter(),
            value: None,
        }
    }
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        let Some((key, value)) = self.rest.next() else {
            return Ok(None);
        };
        let key = seed
            .deserialize(StrDeserializer::<Problem>::new(key))
            .map_err(|problem| locate(problem, &value))?;
        self.value = Some(value);
        Ok(Some(key))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        let value = self
            .value
            .take()
            .expect("serde reads a key before its value");
        seed.deserialize(&value)
            .map_err(|problem| locate(problem, &value))
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::BTreeMap};

    use serde::Deserialize;

    use super::*;
    use crate::config::{Secret, yaml};

    #[derive(Debug, PartialEq, Deserialize)]
    struct Fleet {
        name: Option<String>,
        servers: Vec<Server>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Server {
        host: String,
        labels: BTreeMap<String, String>,
        login: Option<Secret>,
    }

    fn read<T: DeserializeOwned>(text: &str) -> Result<T, Problem> {
        let nodes = yaml::parse(text, 0).unwrap();
        let warnings = RefCell::default();
        deserialize(&Field::document(&nodes[0], &warnings))
    }

    #[test]
    fn scalars_are_text_and_absent_collections_are_empty() {
        let expected = Fleet {
            name: None,
            servers: vec![Server {
                host: "007".to_owned(),
                labels: BTreeMap::new(),
                login: Secret::new("true"),
            }],
        };
        assert_eq!(
            read::<Fleet>("name: ~\nservers: [{host: 007, login: true}]"),
            Ok(expected)
        );
    }

    #[test]
    fn a_nested_error_has_its_own_line_and_path() {
        let cases = [
            ("labels: {}", "line 3: servers[1].host: is missing"),
            ("labels: {}\n  host:", "line 4: servers[1].host: is missing"),
            (
                "host: b\n  labels:\n    rack: [1]",
                "line 5: servers[1].labels.rack: must be a single value, not a list or a mapping",
            ),
            (
                "host: b\n  lables: {}",
                "line 4: servers[1].lables: unknown key; did you mean labels?",
            ),
            (
                "host: b\n  zone:",
                "line 4: servers[1].zone: unknown key; the keys here are host, labels, login",
            ),
            (
                "host: b\n  login: hunter two",
                "line 4: servers[1].login: must be ASCII without spaces, and at most 8 KiB",
            ),
        ];
        for (server, expected) in cases {
            let text = format!("servers:\n- host: a\n- {server}");
            assert_eq!(read::<Fleet>(&text).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn the_errors_of_serde_itself_do_not_quote_the_value() {
        let problems = [
            read::<u8>("hunter2").unwrap_err(),
            read::<bool>("hunter2").unwrap_err(),
            read::<char>("hunter2").unwrap_err(),
            read::<Fleet>("hunter2").unwrap_err(),
        ];
        for problem in problems {
            assert_eq!(problem.line, Some(1));
            assert!(!problem.to_string().contains("hunter2"), "{problem}");
        }
    }
}
