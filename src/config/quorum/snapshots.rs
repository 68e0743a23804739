//! The `snapshots` section: the schedule, the encoding, and the S3 store.

use std::{env, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Url;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    config::{
        deserializer::error_at_key, problem::MISSING, secret::Secret, syntax, values,
        visibility::Hidden,
    },
    pki::{self, Recipient},
};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Snapshots {
    /// A duration, or `never`.
    #[serde(deserialize_with = "every")]
    #[cfg_attr(test, schemars(with = "Option<String>", extend("default" = "1h")))]
    pub every: Option<Duration>,

    #[serde(deserialize_with = "keep")]
    #[cfg_attr(test, schemars(with = "Option<u16>", range(min = 1, max = 10_000)))]
    #[cfg_attr(test, schemars(extend("default" = 24)))]
    pub keep: usize,

    #[serde(rename = "compression", deserialize_with = "compression")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    #[cfg_attr(test, schemars(extend("enum" = ["none", "zstd"], "default" = "none")))]
    pub is_compressed: bool,

    /// Public keys from `age-keygen`. The identity of any one of them decrypts a snapshot.
    #[serde(deserialize_with = "recipients")]
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>", length(max = MAX_RECIPIENTS)))]
    pub recipients: Vec<Recipient>,

    pub s3: Option<S3>,
}

const MAX_RECIPIENTS: usize = 64;

fn compression<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    let is_compressed = values::parse(input, "zstd or none", |text| match text {
        "zstd" => Some(true),
        "none" => Some(false),
        _ => None,
    })?;
    Ok(is_compressed.unwrap_or(false))
}

fn recipients<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Recipient>, D::Error> {
    let expected = "a public key as `age-keygen -y` prints it, which starts with age1; \
                    the identity must stay off the nodes";
    let recipients = values::parse_each(input, expected, Recipient::parse)?;
    if recipients.len() > MAX_RECIPIENTS {
        let cause = format!("may have at most {MAX_RECIPIENTS} keys");
        return Err(D::Error::custom(cause));
    }
    let is_strong = Recipient::is_post_quantum;
    if recipients.iter().any(is_strong) && !recipients.iter().all(is_strong) {
        let cause = "age does not mix post-quantum keys with classic ones";
        return Err(D::Error::custom(cause));
    }
    Ok(recipients)
}

/// Whole seconds, or `None` for `never`.
fn every<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    const DEFAULT: Duration = Duration::from_secs(3600);
    let every = values::duration_or_never(input, DEFAULT)?;
    Ok(every.map(|every| Duration::from_secs(every.as_secs())))
}

fn keep<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    const DEFAULT: usize = 24;
    let keep = values::parse(input, "a number from 1 to 10000", |text| {
        let count: usize = text.parse().ok()?;
        (1..=10_000).contains(&count).then_some(count)
    })?;
    Ok(keep.unwrap_or(DEFAULT))
}

// Every part is checked here, since the S3 client panics on text that does not fit a URL or a
// header.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct S3 {
    #[serde(deserialize_with = "bucket")]
    pub bucket: String,

    // Empty, or a folder that ends in `/`.
    /// A folder of the cluster's own.
    #[serde(deserialize_with = "prefix")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub prefix: String,

    #[serde(deserialize_with = "values::region")]
    pub region: Option<String>,

    #[serde(deserialize_with = "values::base_url")]
    pub endpoint: Option<String>,

    /// Where the bucket's name goes: in the URL's path, or in the host's name.
    #[serde(deserialize_with = "addressing")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    #[cfg_attr(test, schemars(extend("enum" = ["path", "virtual"], "default" = "path")))]
    pub addressing: Addressing,

    // If there are any certificates here, they replace the system's CAs.
    /// The store's own CA, as PEM or its base64.
    #[serde(rename = "ca", deserialize_with = "certificates")]
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub trusted: Vec<CertificateDer<'static>>,

    pub credentials: Option<Credentials>,

    #[cfg_attr(test, schemars(with = "Option<EncryptionSection>"))]
    pub encryption: Option<Encryption>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    #[default]
    Path,
    Virtual,
}

fn addressing<'de, D: Deserializer<'de>>(input: D) -> Result<Addressing, D::Error> {
    let addressing = values::parse(input, "path or virtual", |text| match text {
        "path" => Some(Addressing::Path),
        "virtual" => Some(Addressing::Virtual),
        _ => None,
    })?;
    Ok(addressing.unwrap_or_default())
}

impl S3 {
    /// A store's URL with the bucket in the host's name. `None` if no host can have that name.
    pub fn virtual_host(&self, endpoint: &str) -> Option<String> {
        let mut url = Url::parse(endpoint).ok()?;
        let name = format!("{}.{}", self.bucket, url.domain()?);
        // A host's name loses its capitals, and would then name another bucket.
        if syntax::dns_name(&name)? != name {
            return None;
        }
        url.set_host(Some(&name)).ok()?;
        Some(url.as_str().trim_end_matches('/').to_owned())
    }

    /// These settings for the folder that an `s3://` URL's object is in, and the object's name
    /// there.
    pub fn locate<'a>(&self, url: &'a str) -> Option<(S3, &'a str)> {
        let (bucket, key) = url.strip_prefix("s3://")?.split_once('/')?;
        let (folder, file) = key.rsplit_once('/').unwrap_or(("", key));
        if key.len() > 1024 || file.is_empty() {
            return None;
        }

        let store = S3 {
            bucket: syntax::identifier(bucket)?,
            prefix: parse_prefix(folder)?,
            ..self.clone()
        };
        Some((store, file))
    }
}

fn bucket<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    values::required(values::parse(input, "a bucket's name", syntax::identifier)?)
}

fn prefix<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let expected = "a folder such as prod/, with no empty, . or .. part";
    Ok(values::parse(input, expected, parse_prefix)?.unwrap_or_default())
}

fn parse_prefix(text: &str) -> Option<String> {
    if text.len() > 900 {
        return None;
    }
    let mut folder = object_store::path::Path::parse(text).ok()?.to_string();
    if !folder.is_empty() {
        folder.push('/');
    }
    Some(folder)
}

/// Empty text is an error here, and does not fall back to the system's CAs.
fn certificates<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<CertificateDer<'static>>, D::Error> {
    let Hidden(Some(text)) = Hidden::deserialize(input)? else {
        return Ok(Vec::new());
    };
    if text.is_empty() {
        return Err(D::Error::custom(MISSING));
    }
    let file = syntax::pem(&text).map_err(D::Error::custom)?;
    pki::certificates(&file).map_err(D::Error::custom)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Credentials {
    #[serde(rename = "accessKeyId")]
    pub key_id: Secret,

    #[serde(rename = "secretAccessKey")]
    pub secret_key: Secret,

    #[serde(deserialize_with = "Secret::optional")]
    pub session_token: Option<Secret>,
}

impl Credentials {
    pub fn from_environment() -> Option<Credentials> {
        let variable = |name| Secret::new(&env::var(name).ok()?);
        Some(Credentials {
            key_id: variable("AWS_ACCESS_KEY_ID")?,
            secret_key: variable("AWS_SECRET_ACCESS_KEY")?,
            session_token: variable("AWS_SESSION_TOKEN"),
        })
    }
}

/// Whose key the store encrypts with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encryption {
    Managed,
    Kms(String),
    Customer(Secret),
}

// How an `Encryption` is written.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct EncryptionSection {
    #[cfg_attr(test, schemars(with = "String"))]
    #[cfg_attr(test, schemars(extend("enum" = ["sse-s3", "sse-kms", "sse-c"])))]
    mode: Option<String>,

    /// For sse-kms the key's ID, and for sse-c the base64 of 32 bytes.
    #[serde(deserialize_with = "Secret::optional")]
    key: Option<Secret>,
}

impl<'de> Deserialize<'de> for Encryption {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Encryption, D::Error> {
        let EncryptionSection { mode, key } = EncryptionSection::deserialize(input)?;
        match (mode.as_deref(), key) {
            (Some("sse-s3"), None) => Ok(Encryption::Managed),
            (Some("sse-s3"), Some(_)) => Err(error_at_key(
                "key",
                "sse-s3 uses the store's own key, and takes none",
            )),
            (Some("sse-kms"), Some(id)) => Ok(Encryption::Kms(id.expose().to_owned())),
            (Some("sse-kms"), None) => Err(error_at_key("key", MISSING)),
            (Some("sse-c"), Some(key)) if is_aes_256_key(&key) => Ok(Encryption::Customer(key)),
            (Some("sse-c"), _) => Err(error_at_key("key", "must be the base64 of 32 bytes")),
            _ => Err(error_at_key("mode", "must be sse-s3, sse-kms or sse-c")),
        }
    }
}

fn is_aes_256_key(key: &Secret) -> bool {
    BASE64_STANDARD
        .decode(key.expose())
        .is_ok_and(|bytes| bytes.len() == 32)
}
