//! Discovery through a cloud's API.

use super::{
    field::Field,
    problem::Problem,
    snapshots::{Secret, base_url, region},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hcloud {
    pub label_selector: String,
    pub token: Secret,
    /// A name, or an ID.
    pub network: Option<String>,
    pub endpoint: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Aws {
    pub tags: Vec<(String, String)>,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub lifecycle_hook: String,
}

impl Aws {
    pub const HOOK: &str = "quorumd";
}

fn line(text: &str) -> Option<String> {
    (text.len() <= 1024 && !text.trim().is_empty() && !text.contains(char::is_control))
        .then(|| text.to_owned())
}

pub(super) fn hcloud(field: &Field) -> Result<Hcloud, Problem> {
    let [selector, token, network, endpoint] =
        field.exactly(["labelSelector", "token", "network", "endpoint"])?;
    Ok(Hcloud {
        // Without one, every server of the project would be a candidate.
        label_selector: selector
            .required(selector.parse("a label selector such as cluster=prod", line)?)?,
        token: token.required(Secret::read(&token)?)?,
        network: network.parse("a network's name or ID", line)?,
        endpoint: base_url(&endpoint)?,
    })
}

pub(super) fn aws(field: &Field) -> Result<Aws, Problem> {
    let [tags, place, endpoint, hook] =
        field.exactly(["tags", "region", "endpoint", "lifecycleHook"])?;
    let tag = |(key, value): (&str, Field)| {
        let key = line(key).ok_or_else(|| value.problem("is not a tag's key"))?;
        Ok((key, value.required(value.parse("a tag's value", line)?)?))
    };
    let pairs = tags
        .entries()?
        .into_iter()
        .map(tag)
        .collect::<Result<Vec<_>, Problem>>()?;
    Ok(Aws {
        tags: tags.required(Some(pairs).filter(|pairs| !pairs.is_empty()))?,
        region: place.parse("a region's name", region)?,
        endpoint: base_url(&endpoint)?,
        lifecycle_hook: hook
            .parse("a hook's name", line)?
            .unwrap_or_else(|| Aws::HOOK.to_owned()),
    })
}
