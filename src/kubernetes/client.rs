//! HTTPS to one of the programs on this node.

use std::{net::SocketAddr, time::Duration};

use reqwest::{Method, RequestBuilder, Url, redirect::Policy};
use rustls::ClientConfig;

use crate::{
    model::{kubernetes::Program, listed},
    text::{shortened, with_causes},
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// An admission webhook may take all of this.
const TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    socket: SocketAddr,
}

#[derive(Clone, PartialEq)]
pub enum Health {
    Ready,
    /// It answers, and says why not.
    Unready(String),
    /// Why there was no answer.
    Silent(String),
}

impl Client {
    pub fn new(socket: SocketAddr, tls: &ClientConfig) -> reqwest::Result<Client> {
        let http = reqwest::Client::builder()
            .user_agent("quorumd")
            .tls_backend_preconfigured(tls.clone())
            .no_proxy()
            .redirect(Policy::none())
            .timeout(TIMEOUT)
            .build()?;
        Ok(Client { http, socket })
    }

    /// Each segment and each value is escaped, so a manifest's text cannot lead elsewhere.
    pub fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = Url::parse("https://localhost").expect("the text is a URL");
        // These fail only for a URL that has no host.
        url.set_ip_host(self.socket.ip()).ok();
        url.set_port(Some(self.socket.port())).ok();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        self.http.request(method, url)
    }

    pub async fn health(&self, program: Program) -> Health {
        let page = match program {
            Program::ApiServer => "readyz",
            Program::ControllerManager | Program::Scheduler => "healthz",
        };
        let request = self.request(Method::GET, &[page], &[]);
        let response = match request.timeout(PROBE_TIMEOUT).send().await {
            Ok(response) => response,
            Err(error) => return Health::Silent(self.why_silent(error)),
        };
        let status = response.status();
        let text = response.text().await.unwrap_or_default();
        if status.is_success() {
            return Health::Ready;
        }

        // The line of a check that fails is `[-]NAME failed: ...`.
        let failing = text
            .lines()
            .filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
        Health::Unready(match listed(failing) {
            checks if checks.is_empty() => format!("/{page} answers {status}"),
            checks => format!("these checks fail: {}", shortened(&checks, 300)),
        })
    }

    fn why_silent(&self, error: reqwest::Error) -> String {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
            error.source()
        });
        let root = causes.last().map(with_causes).unwrap_or_default();
        format!("no answer at {}: {root}", self.socket)
    }
}
