//! One entry to every parser of outside text, for `make fuzz`. `tests/fuzz/cases` holds its seeds and whatever it has found.

use std::{sync::LazyLock, time::SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    cloud::http::error_code,
    config::{Config, metadata},
    host::render,
    pki::{self, Algorithm, PemPair},
    platform::{Cmdline, UserData},
};

/// A fuzzer cannot make up a CA, and would never get past one.
static CA: LazyLock<PemPair> =
    LazyLock::new(|| pki::new_ca("fuzz", Algorithm::Ed25519, SystemTime::now()).expect("a CA"));

/// Panics if a parser does, or if what one gives could escape from where it is written.
pub fn parse(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let with_cas = text
        .replace("CRT", &BASE64_STANDARD.encode(&CA.certificate))
        .replace("KEY", &BASE64_STANDARD.encode(&CA.key));
    let config = Config::parse(with_cas.as_bytes());
    for message in config.as_ref().map_or_else(
        |problem| vec![problem.clone()],
        |config| config.warnings.clone(),
    ) {
        assert!(
            !message.to_string().contains(char::is_control),
            "{message:?}"
        );
    }
    let files = render(
        &config.map(|config| config.network).unwrap_or_default(),
        &metadata::network(input).unwrap_or_default(),
    );
    for (name, content) in files {
        assert!(
            name.matches('/').count() == 1 && !content.contains(['\\', '%', '\r']),
            "{name}: {content}"
        );
        let is_ours = |line: &str| {
            line.split_once('=')
                .map_or(line.trim_matches(['[', ']']), |it| it.0)
                .bytes()
                .all(|it| it.is_ascii_alphanumeric())
        };
        assert!(content.lines().all(is_ours), "{content}");
    }
    _ = (
        metadata::hostname(input),
        UserData::parse(input.to_vec()),
        error_code(&text),
    );
    _ = (
        Cmdline::parse(&text).get(&["talos.config"]),
        pki::certificates(input),
        pki::Authority::from_pem(input, input),
        pki::private_key(input),
    );
}

#[cfg(test)]
#[test]
fn every_kept_case_passes() {
    let cases =
        crate::disk::entries(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/cases").as_ref())
            .unwrap();
    assert!(cases.len() >= 7);
    cases
        .iter()
        .for_each(|case| parse(&std::fs::read(case).unwrap()));
}
