//! Carries the S3 client's requests, and gives each upload a `Content-MD5`.
//!
//! A bucket with Object Lock refuses an upload that has no checksum. The client can send only S3's
//! newer checksums, which several other stores refuse and which do not go with SSE-C. MD5 has
//! neither fault, so it needs no setting.

use aws_lc_rs::digest::{Context, SHA256};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::TryStreamExt;
use http::{HeaderValue, Method};
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use object_store::{
    ClientOptions,
    aws::{AwsAuthorizer, AwsCredentialProvider},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    },
};

#[derive(Clone, Debug)]
pub struct Transport {
    pub client: reqwest::Client,
    pub credentials: AwsCredentialProvider,
    pub region: String,
}

impl Transport {
    /// AWS wants the header signed, so the request is signed again.
    async fn add_checksum(&self, request: &mut HttpRequest) -> Result<(), HttpError> {
        let mut md5 = Md5::new();
        let mut sha256 = Context::new(&SHA256);
        let mut pieces = request.body().clone().into_data_stream();
        while let Some(piece) = pieces.try_next().await? {
            md5.update(&piece);
            sha256.update(&piece);
        }
        let checksum = BASE64_STANDARD.encode(md5.finalize());
        let checksum = HeaderValue::try_from(checksum).map_err(not_sent)?;
        request.headers_mut().insert("content-md5", checksum);

        let credentials = self.credentials.get_credential().await.map_err(not_sent)?;
        AwsAuthorizer::new(&credentials, "s3", &self.region)
            .try_authorize(request, Some(sha256.finish().as_ref()))
            .map_err(not_sent)
    }
}

fn not_sent(cause: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Request, cause)
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.method() == Method::PUT {
            self.add_checksum(&mut request).await?;
        }
        self.client.call(request).await
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
