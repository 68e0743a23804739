//! `upgrades`: which bundles a node takes, and how long an image on trial has to boot.

use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::{config::values, pki::PublicKey};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Upgrades {
    /// Public keys from `quorumd gen signing-key`. A node takes only a bundle that one of them has signed.
    #[serde(deserialize_with = "trusted_keys")]
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    pub trusted_keys: Vec<PublicKey>,

    /// How long an image on trial has from its kernel's start until its etcd runs. At least 1s.
    #[serde(deserialize_with = "boot_timeout")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "5m")))]
    pub boot_timeout: Duration,
}

fn trusted_keys<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PublicKey>, D::Error> {
    let expected =
        "a public key as `quorumd gen signing-key` prints it, which starts with ed25519:";
    values::parse_each(input, expected, PublicKey::parse)
}

fn boot_timeout<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    const LEAST: Duration = Duration::from_secs(1);
    const DEFAULT: Duration = Duration::from_secs(5 * 60);
    Ok(values::duration(input, LEAST)?.unwrap_or(DEFAULT))
}
