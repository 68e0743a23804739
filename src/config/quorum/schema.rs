//! Holds `machine-config/quorumconfig.schema.json` to the types, and the reader to the schema.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{QuorumConfig, tests::read};
use crate::config::{Config, Secret, visibility::is_visible};

impl JsonSchema for Secret {
    fn schema_name() -> Cow<'static, str> {
        "Secret".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

fn schema() -> Value {
    let mut settings = SchemaSettings::default();
    settings.inline_subschemas = true;
    let generator = settings.into_generator();
    generator.into_root_schema_for::<QuorumConfig>().to_value()
}

/// The document, or a key at any depth in it.
struct Part {
    path: Vec<String>,
    schema: Value,
}

fn parts() -> Vec<Part> {
    let mut parts = Vec::new();
    let mut pending = vec![Part {
        path: Vec::new(),
        schema: schema(),
    }];
    while let Some(part) = pending.pop() {
        for (key, inner) in part.schema["properties"].as_object().into_iter().flatten() {
            let mut path = part.path.clone();
            path.push(key.clone());
            pending.push(Part {
                path,
                schema: inner.clone(),
            });
        }
        parts.push(part);
    }
    parts
}

/// A document with one value in it, and the keys that are required beside it.
fn document_with(path: &[String], value: Value) -> Value {
    let mut document = path
        .iter()
        .rev()
        .fold(value, |inner, key| json!({key: inner}));
    if let Some(s3) = document.pointer_mut("/snapshots/s3") {
        s3["bucket"] = "b".into();
    }
    if let Some(aws) = document.pointer_mut("/discovery/aws") {
        aws["tags"] = json!({"cluster": "prod"});
    }
    document["kind"] = "QuorumConfig".into();
    document
}

#[test]
fn the_checked_in_schema_is_the_generated_one() {
    let generated = format!("{:#}\n", schema());
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/machine-config/quorumconfig.schema.json"
    );
    if std::env::var_os("REWRITE_SCHEMA").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == generated,
        "run: REWRITE_SCHEMA=1 cargo test --lib schema"
    );
}

/// The reader lists a section's keys when it meets one that it does not know.
#[test]
fn the_reader_has_exactly_the_schemas_keys() {
    let mut sections = 0;
    for Part { path, schema } in parts() {
        let Some(properties) = schema["properties"].as_object() else {
            continue;
        };
        let probe = document_with(&path, json!({"zzzzzz": 1}));
        let problem = Config::parse(format!("machine: {{}}\n---\n{probe}").as_bytes()).unwrap_err();

        let keys = Vec::from_iter(properties.keys().map(String::as_str)).join(", ");
        assert_eq!(
            problem.cause,
            format!("unknown key; the keys here are {keys}"),
            "{path:?}"
        );
        sections += 1;
    }
    assert_eq!(sections, 15);
}

#[test]
fn a_null_or_empty_value_has_the_schemas_default() {
    for Part { path, schema } in parts() {
        let Some(default) = schema.get("default") else {
            continue;
        };
        let read_as = |value: Value| read(&document_with(&path, value).to_string()).unwrap();
        assert_eq!(read_as(Value::Null), read_as(default.clone()), "{path:?}");
        assert_eq!(read_as(json!("")), read_as(default.clone()), "{path:?}");
    }
}

#[test]
fn a_bug_report_hides_exactly_these_keys() {
    let mut hidden = Vec::new();
    for Part { path, schema } in parts() {
        let is_mapping = schema.get("additionalProperties").is_some();
        let keys = Vec::from_iter(path.iter().map(String::as_str));
        if !is_mapping && !is_visible::<QuorumConfig>(&keys) {
            hidden.push(keys.join("."));
        }
    }
    hidden.sort();

    let expected = [
        "discovery.hcloud.endpoint",
        "discovery.hcloud.token",
        "snapshots.s3.ca",
        "snapshots.s3.credentials.accessKeyId",
        "snapshots.s3.credentials.secretAccessKey",
        "snapshots.s3.credentials.sessionToken",
        "snapshots.s3.encryption.key",
    ];
    assert_eq!(hidden, expected);
}
