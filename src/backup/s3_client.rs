//! Sets up the client of an S3-compatible store, and words its errors.

use std::{error::Error, sync::Arc, time::Duration};

use object_store::{
    RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, AwsCredentialProvider},
};
use reqwest::{Url, redirect::Policy};

use super::{StoreError, s3_transport::Transport};
use crate::{
    cloud::{Cloud, InstanceRole, aws_endpoint, http},
    config::{Addressing, Credentials, Encryption, S3},
    text::shortened,
};

/// For one part of an upload, or for the next piece of a download.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Client {
    pub store: AmazonS3,
    /// Names the proxy that is on the way, for messages.
    pub route: String,
}

pub async fn connect(s3: &S3, cloud: &Arc<Cloud>) -> Result<Client, StoreError> {
    let region = region(s3, cloud).await?;
    let endpoint = endpoint(s3, cloud.overrides.s3.as_deref(), &region)?;
    let url = Url::parse(&endpoint).or(Err(StoreError::InvalidHost))?;
    let credentials = credentials(s3, cloud)?;

    let outbound = cloud.outbound();
    let client = http::outbound_builder(&outbound, &url, &s3.trusted)
        .and_then(|builder| {
            let builder = builder.redirect(Policy::default());
            builder.read_timeout(TRANSFER_TIMEOUT).build()
        })
        .map_err(|error| summarized(&error))?;
    let transport = Transport {
        client,
        credentials: credentials.clone(),
        region: region.clone(),
    };
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: TRANSFER_TIMEOUT,
        ..Default::default()
    };

    let builder = AmazonS3Builder::new()
        .with_http_connector(transport)
        .with_credentials(credentials)
        .with_retry(retry)
        .with_disable_bulk_delete(true)
        .with_bucket_name(&s3.bucket)
        .with_region(region)
        .with_endpoint(endpoint)
        .with_virtual_hosted_style_request(s3.addressing == Addressing::Virtual);
    Ok(Client {
        store: with_encryption(builder, s3)?.build()?,
        route: http::through_proxy(&outbound, &url),
    })
}

/// The flag's URL, else the config's, else AWS's own. It has the bucket's name if that goes in the
/// host's.
fn endpoint(s3: &S3, flag: Option<&str>, region: &str) -> Result<String, StoreError> {
    let given = flag.or(s3.endpoint.as_deref());
    let base = given.map_or_else(|| aws_endpoint("s3", region), str::to_owned);
    match s3.addressing {
        Addressing::Path => Ok(base),
        Addressing::Virtual => s3.virtual_host(&base).ok_or(StoreError::InvalidHost),
    }
}

async fn region(s3: &S3, cloud: &Arc<Cloud>) -> Result<String, StoreError> {
    if let Some(region) = &s3.region {
        return Ok(region.clone());
    }
    if cloud.is_aws && s3.endpoint.is_none() {
        return cloud.aws_region().await.map_err(StoreError::NoRegion);
    }
    Ok("us-east-1".to_owned())
}

fn credentials(s3: &S3, cloud: &Arc<Cloud>) -> Result<AwsCredentialProvider, StoreError> {
    let given = s3.credentials.clone();
    if let Some(credentials) = given.or_else(Credentials::from_environment) {
        return Ok(Arc::new(StaticCredentialProvider::new(credentials.into())));
    }
    if cloud.is_aws {
        return Ok(Arc::new(InstanceRole(cloud.clone())));
    }
    // With no credentials at all, the client would go and ask a metadata service by itself.
    Err(StoreError::NoCredentials)
}

fn with_encryption(builder: AmazonS3Builder, s3: &S3) -> Result<AmazonS3Builder, StoreError> {
    Ok(match &s3.encryption {
        None => builder,
        Some(Encryption::Managed) => {
            let setting: AmazonS3ConfigKey = "aws_server_side_encryption".parse()?;
            builder.with_config(setting, "AES256")
        }
        Some(Encryption::Kms(key)) => builder.with_sse_kms_encryption(key),
        Some(Encryption::Customer(key)) => builder.with_ssec_encryption(key.expose()),
    })
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> StoreError {
        summarized(&error)
    }
}

fn summarized(error: &(dyn Error + 'static)) -> StoreError {
    StoreError::Client {
        summary: explain(error),
    }
}

/// The innermost cause. Of a store's error page, only the status and the code are taken.
fn explain(error: &(dyn Error + 'static)) -> String {
    let innermost = http::innermost(error);
    let Some(answer) = innermost.strip_prefix("Server returned ") else {
        return shortened(&innermost, 200);
    };
    let status = answer
        .strip_prefix("non-2xx status code: ")
        .and_then(|rest| rest.split(':').next());
    let code = http::error_code(answer).map(|code| format!(" ({code})"));
    format!(
        "it answered {}{}",
        status.unwrap_or("with an error"),
        code.unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_endpoint_follows_the_partition_and_the_addressing() {
        let mut s3 = S3 {
            bucket: "backups".to_owned(),
            ..S3::default()
        };
        let url = |s3: &S3, region| endpoint(s3, None, region).unwrap();
        assert_eq!(
            url(&s3, "cn-north-1"),
            "https://s3.cn-north-1.amazonaws.com.cn"
        );

        s3.addressing = Addressing::Virtual;
        assert_eq!(
            url(&s3, "eusc-de-east-1"),
            "https://backups.s3.eusc-de-east-1.amazonaws.eu"
        );
        s3.endpoint = Some("https://store.example.org:9000".to_owned());
        assert_eq!(url(&s3, "any"), "https://backups.store.example.org:9000");
        assert!(endpoint(&s3, Some("http://10.0.0.1"), "any").is_err());
    }

    #[test]
    fn an_error_page_gives_its_code_and_nothing_else() {
        let page = "<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>x-amz-security-token:t0p</CanonicalRequest>";
        let error = std::io::Error::other(format!(
            "Server returned non-2xx status code: 403 Forbidden: {page}"
        ));
        assert_eq!(
            explain(&error),
            "it answered 403 Forbidden (SignatureDoesNotMatch)"
        );
    }
}
