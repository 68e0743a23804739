//! The entries to the parsers of outside input, for `make fuzz`. `tests/fuzz/cases` holds its seeds
//! and whatever it has found.

use std::{
    io::{self, Cursor},
    sync::LazyLock,
    time::SystemTime,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{FutureExt, StreamExt, stream};

use crate::{
    bundle::{Bundle, Head},
    cloud::http::error_code,
    config::{Config, metadata},
    etcd::{Backend, wal},
    host::{nftables, render},
    model::fnv,
    net::{Nic, merge},
    pki::{self, Algorithm, PemPair, SigningKey},
    platform::{Cmdline, UserData},
};

/// A fuzzer cannot make up a CA, and would never get past one.
static CA: LazyLock<PemPair> =
    LazyLock::new(|| pki::new_ca("fuzz", Algorithm::Ed25519, SystemTime::now()).expect("a CA"));

/// Panics if it does, or if what it gives could escape from where it is written.
type Parser = fn(&[u8]);

/// Peers' reports have theirs beside the planner's proofs.
pub const PARSERS: [(&str, Parser); 4] = [
    ("settings", parse_settings),
    ("wal", parse_wal),
    ("database", parse_database),
    ("bundle", parse_bundle),
];

fn parse_settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    parse_config_and_network(input, &text);
    parse_platform_input(input, &text);
    parse_pem(input);
}

fn parse_config_and_network(input: &[u8], text: &str) {
    let with_cas = text
        .replace("CRT", &BASE64_STANDARD.encode(&CA.certificate))
        .replace("KEY", &BASE64_STANDARD.encode(&CA.key));
    let config = Config::parse(with_cas.as_bytes());
    let problems = match &config {
        Ok(config) => config.warnings.clone(),
        Err(problem) => vec![problem.clone()],
    };
    for problem in problems {
        let message = problem.to_string();
        assert!(!message.contains(char::is_control), "{message:?}");
    }

    if let Ok(config) = &config {
        let script = nftables::script(&config.firewall, &[]);
        assert_eq!(script.matches('{').count(), script.matches('}').count());
    }

    let configured = config.map(|config| config.network).unwrap_or_default();
    let (from_metadata, _) = metadata::network(input);
    let cmdline = Cmdline::parse(text);
    let (from_kernel, _) = metadata::kernel_network(|key| cmdline.all(&[key]));
    let nic = Nic {
        name: "eth0".to_owned(),
        macs: vec!["02:00:00:00:00:01".to_owned()],
        ..Nic::default()
    };
    let merged = merge(&[&from_kernel, &from_metadata, &configured], &[nic]);
    for (name, content) in render(&merged) {
        assert_eq!(name.matches('/').count(), 1, "{name}");
        assert!(!content.contains(['\\', '%', '\r']), "{name}: {content}");
        assert!(content.lines().all(has_plain_key), "{content}");
    }
}

/// Whether a line of a networkd file names its key, or its section, in letters and digits alone.
fn has_plain_key(line: &str) -> bool {
    let key = match line.split_once('=') {
        Some((key, _)) => key,
        None => line.trim_matches(['[', ']']),
    };
    key.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

fn parse_platform_input(input: &[u8], text: &str) {
    let _ = metadata::hostname(input);
    let _ = UserData::parse(input.to_vec());
    let _ = error_code(text);
    let _ = Cmdline::parse(text).get(&["talos.config"]);
}

fn parse_pem(input: &[u8]) {
    let _ = pki::certificates(input);
    let _ = pki::Authority::from_pem(input, input);
    let _ = pki::private_key(input);
}

/// Reading from memory cannot fail, so an error would mean that damage was taken for a disk's
/// fault.
fn parse_wal(input: &[u8]) {
    wal::scan(Cursor::new(input)).expect("a scan");
    wal::last_commit(Cursor::new(input)).expect("a search for the commit index");
    wal::last_v2_entry(Cursor::new(input)).expect("a search for v2 requests");
}

fn parse_database(input: &[u8]) {
    let database = with_meta_checksum(input);
    let Some(backend) = Backend::of(&database) else {
        return;
    };
    assert!(backend.length <= database.len() as u64);
    backend.cluster_release();
    backend.storage_release();
    backend.is_downgrading();
    backend.applied_index();
    backend.last_revision();
    backend.learners();
}

/// A fuzzer cannot make up the checksum of bbolt's first meta page, and would never get past it.
fn with_meta_checksum(input: &[u8]) -> Vec<u8> {
    let mut database = input.to_vec();
    if database.len() >= 80 {
        let checksum = fnv(&database[16..72]);
        database[72..80].copy_from_slice(&checksum.to_ne_bytes());
    }
    database
}

/// A fuzzer can make up neither a signature nor a tar's checksums, so the input is also signed as a
/// bare manifest.
fn parse_bundle(input: &[u8]) {
    static KEY: LazyLock<SigningKey> =
        LazyLock::new(|| SigningKey::parse(CA.key.as_bytes()).expect("a key"));
    let signed = Head {
        manifest: input.to_vec(),
        signature: KEY.sign(input),
    };
    if let Err(error) = signed.accept(&[KEY.public()], 224 << 20) {
        let message = error.to_string();
        assert!(!message.contains(char::is_control), "{message:?}");
    }

    let pieces = stream::iter([Ok(input.to_vec().into())]).boxed();
    let unpacking = async {
        let bundle = Bundle::read(pieces).await?;
        let manifest = bundle.head.unverified()?;
        bundle.unpack(&manifest, &mut io::sink()).await
    };
    let _ = unpacking.now_or_never().expect("nothing is waited for");
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;
    use crate::{
        disk,
        model::{ClusterId, MemberId, Release, Revision},
    };

    const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/cases");

    fn case(name: &str) -> Vec<u8> {
        fs::read(Path::new(CASES).join(name)).unwrap()
    }

    #[test]
    fn every_kept_case_passes() {
        let cases = disk::entries(Path::new(CASES)).unwrap();
        assert!(cases.len() >= 9);
        for path in cases {
            let case = fs::read(path).unwrap();
            PARSERS.iter().for_each(|(_, parse)| parse(&case));
        }
    }

    #[test]
    fn the_wal_seed_reaches_every_kind_of_record() {
        let seed = case("wal");
        let segment = wal::scan(Cursor::new(&seed)).unwrap();
        let identity = wal::Identity {
            cluster: ClusterId(7),
            member: MemberId(5),
        };
        assert_eq!(segment.identity, Some(identity));
        assert_eq!(wal::last_commit(Cursor::new(&seed)).unwrap(), Some(4));
        assert_eq!(wal::last_v2_entry(Cursor::new(&seed)).unwrap(), Some(3));
    }

    #[test]
    fn the_database_seed_reaches_every_bucket() {
        let seed = with_meta_checksum(&case("database"));
        let backend = Backend::of(&seed).unwrap();
        assert_eq!(backend.cluster_release(), Some(Release::v3(5)));
        assert_eq!(backend.storage_release(), Some(Release::v3(6)));
        assert!(backend.is_downgrading());
        assert_eq!(backend.applied_index(), Some(4));
        assert_eq!(backend.last_revision(), Some(Revision(9)));
        assert_eq!(backend.learners(), [MemberId(6)]);
    }
}
