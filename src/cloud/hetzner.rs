//! Hetzner Cloud's metadata, and its list of servers.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::Ipv6Net;
use reqwest::{Method, Url};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Cloud, CloudError, MAX_PAGES, Server,
    http::{self, Service},
};
use crate::config::Hcloud;

const PLACE: &str = "Hetzner Cloud";

#[derive(Deserialize)]
struct Servers {
    servers: Vec<Listed>,
    meta: Meta,
}

#[derive(Deserialize)]
struct Meta {
    pagination: Pagination,
}

#[derive(Deserialize)]
struct Pagination {
    next_page: Option<u64>,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    status: String,
    private_net: Vec<Attachment>,
    public_net: Option<Public>,
}

#[derive(Deserialize)]
struct Attachment {
    network: u64,
    ip: Option<String>,
}

#[derive(Deserialize)]
struct Public {
    ipv4: Option<PublicIp>,
    ipv6: Option<PublicIp>,
}

#[derive(Deserialize)]
struct PublicIp {
    ip: String,
}

#[derive(Deserialize)]
struct Networks {
    networks: Vec<Network>,
}

#[derive(Deserialize)]
struct Network {
    id: u64,
    name: String,
}

impl Listed {
    fn on(self, network: Option<u64>) -> Server {
        let attached = self
            .private_net
            .iter()
            .filter(|it| network.is_none_or(|wanted| it.network == wanted));
        // A server is given a /64, and takes its first address.
        let parse = |it: PublicIp| {
            let first =
                |net: Ipv6Net| IpAddr::from(Ipv6Addr::from_bits(net.network().to_bits() | 1));
            it.ip.parse().ok().or(it.ip.parse().ok().map(first))
        };
        let public = self
            .public_net
            .into_iter()
            .flat_map(|it| [it.ipv4, it.ipv6])
            .flatten()
            .filter(|_| network.is_none());
        let private = attached
            .filter_map(|it| it.ip.as_ref()?.parse().ok())
            .collect();
        Server {
            name: self.name,
            state: self.status,
            private,
            others: public.filter_map(parse).collect(),
        }
    }
}

impl Cloud {
    /// A path below `/hetzner/v1/`. `None` if there is no such item.
    pub async fn hetzner_metadata(&self, path: &str) -> Result<Option<Vec<u8>>, CloudError> {
        let url = format!("{}/hetzner/v1/{path}", self.metadata_urls()[0]);
        let ask = async |link| {
            http::request_through(link, Service::Metadata, Method::GET, &url)?
                .send()
                .await
        };
        // Some private networks' leases carry a route to the service that drops everything. The public link has the default route.
        let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
        let public = routes.lines().find_map(|route| {
            Some(route.split_once("\t00000000\t")?.0).filter(|link| !link.contains('\t'))
        });
        match ask(None).await {
            Err(error) if public.is_some() => ask(public).await.or(Err(error)),
            page => page,
        }?
        .optional()
    }

    pub(super) fn hetzner_url(&self, configured: Option<&str>) -> String {
        self.api_url(configured, "https://api.hetzner.cloud/v1".to_owned())
    }

    async fn hetzner_get<T: DeserializeOwned>(
        &self,
        hcloud: &Hcloud,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T, CloudError> {
        let url = Url::parse_with_params(
            &format!("{}/{path}", self.hetzner_url(hcloud.endpoint.as_deref())),
            query,
        );
        let url = url.map_err(|_| CloudError::new(PLACE, "its URL is not valid"))?;
        let page = http::request(Service::Api, Method::GET, url.as_str())?
            .with(|it| it.bearer_auth(hcloud.token.expose()))
            .send()
            .await?
            .success()?;
        serde_json::from_slice(&page.body)
            .map_err(|_| page.error(format!("its list of {path} cannot be read")))
    }

    pub async fn hetzner_servers(&self, hcloud: &Hcloud) -> Result<Vec<Server>, CloudError> {
        let network = match &hcloud.network {
            Some(name) if name.parse::<u64>().is_err() => {
                let Networks { networks } = self
                    .hetzner_get(hcloud, "networks", &[("name", name)])
                    .await?;
                let found = networks.into_iter().find(|network| network.name == *name);
                Some(
                    found
                        .ok_or_else(|| {
                            CloudError::new(
                                PLACE,
                                format!("the project has no network named {name}"),
                            )
                        })?
                        .id,
                )
            }
            id => id.as_ref().and_then(|id| id.parse().ok()),
        };
        let (mut servers, mut number) = (Vec::new(), 1);
        for _ in 0..MAX_PAGES {
            // In order of ID, a new server cannot push another past the end of a page.
            let query = [
                ("label_selector", &*hcloud.label_selector),
                ("sort", "id:asc"),
                ("per_page", "50"),
                ("page", &number.to_string()),
            ];
            let page: Servers = self.hetzner_get(hcloud, "servers", &query).await?;
            servers.extend(
                page.servers
                    .into_iter()
                    .filter(|it| it.status != "deleting")
                    .map(|it| it.on(network)),
            );
            match page.meta.pagination.next_page {
                None => return Ok(servers),
                Some(next) if next > number => number = next,
                Some(_) => break,
            }
        }
        Err(CloudError::new(PLACE, "its list of servers does not end"))
    }
}
