//! YAML as Kubernetes reads it. That is version 1.1, in which `0644` is octal and `yes` is true.

use serde_json::{Map, Number, Value as Json};

use super::yaml::{Node, Value};
use crate::model::go_integer;

pub fn typed(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Scalar(text) if node.is_bare => bare(text),
        Value::Scalar(text) => (**text).into(),
        Value::List(items) => items.iter().map(typed).collect(),
        Value::Map(entries) => {
            let pairs = entries
                .iter()
                .map(|entry| (entry.key.to_string(), typed(&entry.node)));
            let mut object: Map<_, _> = pairs.collect();
            // Another order of the keys is no change.
            object.sort_keys();
            object.into()
        }
    }
}

fn bare(text: &str) -> Json {
    match text {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ => number(text).map_or_else(|| text.into(), Json::Number),
    }
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    match go_integer(text) {
        Some(integer) => Some(integer.into()),
        None => Number::from_f64(text.parse().ok()?),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::yaml, *};

    #[test]
    fn scalars_get_the_types_that_kubectl_gives_them() {
        let text = "[0644, 0x1f, -7, 1.5, 1e3, yes, Off, '5', !!str 6, 100m, 1.2.3, .inf, ~]";
        let expected = json!([
            420, 31, -7, 1.5, 1e3, true, false, "5", "6", "100m", "1.2.3", ".inf", null
        ]);
        assert_eq!(typed(&yaml::parse(text, 0).unwrap()[0]), expected);
    }
}
