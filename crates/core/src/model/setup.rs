//! The etcd binary and the shared settings that a member runs with.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Token, Version, listed};

/// etcd's own default, 2 GiB.
const DEFAULT_QUOTA: u64 = 2 << 30;
const DEFAULT_ELECTION_TIMEOUT: Duration = Duration::from_secs(1);
/// etcd refuses to start with a longer election timeout.
const LONGEST_ELECTION_TIMEOUT: Duration = Duration::from_secs(50);

/// etcd flags without their dashes. A flag with several values is repeated.
pub type ExtraArgs = BTreeMap<String, Vec<String>>;

/// An etcd binary with the settings that every member shares. It is what a trial tries, and what a
/// member goes back to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setup {
    /// The hash of the binary's content. A first launch does not wait for it.
    pub binary: Option<Token>,
    pub version: Option<Version>,
    pub flags: ExtraArgs,
    /// The fingerprints of the CAs that etcd trusts, the issuing one first.
    pub trust: Vec<Token>,
}

impl Setup {
    /// Names this setup to other agents, without showing a flag's value. It has to come out the
    /// same in every release.
    pub fn id(&self) -> Token {
        let version = self.version.map(|version| version.to_string());
        let mut text = format!(
            "{} {}",
            self.binary.unwrap_or_default(),
            version.unwrap_or_default()
        );
        // No name or value holds a NUL, so a NUL can separate them.
        for (flag, values) in &self.flags {
            for value in values {
                text += &format!("\0{flag}={value}");
            }
        }
        for ca in &self.trust {
            text += &format!("\0{ca}");
        }
        Token(fnv(text.as_bytes()))
    }

    /// What differs from an earlier setup, for people. It names flags and leaves out their values.
    pub fn changes_from(&self, earlier: &Setup) -> String {
        let mut changes = Vec::new();
        if self.binary != earlier.binary || self.version != earlier.version {
            changes.push(match self.version {
                Some(version) => format!("the binary of etcd {version}"),
                None => "the binary of etcd".to_owned(),
            });
        }

        let flags: BTreeSet<&String> = self.flags.keys().chain(earlier.flags.keys()).collect();
        for flag in flags {
            if self.flags.get(flag) != earlier.flags.get(flag) {
                changes.push(format!("the flag {flag}"));
            }
        }

        if self.trust != earlier.trust {
            changes.push("the etcd CA".to_owned());
        }
        listed(changes)
    }

    /// The database size at which etcd raises NOSPACE.
    pub fn quota(&self) -> u64 {
        // To etcd, zero is the default and less is no limit.
        match self.number("quota-backend-bytes") {
            None | Some(0) => DEFAULT_QUOTA,
            Some(quota) => quota.try_into().unwrap_or(u64::MAX),
        }
    }

    /// The election timeout that etcd has with these flags.
    pub fn election_timeout(&self) -> Duration {
        let millis = self
            .number("election-timeout")
            .and_then(|millis| millis.try_into().ok());
        millis
            .map_or(DEFAULT_ELECTION_TIMEOUT, Duration::from_millis)
            .min(LONGEST_ELECTION_TIMEOUT)
    }

    /// A flag's last value.
    fn number(&self, flag: &str) -> Option<i64> {
        go_integer(self.flags.get(flag)?.last()?)
    }
}

/// Reads an integer as Go does, in any of its bases.
pub fn go_integer(text: &str) -> Option<i64> {
    let text = text.to_ascii_lowercase().replace('_', "");
    let text = text.strip_prefix('+').unwrap_or(&text);

    for (prefix, radix) in [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)] {
        if let Some(digits) = text.strip_prefix(prefix)
            && !digits.is_empty()
        {
            return i64::from_str_radix(digits, radix).ok();
        }
    }
    text.parse().ok()
}

/// The 64-bit FNV-1a hash.
pub fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_flag(flag: &str, value: &str) -> Setup {
        Setup {
            flags: [(flag.to_owned(), vec![value.to_owned()])].into(),
            ..Setup::default()
        }
    }

    #[test]
    fn numbers_are_read_as_etcd_reads_them() {
        for text in ["5000", "+5000", "5_000", "0x1388", "011610"] {
            assert_eq!(
                with_flag("election-timeout", text).election_timeout(),
                Duration::from_secs(5),
                "{text}"
            );
        }
        assert_eq!(with_flag("quota-backend-bytes", "0").quota(), DEFAULT_QUOTA);
        assert_eq!(with_flag("quota-backend-bytes", "-1").quota(), u64::MAX);
    }

    #[test]
    fn a_change_is_named_without_its_value() {
        let next = Setup {
            binary: Some(Token(1)),
            version: Version::parse("3.5.30"),
            ..with_flag("auth-token", "hush")
        };
        let changes = next.changes_from(&with_flag("snapshot-count", "7"));
        assert_eq!(
            changes,
            "the binary of etcd 3.5.30, the flag auth-token, the flag snapshot-count"
        );
    }

    /// Marks are stored and exchanged under this ID.
    #[test]
    fn the_id_is_the_same_in_every_release() {
        let setup = Setup {
            binary: Some(Token(1)),
            version: Version::parse("3.5.30"),
            trust: vec![Token(2)],
            ..with_flag("a", "b")
        };
        assert_eq!(
            setup.id(),
            Token(fnv(b"0000000000000001 3.5.30\0a=b\x000000000000000002"))
        );
        assert_eq!(fnv(b"a"), 0xaf63_dc4c_8601_ec8c);
    }
}
