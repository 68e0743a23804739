//! The snapshots in one folder of an S3-compatible bucket.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::{
    Certificate, ClientOptions, ObjectStoreExt, RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3, AmazonS3Builder},
    list::{PaginatedListOptions, PaginatedListStore},
    multipart::MultipartStore,
    path::Path,
};

use super::{BackupError, ByteStream, Snapshot, file, verified};
use crate::{
    cloud::{Cloud, InstanceRole, http},
    config::{Credentials, Encryption, S3},
    text::shortened,
};

/// One part is in memory at a time. S3 takes 10,000 of them, and some stores want all but the last to be equal.
const PART: usize = 8 << 20;
/// Of a thousand objects each.
const MAX_PAGES: usize = 50;
const MAX_TOKEN: usize = 4096;
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
/// For one part, or for the next piece of a download.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Bucket {
    store: AmazonS3,
    folder: Path,
    /// `s3://bucket/folder/`
    place: String,
}

impl Bucket {
    pub async fn open(s3: &S3, cloud: &Arc<Cloud>) -> Result<Bucket, BackupError> {
        let place = format!("s3://{}/{}", s3.bucket, s3.prefix);
        let failed = |cause: String| BackupError::Store {
            action: "use",
            place: place.clone(),
            cause,
        };
        let endpoint = cloud.overrides.s3.as_ref().or(s3.endpoint.as_ref());
        let is_plain = endpoint.is_some_and(|url| url.starts_with("http://"));
        let region = match &s3.region {
            Some(region) => region.clone(),
            None if cloud.is_aws && s3.endpoint.is_none() => cloud
                .aws_region()
                .await
                .map_err(|it| failed(it.to_string()))?,
            None => "us-east-1".to_owned(),
        };
        let options = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_timeout_disabled()
            .with_read_timeout(TRANSFER_TIMEOUT);
        let mut options = options.with_no_system_certificates(is_plain || !s3.trusted.is_empty());
        for certificate in &s3.trusted {
            options = options.with_root_certificate(
                Certificate::from_der(certificate).map_err(|it| failed(explain(&it)))?,
            );
        }
        let mut builder = AmazonS3Builder::new()
            .with_client_options(options)
            .with_retry(RetryConfig {
                max_retries: 2,
                retry_timeout: TRANSFER_TIMEOUT,
                ..Default::default()
            })
            .with_disable_bulk_delete(true)
            .with_bucket_name(&s3.bucket)
            .with_region(region);
        // With no credentials at all, the client would go and ask a metadata service by itself.
        builder = match s3
            .credentials
            .clone()
            .or_else(Credentials::from_environment)
        {
            Some(credentials) => builder
                .with_credentials(Arc::new(StaticCredentialProvider::new(credentials.into()))),
            None if cloud.is_aws => builder.with_credentials(Arc::new(InstanceRole(cloud.clone()))),
            None => {
                return Err(failed(
                    "there are no credentials, and the platform is not aws".to_owned(),
                ));
            }
        };
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        builder = match &s3.encryption {
            None => builder,
            Some(Encryption::Managed) => builder.with_config(
                "aws_server_side_encryption"
                    .parse()
                    .map_err(|it| failed(explain(&it)))?,
                "AES256",
            ),
            Some(Encryption::Kms(key)) => builder.with_sse_kms_encryption(key),
            Some(Encryption::Customer(key)) => builder.with_ssec_encryption(key.expose()),
        };
        let folder =
            Path::parse(&s3.prefix).map_err(|_| failed("that is not a valid path".to_owned()))?;
        Ok(Bucket {
            store: builder.build().map_err(|error| failed(explain(&error)))?,
            folder,
            place,
        })
    }

    /// Any object that the configured store's endpoint and credentials reach, or without one the instance's.
    pub async fn fetch(
        configured: Option<&S3>,
        url: &str,
        cloud: &Arc<Cloud>,
    ) -> Result<Snapshot, BackupError> {
        let unusable = |why: &str| BackupError::Unusable(why.to_owned());
        let (s3, file) = configured
            .unwrap_or(&S3::default())
            .locate(url)
            .ok_or_else(|| unusable("the URL must be s3://BUCKET/KEY"))?;
        Bucket::open(&s3, cloud).await?.get(file).await
    }

    pub fn url(&self, file: &str) -> String {
        format!("{}{file}", self.place)
    }

    fn path(&self, file: &str) -> Result<Path, BackupError> {
        Path::parse(format!("{}/{file}", self.folder))
            .map_err(|_| BackupError::Unusable("that is not a valid key".to_owned()))
    }

    fn failed(&self, action: &'static str, cause: String) -> BackupError {
        BackupError::Store {
            action,
            place: self.place.clone(),
            cause,
        }
    }

    async fn within<T>(
        &self,
        limit: Duration,
        action: &'static str,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, BackupError> {
        let result = tokio::time::timeout(limit, call)
            .await
            .map_err(|_| format!("no answer in {} s", limit.as_secs()));
        result
            .and_then(|result| result.map_err(|error| explain(&error)))
            .map_err(|cause| self.failed(action, cause))
    }

    /// The name and size of each `.db` object whose name starts so, sorted.
    pub async fn list(&self, start: &str) -> Result<Vec<(String, u64)>, BackupError> {
        let (prefix, mut files, mut page_token) =
            (format!("{}/{start}", self.folder), Vec::new(), None);
        for _ in 0..MAX_PAGES {
            let options = PaginatedListOptions {
                delimiter: Some("/".into()),
                page_token,
                ..Default::default()
            };
            let page = self
                .within(
                    LISTING_TIMEOUT,
                    "list",
                    self.store
                        .list_paginated(Some(prefix.trim_start_matches('/')), options),
                )
                .await?;
            let named = page
                .result
                .objects
                .iter()
                .filter_map(|it| Some((it.location.filename()?.to_owned(), it.size)));
            files.extend(named.filter(|(file, _)| file.ends_with(".db")));
            page_token = page
                .page_token
                .filter(|token| !token.is_empty())
                .map(|token| self.checked(token))
                .transpose()?;
            if page_token.is_none() {
                files.sort();
                return Ok(files);
            }
        }
        Err(self.failed(
            "list",
            "it holds too many objects; give the cluster a prefix of its own".to_owned(),
        ))
    }

    /// The client panics if what the store hands out makes a URL too long.
    fn checked(&self, token: String) -> Result<String, BackupError> {
        if token.len() <= MAX_TOKEN {
            Ok(token)
        } else {
            Err(self.failed("use", "it gave a token that is too long".to_owned()))
        }
    }

    pub async fn get(&self, file: &str) -> Result<Snapshot, BackupError> {
        let object = self
            .within(
                TRANSFER_TIMEOUT,
                "read from",
                self.store.get(&self.path(file)?),
            )
            .await?;
        let (size, place) = (object.meta.size, self.place.clone());
        let failed = move |error| BackupError::Store {
            action: "read from",
            place: place.clone(),
            cause: explain(&error),
        };
        Ok(Snapshot {
            size,
            pieces: object.into_stream().map_err(failed).boxed(),
        })
    }

    /// The object appears only if the hash is right.
    pub async fn add(&self, file: &str, pieces: ByteStream) -> Result<(), BackupError> {
        let path = self.path(file)?;
        let id = self.checked(
            self.within(
                TRANSFER_TIMEOUT,
                "write to",
                self.store.create_multipart(&path),
            )
            .await?,
        )?;
        let result = self.send(&path, &id, verified(pieces)).await;
        if result.is_err() {
            self.within(
                LISTING_TIMEOUT,
                "write to",
                self.store.abort_multipart(&path, &id),
            )
            .await
            .ok();
        }
        result
    }

    async fn send(
        &self,
        path: &Path,
        id: &String,
        mut pieces: ByteStream,
    ) -> Result<(), BackupError> {
        let (mut sent, mut part, mut length) = (Vec::new(), Vec::<Bytes>::new(), 0);
        let put = |index, part: Vec<Bytes>| {
            self.within(
                TRANSFER_TIMEOUT,
                "write to",
                self.store
                    .put_part(path, id, index, part.into_iter().collect()),
            )
        };
        while let Some(mut piece) = pieces.try_next().await? {
            while length + piece.len() > PART {
                part.push(piece.split_to(PART - length));
                sent.push(put(sent.len(), std::mem::take(&mut part)).await?);
                length = 0;
            }
            length += piece.len();
            part.push(piece);
        }
        sent.push(put(sent.len(), part).await?);
        self.within(
            TRANSFER_TIMEOUT,
            "write to",
            self.store.complete_multipart(path, id, sent),
        )
        .await
        .map(drop)
    }

    /// Reads an object back. One that is certainly damaged is deleted, and one that cannot be read is not.
    pub async fn verify(&self, file: &str) -> Result<(), BackupError> {
        match file::drain(verified(self.get(file).await?.pieces)).await {
            Err(damage @ (BackupError::WrongHash | BackupError::NoHash)) => {
                self.delete(file).await?;
                Err(self.failed("keep a snapshot in", damage.to_string()))
            }
            result => result,
        }
    }

    pub async fn delete(&self, file: &str) -> Result<(), BackupError> {
        self.within(
            LISTING_TIMEOUT,
            "delete from",
            self.store.delete(&self.path(file)?),
        )
        .await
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
