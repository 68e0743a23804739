//! One bounded HTTP exchange, and an error that is safe to show.

use std::{error::Error, net::SocketAddr, path::Path, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use reqwest::{
    Certificate, Client, ClientBuilder, Method, Proxy, RequestBuilder, Response, StatusCode, Url,
    redirect::Policy,
};
use rustls::pki_types::CertificateDer;

use super::error::{CloudError, CloudErrorKind};
use crate::{
    config::{self, Outbound},
    net::Proxies,
    text::shortened,
};

const SYSTEM_CAS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// It includes the look-up of a name, which may take seconds.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The kind of server, which decides the time limits and whether redirects are followed.
#[derive(Clone, Copy)]
pub enum Service<'a> {
    /// A metadata service is on the link, so it is never behind a proxy, and a redirect could only
    /// lead a token astray.
    Metadata,
    Api(&'a Outbound),
    /// A server that holds a config. It may redirect, but never from HTTPS to HTTP.
    Download(&'a Outbound),
    /// The same for a file that may take any time, as long as it keeps coming.
    LargeDownload(&'a Outbound),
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
    let mut place = url.origin().ascii_serialization();
    if let Service::Api(outbound) | Service::Download(outbound) | Service::LargeDownload(outbound) =
        service
    {
        place += &through_proxy(outbound, &url);
    }

    let mut builder = client_builder(service, &url).map_err(|error| failed(&place, error))?;
    if let Some(link) = link {
        builder = builder.interface(link);
    }
    let client = builder.build().map_err(|error| failed(&place, error))?;
    Ok(Exchange {
        request: client.request(method, url),
        place,
    })
}

fn client_builder(service: Service, url: &Url) -> reqwest::Result<ClientBuilder> {
    Ok(match service {
        Service::Metadata => plain_builder()
            .no_proxy()
            .tls_certs_only([])
            .connect_timeout(Duration::from_secs(2))
            .timeout(Duration::from_secs(5)),
        Service::Api(outbound) => {
            outbound_builder(outbound, url, &[])?.timeout(Duration::from_secs(20))
        }
        Service::Download(outbound) => outbound_builder(outbound, url, &[])?
            .redirect(Policy::limited(5))
            .timeout(Duration::from_secs(60)),
        Service::LargeDownload(outbound) => outbound_builder(outbound, url, &[])?
            .redirect(Policy::limited(5))
            .read_timeout(Duration::from_secs(60)),
    })
}

fn plain_builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("quorumd/", env!("CARGO_PKG_VERSION")))
        .redirect(Policy::none())
}

/// The start of every client for a server that is neither a peer nor a metadata service. If the
/// server has `own_cas`, they replace the system's.
pub fn outbound_builder(
    outbound: &Outbound,
    url: &Url,
    own_cas: &[CertificateDer],
) -> reqwest::Result<ClientBuilder> {
    let mut builder = plain_builder()
        .https_only(url.scheme() == "https")
        .connect_timeout(CONNECT_TIMEOUT);
    if let Some(proxies) = outbound.proxies.clone() {
        builder = builder.proxy(Proxy::custom(move |url| proxies.for_url(url).cloned()));
    } else if Proxies::never_serve(url) {
        // The client would otherwise take one from the environment.
        builder = builder.no_proxy();
    }
    for (name, addresses) in &outbound.hosts {
        // Port 0 stands for the URL's.
        let sockets: Vec<SocketAddr> = addresses.iter().map(|ip| (*ip, 0).into()).collect();
        builder = builder.resolve_to_addrs(name, &sockets);
    }

    let mut roots = Vec::new();
    for certificate in own_cas.iter().chain(&outbound.roots) {
        roots.push(Certificate::from_der(certificate)?);
    }
    // Loading the system's CAs fails on a system that has none. Plain HTTP needs them only for a
    // redirect or a proxy.
    let needs_system_cas = url.scheme() == "https" || Path::new(SYSTEM_CAS).exists();
    if own_cas.is_empty() && needs_system_cas {
        Ok(builder.tls_certs_merge(roots))
    } else {
        Ok(builder.tls_certs_only(roots))
    }
}

/// What a message adds to a server's name if a proxy is on the way, since the fault may be the
/// proxy's. It leaves out the proxy's password.
pub fn through_proxy(outbound: &Outbound, url: &Url) -> String {
    let proxy = outbound.proxies.as_ref().and_then(|all| all.for_url(url));
    match proxy.and_then(Url::host_str) {
        Some(host) => format!(" (through the proxy {host})"),
        None => String::new(),
    }
}

impl Exchange {
    pub fn with(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Exchange {
        Exchange {
            request: change(self.request),
            ..self
        }
    }

    /// The body of a 200, as it comes.
    pub async fn stream(self) -> Result<impl Stream<Item = Result<Bytes, CloudError>>, CloudError> {
        let Exchange { request, place } = self;
        let response = request.send().await;
        let response = response.map_err(|error| failed(&place, error))?;
        let status = response.status();
        if status != StatusCode::OK {
            let kind = CloudErrorKind::Status { status, code: None };
            return Err(CloudError::new(&place, kind));
        }
        let body = response.bytes_stream();
        Ok(body.map_err(move |error| failed(&place, error)))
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
