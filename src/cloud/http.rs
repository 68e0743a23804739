//! One bounded HTTP exchange, and an error that is safe to show.

use std::{error::Error, time::Duration};

use reqwest::{Client, Method, RequestBuilder, StatusCode, Url, redirect::Policy};

use super::CloudError;
use crate::{config, text::shortened};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// It is on the link, so it is never behind a proxy, and a redirect could only lead a token astray.
    Metadata,
    Api,
    /// A server that holds a config. It may redirect, but never from HTTPS to HTTP.
    Download,
}

pub struct Exchange {
    pub request: RequestBuilder,
    place: String,
}

pub struct Page {
    pub status: StatusCode,
    pub body: Vec<u8>,
    place: String,
    retry_after: Option<Duration>,
}

pub fn request(service: Service, method: Method, url: &str) -> Result<Exchange, CloudError> {
    request_through(None, service, method, url)
}

/// With a link's name, it leaves by that link whatever other routes there are.
pub fn request_through(
    link: Option<&str>,
    service: Service,
    method: Method,
    url: &str,
) -> Result<Exchange, CloudError> {
    let url = Url::parse(url)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    let url =
        url.ok_or_else(|| CloudError::new("a URL", "it is not a valid http:// or https:// one"))?;
    // A path or a query may be a secret.
    let (place, is_plain) = (url.origin().ascii_serialization(), url.scheme() == "http");
    let client = Client::builder()
        .user_agent(concat!("quorumd/", env!("CARGO_PKG_VERSION")))
        .redirect(Policy::none());
    let seconds = Duration::from_secs;
    let client = match service {
        Service::Metadata => client
            .no_proxy()
            .connect_timeout(seconds(2))
            .timeout(seconds(5)),
        Service::Api => client.connect_timeout(seconds(5)).timeout(seconds(10)),
        Service::Download => client
            .redirect(Policy::limited(5))
            .https_only(!is_plain)
            .connect_timeout(seconds(10))
            .timeout(seconds(60)),
    };
    // Loading the system's CAs takes time, and fails on a system that has none.
    let needs_cas = !is_plain
        || (service == Service::Download
            && std::path::Path::new("/etc/ssl/certs/ca-certificates.crt").exists());
    let client = if needs_cas {
        client
    } else {
        client.tls_certs_only([])
    };
    let client = link
        .into_iter()
        .fold(client, |client, link| client.interface(link))
        .build()
        .map_err(|error| failed(&place, error))?;
    Ok(Exchange {
        request: client.request(method, url),
        place,
    })
}

impl Exchange {
    pub fn with(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Exchange {
        Exchange {
            request: change(self.request),
            ..self
        }
    }

    /// A body that breaks off is an error, whatever the status.
    pub async fn send(self) -> Result<Page, CloudError> {
        let (place, mut body) = (self.place, Vec::new());
        let mut response = self
            .request
            .send()
            .await
            .map_err(|error| failed(&place, error))?;
        while let Some(piece) = response
            .chunk()
            .await
            .map_err(|error| failed(&place, error))?
        {
            body.extend_from_slice(&piece);
            if body.len() > config::MAX_BYTES {
                return Err(CloudError::new(
                    &place,
                    format!("its answer is over {} MiB", config::MAX_BYTES >> 20),
                ));
            }
        }
        let seconds = response
            .headers()
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        Ok(Page {
            status: response.status(),
            body,
            place,
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}

impl Page {
    pub fn error(&self, cause: impl Into<String>) -> CloudError {
        CloudError::new(&self.place, cause)
    }

    pub fn success(self) -> Result<Page, CloudError> {
        if [StatusCode::OK, StatusCode::NO_CONTENT].contains(&self.status) {
            return Ok(self);
        }
        let code = error_code(&String::from_utf8_lossy(&self.body));
        let is_throttled = self.status == StatusCode::TOO_MANY_REQUESTS
            || code
                .as_ref()
                .is_some_and(|code| code.starts_with("Throttl") || code == "RequestLimitExceeded");
        let error = self.error(format!(
            "it answered {}{}",
            self.status,
            code.map(|code| format!(" ({code})")).unwrap_or_default()
        ));
        Err(CloudError {
            throttled: is_throttled.then(|| self.retry_after.unwrap_or_default()),
            ..error
        })
    }

    /// `None` only for a 404.
    pub fn optional(self) -> Result<Option<Vec<u8>>, CloudError> {
        (self.status != StatusCode::NOT_FOUND)
            .then(|| self.success().map(|page| page.body))
            .transpose()
    }
}

/// The code on an error page of AWS's, S3's or Hetzner's. The rest may repeat the request, with its tokens and keys.
pub fn error_code(page: &str) -> Option<String> {
    let in_xml = || Some(page.split_once("<Code>")?.1.split('<').next()?.to_owned());
    let in_json = || {
        Some(
            serde_json::from_str::<serde_json::Value>(page)
                .ok()?
                .pointer("/error/code")?
                .as_str()?
                .to_owned(),
        )
    };
    in_xml().or_else(in_json).filter(|code| {
        code.len() <= 48
            && code
                .bytes()
                .all(|it| it.is_ascii_alphabetic() || b"._".contains(&it))
    })
}

pub fn innermost(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}

fn failed(place: &str, error: reqwest::Error) -> CloudError {
    let cause = if error.is_timeout() {
        "it did not answer in time".to_owned()
    } else {
        innermost(&error.without_url())
    };
    // Some causes quote the URL that a redirect led to.
    CloudError::new(
        place,
        shortened(cause.split("://").next().unwrap_or_default(), 200),
    )
}
