//! The three calls that quorumd makes to EC2 and Auto Scaling.

use std::net::IpAddr;

use object_store::{aws::AwsAuthorizer, client::HttpRequest};
use reqwest::{Method, Url};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Cloud, MAX_PAGES, Server, aws_endpoint,
    error::{CloudError, CloudErrorKind},
    http::{self, Service},
};
use crate::config::Aws;

#[derive(Clone, Copy)]
struct Api {
    service: &'static str,
    version: &'static str,
    /// The URL that the config gives for it. One service's endpoint serves no other.
    configured: fn(&Aws) -> Option<&str>,
}

const EC2: Api = Api {
    service: "ec2",
    version: "2016-11-15",
    configured: |aws| aws.endpoint.as_deref(),
};
const AUTO_SCALING: Api = Api {
    service: "autoscaling",
    version: "2011-01-01",
    configured: |aws| aws.auto_scaling_endpoint.as_deref(),
};
/// Every state of an instance that may yet run.
const STATES: [&str; 4] = ["pending", "running", "stopping", "stopped"];

const FORM_TYPE: &str = "application/x-www-form-urlencoded; charset=utf-8";

/// A key and its value, in the form that a call posts.
type Parameter = (String, String);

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

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GroupsResponse {
    describe_auto_scaling_instances_result: GroupsResult,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GroupsResult {
    auto_scaling_instances: List<GroupMembership>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct GroupMembership {
    auto_scaling_group_name: String,
}

impl Instance {
    fn is_terminated(&self) -> bool {
        matches!(
            self.instance_state.name.as_str(),
            "shutting-down" | "terminated"
        )
    }
}

impl From<Instance> for Server {
    fn from(instance: Instance) -> Server {
        let mut others = Vec::new();
        for interface in instance.network_interface_set.item {
            others.extend(parse_address(interface.private_ip_address));
            for ipv6 in interface.ipv6_addresses_set.item {
                others.extend(parse_address(ipv6.ipv6_address));
            }
        }

        let private = match parse_address(instance.private_ip_address) {
            Some(primary) => vec![primary],
            // An instance that has only IPv6 has no primary address.
            None => others.clone(),
        };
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
        self.api_url(configured, aws_endpoint(service, region))
    }

    async fn aws_call<T: DeserializeOwned>(
        &self,
        aws: Option<&Aws>,
        api: Api,
        action: &str,
        parameters: &[Parameter],
    ) -> Result<T, CloudError> {
        let region = match aws.and_then(|aws| aws.region.clone()) {
            Some(region) => region,
            None => self.aws_region().await?,
        };
        let endpoint = aws.and_then(api.configured);
        let url = self.aws_url(endpoint, api.service, &region) + "/";

        let invalid = || CloudError::new(api.service, CloudErrorKind::InvalidRequest);
        let form = encode_form(&url, api, action, parameters).ok_or_else(invalid)?;
        let mut signed: HttpRequest = ::http::Request::post(&url)
            .header("content-type", FORM_TYPE)
            .body(form.clone().into())
            .map_err(|_| invalid())?;
        let credentials = self.aws_credentials().await?;
        AwsAuthorizer::new(&credentials, api.service, &region)
            .try_authorize(&mut signed, None)
            .map_err(|_| invalid())?;

        let exchange = http::request(Service::Api(&self.outbound()), Method::POST, &url)?
            .with(|request| request.headers(signed.headers().clone()).body(form));
        let page = exchange.send().await?.success()?;
        parse_response(&page.body, action).ok_or_else(|| {
            let action = action.to_owned();
            page.error(CloudErrorKind::UnreadableAnswer { action })
        })
    }

    /// The instances that have all of the config's tags.
    pub async fn aws_servers(&self, aws: &Aws) -> Result<Vec<Server>, CloudError> {
        let query = instances_query(aws);
        let mut servers = Vec::new();
        let mut next_token: Option<String> = None;
        for _ in 0..MAX_PAGES {
            let mut parameters = query.clone();
            if let Some(token) = &next_token {
                parameters.push(parameter("NextToken", token));
            }
            let page: Instances = self
                .aws_call(Some(aws), EC2, "DescribeInstances", &parameters)
                .await?;

            for reservation in page.reservation_set.item {
                let instances = reservation.instances_set.item.into_iter();
                let remaining = instances.filter(|instance| !instance.is_terminated());
                servers.extend(remaining.map(Server::from));
            }

            next_token = page.next_token.filter(|token| !token.is_empty());
            if next_token.is_none() {
                return Ok(servers);
            }
        }
        let kind = CloudErrorKind::EndlessList { items: "instances" };
        Err(CloudError::new("EC2", kind))
    }

    /// Lets Auto Scaling go on with this instance's termination.
    pub async fn complete_termination(&self, aws: Option<&Aws>) -> Result<(), CloudError> {
        let instance = self.aws_instance().await?;
        let group = self.auto_scaling_group(aws, &instance).await?;
        let hook = aws.map_or(Aws::HOOK, |aws| &aws.lifecycle_hook);

        let parameters = [
            parameter("AutoScalingGroupName", &group),
            parameter("InstanceId", &instance),
            parameter("LifecycleHookName", hook),
            parameter("LifecycleActionResult", "CONTINUE"),
        ];
        self.aws_call::<IgnoredAny>(aws, AUTO_SCALING, "CompleteLifecycleAction", &parameters)
            .await?;
        Ok(())
    }

    async fn auto_scaling_group(
        &self,
        aws: Option<&Aws>,
        instance: &str,
    ) -> Result<String, CloudError> {
        let action = "DescribeAutoScalingInstances";
        let parameters = [parameter("InstanceIds.member.1", instance)];
        let response: GroupsResponse = self
            .aws_call(aws, AUTO_SCALING, action, &parameters)
            .await?;

        let result = response.describe_auto_scaling_instances_result;
        match result.auto_scaling_instances.item.into_iter().next() {
            Some(membership) => Ok(membership.auto_scaling_group_name),
            None => Err(CloudError::new("Auto Scaling", CloudErrorKind::NoGroup)),
        }
    }
}

fn parameter(key: &str, value: &str) -> Parameter {
    (key.to_owned(), value.to_owned())
}

fn instances_query(aws: &Aws) -> Vec<Parameter> {
    let mut filters = Vec::new();
    for (key, value) in &aws.tags {
        filters.push((format!("tag:{key}"), vec![value.as_str()]));
    }
    filters.push(("instance-state-name".to_owned(), STATES.to_vec()));

    // Without a page size, a call is throttled sooner.
    let mut query = vec![parameter("MaxResults", "100")];
    for ((name, values), filter) in filters.into_iter().zip(1..) {
        query.push((format!("Filter.{filter}.Name"), name));
        for (value, index) in values.into_iter().zip(1..) {
            query.push((format!("Filter.{filter}.Value.{index}"), value.to_owned()));
        }
    }
    query
}

/// A form is encoded as a URL's query is. `None` if the URL is not valid.
fn encode_form(url: &str, api: Api, action: &str, parameters: &[Parameter]) -> Option<String> {
    let mut url = Url::parse(url).ok()?;
    url.query_pairs_mut()
        .extend_pairs([("Action", action), ("Version", api.version)])
        .extend_pairs(parameters);
    Some(url.query().unwrap_or_default().to_owned())
}

fn parse_response<T: DeserializeOwned>(body: &[u8], action: &str) -> Option<T> {
    let text = str::from_utf8(body).ok()?;
    // The XML reader ignores the root's name, so any other page could pass for an answer.
    if !text.contains(&format!("<{action}Response")) {
        return None;
    }
    quick_xml::de::from_str(text).ok()
}

fn parse_address(text: Option<String>) -> Option<IpAddr> {
    text?.parse().ok()
}
