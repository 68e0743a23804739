//! CA files as companies hand them out.

use std::time::{Duration, SystemTime};

use lab::Ca;
use rcgen::{KeyPair, date_time_ymd};

use super::*;

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn valid(key: &KeyPair, name: &str, parent: Option<&Ca>, from: i32, until: i32) -> Ca {
    Ca::of_key(key, name, parent, |params| {
        params.not_before = date_time_ymd(from, 1, 1);
        params.not_after = date_time_ymd(until, 1, 1);
        params.use_authority_key_identifier_extension = true;
    })
}

/// The file has the first CA's key.
fn load(own: &Ca, file: &[&Ca]) -> Authority {
    let file: String = file.iter().map(|ca| &*ca.0.crt).collect();
    Authority::from_pem(file.as_bytes(), own.0.key.as_bytes()).unwrap()
}

fn served(ca: &Authority) -> Identity {
    let leaf = Leaf::client(&[], Duration::from_secs(60));
    ca.new_identity(&leaf, SystemTime::now()).unwrap()
}

#[test]
fn a_ca_is_valid_through_all_its_renewals_and_keeps_the_name_that_comes_first() {
    let key = new_key();
    let old = valid(&key, "etcd", None, 2000, 2100);
    let post_dated = valid(&key, "etcd", None, 2099, 2200);
    let renamed = valid(&key, "other", None, 2000, 2300);
    let ca = load(&old, &[&old, &post_dated, &renamed]);
    assert!(ca.is_valid_at(SystemTime::now()));
    assert_eq!(ca.not_after, SystemTime::from(date_time_ymd(2200, 1, 1)));

    let identity = served(&ca);
    let issuer = encoding::parse(&identity.chain[0])
        .unwrap()
        .issuer()
        .to_string();
    assert_eq!((issuer.as_str(), identity.chain.len()), ("O=etcd", 1));
}

#[test]
fn the_chain_has_each_version_of_a_parent_and_a_roots_successor_but_no_root() {
    let root = valid(&new_key(), "root", None, 2000, 2100);
    let successor = valid(&new_key(), "root", Some(&root), 2000, 2100);
    let policy_key = new_key();
    let expired = valid(&policy_key, "policy", Some(&successor), 2000, 2001);
    let renewed = valid(&policy_key, "policy", Some(&successor), 2000, 2100);
    let own = valid(&new_key(), "etcd", Some(&renewed), 2000, 2100);
    let stranger = valid(&new_key(), "other", Some(&root), 2000, 2100);

    let ca = load(
        &own,
        &[&root, &stranger, &successor, &expired, &renewed, &own],
    );
    let expected = [&own, &expired, &renewed, &successor].map(|ca| &*ca.0.crt);
    assert_eq!(to_pem(&served(&ca).chain[1..]), expected.concat());
}

#[test]
fn blank_lines_are_passed_over_and_an_encrypted_key_is_named() {
    let Ca(pair) = valid(&new_key(), "etcd", None, 2000, 2100);
    let spaced = |pem: &str| pem.replace('\n', "\r\n\r\n").into_bytes();
    Authority::from_pem(&spaced(&pair.crt), &spaced(&pair.key)).unwrap();

    let encrypted = pair.key.replace("PRIVATE", "ENCRYPTED PRIVATE");
    let error = Authority::from_pem(pair.crt.as_bytes(), encrypted.as_bytes()).unwrap_err();
    assert!(matches!(error, PkiError::EncryptedKey));
}
