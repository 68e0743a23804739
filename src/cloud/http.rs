//! One bounded HTTP exchange, and an error that is safe to show.

use std::{error::Error, path::Path, time::Duration};

use reqwest::{
    Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode, Url, redirect::Policy,
};

use super::error::{CloudError, CloudErrorKind};
use crate::{config, text::shortened};

const SYSTEM_CAS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// The kind of server, which decides the time limits and whether redirects are followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// A metadata service is on the link, so it is never behind a proxy, and a redirect could only
    /// lead a token astray.
    Metadata,
    Api,
    /// A server that holds a config. It may redirect, but never from HTTPS to HTTP.
    Download,
}

/// A request that is ready to be sent.
pub struct Exchange {
    request: RequestBuilder,
    place: String,
}

/// A whole answer, of any status.
pub struct Page {
    pub status: StatusCode,
    pub body: Vec<u8>,
    place: String,
    retry_after: Option<Duration>,
}

pub fn request(service: Service, method: Method, url: &str) -> Result<Exchange, CloudError> {
    request_through(None, service, method, url)
}

/// Given a link's name, the request leaves by that link whatever other routes there are.
pub fn request_through(
    link: Option<&str>,
    service: Service,
    method: Method,
    url: &str,
) -> Result<Exchange, CloudError> {
    let url = match Url::parse(url) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        _ => return Err(CloudError::new("a URL", CloudErrorKind::NotHttp)),
    };
    // A path or a query may be a secret.
    let place = url.origin().ascii_serialization();

    let mut builder = client_builder(service, &url);
    if let Some(link) = link {
        builder = builder.interface(link);
    }
    let client = builder.build().map_err(|error| failed(&place, error))?;
    Ok(Exchange {
        request: client.request(method, url),
        place,
    })
}

fn client_builder(service: Service, url: &Url) -> ClientBuilder {
    let is_https = url.scheme() == "https";
    let builder = Client::builder()
        .user_agent(concat!("quorumd/", env!("CARGO_PKG_VERSION")))
        .redirect(Policy::none());
    let builder = match service {
        Service::Metadata => builder
            .no_proxy()
            .connect_timeout(Duration::from_secs(2))
            .timeout(Duration::from_secs(5)),
        Service::Api => builder
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(10)),
        Service::Download => builder
            .redirect(Policy::limited(5))
            .https_only(is_https)
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(60)),
    };

    // Loading the system's CAs takes time, and fails on a system that has none.
    let needs_cas = is_https || (service == Service::Download && Path::new(SYSTEM_CAS).exists());
    if needs_cas {
        builder
    } else {
        builder.tls_certs_only([])
    }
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
        let Exchange { request, place } = self;
        let mut response = request
            .send()
            .await
            .map_err(|error| failed(&place, error))?;

        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| failed(&place, error))?
        {
            body.extend_from_slice(&chunk);
            if body.len() > config::MAX_BYTES {
                return Err(CloudError::new(&place, CloudErrorKind::TooLarge));
            }
        }
        Ok(Page {
            status: response.status(),
            body,
            place,
            retry_after: retry_after(&response),
        })
    }
}

impl Page {
    pub(super) fn error(&self, kind: CloudErrorKind) -> CloudError {
        CloudError::new(&self.place, kind)
    }

    /// The page itself, unless its status is an error.
    pub fn success(self) -> Result<Page, CloudError> {
        let status = self.status;
        if status == StatusCode::OK || status == StatusCode::NO_CONTENT {
            return Ok(self);
        }

        let code = error_code(&String::from_utf8_lossy(&self.body));
        let is_throttled = status == StatusCode::TOO_MANY_REQUESTS
            || code.as_deref().is_some_and(is_throttling_code);
        let mut error = self.error(CloudErrorKind::Status { status, code });
        if is_throttled {
            error.throttled = Some(self.retry_after.unwrap_or_default());
        }
        Err(error)
    }

    /// The body. `None` only for a 404.
    pub fn optional(self) -> Result<Option<Vec<u8>>, CloudError> {
        if self.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        Ok(Some(self.success()?.body))
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let header = response.headers().get("retry-after")?;
    let seconds = header.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}

fn is_throttling_code(code: &str) -> bool {
    code.starts_with("Throttl") || code == "RequestLimitExceeded"
}

/// The code on an error page of AWS's, S3's or Hetzner's. The rest of the page may repeat the
/// request, with its tokens and keys.
pub fn error_code(page: &str) -> Option<String> {
    let code = code_in_xml(page).or_else(|| code_in_json(page))?;
    let is_word = code
        .bytes()
        .all(|byte| byte.is_ascii_alphabetic() || b"._".contains(&byte));
    (is_word && code.len() <= 48).then_some(code)
}

fn code_in_xml(page: &str) -> Option<String> {
    let (_, rest) = page.split_once("<Code>")?;
    rest.split('<').next().map(str::to_owned)
}

fn code_in_json(page: &str) -> Option<String> {
    let json: serde_json::Value = serde_json::from_str(page).ok()?;
    json.pointer("/error/code")?.as_str().map(str::to_owned)
}

/// The text of the last in an error's chain of causes.
pub fn innermost(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}

fn failed(place: &str, error: reqwest::Error) -> CloudError {
    if error.is_timeout() {
        return CloudError::new(place, CloudErrorKind::TimedOut);
    }
    let cause = innermost(&error.without_url());
    // Some causes quote the URL that a redirect led to.
    let before_url = cause.split("://").next().unwrap_or_default();
    CloudError::new(place, CloudErrorKind::Transport(shortened(before_url, 200)))
}
