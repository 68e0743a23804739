//! The blocker codes, as serde lists them for `Code`, so that a new one cannot be overlooked.

use quorumd_core::model::Code;
use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

use crate::error::ScenarioError;

/// Every code but `Other`.
pub fn all() -> Vec<Code> {
    let mut names = Vec::new();
    Code::deserialize(VariantNames(&mut names)).expect_err("no value is given");

    let codes: Vec<Code> = names.iter().filter_map(|name| parse(name).ok()).collect();
    assert!(!codes.is_empty(), "serde names no variant of Code");
    codes
}

pub fn parse(word: &str) -> Result<Code, ScenarioError> {
    match serde_json::from_value::<Code>(word.into()) {
        Ok(Code::Other) | Err(_) => Err(ScenarioError::bad_value(word, "a blocker code")),
        Ok(code) => Ok(code),
    }
}

/// A deserializer that gives no value, and notes the variants of the enum that asks it for one.
struct VariantNames<'a>(&'a mut Vec<&'static str>);

impl<'de> Deserializer<'de> for VariantNames<'_> {
    type Error = de::value::Error;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.extend_from_slice(variants);
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
