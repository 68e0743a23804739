//! The three calls that quorumd makes to EC2 and Auto Scaling.

use std::net::IpAddr;

use object_store::{aws::AwsAuthorizer, client::HttpRequest};
use reqwest::{Method, Url};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Cloud, CloudError, MAX_PAGES, Server,
    http::{self, Service},
};
use crate::config::Aws;

/// A service's name, and the version of its API.
const EC2: [&str; 2] = ["ec2", "2016-11-15"];
const AUTO_SCALING: [&str; 2] = ["autoscaling", "2011-01-01"];
/// Every state of an instance that may yet run.
const STATES: [&str; 4] = ["pending", "running", "stopping", "stopped"];

/// EC2 wraps each element of a list in `item`, and Auto Scaling in `member`.
#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
struct List<T> {
    #[serde(default, alias = "member")]
    item: Vec<T>,
}

impl<T> Default for List<T> {
    fn default() -> List<T> {
        List { item: Vec::new() }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instances {
    reservation_set: List<Reservation>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    instances_set: List<Instance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instance {
    instance_id: String,
    instance_state: State,
    private_ip_address: Option<String>,
    #[serde(default)]
    network_interface_set: List<Interface>,
}

#[derive(Deserialize)]
struct State {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Interface {
    private_ip_address: Option<String>,
    #[serde(default)]
    ipv6_addresses_set: List<Ipv6>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ipv6 {
    ipv6_address: Option<String>,
}

impl From<Instance> for Server {
    /// An instance that has only IPv6 has no primary address.
    fn from(instance: Instance) -> Server {
        let parse = |text: Option<String>| text?.parse::<IpAddr>().ok();
        let others = instance
            .network_interface_set
            .item
            .into_iter()
            .flat_map(|interface| {
                let ipv6 = interface
                    .ipv6_addresses_set
                    .item
                    .into_iter()
                    .map(|it| it.ipv6_address);
                [interface.private_ip_address]
                    .into_iter()
                    .chain(ipv6)
                    .filter_map(parse)
            });
        let others: Vec<IpAddr> = others.collect();
        let private = parse(instance.private_ip_address)
            .map_or_else(|| others.clone(), |primary| vec![primary]);
        Server {
            name: instance.instance_id,
            state: instance.instance_state.name,
            private,
            others,
        }
    }
}

impl Cloud {
    pub(super) fn aws_url(&self, configured: Option<&str>, service: &str, region: &str) -> String {
        let domain = if region.starts_with("cn-") {
            "amazonaws.com.cn"
        } else {
            "amazonaws.com"
        };
        self.api_url(configured, format!("https://{service}.{region}.{domain}"))
    }

    async fn aws_call<T: DeserializeOwned>(
        &self,
        aws: Option<&Aws>,
        [service, version]: [&str; 2],
        action: &str,
        parameters: &[(String, String)],
    ) -> Result<T, CloudError> {
        let region = match aws.and_then(|aws| aws.region.clone()) {
            Some(region) => region,
            None => self.aws_region().await?,
        };
        let url = self.aws_url(
            aws.and_then(|aws| aws.endpoint.as_deref()),
            service,
            &region,
        ) + "/";
        let unusable = || CloudError::new(service, "the request cannot be made");
        let mut form = Url::parse(&url).map_err(|_| unusable())?;
        form.query_pairs_mut()
            .extend_pairs([("Action", action), ("Version", version)])
            .extend_pairs(parameters);
        let form = form.query().unwrap_or_default().to_owned();

        let signed = ::http::Request::post(&url).header(
            "content-type",
            "application/x-www-form-urlencoded; charset=utf-8",
        );
        let mut signed: HttpRequest = signed.body(form.clone().into()).map_err(|_| unusable())?;
        AwsAuthorizer::new(&self.aws_credentials().await?, service, &region)
            .try_authorize(&mut signed, None)
            .map_err(|_| unusable())?;
        let request = http::request(Service::Api, Method::POST, &url)?
            .with(|it| it.headers(signed.headers().clone()).body(form));
        let page = request.send().await?.success()?;
        let text = str::from_utf8(&page.body)
            .ok()
            .filter(|text| text.contains(&format!("<{action}Response")));
        text.and_then(|text| quick_xml::de::from_str(text).ok())
            .ok_or_else(|| page.error(format!("its answer to {action} cannot be read")))
    }

    pub async fn aws_servers(&self, aws: &Aws) -> Result<Vec<Server>, CloudError> {
        // Without a page size, a call is throttled sooner.
        let mut query = vec![("MaxResults".to_owned(), "100".to_owned())];
        let tags = aws
            .tags
            .iter()
            .map(|(key, value)| (format!("tag:{key}"), vec![value.as_str()]));
        for ((name, values), filter) in tags
            .chain([("instance-state-name".to_owned(), STATES.into())])
            .zip(1..)
        {
            query.push((format!("Filter.{filter}.Name"), name));
            query.extend(values.into_iter().zip(1..).map(|(value, index)| {
                (format!("Filter.{filter}.Value.{index}"), value.to_owned())
            }));
        }
        let (mut servers, mut token) = (Vec::new(), None);
        for _ in 0..MAX_PAGES {
            let parameters = Vec::from_iter(
                query
                    .iter()
                    .cloned()
                    .chain(token.map(|token| ("NextToken".to_owned(), token))),
            );
            let page: Instances = self
                .aws_call(Some(aws), EC2, "DescribeInstances", &parameters)
                .await?;
            let instances = page
                .reservation_set
                .item
                .into_iter()
                .flat_map(|it| it.instances_set.item);
            servers.extend(
                instances
                    .filter(|it| {
                        !["shutting-down", "terminated"].contains(&&*it.instance_state.name)
                    })
                    .map(Server::from),
            );
            token = page.next_token.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(servers);
            }
        }
        Err(CloudError::new("EC2", "its list of instances does not end"))
    }

    /// Lets Auto Scaling go on with this instance's termination.
    pub async fn complete_termination(&self, aws: Option<&Aws>) -> Result<(), CloudError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Described {
            describe_auto_scaling_instances_result: Found,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Found {
            auto_scaling_instances: List<Placed>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Placed {
            auto_scaling_group_name: String,
        }

        let (instance, pair) = (self.aws_instance().await?, |key: &str, value: &str| {
            (key.to_owned(), value.to_owned())
        });
        let described: Described = self
            .aws_call(
                aws,
                AUTO_SCALING,
                "DescribeAutoScalingInstances",
                &[pair("InstanceIds.member.1", &instance)],
            )
            .await?;
        let placed = described
            .describe_auto_scaling_instances_result
            .auto_scaling_instances
            .item
            .into_iter()
            .next();
        let group = placed
            .ok_or_else(|| CloudError::new("Auto Scaling", "this instance is in no group"))?
            .auto_scaling_group_name;
        let parameters = [
            pair("AutoScalingGroupName", &group),
            pair("InstanceId", &instance),
            pair(
                "LifecycleHookName",
                aws.map_or(Aws::HOOK, |aws| &aws.lifecycle_hook),
            ),
            pair("LifecycleActionResult", "CONTINUE"),
        ];
        self.aws_call::<serde::de::IgnoredAny>(
            aws,
            AUTO_SCALING,
            "CompleteLifecycleAction",
            &parameters,
        )
        .await
        .map(drop)
    }
}
