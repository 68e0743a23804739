//! AWS's instance metadata service, in version 2: every request carries a session token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use object_store::{CredentialProvider, aws::AwsCredential};
use reqwest::{Method, StatusCode};
use serde::Deserialize;

use super::{
    Cloud, CloudError,
    http::{self, Service},
};
use crate::config::{self, Credentials, Secret};

const PLACE: &str = "the instance's metadata";
const TOKEN_LIFETIME: Duration = Duration::from_secs(21_600);
/// AWS hands out new credentials at least five minutes before the old ones end, so this needs no clock.
const CREDENTIALS_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub(super) struct Session {
    base: String,
    token: Secret,
    since: Instant,
}

#[derive(Debug)]
pub(super) struct Lease {
    credentials: Credentials,
    since: Instant,
}

/// The instance's role, for a transfer that may outlast one set of its credentials.
#[derive(Debug)]
pub struct InstanceRole(pub Arc<Cloud>);

impl Cloud {
    async fn session(&self) -> Result<Session, CloudError> {
        let mut kept = self.session.lock().await;
        if let Some(session) = kept
            .as_ref()
            .filter(|session| session.since.elapsed() < TOKEN_LIFETIME / 2)
        {
            return Ok(session.clone());
        }
        let mut first_error = None;
        for base in self.metadata_urls() {
            let ask = async {
                let request = http::request(
                    Service::Metadata,
                    Method::PUT,
                    &format!("{base}/latest/api/token"),
                )?;
                let request = request.with(|it| {
                    it.header(
                        "x-aws-ec2-metadata-token-ttl-seconds",
                        TOKEN_LIFETIME.as_secs(),
                    )
                    .header("content-length", 0)
                });
                let page = request.send().await?.success()?;
                Secret::new(&String::from_utf8_lossy(&page.body))
                    .ok_or_else(|| page.error("it gave no usable token"))
            };
            match ask.await {
                Ok(token) => {
                    return Ok(kept
                        .insert(Session {
                            base: base.to_owned(),
                            token,
                            since: Instant::now(),
                        })
                        .clone());
                }
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| CloudError::new(PLACE, "it has no address")))
    }

    /// A path below `/latest/`. `None` if there is no such item.
    pub async fn aws_metadata(&self, path: &str) -> Result<Option<Vec<u8>>, CloudError> {
        let ask = async || {
            let Session { base, token, .. } = self.session().await?;
            let request = http::request(
                Service::Metadata,
                Method::GET,
                &format!("{base}/latest/{path}"),
            )?;
            request
                .with(|it| it.header("x-aws-ec2-metadata-token", token.expose()))
                .send()
                .await
        };
        let page = ask().await?;
        if page.status != StatusCode::UNAUTHORIZED {
            return page.optional();
        }
        *self.session.lock().await = None;
        ask().await?.optional()
    }

    /// The first line of an item below `meta-data/`.
    pub async fn aws_item(&self, name: &str) -> Result<Option<String>, CloudError> {
        let bytes = self.aws_metadata(&format!("meta-data/{name}")).await?;
        Ok(bytes.map(|bytes| {
            String::from_utf8_lossy(&bytes)
                .lines()
                .next()
                .unwrap_or_default()
                .trim()
                .to_owned()
        }))
    }

    pub async fn aws_region(&self) -> Result<String, CloudError> {
        let region = self
            .aws_item("placement/region")
            .await?
            .and_then(|text| config::region(&text));
        region.ok_or_else(|| CloudError::new(PLACE, "it names no region"))
    }

    pub(super) async fn aws_instance(&self) -> Result<String, CloudError> {
        self.aws_item("instance-id")
            .await?
            .filter(|id| id.starts_with("i-"))
            .ok_or_else(|| CloudError::new(PLACE, "it names no instance"))
    }

    /// Those in the environment, else the instance role's.
    pub(super) async fn aws_credentials(&self) -> Result<AwsCredential, CloudError> {
        match Credentials::from_environment() {
            Some(credentials) => Ok(credentials.into()),
            None => self.role_credentials().await.map(Into::into),
        }
    }

    async fn role_credentials(&self) -> Result<Credentials, CloudError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Issued {
            access_key_id: String,
            secret_access_key: String,
            token: String,
        }

        let mut kept = self.role.lock().await;
        if let Some(lease) = kept
            .as_ref()
            .filter(|lease| lease.since.elapsed() < CREDENTIALS_LIFETIME)
        {
            return Ok(lease.credentials.clone());
        }
        let role = self
            .aws_item("iam/security-credentials/")
            .await?
            .filter(|role| !role.is_empty());
        let role = role.ok_or_else(|| CloudError::new(PLACE, "the instance has no IAM role"))?;
        let json = self
            .aws_metadata(&format!("meta-data/iam/security-credentials/{role}"))
            .await?
            .unwrap_or_default();
        let read = || {
            let Issued {
                access_key_id,
                secret_access_key,
                token,
            } = serde_json::from_slice(&json).ok()?;
            let (key_id, secret_key) = (
                Secret::new(&access_key_id)?,
                Secret::new(&secret_access_key)?,
            );
            Some(Credentials {
                key_id,
                secret_key,
                session_token: Some(Secret::new(&token)?),
            })
        };
        let credentials = read()
            .ok_or_else(|| CloudError::new(PLACE, "the role's credentials cannot be read"))?;
        Ok(kept
            .insert(Lease {
                credentials,
                since: Instant::now(),
            })
            .credentials
            .clone())
    }
}

impl From<Credentials> for AwsCredential {
    fn from(
        Credentials {
            key_id,
            secret_key,
            session_token,
        }: Credentials,
    ) -> AwsCredential {
        let text = |secret: Secret| secret.expose().to_owned();
        AwsCredential {
            key_id: text(key_id),
            secret_key: text(secret_key),
            token: session_token.map(text),
        }
    }
}

#[async_trait::async_trait]
impl CredentialProvider for InstanceRole {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.0
            .aws_credentials()
            .await
            .map(Arc::new)
            .map_err(|error| object_store::Error::Generic {
                store: "S3",
                source: error.into(),
            })
    }
}
