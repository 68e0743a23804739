//! Sets up the client of an S3-compatible store, and words its errors.

use std::{error::Error, sync::Arc, time::Duration};

use object_store::{
    Certificate, ClientOptions, RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
};

use super::StoreError;
use crate::{
    cloud::{Cloud, InstanceRole, http},
    config::{Credentials, Encryption, S3},
    text::shortened,
};

/// For one part of an upload, or for the next piece of a download.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn configure(s3: &S3, cloud: &Arc<Cloud>) -> Result<AmazonS3Builder, StoreError> {
    let region = region(s3, cloud).await?;
    let endpoint = cloud.overrides.s3.as_ref().or(s3.endpoint.as_ref());
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: TRANSFER_TIMEOUT,
        ..Default::default()
    };

    let mut builder = AmazonS3Builder::new()
        .with_client_options(client_options(s3, endpoint.map(String::as_str))?)
        .with_retry(retry)
        .with_disable_bulk_delete(true)
        .with_bucket_name(&s3.bucket)
        .with_region(region);
    builder = with_credentials(builder, s3, cloud)?;
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    with_encryption(builder, s3)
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

fn client_options(s3: &S3, endpoint: Option<&str>) -> Result<ClientOptions, StoreError> {
    let is_plain = endpoint.is_some_and(|url| url.starts_with("http://"));
    let mut options = ClientOptions::new()
        .with_allow_http(is_plain)
        .with_timeout_disabled()
        .with_read_timeout(TRANSFER_TIMEOUT)
        .with_no_system_certificates(is_plain || !s3.trusted.is_empty());
    for certificate in &s3.trusted {
        options = options.with_root_certificate(Certificate::from_der(certificate)?);
    }
    Ok(options)
}

fn with_credentials(
    builder: AmazonS3Builder,
    s3: &S3,
    cloud: &Arc<Cloud>,
) -> Result<AmazonS3Builder, StoreError> {
    if let Some(credentials) = s3
        .credentials
        .clone()
        .or_else(Credentials::from_environment)
    {
        return Ok(
            builder.with_credentials(Arc::new(StaticCredentialProvider::new(credentials.into())))
        );
    }
    if cloud.is_aws {
        return Ok(builder.with_credentials(Arc::new(InstanceRole(cloud.clone()))));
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
        StoreError::Client {
            summary: explain(&error),
        }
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
    #[test]
    fn an_error_page_gives_its_code_and_nothing_else() {
        let page = "<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>x-amz-security-token:t0p</CanonicalRequest>";
        let error = std::io::Error::other(format!(
            "Server returned non-2xx status code: 403 Forbidden: {page}"
        ));
        assert_eq!(
            super::explain(&error),
            "it answered 403 Forbidden (SignatureDoesNotMatch)"
        );
    }
}
