//! The `snapshots` settings.

use std::{env, fmt, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::CertificateDer;

use super::{field::Field, problem::Problem};
use crate::pki;

const EVERY: Duration = Duration::from_secs(3600);
const KEEP: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshots {
    /// `None` is never.
    pub every: Option<Duration>,
    pub keep: usize,
    pub s3: Option<S3>,
}

/// Every part is checked here, since the S3 client panics on text that does not fit a URL or a header.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct S3 {
    pub bucket: String,
    /// Empty, or a folder that ends in `/`.
    pub prefix: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    /// If there are any, they replace the system's CAs.
    pub trusted: Vec<CertificateDer<'static>>,
    pub credentials: Option<Credentials>,
    pub encryption: Option<Encryption>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub key_id: Secret,
    pub secret_key: Secret,
    pub session_token: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encryption {
    Managed,
    Kms(String),
    Customer(Secret),
}

/// Text that fits an HTTP header, and is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: &str) -> Option<Secret> {
        is_word(text.trim()).then(|| Secret(text.trim().to_owned()))
    }

    pub(super) fn read(field: &Field) -> Result<Option<Secret>, Problem> {
        let unusable = || field.problem("must be ASCII without spaces, and at most 8 KiB");
        field
            .text()?
            .map(|text| Secret::new(text).ok_or_else(unusable))
            .transpose()
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Credentials {
    pub fn from_environment() -> Option<Credentials> {
        let variable = |name| Secret::new(&env::var(name).ok()?);
        let (key_id, secret_key) = (
            variable("AWS_ACCESS_KEY_ID")?,
            variable("AWS_SECRET_ACCESS_KEY")?,
        );
        Some(Credentials {
            key_id,
            secret_key,
            session_token: variable("AWS_SESSION_TOKEN"),
        })
    }
}

impl S3 {
    /// These settings for the folder that an `s3://` URL's object is in, and the object's name there.
    pub fn locate<'a>(&self, url: &'a str) -> Option<(S3, &'a str)> {
        let (name, key) = url
            .strip_prefix("s3://")?
            .split_once('/')
            .filter(|(_, key)| key.len() <= 1024)?;
        let (folder, file) = key.rsplit_once('/').unwrap_or(("", key));
        (!file.is_empty()).then_some((
            S3 {
                bucket: identifier(name)?,
                prefix: prefix(folder)?,
                ..self.clone()
            },
            file,
        ))
    }
}

fn is_word(text: &str) -> bool {
    (1..=8192).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A bucket's or a region's name.
pub(super) fn identifier(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    (is_plain && text.len() <= 63 && text.starts_with(|first: char| first.is_ascii_alphanumeric()))
        .then(|| text.to_owned())
}

/// It becomes part of a host's name.
pub fn region(text: &str) -> Option<String> {
    identifier(text)
        .filter(|_| reqwest::Url::parse(&format!("https://s3.{text}.amazonaws.com")).is_ok())
}

fn prefix(text: &str) -> Option<String> {
    let folder = object_store::path::Path::parse(text)
        .ok()
        .filter(|_| text.len() <= 900)?
        .to_string();
    Some(if folder.is_empty() {
        folder
    } else {
        folder + "/"
    })
}

/// An API's address. It is shown in messages, so it may hold no password.
pub fn parse_base_url(text: &str) -> Result<String, &'static str> {
    let url = reqwest::Url::parse(text)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.filter(|url| {
        text.len() <= 512
            && !text.contains(['@', '?', '#'])
            && url.as_str().parse::<http::Uri>().is_ok()
    });
    url.map(|url| url.as_str().trim_end_matches('/').to_owned())
        .ok_or("must be a URL such as https://example.org, with no user name and no query")
}

pub(super) fn base_url(field: &Field) -> Result<Option<String>, Problem> {
    field
        .text()?
        .map(|text| parse_base_url(text).map_err(|cause| field.problem(cause)))
        .transpose()
}

pub(super) fn read(field: &Field) -> Result<Snapshots, Problem> {
    let [every, keep, s3] = field.exactly(["every", "keep", "s3"])?;
    let count = |text: &str| {
        text.parse()
            .ok()
            .filter(|count| (1..=10_000).contains(count))
    };
    Ok(Snapshots {
        every: every
            .duration_or_never(EVERY)?
            .map(|every| Duration::from_secs(every.as_secs())),
        keep: keep
            .parse("a number from 1 to 10000", count)?
            .unwrap_or(KEEP),
        s3: s3.is_present().then(|| store(&s3)).transpose()?,
    })
}

fn store(field: &Field) -> Result<S3, Problem> {
    let [bucket, folder, region, endpoint, ca, keys, encryption] = field.exactly([
        "bucket",
        "prefix",
        "region",
        "endpoint",
        "ca",
        "credentials",
        "encryption",
    ])?;
    let trusted = || pki::certificates(&ca.pem()?).map_err(|error| ca.problem(error.to_string()));
    let s3 = S3 {
        bucket: bucket.required(bucket.parse("a bucket's name", identifier)?)?,
        prefix: folder
            .parse(
                "a folder such as prod/, with no empty, . or .. part",
                prefix,
            )?
            .unwrap_or_default(),
        region: region.parse("a region's name", self::region)?,
        endpoint: base_url(&endpoint)?,
        trusted: ca
            .is_present()
            .then(trusted)
            .transpose()?
            .unwrap_or_default(),
        credentials: keys.is_present().then(|| credentials(&keys)).transpose()?,
        encryption: encryption
            .is_present()
            .then(|| encrypted(&encryption))
            .transpose()?,
    };
    if s3
        .endpoint
        .as_ref()
        .is_some_and(|url| url.starts_with("http://"))
    {
        endpoint.warn(
            "is plain HTTP, so snapshots and the secrets in them cross the network unencrypted",
        );
    }
    Ok(s3)
}

fn credentials(field: &Field) -> Result<Credentials, Problem> {
    let [key_id, secret_key, token] =
        field.exactly(["accessKeyId", "secretAccessKey", "sessionToken"])?;
    Ok(Credentials {
        key_id: key_id.required(Secret::read(&key_id)?)?,
        secret_key: secret_key.required(Secret::read(&secret_key)?)?,
        session_token: Secret::read(&token)?,
    })
}

fn encrypted(field: &Field) -> Result<Encryption, Problem> {
    let [mode, key] = field.exactly(["mode", "key"])?;
    let is_key = |key: &Secret| {
        BASE64_STANDARD
            .decode(key.expose())
            .is_ok_and(|bytes| bytes.len() == 32)
    };
    match (mode.text()?, Secret::read(&key)?) {
        (Some("sse-s3"), None) => Ok(Encryption::Managed),
        (Some("sse-s3"), Some(_)) => {
            Err(key.problem("sse-s3 uses the store's own key, and takes none"))
        }
        (Some("sse-kms"), given) => key.required(given).map(|id| Encryption::Kms(id.0)),
        (Some("sse-c"), given) => given
            .filter(is_key)
            .map(Encryption::Customer)
            .ok_or_else(|| key.problem("must be the base64 of 32 bytes")),
        _ => Err(mode.problem("must be sse-s3, sse-kms or sse-c")),
    }
}
