//! Clients for the clouds' metadata services and APIs. Nothing here is contacted unless a platform
//! or a config names it.

mod aws;
mod error;
mod hetzner;
pub mod http;
mod imds;
mod partition;

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

pub use error::CloudError;
pub use imds::InstanceRole;
pub use partition::aws_endpoint;
use tokio::sync::{Mutex, watch};

use crate::{
    config::{Config, Outbound},
    net::Proxies,
};

/// Both clouds serve metadata here. Each has an address of its own for machines with only IPv6.
const METADATA: &str = "http://169.254.169.254";
/// A list that goes on for longer is going round in circles.
const MAX_PAGES: usize = 100;

/// Base URLs that replace the clouds' own, and proxies.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub metadata: Option<String>,
    pub api: Option<String>,
    pub s3: Option<String>,
    /// From the kernel's command line, for as long as no config names any.
    pub proxies: Option<Proxies>,
}

/// The client for every cloud. It caches the token and the credentials that AWS hands out.
#[derive(Debug, Default)]
pub struct Cloud {
    pub overrides: Overrides,
    /// The platform is AWS, so the instance's role and region stand in for any that a config
    /// leaves out.
    pub is_aws: bool,
    config: OnceLock<watch::Receiver<Option<Arc<Config>>>>,
    session: Mutex<Option<imds::Session>>,
    role: Mutex<Option<imds::Lease>>,
}

/// A server that a cloud lists and has not terminated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub name: String,
    pub state: String,
    pub private: Vec<IpAddr>,
    /// Public addresses and those of further interfaces, which serve only if the config's subnets
    /// ask for one.
    pub others: Vec<IpAddr>,
}

impl Cloud {
    pub fn new(overrides: Overrides, is_aws: bool) -> Cloud {
        Cloud {
            overrides,
            is_aws,
            ..Cloud::default()
        }
    }

    /// From now on, calls go out as the config in force says.
    pub fn follow(&self, config: watch::Receiver<Option<Arc<Config>>>) {
        self.config.get_or_init(|| config);
    }

    pub fn outbound(&self) -> Outbound {
        let config = self.config.get().and_then(|latest| latest.borrow().clone());
        let mut outbound = config.map_or_else(Outbound::default, |config| config.outbound.clone());
        if outbound.proxies.is_none() {
            outbound.proxies.clone_from(&self.overrides.proxies);
        }
        outbound
    }

    fn metadata_urls(&self, by_ipv6: &'static str) -> Vec<&str> {
        match &self.overrides.metadata {
            Some(url) => vec![url.as_str()],
            None => vec![METADATA, by_ipv6],
        }
    }

    /// The flag or the kernel's command line outranks the config, so that a test of an image cannot
    /// reach a real API.
    fn api_url(&self, configured: Option<&str>, default: String) -> String {
        let chosen = self.overrides.api.as_deref().or(configured);
        chosen.map_or(default, str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_urls_are_the_documented_ones_and_each_can_be_overridden() {
        let cloud = Cloud::default();
        assert_eq!(
            cloud.metadata_urls(imds::METADATA_BY_IPV6),
            ["http://169.254.169.254", "http://[fd00:ec2::254]"]
        );
        assert_eq!(
            cloud.hetzner_metadata_urls("userdata")[1],
            "http://[fe80::a9fe:a9fe]/hetzner/v1/userdata"
        );
        assert_eq!(cloud.hetzner_url(None), "https://api.hetzner.cloud/v1");
        assert_eq!(
            cloud.aws_url(None, "ec2", "eu-central-1"),
            "https://ec2.eu-central-1.amazonaws.com"
        );
        assert_eq!(
            cloud.aws_url(None, "autoscaling", "cn-north-1"),
            "https://autoscaling.cn-north-1.amazonaws.com.cn"
        );
        assert_eq!(
            cloud.hetzner_url(Some("http://configured")),
            "http://configured"
        );

        let overrides = Overrides {
            metadata: Some("http://mock".to_owned()),
            api: Some("http://mock".to_owned()),
            ..Overrides::default()
        };
        let cloud = Cloud::new(overrides, true);
        assert_eq!(cloud.metadata_urls(imds::METADATA_BY_IPV6), ["http://mock"]);
        assert_eq!(
            cloud.hetzner_metadata_urls("a"),
            ["http://mock/hetzner/v1/a"]
        );
        assert_eq!(cloud.hetzner_url(Some("http://configured")), "http://mock");
        assert_eq!(cloud.aws_url(None, "ec2", "x"), "http://mock");
    }
}
