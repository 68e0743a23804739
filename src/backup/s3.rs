//! The snapshots in one folder of an S3-compatible bucket.

use std::{mem, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    ObjectStoreExt,
    aws::AmazonS3,
    list::{PaginatedListOptions, PaginatedListStore},
    multipart::MultipartStore,
    path::Path,
};

use super::{
    BackupError, ByteStream, Proof, Snapshot, StoreError, file,
    name::{MARKER, is_snapshot},
    s3_client::{self, TRANSFER_TIMEOUT},
};
use crate::{cloud::Cloud, config::S3};

/// The size of an upload's parts, one of which is in memory at a time. S3 takes 10,000 of them, and
/// some stores want all but the last to be equal.
const PART: usize = 8 << 20;
/// A page of a listing has a thousand objects.
const MAX_PAGES: usize = 50;
const MAX_TOKEN: usize = 4096;
/// For the requests that carry no snapshot data.
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Bucket {
    store: AmazonS3,
    folder: Path,
    /// `s3://bucket/folder/`
    place: String,
    /// The same for messages, with the proxy that is on the way.
    way: String,
}

impl Bucket {
    pub async fn open(s3: &S3, cloud: &Arc<Cloud>) -> Result<Bucket, BackupError> {
        let place = format!("s3://{}/{}", s3.bucket, s3.prefix);
        let failed = |cause: StoreError| BackupError::Store {
            action: "use",
            place: place.clone(),
            cause,
        };

        let client = s3_client::connect(s3, cloud).await.map_err(failed)?;
        let folder = Path::parse(&s3.prefix).map_err(|_| failed(StoreError::InvalidPrefix))?;
        Ok(Bucket {
            store: client.store,
            folder,
            way: format!("{place}{}", client.route),
            place,
        })
    }

    /// Reads any object that the configured store's endpoint and credentials reach. With no store
    /// configured, it uses the instance's credentials.
    pub async fn fetch(
        configured: Option<&S3>,
        url: &str,
        cloud: &Arc<Cloud>,
    ) -> Result<Snapshot, BackupError> {
        let (s3, file) = configured
            .unwrap_or(&S3::default())
            .locate(url)
            .ok_or(BackupError::InvalidUrl)?;
        Bucket::open(&s3, cloud).await?.get(file).await
    }

    pub fn url(&self, file: &str) -> String {
        format!("{}{file}", self.place)
    }

    /// The name and size of each snapshot whose name begins with `start`, sorted.
    pub async fn list(&self, start: &str) -> Result<Vec<(String, u64)>, BackupError> {
        let prefix = format!("{}/{start}", self.folder);
        let prefix = prefix.trim_start_matches('/');

        let mut files = Vec::new();
        let mut page_token: Option<String> = None;
        for _ in 0..MAX_PAGES {
            let options = PaginatedListOptions {
                delimiter: Some("/".into()),
                page_token,
                ..Default::default()
            };
            let request = self.store.list_paginated(Some(prefix), options);
            let page = self.within(LISTING_TIMEOUT, "list", request).await?;
            for object in &page.result.objects {
                if let Some(file) = object.location.filename()
                    && is_snapshot(file)
                {
                    files.push((file.to_owned(), object.size));
                }
            }

            let Some(token) = page.page_token.filter(|token| !token.is_empty()) else {
                files.sort();
                return Ok(files);
            };
            self.check_token(&token)?;
            page_token = Some(token);
        }
        Err(self.failed("list", StoreError::TooManyObjects))
    }

    pub async fn get(&self, file: &str) -> Result<Snapshot, BackupError> {
        if file == MARKER {
            return Err(BackupError::Marker);
        }
        let path = self.path(file)?;
        let request = self.store.get(&path);
        let object = self.within(TRANSFER_TIMEOUT, "read from", request).await?;

        let place = self.way.clone();
        let failed = move |error: object_store::Error| BackupError::Store {
            action: "read from",
            place: place.clone(),
            cause: error.into(),
        };
        Ok(Snapshot {
            size: object.meta.size,
            pieces: object.into_stream().map_err(failed).boxed(),
        })
    }

    /// Writes the [`MARKER`].
    pub async fn mark(&self) -> Result<(), BackupError> {
        let text = "This folder has compressed or encrypted snapshots. \
                    This object keeps older agents of quorumd from founding a new cluster.\n";
        self.add(MARKER, stream::iter([Ok(text.into())]).boxed())
            .await
    }

    /// The object appears only if the pieces end without an error.
    pub async fn add(&self, file: &str, pieces: ByteStream) -> Result<(), BackupError> {
        let path = self.path(file)?;
        let create = self.store.create_multipart(&path);
        let id = self.within(TRANSFER_TIMEOUT, "write to", create).await?;
        self.check_token(&id)?;

        let result = self.send_parts(&path, &id, pieces).await;
        if result.is_err() {
            let abort = self.store.abort_multipart(&path, &id);
            self.within(LISTING_TIMEOUT, "write to", abort).await.ok();
        }
        result
    }

    /// Regroups the pieces into parts of equal size, sends them, and completes the upload.
    async fn send_parts(
        &self,
        path: &Path,
        id: &String,
        mut pieces: ByteStream,
    ) -> Result<(), BackupError> {
        let put = |index, part: Vec<Bytes>| {
            let request = self
                .store
                .put_part(path, id, index, part.into_iter().collect());
            self.within(TRANSFER_TIMEOUT, "write to", request)
        };

        let mut sent = Vec::new();
        let mut part: Vec<Bytes> = Vec::new();
        let mut part_length = 0;
        while let Some(mut piece) = pieces.try_next().await? {
            while part_length + piece.len() > PART {
                part.push(piece.split_to(PART - part_length));
                sent.push(put(sent.len(), mem::take(&mut part)).await?);
                part_length = 0;
            }
            part_length += piece.len();
            part.push(piece);
        }
        sent.push(put(sent.len(), part).await?);

        let complete = self.store.complete_multipart(path, id, sent);
        self.within(TRANSFER_TIMEOUT, "write to", complete).await?;
        Ok(())
    }

    /// Reads an object back. One that is certainly damaged is deleted, and one that cannot be read
    /// is kept.
    pub async fn verify(&self, file: &str, proof: &Proof) -> Result<(), BackupError> {
        let pieces = self.get(file).await?.pieces;
        match file::drain(proof.check(pieces)).await {
            Err(damage) if damage.is_damage() => {
                self.delete(file).await?;
                Err(self.failed("keep a snapshot in", StoreError::Damaged(Box::new(damage))))
            }
            result => result,
        }
    }

    pub async fn delete(&self, file: &str) -> Result<(), BackupError> {
        let path = self.path(file)?;
        let request = self.store.delete(&path);
        self.within(LISTING_TIMEOUT, "delete from", request).await
    }

    fn path(&self, file: &str) -> Result<Path, BackupError> {
        Path::parse(format!("{}/{file}", self.folder)).map_err(|_| BackupError::InvalidKey)
    }

    /// The client panics if a page token or an upload ID makes a URL too long.
    fn check_token(&self, token: &str) -> Result<(), BackupError> {
        if token.len() > MAX_TOKEN {
            return Err(self.failed("use", StoreError::LongToken));
        }
        Ok(())
    }

    async fn within<T>(
        &self,
        limit: Duration,
        action: &'static str,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, BackupError> {
        match tokio::time::timeout(limit, request).await {
            Ok(answer) => answer.map_err(|error| self.failed(action, error.into())),
            Err(_) => Err(self.failed(action, StoreError::Timeout(limit))),
        }
    }

    fn failed(&self, action: &'static str, cause: StoreError) -> BackupError {
        BackupError::Store {
            action,
            place: self.way.clone(),
            cause,
        }
    }
}
