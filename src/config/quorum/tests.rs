//! Reads `QuorumConfig` documents by themselves.

use std::cell::RefCell;

use super::QuorumConfig;
use crate::config::{Problem, deserializer::deserialize, field::Field, redact, yaml};

pub fn read(text: &str) -> Result<QuorumConfig, Problem> {
    let nodes = yaml::parse(text, 0).unwrap();
    let warnings = RefCell::default();
    deserialize(&Field::document(&nodes[0], &warnings))
}

fn error(text: &str) -> String {
    read(text).unwrap_err().to_string()
}

#[test]
fn empty_text_does_not_stand_for_a_section_or_a_required_value() {
    let cases = [
        ("upkeep: ''", "upkeep: must be a mapping of keys to values"),
        (
            "discovery: {srv: ''}",
            "discovery.srv: must be a mapping of keys to values",
        ),
        (
            "discovery: {static: ''}",
            "discovery.static: must be a list",
        ),
        (
            "discovery: {static: [a, '']}",
            "discovery.static[1]: is empty",
        ),
        (
            "discovery: {srv: {domain: ''}}",
            "discovery.srv.domain: is missing",
        ),
        (
            "discovery: {aws: {tags: {}}}",
            "discovery.aws.tags: is missing",
        ),
        (
            "discovery: {aws: {tags: {a: ''}}}",
            "discovery.aws.tags.a: is missing",
        ),
        (
            "snapshots: {s3: {bucket: b, ca: ''}}",
            "snapshots.s3.ca: is missing",
        ),
    ];
    for (text, expected) in cases {
        assert_eq!(error(text), format!("line 1: {expected}"));
    }
}

#[test]
fn external_addresses_are_pairs_of_addresses_that_no_two_nodes_share() {
    let pairs = read("externalAddresses: {10.0.1.11: 203.0.113.7, 'fd00::1': '[2001:db8::1]'}");
    assert_eq!(pairs.unwrap().external_addresses.len(), 2);
    for (pairs, cause) in [
        ("10.0.1.0/24: 203.0.113.7", "10.0.1.0/24 is not a node's IP"),
        (
            "10.0.1.11: a.example.org",
            ".10.0.1.11: a.example.org is not",
        ),
        ("10.0.1.11: 127.0.0.1", "127.0.0.1 is not"),
        ("10.0.1.11: ", "is missing"),
        (
            "10.0.1.11: 203.0.113.7, 10.0.1.12: 203.0.113.7",
            "203.0.113.7 is given twice",
        ),
    ] {
        let error = error(&format!("externalAddresses: {{{pairs}}}"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_bucket_that_cannot_be_in_the_hosts_name_is_refused() {
    for s3 in ["bucket: Backups", "bucket: b, endpoint: 'https://10.0.0.1'"] {
        let text = format!(
            "machine: {{}}\n---\nkind: QuorumConfig\nsnapshots: {{s3: {{addressing: virtual, {s3}}}}}"
        );
        let problem = crate::config::Config::parse(text.as_bytes()).unwrap_err();
        assert_eq!(problem.key, "snapshots.s3.addressing");
    }
}

#[test]
fn an_error_in_encryption_names_the_key_at_fault_and_not_its_value() {
    let cases = [
        (
            "mode: sse-c\n      key: hunter2",
            "line 6: snapshots.s3.encryption.key: must be the base64 of 32 bytes",
        ),
        (
            "mode: sse-kms",
            "line 4: snapshots.s3.encryption.key: is missing",
        ),
        (
            "mode: hunter2",
            "line 5: snapshots.s3.encryption.mode: must be sse-s3, sse-kms or sse-c",
        ),
    ];
    for (keys, expected) in cases {
        let text = format!("snapshots:\n  s3:\n    bucket: b\n    encryption:\n      {keys}");
        assert_eq!(error(&text), expected);
    }
}

#[test]
fn tags_keep_their_order() {
    let quorum = read("discovery: {aws: {tags: {z: 1, a: 2}}}").unwrap();
    let tags = quorum.discovery.aws.unwrap().tags;
    assert_eq!(tags[0], ("z".to_owned(), "1".to_owned()));
    assert_eq!(tags[1], ("a".to_owned(), "2".to_owned()));
}

#[test]
fn a_document_that_is_not_valid_is_redacted_too() {
    let text = "kind: QuorumConfg
size: many
certificates: {unknown: hunter1}
discovery: {hcloud: {labelSelector: [prod], token: hunter2, endpoint: hunter3}}
snapshots: {s3: {bucket: {name: hunter4}, credentials: hunter5}}";
    let redacted = redact::redacted(&yaml::parse(text, 0).unwrap());
    assert!(redacted.contains("many"), "{redacted}");
    assert!(redacted.contains("prod"), "{redacted}");
    assert!(!redacted.contains("hunter"), "{redacted}");
}
