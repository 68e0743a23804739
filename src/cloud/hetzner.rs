//! Hetzner Cloud's metadata, and its list of servers.

use std::net::{IpAddr, Ipv6Addr};

use futures_util::{StreamExt, stream::FuturesUnordered};
use ipnet::Ipv6Net;
use reqwest::{Method, Url};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Cloud, MAX_PAGES, Server,
    error::{CloudError, CloudErrorKind},
    http::{self, Page, Service},
};
use crate::{config::Hcloud, net};

const PLACE: &str = "Hetzner Cloud";
const METADATA_BY_IPV6: &str = "http://[fe80::a9fe:a9fe]";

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

impl PublicIp {
    fn address(&self) -> Option<IpAddr> {
        if let Ok(address) = self.ip.parse() {
            return Some(address);
        }
        // For IPv6 a server is given a /64, and takes its first address.
        let subnet: Ipv6Net = self.ip.parse().ok()?;
        Some(Ipv6Addr::from_bits(subnet.network().to_bits() | 1).into())
    }
}

impl Listed {
    /// Given a network's ID, only the addresses on that network count.
    fn into_server(self, network: Option<u64>) -> Server {
        let private = self
            .private_net
            .iter()
            .filter(|attachment| network.is_none_or(|wanted| attachment.network == wanted))
            .filter_map(|attachment| attachment.ip.as_ref()?.parse().ok())
            .collect();

        let mut others = Vec::new();
        if network.is_none()
            && let Some(public) = &self.public_net
        {
            others.extend(public.ipv4.as_ref().and_then(PublicIp::address));
            others.extend(public.ipv6.as_ref().and_then(PublicIp::address));
        }
        Server {
            name: self.name,
            state: self.status,
            private,
            others,
        }
    }
}

impl Cloud {
    /// A path below `/hetzner/v1/`. `None` if there is no such item.
    pub async fn hetzner_metadata(&self, path: &str) -> Result<Option<Vec<u8>>, CloudError> {
        let urls = self.hetzner_metadata_urls(path);
        let first_error = match get_metadata(None, &urls[0]).await {
            Ok(page) => return page.optional(),
            Err(error) => error,
        };

        // Some private networks' leases carry a route to the service that drops everything, and a
        // server with only IPv6 has no default route to tell its public link by. So each is tried.
        let links = net::uplinks().await.unwrap_or_default();
        for url in &urls {
            let tries = links.iter().map(|link| get_metadata(Some(link), url));
            let mut tries = FuturesUnordered::from_iter(tries);
            while let Some(answer) = tries.next().await {
                if let Ok(page) = answer {
                    return page.optional();
                }
            }
        }
        Err(first_error)
    }

    pub(super) fn hetzner_metadata_urls(&self, path: &str) -> Vec<String> {
        let bases = self.metadata_urls(METADATA_BY_IPV6).into_iter();
        bases
            .map(|base| format!("{base}/hetzner/v1/{path}"))
            .collect()
    }

    pub(super) fn hetzner_url(&self, configured: Option<&str>) -> String {
        self.api_url(configured, "https://api.hetzner.cloud/v1".to_owned())
    }

    /// One page of the API's list of `items`.
    async fn hetzner_list<T: DeserializeOwned>(
        &self,
        hcloud: &Hcloud,
        items: &str,
        query: &[(&str, &str)],
    ) -> Result<T, CloudError> {
        let base = self.hetzner_url(hcloud.endpoint.as_deref());
        let url = Url::parse_with_params(&format!("{base}/{items}"), query)
            .map_err(|_| CloudError::new(PLACE, CloudErrorKind::InvalidApiUrl))?;

        let exchange = http::request(Service::Api(&self.outbound()), Method::GET, url.as_str())?
            .with(|request| request.bearer_auth(hcloud.token.expose()));
        let page = exchange.send().await?.success()?;
        serde_json::from_slice(&page.body).map_err(|_| {
            let items = items.to_owned();
            page.error(CloudErrorKind::UnreadableList { items })
        })
    }

    /// The ID of the config's network, which the config may give by name or by ID.
    async fn hetzner_network(&self, hcloud: &Hcloud) -> Result<Option<u64>, CloudError> {
        let Some(name) = &hcloud.network else {
            return Ok(None);
        };
        if let Ok(id) = name.parse::<u64>() {
            return Ok(Some(id));
        }

        let query = [("name", name.as_str())];
        let Networks { networks } = self.hetzner_list(hcloud, "networks", &query).await?;
        match networks.iter().find(|network| network.name == *name) {
            Some(network) => Ok(Some(network.id)),
            None => {
                let name = name.clone();
                Err(CloudError::new(PLACE, CloudErrorKind::NoNetwork { name }))
            }
        }
    }

    /// The servers that match the config's label selector.
    pub async fn hetzner_servers(&self, hcloud: &Hcloud) -> Result<Vec<Server>, CloudError> {
        let network = self.hetzner_network(hcloud).await?;
        let mut servers = Vec::new();
        let mut page_number: u64 = 1;
        for _ in 0..MAX_PAGES {
            // In order of ID, a new server cannot push another past the end of a page.
            let query = [
                ("label_selector", &*hcloud.label_selector),
                ("sort", "id:asc"),
                ("per_page", "50"),
                ("page", &page_number.to_string()),
            ];
            let page: Servers = self.hetzner_list(hcloud, "servers", &query).await?;

            for listed in page.servers {
                if listed.status != "deleting" {
                    servers.push(listed.into_server(network));
                }
            }
            match page.meta.pagination.next_page {
                None => return Ok(servers),
                Some(next) if next > page_number => page_number = next,
                Some(_) => break,
            }
        }
        let kind = CloudErrorKind::EndlessList { items: "servers" };
        Err(CloudError::new(PLACE, kind))
    }
}

async fn get_metadata(link: Option<&str>, url: &str) -> Result<Page, CloudError> {
    let exchange = http::request_through(link, Service::Metadata, Method::GET, url)?;
    exchange.send().await
}
