//! Keeps the config's objects in the cluster. Every node does, since doing it twice changes nothing.
//!
//! The token and its bindings are put right every half minute. The objects of `inlineManifests` are
//! looked at when the agent starts or gets a config. One is applied if it is missing or its manifest
//! has changed, never by force, and none is deleted. So Helm or Flux can take over what a manifest
//! began.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use reqwest::{
    Method, RequestBuilder, StatusCode,
    header::{ACCEPT, CONTENT_TYPE},
};
use serde::Deserialize;
use serde_json::Value as Json;
use tokio::time::Instant;

use super::{client::Client, workers};
use crate::{
    backoff::Backoff,
    config::kubernetes::{Object, Settings},
    errand::Errand,
    hash,
    model::ClusterId,
    text::{shortened, with_causes},
};

const ROUTINE: Duration = Duration::from_secs(30);
/// A custom resource fails until its definition is served, so the first retry comes soon.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// On an object, with the hash of the manifest that it was last applied from.
const APPLIED: &str = "quorumd.io/manifest";
/// Asks for an answer without the object's body, which may be large or secret.
const ONLY_METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

#[derive(Debug, thiserror::Error)]
enum ApiError {
    #[error("{}", with_causes(.0))]
    Request(#[from] reqwest::Error),
    #[error("the answer is not JSON")]
    Answer(#[from] serde_json::Error),
    #[error("{message}")]
    Refused { status: StatusCode, message: String },
    #[error("the cluster has no such kind in {0}")]
    UnknownKind(String),
}

impl ApiError {
    fn is_not_found(&self) -> bool {
        matches!(self, ApiError::Refused { status, .. } if *status == StatusCode::NOT_FOUND)
    }
}

/// Runs each pass as an errand, so that a slow webhook holds up nothing else.
#[derive(Default)]
pub struct Keeper {
    duty: Option<Duty>,
}

struct Duty {
    settings: Arc<Settings>,
    cluster: Option<ClusterId>,
    /// A pass has applied all the manifests.
    is_complete: bool,
    pass: Option<Errand<Vec<String>>>,
    next_at: Instant,
    retries: Backoff,
    /// What the last pass could not do.
    problems: Vec<String>,
}

impl Keeper {
    pub fn rest(&mut self) {
        self.duty = None;
    }

    /// Call it now and then while the API server is ready.
    pub async fn tend(
        &mut self,
        client: &Client,
        settings: &Arc<Settings>,
        cluster: Option<ClusterId>,
    ) {
        self.duty
            .take_if(|duty| !Arc::ptr_eq(&duty.settings, settings) || duty.cluster != cluster);
        let duty = self.duty.get_or_insert_with(|| Duty {
            settings: settings.clone(),
            cluster,
            is_complete: false,
            pass: None,
            next_at: Instant::now(),
            retries: RETRIES,
            problems: Vec::new(),
        });

        if let Some(pass) = &mut duty.pass {
            let Some(problems) = pass.within(Duration::ZERO).await else {
                return;
            };
            duty.is_complete |= problems.is_empty();
            let pause = if duty.is_complete {
                ROUTINE
            } else {
                duty.retries.next_pause()
            };
            duty.next_at = Instant::now() + pause;
            duty.problems = problems;
            duty.pass = None;
        } else if duty.next_at <= Instant::now() {
            let api = Api {
                client: client.clone(),
                kinds: BTreeMap::new(),
            };
            duty.pass = Some(Errand::start(api.pass(settings.clone(), !duty.is_complete)));
        }
    }

    pub fn warning(&self) -> Option<String> {
        let problems = &self.duty.as_ref()?.problems;
        let first = problems.first()?;
        Some(match problems.len() - 1 {
            0 => first.clone(),
            more => format!("{first}; and {more} more"),
        })
    }
}

#[derive(Clone, Deserialize)]
struct Resource {
    name: String,
    kind: String,
    namespaced: bool,
}

struct Api {
    client: Client,
    /// The resources of each API version that has been asked about.
    kinds: BTreeMap<String, Vec<Resource>>,
}

impl Api {
    /// Returns a line for each thing that failed.
    async fn pass(mut self, settings: Arc<Settings>, is_whole: bool) -> Vec<String> {
        let mut problems = Vec::new();
        let token = settings.token.as_ref();
        for object in workers::objects(token) {
            let applied = self.apply(&object, object.json.clone(), true).await;
            problems.extend(applied.err().map(|error| account(&object, &error)));
        }

        let secrets = ["api", "v1", "namespaces", "kube-system", "secrets"];
        let selector = workers::former_tokens(token);
        let deletion =
            self.client
                .request(Method::DELETE, &secrets, &[("labelSelector", &selector)]);
        if let Err(error) = send(deletion).await {
            problems.push(format!("earlier bootstrap tokens are not deleted: {error}"));
        }

        if !is_whole {
            return problems;
        }

        let mut objects = Vec::from_iter(&settings.manifests);
        objects.sort_by_key(|object| {
            !["Namespace", "CustomResourceDefinition"].contains(&&*object.kind)
        });
        for object in objects {
            let applied = self.apply_if_changed(object).await;
            problems.extend(applied.err().map(|error| account(object, &error)));
        }
        problems
    }

    async fn apply_if_changed(&mut self, object: &Object) -> Result<(), ApiError> {
        let hash = hash::of_json(&object.json).to_string();
        match send(self.request(Method::GET, object, &[]).await?).await {
            Ok(found) if found["metadata"]["annotations"][APPLIED] == *hash => return Ok(()),
            Err(error) if !error.is_not_found() => return Err(error),
            Ok(_) | Err(_) => {}
        }

        let mut body: Json = serde_json::from_str(&object.json)?;
        let annotations = &mut body["metadata"]["annotations"];
        // Any other shape is for the API server to refuse.
        if annotations.is_null() || annotations.is_object() {
            annotations[APPLIED] = hash.into();
        }
        self.apply(object, body.to_string(), false).await
    }

    async fn apply(
        &mut self,
        object: &Object,
        body: String,
        is_forced: bool,
    ) -> Result<(), ApiError> {
        let force = is_forced.to_string();
        let query = [("fieldManager", "quorumd"), ("force", &force)];
        let request = self.request(Method::PATCH, object, &query).await?;
        send(
            request
                .header(CONTENT_TYPE, "application/apply-patch+yaml")
                .body(body),
        )
        .await?;
        Ok(())
    }

    async fn request(
        &mut self,
        method: Method,
        object: &Object,
        query: &[(&str, &str)],
    ) -> Result<RequestBuilder, ApiError> {
        let mut path = match object.api_version.split_once('/') {
            Some((group, version)) => vec!["apis", group, version],
            None => vec!["api", &object.api_version],
        };
        let resource = self.resource_of(object, &path).await?;
        if resource.namespaced {
            path.extend([
                "namespaces",
                object.namespace.as_deref().unwrap_or("default"),
            ]);
        }
        path.extend([&*resource.name, &object.name]);
        Ok(self
            .client
            .request(method, &path, query)
            .header(ACCEPT, ONLY_METADATA))
    }

    async fn resource_of(&mut self, object: &Object, path: &[&str]) -> Result<Resource, ApiError> {
        if !self.kinds.contains_key(&object.api_version) {
            let resources = match send(self.client.request(Method::GET, path, &[])).await {
                Ok(list) => Deserialize::deserialize(&list["resources"])?,
                Err(error) if error.is_not_found() => Vec::new(),
                Err(error) => return Err(error),
            };
            self.kinds.insert(object.api_version.clone(), resources);
        }
        // A subresource, such as `pods/status`, has its parent's kind.
        let is_it =
            |resource: &&Resource| resource.kind == object.kind && !resource.name.contains('/');
        let found = self.kinds[&object.api_version].iter().find(is_it).cloned();
        found.ok_or_else(|| ApiError::UnknownKind(object.api_version.clone()))
    }
}

async fn send(request: RequestBuilder) -> Result<Json, ApiError> {
    let response = request.send().await?;
    let status = response.status();
    let body = serde_json::from_slice::<Json>(&response.bytes().await?);
    if status.is_success() {
        return Ok(body?);
    }
    let body = body.unwrap_or_default();
    let message = body["message"]
        .as_str()
        .map_or_else(|| status.to_string(), str::to_owned);
    Err(ApiError::Refused { status, message })
}

fn account(object: &Object, error: &ApiError) -> String {
    let cause = match error {
        // The API server may quote the value that it does not like.
        ApiError::Refused { status, .. } if object.kind == "Secret" => status.to_string(),
        _ => error.to_string(),
    };
    let (kind, name) = (&object.kind, &object.name);
    shortened(&format!("the {kind} {name} is not applied: {cause}"), 500)
}
