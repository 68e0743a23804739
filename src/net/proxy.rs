//! Which proxy an outbound HTTP call goes through, by the rules of Go, and so of Talos. Pure.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;
use reqwest::Url;

use super::{Host, is_link_local};

/// The variables that are read. Each may also be in lower case, which counts second.
const VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    exceptions: Vec<Exception>,
}

/// It does not hold the value, which may have a password in it.
#[derive(Debug, thiserror::Error)]
#[error("{variable} is not a proxy's URL, such as http://proxy.example.org:3128")]
pub struct ProxyError {
    variable: &'static str,
}

/// One entry of `NO_PROXY`.
#[derive(Clone, PartialEq, Eq)]
struct Exception {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, PartialEq, Eq)]
enum Hosts {
    All,
    Subnet(IpNet),
    /// The name itself, and those below it.
    Domain(String),
    /// Only the names below it.
    Subdomains(String),
}

impl Proxies {
    pub fn is_variable(name: &str) -> bool {
        VARIABLES
            .iter()
            .any(|known| name == *known || name == known.to_lowercase())
    }

    /// `None` if the variables name no proxy.
    pub fn from_variables(variables: &BTreeMap<&str, &str>) -> Result<Option<Proxies>, ProxyError> {
        let value = |name: &str| {
            [name, &name.to_lowercase()]
                .iter()
                .filter_map(|name| Some(variables.get(name)?.trim()))
                .find(|value| !value.is_empty())
        };
        let proxy = |variable: &'static str| match value(variable) {
            Some(text) => parse_url(text).map(Some).ok_or(ProxyError { variable }),
            None => Ok(None),
        };

        let [http, https, no_proxy] = VARIABLES;
        let exceptions = value(no_proxy).unwrap_or_default().split(',');
        let proxies = Proxies {
            http: proxy(http)?,
            https: proxy(https)?,
            exceptions: exceptions.filter_map(Exception::parse).collect(),
        };
        Ok((proxies.http.is_some() || proxies.https.is_some()).then_some(proxies))
    }

    /// Whether the URL is one that no proxy is ever asked for.
    pub fn never_serve(url: &Url) -> bool {
        let host = url.host_str().and_then(Host::parse);
        host.is_some_and(|host| is_local(&host))
    }

    /// `None` if the call goes direct.
    pub fn for_url(&self, url: &Url) -> Option<&Url> {
        let host = Host::parse(url.host_str()?)?;
        let port = url.port_or_known_default()?;
        let is_excepted = |exception: &Exception| exception.covers(&host, port);
        if is_local(&host) || self.exceptions.iter().any(is_excepted) {
            return None;
        }
        match url.scheme() {
            "https" => self.https.as_ref(),
            _ => self.http.as_ref(),
        }
    }
}

impl fmt::Debug for Proxies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Proxies")
    }
}

/// A proxy would reach its own machine, or its own link's metadata service.
fn is_local(host: &Host) -> bool {
    match host {
        Host::Address(address) => address.is_loopback() || is_link_local(*address),
        Host::Name(name) => name == "localhost",
    }
}

fn parse_url(text: &str) -> Option<Url> {
    let url = if text.contains("://") {
        Url::parse(text).ok()?
    } else {
        Url::parse(&format!("http://{text}")).ok()?
    };
    let is_known = ["http", "https", "socks5", "socks5h"].contains(&url.scheme());
    // A path is what becomes of a password with a slash in it, and the host is then the user.
    let is_bare = ["", "/"].contains(&url.path()) && url.query().or(url.fragment()).is_none();
    (is_known && is_bare && Host::parse(url.host_str()?).is_some()).then_some(url)
}

impl Exception {
    fn parse(entry: &str) -> Option<Exception> {
        let entry = entry.trim().to_ascii_lowercase();
        let whole = entry
            .parse()
            .or_else(|_| entry.parse::<IpAddr>().map(IpNet::from));
        if let Ok(subnet) = whole {
            let hosts = Hosts::Subnet(subnet);
            return Some(Exception { hosts, port: None });
        }

        let (host, port) = match entry.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => (host, Some(port.parse().ok()?)),
            _ => (entry.as_str(), None),
        };
        let hosts = if host == "*" {
            Hosts::All
        } else if let Some(parent) = host.trim_start_matches('*').strip_prefix('.') {
            Hosts::Subdomains(parent.to_owned())
        } else {
            match Host::parse(host)? {
                Host::Address(address) => Hosts::Subnet(address.into()),
                Host::Name(name) => Hosts::Domain(name),
            }
        };
        Some(Exception { hosts, port })
    }

    fn covers(&self, host: &Host, port: u16) -> bool {
        let is_below = |name: &str, parent: &str| name.ends_with(&format!(".{parent}"));
        let has_host = match (&self.hosts, host) {
            (Hosts::All, _) => true,
            (Hosts::Subnet(subnet), Host::Address(address)) => subnet.contains(address),
            (Hosts::Domain(domain), Host::Name(name)) => name == domain || is_below(name, domain),
            (Hosts::Subdomains(domain), Host::Name(name)) => is_below(name, domain),
            _ => false,
        };
        has_host && self.port.is_none_or(|wanted| wanted == port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let proxies = Proxies::from_variables(&variables.iter().copied().collect()).unwrap()?;
        Some(proxies.for_url(&url.parse().unwrap())?.host_str()?.into())
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_upper_case_comes_first() {
        let variables = [("http_proxy", "lower:1"), ("HTTP_PROXY", "upper:1")];
        assert_eq!(proxy_for(&variables, "http://a.org").unwrap(), "upper");
        assert_eq!(proxy_for(&variables, "https://a.org"), None);
    }

    #[test]
    fn exceptions_are_read_as_go_reads_them() {
        let no_proxy =
            "A.org, .b.org,*.c.org,d.org:9000,10.0.0.0/8,192.0.2.1:80,[fd00::1]:80,fd00::2,";
        let variables = [("http_proxy", "p"), ("no_proxy", no_proxy)];
        let direct = "a.org x.a.org x.b.org x.c.org d.org:9000 10.1.2.3 192.0.2.1 [fd00::1] \
                      [fd00::2]:9 localhost 127.0.0.2 169.254.169.254";
        for host in direct.split(' ') {
            assert_eq!(proxy_for(&variables, &format!("http://{host}")), None);
        }
        for host in "xa.org b.org c.org d.org 192.0.2.1:81 [fd00::1]:81".split(' ') {
            let proxy = proxy_for(&variables, &format!("http://{host}"));
            assert!(proxy.is_some(), "{host}");
        }
    }

    #[test]
    fn a_url_that_is_no_proxys_is_refused_without_being_shown() {
        for url in ["ftp://hush@p", "http://user:12/hush@p", "http://hush@"] {
            let error = Proxies::from_variables(&[("https_proxy", url)].into()).unwrap_err();
            assert!(!error.to_string().contains("hush"));
        }
    }
}
