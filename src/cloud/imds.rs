//! AWS's instance metadata service, in version 2: every request carries a session token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use object_store::{CredentialProvider, aws::AwsCredential};
use reqwest::{Method, StatusCode};
use serde::Deserialize;

use super::{
    Cloud,
    error::{CloudError, CloudErrorKind},
    http::{self, Page, Service},
};
use crate::config::{self, Credentials, Secret};

const PLACE: &str = "the instance's metadata";
pub(super) const METADATA_BY_IPV6: &str = "http://[fd00:ec2::254]";
const TOKEN_LIFETIME: Duration = Duration::from_secs(21_600);
/// AWS hands out new credentials at least five minutes before the old ones end, so keeping them
/// for this long is safe whatever the node's clock says.
const CREDENTIALS_LIFETIME: Duration = Duration::from_secs(120);

/// A token, and the base URL of the service that gave it.
#[derive(Clone, Debug)]
pub(super) struct Session {
    base: String,
    token: Secret,
    since: Instant,
}

/// The role's credentials, as last fetched.
#[derive(Debug)]
pub(super) struct Lease {
    credentials: Credentials,
    since: Instant,
}

/// The instance's role, for a transfer that may outlast one set of its credentials.
#[derive(Debug)]
pub struct InstanceRole(pub Arc<Cloud>);

impl Cloud {
    /// The cached session, or a new one from the first URL that gives a token.
    async fn session(&self) -> Result<Session, CloudError> {
        let mut cached = self.session.lock().await;
        if let Some(session) = cached.as_ref()
            && session.since.elapsed() < TOKEN_LIFETIME / 2
        {
            return Ok(session.clone());
        }

        let mut first_error = None;
        for base in self.metadata_urls(METADATA_BY_IPV6) {
            match open_session(base).await {
                Ok(session) => {
                    *cached = Some(session.clone());
                    return Ok(session);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| CloudError::new(PLACE, CloudErrorKind::NoAddress)))
    }

    async fn get_with_token(&self, path: &str) -> Result<Page, CloudError> {
        let Session { base, token, .. } = self.session().await?;
        let url = format!("{base}/latest/{path}");
        http::request(Service::Metadata, Method::GET, &url)?
            .with(|request| request.header("x-aws-ec2-metadata-token", token.expose()))
            .send()
            .await
    }

    /// A path below `/latest/`. `None` if there is no such item.
    pub async fn aws_metadata(&self, path: &str) -> Result<Option<Vec<u8>>, CloudError> {
        let page = self.get_with_token(path).await?;
        if page.status != StatusCode::UNAUTHORIZED {
            return page.optional();
        }

        // The service no longer accepts the token, so try once more with a new one.
        *self.session.lock().await = None;
        self.get_with_token(path).await?.optional()
    }

    /// The first line of an item below `meta-data/`.
    pub async fn aws_item(&self, name: &str) -> Result<Option<String>, CloudError> {
        let Some(bytes) = self.aws_metadata(&format!("meta-data/{name}")).await? else {
            return Ok(None);
        };
        let text = String::from_utf8_lossy(&bytes);
        let first_line = text.lines().next().unwrap_or_default();
        Ok(Some(first_line.trim().to_owned()))
    }

    pub async fn aws_region(&self) -> Result<String, CloudError> {
        let item = self.aws_item("placement/region").await?;
        item.and_then(|text| config::region(&text))
            .ok_or_else(|| CloudError::new(PLACE, CloudErrorKind::NoRegion))
    }

    pub(super) async fn aws_instance(&self) -> Result<String, CloudError> {
        match self.aws_item("instance-id").await? {
            Some(id) if id.starts_with("i-") => Ok(id),
            _ => Err(CloudError::new(PLACE, CloudErrorKind::NoInstance)),
        }
    }

    /// The credentials in the environment, else the instance role's.
    pub(super) async fn aws_credentials(&self) -> Result<AwsCredential, CloudError> {
        let credentials = match Credentials::from_environment() {
            Some(credentials) => credentials,
            None => self.role_credentials().await?,
        };
        Ok(credentials.into())
    }

    async fn role_credentials(&self) -> Result<Credentials, CloudError> {
        let mut cached = self.role.lock().await;
        if let Some(lease) = cached.as_ref()
            && lease.since.elapsed() < CREDENTIALS_LIFETIME
        {
            return Ok(lease.credentials.clone());
        }

        let role = match self.aws_item("iam/security-credentials/").await? {
            Some(role) if !role.is_empty() => role,
            _ => return Err(CloudError::new(PLACE, CloudErrorKind::NoRole)),
        };
        let path = format!("meta-data/iam/security-credentials/{role}");
        let json = self.aws_metadata(&path).await?.unwrap_or_default();
        let credentials = parse_credentials(&json)
            .ok_or_else(|| CloudError::new(PLACE, CloudErrorKind::UnreadableCredentials))?;

        *cached = Some(Lease {
            credentials: credentials.clone(),
            since: Instant::now(),
        });
        Ok(credentials)
    }
}

async fn open_session(base: &str) -> Result<Session, CloudError> {
    let url = format!("{base}/latest/api/token");
    let seconds = TOKEN_LIFETIME.as_secs();
    let exchange = http::request(Service::Metadata, Method::PUT, &url)?.with(|request| {
        request
            .header("x-aws-ec2-metadata-token-ttl-seconds", seconds)
            .header("content-length", 0)
    });
    let page = exchange.send().await?.success()?;

    let token = Secret::new(&String::from_utf8_lossy(&page.body))
        .ok_or_else(|| page.error(CloudErrorKind::NoToken))?;
    Ok(Session {
        base: base.to_owned(),
        token,
        since: Instant::now(),
    })
}

fn parse_credentials(json: &[u8]) -> Option<Credentials> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Issued {
        access_key_id: String,
        secret_access_key: String,
        token: String,
    }

    let issued: Issued = serde_json::from_slice(json).ok()?;
    Some(Credentials {
        key_id: Secret::new(&issued.access_key_id)?,
        secret_key: Secret::new(&issued.secret_access_key)?,
        session_token: Some(Secret::new(&issued.token)?),
    })
}

impl From<Credentials> for AwsCredential {
    fn from(credentials: Credentials) -> AwsCredential {
        let text = |secret: Secret| secret.expose().to_owned();
        AwsCredential {
            key_id: text(credentials.key_id),
            secret_key: text(credentials.secret_key),
            token: credentials.session_token.map(text),
        }
    }
}

#[async_trait::async_trait]
impl CredentialProvider for InstanceRole {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        match self.0.aws_credentials().await {
            Ok(credentials) => Ok(Arc::new(credentials)),
            Err(error) => Err(object_store::Error::Generic {
                store: "S3",
                source: error.into(),
            }),
        }
    }
}
